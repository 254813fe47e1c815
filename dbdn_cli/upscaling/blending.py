"""Blends a model's output with a baseline that is computed from the same stream of strips."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from dbdn_cli.images.pixels import Pixels
from dbdn_cli.images.raster import Raster
from dbdn_cli.upscaling.arguments import check_number
from dbdn_cli.utils.workers import WorkerPool

_STRIP_PIXEL_COUNT = 500_000


def check_strength(strength: float) -> None:
    check_number("strength", strength, 0, 1)


def tee_raster(source: Raster) -> tuple[Raster, Raster]:
    """Return two rasters that share `source`, and buffer only the strips that one has not read."""
    # itertools.tee frees its items in blocks of 57, which can be a whole image.
    strips = iter(source.strips)
    queues: tuple[deque[Pixels], deque[Pixels]] = (deque(), deque())

    def iter_strips(queue: deque[Pixels], other_queue: deque[Pixels]) -> Iterator[Pixels]:
        while True:
            if queue:
                yield queue.popleft()
            elif (strip := next(strips, None)) is not None:
                other_queue.append(strip)
                yield strip
            else:
                return

    first, second = iter_strips(*queues), iter_strips(*reversed(queues))
    return replace(source, strips=first), replace(source, strips=second)


def blend_rasters(output: Raster, baseline: Raster, strength: float, workers: WorkerPool) -> Raster:
    """Return `strength * output + (1 - strength) * baseline`.

    If only `baseline` has alpha, it is copied unchanged.
    """
    import cv2

    def blend_strips(strips: tuple[Pixels, Pixels]) -> Pixels:
        output_strip, baseline_strip = strips
        blended: Pixels = cv2.addWeighted(
            output_strip, strength, baseline_strip[..., : output.channels], 1 - strength, 0
        ).reshape(output_strip.shape)
        if output.channels == baseline.channels:
            return blended
        result = baseline_strip.copy()
        result[..., :-1] = blended
        return result

    row_count = max(1, _STRIP_PIXEL_COUNT // output.width)
    pairs = zip(output.split_strips(row_count), baseline.split_strips(row_count), strict=True)
    return replace(baseline, strips=workers.map(blend_strips, pairs))
