"""Resizing by integer factors as MATLAB's imresize does it.

Kernels widen when downscaling, and borders are symmetric. The height is resized first, and each
pass rounds to 8 bits: that reproduces the standard inputs of Set5 and Set14 bit for bit.
"""

from collections.abc import Callable
from functools import cache

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from dbdn_cli.images.pixels import Pixels

type Floats = NDArray[np.float64]


def _evaluate_cubic(x: Floats) -> Floats:
    return np.where(x <= 1, (1.5 * x - 2.5) * x**2 + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2)


# Each kernel as a function of distance, with its radius.
KERNELS: dict[str, tuple[Callable[[Floats], Floats], float]] = {
    "bicubic": (_evaluate_cubic, 2),
    "lanczos": (lambda x: np.sinc(x) * np.sinc(x / 3), 3),
    "bilinear": (lambda x: 1 - x, 1),
    "box": (np.ones_like, 0.5),
}


@cache
def _compute_filter_weights(kernel: str, stride: int, phases: int) -> tuple[Floats, int]:
    """The weights that map each `stride` inputs to `phases` outputs, and the padding they need."""
    function, radius = KERNELS[kernel]
    padding = int(radius * stride) if phases > 1 else int(np.ceil((radius - 0.5) * stride))
    centers = (np.arange(phases)[:, None] + 0.5) * stride / phases - 0.5
    distance = np.abs(np.arange(-padding, stride + padding) - centers) / stride
    weights = np.where(distance < radius, function(distance), 0)
    return weights / weights.sum(1, keepdims=True), padding


def _resize(image: Pixels, kernel: str, stride: int, phases: int) -> Pixels:
    weights, padding = _compute_filter_weights(kernel, stride, phases)
    result: Pixels = cv2.copyMakeBorder(
        image, padding, padding, padding, padding, cv2.BORDER_REFLECT
    )
    for _ in range(2):
        rows = result.reshape(len(result), -1).astype(np.float64)
        windows = sliding_window_view(rows, weights.shape[1], axis=0)[::stride].swapaxes(1, 2)
        values = (weights @ windows).reshape(-1, *result.shape[1:])
        values += 0.5
        result = cv2.transpose(values.clip(0, 255, out=values).astype(np.uint8))
    return result.reshape(*result.shape[:2], *image.shape[2:])


def downscale(image: Pixels, scale: int, kernel: str = "bicubic") -> Pixels:
    """Downscale an 8-bit image whose width and height are multiples of `scale`."""
    return _resize(image, kernel, scale, 1)


def upscale(image: Pixels, scale: int, kernel: str = "bicubic") -> Pixels:
    return _resize(image, kernel, 1, scale)


def crop_to_multiple(image: Pixels, scale: int) -> Pixels:
    height, width = image.shape[:2]
    return image[: height - height % scale, : width - width % scale]
