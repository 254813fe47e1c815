"""An image as a stream of horizontal strips, so that no stage buffers all of it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from dbdn_cli.images.pixels import Pixels

type PaddingMode = Literal["symmetric", "wrap"]


@dataclass(frozen=True)
class Raster:
    """`strips` run from top to bottom, and can be read only once."""

    width: int
    height: int
    channels: int
    dtype: np.dtype[Any]
    strips: Iterable[Pixels]

    @classmethod
    def from_pixels(cls, pixels: Pixels) -> Raster:
        height, width, channels = pixels.shape
        return cls(width, height, channels, pixels.dtype, [pixels])

    @property
    def row_bytes(self) -> int:
        return self.width * self.channels * self.dtype.itemsize

    def collect(self) -> Pixels:
        pixels, top = np.empty((self.height, self.width, self.channels), self.dtype), 0
        for strip in self.strips:
            pixels[top : top + len(strip)] = strip
            top += len(strip)
        return pixels

    def map(self, function: Callable[[Pixels], Pixels]) -> Raster:
        """Apply a pointwise `function`, which may change the channel count and dtype."""
        sample = function(np.zeros((1, 1, self.channels), self.dtype))
        strips = map(function, self.strips)
        return replace(self, channels=sample.shape[2], dtype=sample.dtype, strips=strips)

    def _iter_spans(self, spans: Iterable[tuple[int, int]]) -> Iterator[Pixels]:
        strips = iter(self.strips)
        buffer: deque[tuple[int, Pixels]] = deque()
        end = 0
        for start, stop in spans:
            while buffer and buffer[0][0] + len(buffer[0][1]) <= start:
                buffer.popleft()
            while end < stop:
                buffer.append((end, next(strips)))
                end += len(buffer[-1][1])
            parts = [strip[max(start - top, 0) : max(stop - top, 0)] for top, strip in buffer]
            yield parts[0] if len(parts) == 1 else np.concatenate(parts)
        for _ in strips:  # lets the source finish its checks
            pass

    def split_strips(self, row_count: int) -> Iterator[Pixels]:
        """Yield the image in strips of `row_count` rows; the last may have fewer."""
        tops = range(0, self.height, row_count)
        return self._iter_spans((top, min(top + row_count, self.height)) for top in tops)

    def iter_windows(
        self, spans: list[tuple[int, int]], padding: int, padding_mode: PaddingMode
    ) -> Iterator[Pixels]:
        """Yield the rows of each span, with `padding` more columns on both sides.

        `spans` are ascending and may overlap. `padding_mode` fills pixels outside the image.
        """
        if padding_mode == "wrap":
            pixels = self.collect()
            for start, stop in spans:
                rows = pixels.take(range(start, stop), axis=0, mode="wrap")
                yield np.pad(rows, ((0, 0), (padding, padding), (0, 0)), padding_mode)
            return
        windows = self._iter_spans((max(start, 0), min(stop, self.height)) for start, stop in spans)
        for rows, (start, stop) in zip(windows, spans, strict=True):
            row_padding = (max(-start, 0), max(stop - self.height, 0))
            yield np.pad(rows, (row_padding, (padding, padding), (0, 0)), padding_mode)
