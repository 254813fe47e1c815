"""Operations on masks, in NumPy, so that a photo does not wait for OpenCV to be imported."""

import numpy as np
from numpy.typing import NDArray

type Mask = NDArray[np.bool_]


def erode_mask(mask: Mask, radius: int, axes: tuple[int, ...] = (-2, -1)) -> Mask:
    """Return where `mask` is true within `radius` along `axes`. Outside it counts as true."""
    mask = mask.copy()
    for axis in axes:
        view, eroded_radius = mask.swapaxes(0, axis), 0
        while eroded_radius < radius:
            shift = min(eroded_radius + 1, radius - eroded_radius)
            view[shift:] &= view[:-shift]
            view[:-shift] &= view[shift:]
            eroded_radius += shift
    return mask


def find_bounds(mask: Mask) -> tuple[int, int, int, int]:
    """Return the top, bottom, left and right of the true pixels; all 0 if there are none."""
    rows, columns = mask.any(1).nonzero()[0], mask.any(0).nonzero()[0]
    if not len(rows):
        return 0, 0, 0, 0
    return int(rows[0]), int(rows[-1]) + 1, int(columns[0]), int(columns[-1]) + 1
