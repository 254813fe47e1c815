"""Replaces the int8 network by bilinear interpolation where its receptive field is smooth.

There the true residual is less than the int8 activations resolve, so the network adds only noise.
"""

from collections.abc import Iterator

import numpy as np

from dbdn_cli.engines.engine import Engine
from dbdn_cli.images.morphology import Mask, erode_mask, find_bounds
from dbdn_cli.images.pixels import Pixels

# Rounding a smooth function to 8 bits gives second differences of up to this.
_MAX_SECOND_DIFFERENCE = 2
# Of a gradient at the image border, where the mirrored padding reverses it.
_MAX_MIRRORED_SLOPE = 8


def _find_smooth_along_columns(plane: Pixels) -> Mask:
    """Test five rows of an int16 plane at a time. The mask lacks two rows at each end."""
    slopes = plane[1:] - plane[:-1]
    is_linear = abs(slopes[1:] - slopes[:-1]) <= _MAX_SECOND_DIFFERENCE
    is_mirror = (slopes[1:-1] == 0) & (slopes[:-2] == -slopes[2:])
    is_mirror &= abs(slopes[2:]) <= _MAX_MIRRORED_SLOPE
    mask: Mask = is_linear[1:-1] | is_mirror[1:] & is_linear[:-2] | is_mirror[:-1] & is_linear[2:]
    return mask


def _find_smooth_pixels(tile: Pixels, radius: int) -> Mask | None:
    """Return a mask of the pixels at least `radius` from the border, or None if it is empty."""
    # Every window contains one of these rows, so most tiles of a photo stop here.
    rows = tile[radius :: 2 * radius - 3, :, 1].T.astype(np.int16, order="C")
    mask = erode_mask(_find_smooth_along_columns(rows), radius - 2, axes=(0,))
    if not mask[radius - 2 : 2 - radius].any():
        return None
    inner, is_smooth = slice(radius - 2, 2 - radius), None
    for channel in range(3):
        plane = tile[..., channel].astype(np.int16)
        mask = _find_smooth_along_columns(plane[:, 2:-2])
        mask &= _find_smooth_along_columns(plane[2:-2].T).T
        mask = erode_mask(mask, radius - 2)[inner, inner]
        is_smooth = mask if is_smooth is None else is_smooth & mask
        if not is_smooth.any():
            return None
    return is_smooth


def _iter_phases(neighbors: Pixels, scale: int) -> Iterator[Pixels]:
    """Yield the interpolation at each subpixel offset, multiplied by `2 * scale`."""
    before, center, after = neighbors
    for offset in range(1 - scale, scale, 2):
        yield center * (2 * scale - abs(offset)) + (before if offset < 0 else after) * abs(offset)


def _fill_bilinear(tile: Pixels, rows: Pixels, columns: Pixels, scale: int, output: Pixels) -> None:
    """Write the `scale` × `scale` output pixels of each input pixel at `rows`, `columns`."""
    width, divisor = tile.shape[1], (2 * scale) ** 2
    offsets = np.arange(-1, 2)[:, None] * width + np.arange(-1, 2)
    windows = tile.reshape(-1, 3).take(offsets[..., None] + (rows * width + columns), 0)
    # One element per pixel scatters faster than three.
    output_pixels = output.view("V3").ravel()
    indices = (rows * width * scale + columns) * scale
    for y, row in enumerate(_iter_phases(windows.astype(np.uint16), scale)):
        for x, total in enumerate(_iter_phases(row, scale)):
            # Ties round to even. Rounding them up would bias a gradient.
            pixels = (total + (divisor // 2 - 1) + (total // divisor & 1)) // divisor
            output_pixels[y * width * scale + x :][indices] = pixels.astype("u1").view("V3")[:, 0]


def interpolate_smooth_regions(engine: Engine, scale: int, radius: int, tiles: Pixels) -> Pixels:
    """Upscale one uint8 RGB tile. The output within `radius` of its border is invalid."""
    tile = np.ascontiguousarray(tiles[0])
    is_smooth = _find_smooth_pixels(tile, radius)
    if is_smooth is None:
        return engine(tiles)
    height, width, _ = tile.shape
    top, bottom, left, right = find_bounds(~is_smooth)
    if (bottom - top, right - left) == is_smooth.shape:
        result = engine(tiles)
    else:
        result = np.zeros((1, height * scale, width * scale, 3), np.uint8)
        if bottom > top:
            bottom, right = bottom + 2 * radius, right + 2 * radius
            output = engine(tiles[:, top:bottom, left:right])
            result[:, top * scale : bottom * scale, left * scale : right * scale] = output
    rows, columns = np.divmod(np.flatnonzero(is_smooth), is_smooth.shape[1])
    _fill_bilinear(tile, rows + radius, columns + radius, scale, result)
    return result
