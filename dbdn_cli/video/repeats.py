"""Reuses the network's output for frames that repeat an earlier one.

After lossy compression, a repeated frame is rarely identical. Its small difference is interpolated
and added, so that a faint real change is not lost.
"""

from collections.abc import Callable
from threading import Lock

import cv2
import numpy as np

from dbdn_cli.images.geometry import Box
from dbdn_cli.images.pixels import Pixels, get_max_value

# The differences that count as compression noise, as fractions of the maximum value.
_MAX_DIFFERENCE, _MAX_MEAN_DIFFERENCE = 24 / 255, 0.4 / 255


class ReferenceFrame:
    """A frame that goes through `upscale`, once, in the first thread that needs it."""

    def __init__(self, pixels: Pixels, upscale: Callable[[Pixels], Pixels], region: Box) -> None:
        self._pixels, self._upscale, self._region = pixels, upscale, region
        self._lock = Lock()
        self._output: Pixels | None = None

    def is_repeated_by(self, pixels: Pixels) -> bool:
        difference, max_value = cv2.absdiff(pixels, self._pixels), get_max_value(pixels)
        return bool(
            difference.max() <= _MAX_DIFFERENCE * max_value
            and difference.mean() <= _MAX_MEAN_DIFFERENCE * max_value
        )

    def upscale_repeat(self, pixels: Pixels) -> Pixels:
        """`pixels` are this frame's own, or those of a frame that repeats it."""
        with self._lock:
            if self._output is None:
                self._output = self._upscale(self._pixels)
        if pixels is self._pixels:
            return self._output
        left, top, right, bottom = map(round, self._region)
        residual: Pixels = np.subtract(pixels, self._pixels, dtype=np.int32).astype(np.int16)
        residual = residual[top : max(bottom, top + 1), left : max(right, left + 1)]
        residual = cv2.resize(residual, self._output.shape[1::-1], interpolation=cv2.INTER_CUBIC)
        depth = cv2.CV_8U if pixels.itemsize == 1 else cv2.CV_16U
        return cv2.add(self._output, residual, dtype=depth)  # saturates
