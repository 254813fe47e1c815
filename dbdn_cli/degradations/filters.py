"""The image operations of the degradation stages. Images are uint8 (H, W, 1 or 3).

Every filter is centered, so that an LR image stays aligned with its HR image.
"""

import math

import cv2
import numpy as np
from PIL import Image

from dbdn_cli.degradations.degradation import ALIASING_KERNELS, Kernel
from dbdn_cli.images import resample
from dbdn_cli.images.pillow_conversion import convert_to_pillow
from dbdn_cli.images.pixels import Pixels, convert_to_rgb

_OPENCV_KERNELS = ALIASING_KERNELS | {"box": cv2.INTER_AREA}
_FREQUENCIES = np.fft.fftfreq(64, 0.5)  # 1 is the Nyquist frequency


def _convolve(image: Pixels, weights: Pixels) -> Pixels:
    return np.atleast_3d(cv2.filter2D(image, -1, (weights / weights.sum()).astype(np.float32)))


def blur_gaussian(image: Pixels, sigma: float) -> Pixels:
    return np.atleast_3d(cv2.GaussianBlur(image, (0, 0), sigma))


def blur_anisotropic(
    image: Pixels, sigma: float, aspect_ratio: float, angle: float, exponent: float
) -> Pixels:
    """Apply a generalized Gaussian. An `exponent` above 1 flattens it, like defocus or motion."""
    radius = math.ceil(2.5 * sigma)
    y, x = np.mgrid[-radius : radius + 1, -radius : radius + 1] / sigma
    major = x * math.cos(angle) + y * math.sin(angle)
    minor = (y * math.cos(angle) - x * math.sin(angle)) / aspect_ratio
    return _convolve(image, np.exp(-0.5 * (major**2 + minor**2) ** exponent))


def apply_sinc_filter(image: Pixels, cutoff: float, radius: int) -> Pixels:
    """Remove frequencies above `cutoff` times the Nyquist frequency, which makes edges ring."""
    passband = np.hypot(_FREQUENCIES[:, None], _FREQUENCIES) < cutoff
    offsets = np.arange(-radius, radius + 1)
    return _convolve(image, np.fft.ifft2(passband).real[np.ix_(offsets, offsets)])


def blend_images(first: Pixels, second: Pixels, weight: float) -> Pixels:
    """Interpolate from `first` (`weight` 0) to `second` (1), or extrapolate."""
    return np.atleast_3d(cv2.addWeighted(first, 1 - weight, second, weight, 0))


def resize_image(image: Pixels, height: int, width: int, kernel: Kernel) -> Pixels:
    """Resize by any factor. Downscaling by an integer gives the result of `Degradation`."""
    if image.shape[:2] == (height, width):
        return image
    factor = len(image) // height
    if kernel in resample.KERNELS and image.shape[:2] == (height * factor, width * factor):
        return resample.downscale(image, factor, kernel)
    if kernel in _OPENCV_KERNELS:
        resized = cv2.resize(image, (width, height), interpolation=_OPENCV_KERNELS[kernel])
        return np.atleast_3d(resized)
    resampling = Image.Resampling[kernel.upper()]
    return np.atleast_3d(np.array(convert_to_pillow(image).resize((width, height), resampling)))


def quantize_colors(image: Pixels, color_count: int, dither: bool) -> Pixels:
    rgb = Image.fromarray(convert_to_rgb(image))
    indexed = rgb.quantize(color_count, Image.Quantize.FASTOCTREE)
    if dither:  # Pillow dithers only to a given palette
        indexed = rgb.quantize(palette=indexed, dither=Image.Dither.FLOYDSTEINBERG)
    return np.atleast_3d(np.array(indexed.convert("RGB" if image.shape[2] == 3 else "L")))
