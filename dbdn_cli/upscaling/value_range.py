"""Stretches 16-bit images that use little of their range, such as 10-bit sensor data.

The networks are trained on full-range images, and treat such small differences as noise.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from tempfile import SpooledTemporaryFile

import numpy as np

from dbdn_cli.images.pixels import Pixels
from dbdn_cli.images.raster import Raster

_MIN_BIT_COUNT, _MAX_BIT_COUNT = 8, 14
_MAX_BUFFER_BYTES = 32_000_000


def _upscale_stretched(
    source: Raster, upscale: Callable[[Raster], Raster], minimum: int, maximum: int
) -> Raster:
    bit_count = max((maximum - minimum).bit_length(), _MIN_BIT_COUNT)
    if bit_count > _MAX_BIT_COUNT:
        return upscale(source)
    size, gain = 2**bit_count, 2 ** (16 - bit_count)
    offset = 0 if maximum < size else min((minimum + maximum + 1 - size) // 2, 2**16 - size)
    color_count = 3 if source.channels >= 3 else 1

    def stretch_strip(strip: Pixels) -> Pixels:
        result = strip.copy()
        result[..., :color_count] = (strip[..., :color_count] - offset) * gain
        return result

    def compress_strip(strip: Pixels) -> Pixels:
        result = strip.copy()
        color = np.minimum(strip[..., :color_count], (size - 1) * gain)
        result[..., :color_count] = (color + gain // 2) // gain + offset
        return result

    return upscale(source.map(stretch_strip)).map(compress_strip)


def iter_upscaled_strips(source: Raster, upscale: Callable[[Raster], Raster]) -> Iterator[Pixels]:
    """Yield the strips of `upscale(source)`, computed at full range if `source` has a low one."""
    strips, strip_count, minimum, maximum = iter(source.strips), 0, 65535, 0
    # A low range is certain only after the last strip, so the strips until then are spooled.
    with SpooledTemporaryFile(_MAX_BUFFER_BYTES) as spool:
        for strip in strips:
            color = strip[..., : 3 if source.channels >= 3 else 1]
            minimum, maximum = min(minimum, int(color.min())), max(maximum, int(color.max()))
            if (maximum - minimum).bit_length() > _MAX_BIT_COUNT:
                strips = itertools.chain([strip], strips)
                break
            np.save(spool, strip)
            strip_count += 1
        spool.seek(0)
        spooled_strips = (np.load(spool) for _ in range(strip_count))
        source = replace(source, strips=itertools.chain(spooled_strips, strips))
        yield from _upscale_stretched(source, upscale, minimum, maximum).strips
