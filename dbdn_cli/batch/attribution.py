"""Finds the input that an output without a record was made from."""

import os
from contextlib import suppress
from pathlib import Path

import numpy as np

from dbdn_cli.images.pixels import Pixels, convert_to_8_bit, flatten_alpha
from dbdn_cli.images.raster import Raster
from dbdn_cli.images.read import open_image
from dbdn_cli.upscaling.sizing import OutputSize
from dbdn_cli.utils.errors import DbdnError

# A thumbnail pixel averages at least 4×4 input pixels, which hides what the model changed.
_MIN_REDUCTION, _MAX_THUMBNAIL_SIDE = 4, 32
_MAX_MEAN_DIFFERENCE = 8  # of 255


def _create_thumbnail(raster: Raster, width: int, height: int) -> Pixels:
    from PIL import Image

    def resize_pixels(pixels: Pixels, row_count: int) -> Pixels:
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        return np.asarray(image.resize((width, row_count), Image.Resampling.BOX).convert("RGB"))

    strips = raster.map(flatten_alpha).map(convert_to_8_bit).strips
    return resize_pixels(np.concatenate([resize_pixels(s, len(s)) for s in strips]), height)


def _matches_output(input_path: Path, output_path: Path, output_size: OutputSize) -> bool:
    with suppress(DbdnError):
        rasters = [open_image(path).frames[0].raster for path in (input_path, output_path)]
        size, actual = ((raster.width, raster.height) for raster in rasters)
        if actual == output_size.plan_resize(*size).output_size:
            sides = [min(max(side // _MIN_REDUCTION, 1), _MAX_THUMBNAIL_SIDE) for side in size]
            first, second = (_create_thumbnail(raster, *sides) for raster in rasters)
            return bool(np.abs(first.astype(int) - second).mean() <= _MAX_MEAN_DIFFERENCE)
    return False


def _get_change_time(path: Path) -> int:
    """A file that was copied or moved into place can keep its mtime, but not its ctime."""
    return max(max(s.st_mtime_ns, s.st_ctime_ns) for s in (path.stat(), path.lstat()))


def find_source_input(
    output_path: Path, input_paths: list[Path], output_size: OutputSize
) -> Path | None:
    """Return the only input whose size and thumbnail match, or the only such input that is older.

    Timestamps come last, since copying a directory changes their order.
    """
    if not os.path.isfile(output_path):
        return None
    paths = [path for path in input_paths if _matches_output(path, output_path, output_size)]
    if len(paths) > 1:
        paths = [path for path in paths if _get_change_time(path) <= output_path.stat().st_mtime_ns]
    return paths[0] if len(paths) == 1 else None
