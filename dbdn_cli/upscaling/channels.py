"""Adapts tiles (N, H, W, C) to a network: their channels, and their size."""

import numpy as np

from dbdn_cli.engines.engine import Engine
from dbdn_cli.images.morphology import erode_mask, find_bounds
from dbdn_cli.images.pixels import Pixels, convert_to_rgb, has_alpha
from dbdn_cli.models.descriptor import SizeRequirements


def _find_gray_pixels(tiles: Pixels) -> Pixels:
    mask: Pixels = (tiles[..., 0] == tiles[..., 1]) & (tiles[..., 1] == tiles[..., 2])
    return mask


def _compute_luma(rgb: Pixels) -> Pixels:
    """BT.601 in fixed point. Importing OpenCV in a worker could exceed a memory limit."""
    total: Pixels = rgb[..., 0] * np.uint32(9798) + (1 << 14)
    total += rgb[..., 1] * np.uint32(19235)
    total += rgb[..., 2] * np.uint32(3735)
    return (total >> 15).astype(rgb.dtype)


def _upscale_rgb(engine: Engine, scale: int, receptive_radius: int, tiles: Pixels) -> Pixels:
    """An output pixel whose receptive field is gray is made gray, whichever tile contains it."""
    result = engine(tiles)
    # Every receptive field contains one of these rows, so most tiles of a photo stop here.
    mask = _find_gray_pixels(tiles[:, :: receptive_radius + 1])
    if not erode_mask(mask, receptive_radius, axes=(2,)).any():
        return result
    mask = erode_mask(_find_gray_pixels(tiles), receptive_radius)
    result = np.ascontiguousarray(result)
    for sr, lr_mask in zip(result, mask, strict=True):
        top, bottom, left, right = find_bounds(lr_mask)
        region = sr[top * scale : bottom * scale, left * scale : right * scale]
        sr_mask = lr_mask[top:bottom, left:right].repeat(scale, 1).repeat(scale, 0)
        sr_mask &= ~_find_gray_pixels(region)
        if sr_mask.any():
            luma = _compute_luma(region)
            for channel in range(3):
                region[..., channel] = np.where(sr_mask, luma, region[..., channel])
    return result


def _upscale_gray(engine: Engine, tiles: Pixels) -> Pixels:
    return _compute_luma(engine(convert_to_rgb(tiles)))[..., None]


def _upscale_alpha(engine: Engine, scale: int, alpha: Pixels) -> Pixels:
    import cv2

    count, height, width, _ = alpha.shape
    if alpha.min() == alpha.max():
        return np.full((count, height * scale, width * scale, 1), alpha.flat[0])
    result, kernel = _upscale_gray(engine, alpha), np.ones((3, 3), np.uint8)
    # Clamping to each neighborhood's range keeps opaque and transparent regions exact.
    for lr, sr in zip(alpha, result[..., 0], strict=True):
        minimum = cv2.erode(lr, kernel).repeat(scale, 1).repeat(scale, 0)
        maximum = cv2.dilate(lr, kernel).repeat(scale, 1).repeat(scale, 0)
        sr.clip(minimum, maximum, out=sr)
    return result


def upscale_channels(engine: Engine, scale: int, receptive_radius: int, tiles: Pixels) -> Pixels:
    channels = tiles.shape[3]
    if channels >= 3:
        color = _upscale_rgb(engine, scale, receptive_radius, tiles[..., :3])
    else:
        color = _upscale_gray(engine, tiles[..., :1])
    if not has_alpha(channels):
        return color
    result = np.empty((*color.shape[:3], channels), tiles.dtype)
    for channel in range(channels - 1):  # several times faster than concatenating
        result[..., channel] = color[..., channel]
    result[..., -1:] = _upscale_alpha(engine, scale, tiles[..., -1:])
    return result


def run_per_plane(engine: Engine, tiles: Pixels) -> Pixels:
    """Run a gray network on each plane of RGB `tiles`; only once if they are equal."""
    if _find_gray_pixels(tiles).all():
        return convert_to_rgb(engine(tiles[..., :1]))
    return np.concatenate([engine(plane) for plane in np.split(tiles, 3, axis=3)], axis=3)


def run_padded(engine: Engine, scale: int, requirements: SizeRequirements, tiles: Pixels) -> Pixels:
    """Pad the bottom and right of `tiles` to `requirements`: one reflection, then the edge."""
    height, width = tiles.shape[1:3]
    padded_height, padded_width = requirements.compute_padded_size(height, width)
    for axis, size, padded_size in ((1, height, padded_height), (2, width, padded_width)):
        if padded_size > size:
            indices = size - 1 - abs(np.arange(padded_size) - (size - 1))
            tiles = tiles.take(indices, axis, mode="clip")
    return engine(tiles)[:, : height * scale, : width * scale]


def skip_zero_tiles(upscale: Engine, scale: int, tiles: Pixels) -> Pixels:
    if tiles.any():
        return upscale(tiles)
    count, height, width, channels = tiles.shape
    return np.zeros((count, height * scale, width * scale, channels), tiles.dtype)


def run_self_ensemble(engine: Engine, tiles: Pixels) -> Pixels:
    """Return the mean output over the eight flips and 90° rotations."""
    total: Pixels = np.zeros((), np.float32)
    for flip in (1, -1):
        for rotation_count in range(4):
            result = engine(np.rot90(tiles[:, ::flip], rotation_count, (1, 2)))
            total = total + np.rot90(result, -rotation_count, (1, 2))[:, ::flip]
    return (total / 8).round().astype(tiles.dtype, order="C")
