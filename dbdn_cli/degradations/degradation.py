"""A degradation with fixed parameters. Stored recipes depend on its exact results."""

from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np

from dbdn_cli.images import resample
from dbdn_cli.images.pixels import Pixels

Kernel = Literal["bicubic", "lanczos", "box", "bilinear", "aliased", "aliased-linear", "nearest"]
Codec = Literal["jpeg", "jpeg444", "webp"]

ALIASING_KERNELS = {
    "aliased": cv2.INTER_CUBIC,
    "aliased-linear": cv2.INTER_LINEAR,
    "nearest": cv2.INTER_NEAREST_EXACT,
}


def compress_image(image: Pixels, codec: Codec, quality: int) -> Pixels:
    """Encode and decode a uint8 image of (H, W, 1 or 3)."""
    if codec == "webp":
        extension, options = ".webp", [cv2.IMWRITE_WEBP_QUALITY, quality]
    else:
        extension, options = ".jpg", [cv2.IMWRITE_JPEG_QUALITY, quality]
    if codec == "jpeg444":
        options += [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
    encoded = cv2.imencode(extension, image[..., ::-1], options)[1]
    mode = cv2.IMREAD_COLOR_RGB if image.shape[2] == 3 else cv2.IMREAD_GRAYSCALE
    decoded = cv2.imdecode(encoded, mode)
    assert decoded is not None
    return np.atleast_3d(decoded)


@dataclass(frozen=True)
class Degradation:
    """Downscaling, then Gaussian noise (σ is `noise`, of 255), then lossy compression."""

    kernel: Kernel = "bicubic"
    noise: float = 0
    gray_noise: bool = False
    codec: Codec | None = None
    quality: int = 75

    def __call__(self, hr: Pixels, scale: int, rng: np.random.Generator) -> Pixels:
        if self.kernel in ALIASING_KERNELS:
            size = (hr.shape[1] // scale, hr.shape[0] // scale)
            lr = cv2.resize(hr, size, interpolation=ALIASING_KERNELS[self.kernel])
        else:
            lr = resample.downscale(hr, scale, self.kernel)
        lr = np.atleast_3d(lr)
        if self.noise:
            shape = (*lr.shape[:2], 1) if self.gray_noise else lr.shape
            noisy = lr + rng.normal(0, self.noise, shape)
            lr = noisy.round().clip(0, 255).astype(np.uint8)
        return compress_image(lr, self.codec, self.quality) if self.codec else lr
