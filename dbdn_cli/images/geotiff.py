"""GeoTIFF's tags, which map pixel positions to positions on Earth."""

from typing import Any

import numpy as np

from dbdn_cli.images.geometry import Transform

type Tags = dict[int, dict[str, Any]]  # each with the `datatype` and `data` of tifftools
_PIXEL_SCALE, _TIE_POINTS, _MATRIX, _KEY_DIRECTORY = 33550, 33922, 34264, 34735
# Also the values of the keys, and GDAL's metadata and no-data value.
TAGS = {_PIXEL_SCALE, _TIE_POINTS, _MATRIX, _KEY_DIRECTORY, 34736, 34737, 42112, 42113}
_DOUBLE = 12
_PIXEL_IS_POINT = (1025, 0, 1, 2)  # the key GTRasterType, with its value inline


def scale_georeferencing(tags: Tags, transform: Transform) -> Tags:
    """Keep each point's position on Earth. Raises ValueError if a tag is corrupt."""

    def get_rows(tag: int, column_count: int) -> np.ndarray[Any, Any]:
        return np.array(list(tags.get(tag, {}).get("data", [])), float).reshape(-1, column_count)

    scale = np.divide(transform.output_size, transform.region.size)
    # With PixelIsPoint, position 0 is the center of the first pixel instead of its corner.
    is_point = (get_rows(_KEY_DIRECTORY, 4) == _PIXEL_IS_POINT).all(axis=1).any()
    offset = (scale - 1) / 2 if is_point else np.zeros(2)
    offset -= scale * transform.region[:2]
    pixel_scale, tie_points = get_rows(_PIXEL_SCALE, 3), get_rows(_TIE_POINTS, 6)
    matrix = get_rows(_MATRIX, 4)
    pixel_scale[:, :2] /= scale
    tie_points[:, :2] = tie_points[:, :2] * scale + offset
    matrix[:, :2] /= scale
    matrix[:, 3] -= matrix[:, :2] @ offset
    arrays = {_PIXEL_SCALE: pixel_scale, _TIE_POINTS: tie_points, _MATRIX: matrix}
    return tags | {
        tag: {"datatype": _DOUBLE, "data": array.ravel().tolist()}
        for tag, array in arrays.items()
        if array.size
    }
