"""Applies a local function to an image of any size, tile by tile and without seams."""

import itertools
import math
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from threading import Event
from typing import NamedTuple

import numpy as np

from dbdn_cli.images.pixels import Pixels
from dbdn_cli.images.raster import PaddingMode, Raster
from dbdn_cli.utils.memory import translate_opencv_errors
from dbdn_cli.utils.workers import WorkerPool

_MAX_STRIP_BYTES = 48_000_000
_MIN_TILE_SIZE = 16


class _Span(NamedTuple):
    """A tile's input range and its valid region, along one axis in image coordinates."""

    start: int
    stop: int
    valid_start: int
    valid_stop: int

    def get_valid_slice(self, scale: int) -> slice:
        return slice(
            (self.valid_start - self.start) * scale, (self.valid_stop - self.start) * scale
        )


@dataclass(frozen=True)
class Tiler:
    # Upscales tiles (N, H, W, C) by `scale`.
    function: Callable[[Pixels], Pixels]
    scale: int
    receptive_radius: int
    # The maximum size of a tile's valid region, before alignment. 0 disables tiling.
    tile_size: int
    # None leaves the image border to `function`.
    padding_mode: PaddingMode | None = "symmetric"
    # Every tile's size and origin is a multiple of this, so that strides keep their phase.
    size_multiple: int = 1
    batch_size: int = 1
    # The maximum number of batches in flight. None: as many as the worker pool takes.
    max_concurrency: int | None = None
    # False: the output depends on the grid, which then depends only on the image and tile sizes.
    is_exact: bool = True
    # The height and width of every tile, overlap included. Replaces `tile_size`.
    fixed_size: tuple[int, int] | None = None
    # A tile with more pixels, overlap included, does not fit in memory.
    max_pixel_count: int = sys.maxsize
    # Called whenever a tile is halved for lack of memory.
    on_halving: Callable[[], None] = lambda: None

    def _align(self, length: int) -> int:
        return math.ceil(length / self.size_multiple) * self.size_multiple

    def _compute_spans(self, length: int, tile_size: int, axis: int) -> list[_Span]:
        overlap = self._align(self.receptive_radius)
        padding = overlap if self.padding_mode else 0
        min_start, max_stop = -padding, self._align(length) + padding
        if not (self.is_exact or padding):  # `function` pads as the network's own runtime does
            max_stop = length
        if self.fixed_size:
            tile_size = self.fixed_size[axis] - 2 * overlap
        tile_count = math.ceil(length / tile_size) if tile_size else 1
        valid_size = self._align(math.ceil(length / tile_count))
        size = self.fixed_size[axis] if self.fixed_size else valid_size + 2 * overlap
        if size >= max_stop - min_start:
            return [_Span(min_start, max_stop, 0, length)]
        spans = []
        for valid_start in range(0, length, valid_size):
            start = max(valid_start - overlap, min_start)
            stop = min(valid_start + valid_size + overlap, max_stop)
            if self.fixed_size or self.batch_size > 1:  # all tiles must have the same size
                start = min(start, max_stop - size)
                stop = start + size
            spans.append(_Span(start, stop, valid_start, min(valid_start + valid_size, length)))
        return spans

    def _can_halve(self, height: int, width: int) -> bool:
        min_size = self._align(self.receptive_radius) + self._align(_MIN_TILE_SIZE)
        return not self.fixed_size and max(height, width) >= 2 * min_size

    def _choose_row_spans(self, source: Raster, tile_size: int, min_row_count: int) -> list[_Span]:
        """Return a multiple of `min_row_count` spans, unless the overlap would dominate."""
        if tile_size and self.is_exact:
            max_height = min(tile_size, _MAX_STRIP_BYTES // (source.row_bytes * self.scale**2))
            row_count = math.ceil(source.height / max(max_height, 1))
            if row_count < 4 * min_row_count:  # else the idle threads at the end matter little
                row_count = math.ceil(row_count / min_row_count) * min_row_count
            height = math.ceil(source.height / row_count)
            tile_size = min(tile_size, max(height, 4 * self.receptive_radius))
        return self._compute_spans(source.height, tile_size, axis=0)

    def _compute_grid(self, source: Raster, thread_count: int) -> tuple[list[_Span], list[_Span]]:
        """Return the rows and columns of tiles that fit in memory and keep the threads busy."""
        tile_size = self.tile_size
        while True:
            columns = self._compute_spans(source.width, tile_size, axis=1)
            min_row_count = math.ceil(thread_count / len(columns))
            if thread_count <= 4:  # a multiple of the thread count is then never far
                min_row_count = thread_count // math.gcd(thread_count, len(columns))
            rows = self._choose_row_spans(source, tile_size, min_row_count)
            height, width = (max(s.stop - s.start for s in spans) for spans in (rows, columns))
            if height * width <= self.max_pixel_count or not self._can_halve(height, width):
                return rows, columns
            self.on_halving()
            max_size = max(source.width, source.height)
            tile_size = math.ceil(min(tile_size or max_size, max_size) / 2)

    def run_batch(self, tiles: Pixels) -> Pixels:
        """Call `function`. On MemoryError, retry with half the batch, or else half the tile."""
        count, height, width, _ = tiles.shape
        is_divisible = count > 1 or self._can_halve(height, width)
        try:
            if count * height * width <= self.max_pixel_count or not is_divisible:
                with translate_opencv_errors():
                    return self.function(tiles)
        except MemoryError:
            if not is_divisible:
                raise
        if count > 1:
            return np.concatenate([self.run_batch(half) for half in np.array_split(tiles, 2)])
        self.on_halving()
        overlap, size = self._align(self.receptive_radius), max(height, width)
        axis = tiles.shape.index(size, 1)
        middle = self._align(size // 2 - self.size_multiple + 1)  # rounds down
        first = self.run_batch(tiles.take(range(middle + overlap), axis))
        second = self.run_batch(tiles.take(range(middle - overlap, size), axis))
        first, _ = np.split(first, [middle * self.scale], axis)
        _, second = np.split(second, [overlap * self.scale], axis)
        return np.concatenate([first, second], axis)

    def __call__(
        self,
        source: Raster,
        workers: WorkerPool,
        min_tile_count: int = 1,
        cancel_event: Event | None = None,
    ) -> Raster:
        """Split a small image into `min_tile_count` tiles, unless the overlap would dominate."""
        scale = self.scale
        rows, columns = self._compute_grid(source, min_tile_count)
        batches = list(itertools.batched(columns, self.batch_size, strict=False))
        padding = columns[-1].stop - source.width  # never less than the left padding

        def iter_tasks() -> Iterator[tuple[Pixels, Pixels, _Span, tuple[_Span, ...]]]:
            ranges = [(row.start, row.stop) for row in rows]
            windows = source.iter_windows(ranges, padding, self.padding_mode or "symmetric")
            for window, row in zip(windows, rows, strict=True):
                shape = ((row.valid_stop - row.valid_start) * scale, source.width * scale)
                strip = np.empty((*shape, source.channels), source.dtype)
                yield from ((window, strip, row, batch) for batch in batches)

        def fill_strip(task: tuple[Pixels, Pixels, _Span, tuple[_Span, ...]]) -> Pixels:
            if cancel_event and cancel_event.is_set():
                raise CancelledError
            window, strip, row, batch = task
            tiles = [window[:, span.start + padding : span.stop + padding] for span in batch]
            for result, span in zip(self.run_batch(np.stack(tiles)), batch, strict=True):
                valid_region = result[row.get_valid_slice(scale), span.get_valid_slice(scale)]
                strip[:, span.valid_start * scale : span.valid_stop * scale] = valid_region
            return strip

        # A strip is complete after its last batch.
        results = workers.map(fill_strip, iter_tasks(), self.max_concurrency)
        strips = itertools.islice(results, len(batches) - 1, None, len(batches))
        return replace(
            source, width=source.width * scale, height=source.height * scale, strips=strips
        )
