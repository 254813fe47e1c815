"""Selects a crop, and upscales it as a part of its image."""

from collections.abc import Callable
from typing import NamedTuple

from dbdn_cli.images.detail import find_detailed_region
from dbdn_cli.images.pixels import Pixels, convert_to_8_bit, flatten_alpha
from dbdn_cli.images.raster import Raster

# Input pixels around a crop. The influence of more distant pixels is not visible.
_CONTEXT_SIZE = 48
_STRIP_HEIGHT = 256


class Region(NamedTuple):
    left: int
    top: int
    width: int
    height: int

    def crop(self, pixels: Pixels) -> Pixels:
        return pixels[self.top : self.top + self.height, self.left : self.left + self.width]

    def multiply(self, scale_factor: float) -> Region:
        return Region(*(int(value * scale_factor + 0.5) for value in self))


def convert_to_opaque(pixels: Pixels) -> Pixels:
    """Return 8-bit pixels on white. Strips keep the temporary arrays small."""
    if pixels.itemsize == 1 and pixels.shape[2] in (1, 3):
        return pixels
    strips = (pixels[top : top + _STRIP_HEIGHT] for top in range(0, len(pixels), _STRIP_HEIGHT))
    raster = Raster(pixels.shape[1], len(pixels), pixels.shape[2], pixels.dtype, strips)
    return raster.map(flatten_alpha).map(convert_to_8_bit).collect()


def select_region(opaque: Pixels, size: int, center: tuple[int, int] | None = None) -> Region:
    """Return a square inside the image: around `center` (x, y), or else the most detailed one."""
    image_height, image_width = opaque.shape[:2]
    width, height = min(size, image_width), min(size, image_height)
    if center is None:
        top, left = find_detailed_region(opaque, size)
    else:
        left = min(max(center[0] - width // 2, 0), image_width - width)
        top = min(max(center[1] - height // 2, 0), image_height - height)
    return Region(left, top, width, height)


def upscale_region(
    pixels: Pixels, region: Region, scale_factor: float, upscale: Callable[[Pixels], Pixels]
) -> Pixels:
    """Return `region` of `upscale(pixels)`, computed from that region and its context only."""
    left, top = min(region.left, _CONTEXT_SIZE), min(region.top, _CONTEXT_SIZE)
    width, height = left + region.width + _CONTEXT_SIZE, top + region.height + _CONTEXT_SIZE
    window = Region(region.left - left, region.top - top, width, height).crop(pixels)
    return region._replace(left=left, top=top).multiply(scale_factor).crop(upscale(window))
