"""Converts between Pillow images and pixel arrays."""

import numpy as np
from PIL import Image

from dbdn_cli.images.pixels import Pixels


def get_pixel_mode(image: Image.Image) -> str:
    base = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    return f"{base}A" if image.has_transparency_data else base


def convert_from_pillow(image: Image.Image) -> Pixels:
    """Expand palettes and color keys to true color and alpha. 16-bit images stay 16-bit."""
    if image.mode.startswith("I;16"):
        return np.atleast_3d(np.asarray(image).astype(np.uint16))
    mode = get_pixel_mode(image)
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))


def convert_to_pillow(pixels: Pixels) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
