"""Images as uint8 or uint16 arrays of (height, width, channels): gray or RGB, then any alpha."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Pixels = NDArray[Any]


def get_max_value(pixels: Pixels) -> int:
    return int(np.iinfo(pixels.dtype).max)


def has_alpha(channels: int) -> bool:
    return channels in (2, 4)


def convert_to_8_bit(pixels: Pixels) -> Pixels:
    if pixels.dtype == np.uint8:
        return pixels
    return ((pixels.astype(np.uint32) + 128) // 257).astype(np.uint8)


def flatten_alpha(pixels: Pixels) -> Pixels:
    """Composite onto a white background, and drop the alpha channel."""
    if not has_alpha(pixels.shape[2]):
        return pixels
    max_value = get_max_value(pixels)
    darkness = (max_value - pixels[..., :-1]).astype(np.uint32) * pixels[..., -1:]
    result: Pixels = max_value - (darkness + max_value // 2) // max_value
    return result.astype(pixels.dtype)


def unpremultiply_alpha(pixels: Pixels) -> Pixels:
    max_value, alpha = get_max_value(pixels), pixels[..., -1:]
    color = (pixels[..., :-1].astype(np.uint32) * max_value + alpha // 2) // alpha.clip(min=1)
    return np.dstack([color.clip(max=max_value).astype(pixels.dtype), alpha])


def expand_limited_range(pixels: Pixels) -> Pixels:
    """Map video's range, 16 to 235 in 8 bits, to the full range. Alpha is unchanged."""
    max_value, color_channels = get_max_value(pixels), 3 if pixels.shape[2] >= 3 else 1
    color = (pixels[..., :color_channels] * np.float32(256 / (max_value + 1)) - 16) / 219
    result = pixels.copy()
    result[..., :color_channels] = (color.clip(0, 1) * max_value).round()
    return result


def convert_to_rgb(pixels: Pixels) -> Pixels:
    """Replicate gray into RGB, keeping any alpha."""
    channels = pixels.shape[-1]
    return pixels if channels >= 3 else pixels.take([0, 0, 0, 1][: channels + 2], axis=-1)


def pad_to_four_channels(rgb: Pixels) -> Pixels:
    """The fast int8 convolution kernels require a multiple of four channels."""
    padded = np.zeros((*rgb.shape[:-1], 4), rgb.dtype)
    for channel in range(3):  # several times faster than one copy of three-byte runs
        padded[..., channel] = rgb[..., channel]
    return padded
