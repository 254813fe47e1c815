"""Crops a raster, and resizes it with Pillow's filters, strip by strip."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from dbdn_cli.images.geometry import Box
from dbdn_cli.images.pixels import Pixels, get_max_value, has_alpha
from dbdn_cli.images.raster import PaddingMode, Raster
from dbdn_cli.utils.workers import WorkerPool

_KERNEL_RADIUS = 3
_MAX_STRIP_PIXEL_COUNT = 1_000_000
_MAX_WINDOW_PIXEL_COUNT = 4_000_000
_MIN_STRIP_HEIGHT = 32
# The weight of a transparent pixel's color, which matters only where no visible pixel is near.
_MIN_COLOR_WEIGHT = 1e-4


def crop_raster(source: Raster, left: int, top: int, right: int, bottom: int) -> Raster:
    def iter_strips() -> Iterator[Pixels]:
        # Reads every strip, since a decoder checks the file at its end.
        start = 0
        for strip in source.strips:
            if len(rows := strip[max(top - start, 0) : max(bottom - start, 0), left:right]):
                yield rows
            start += len(strip)

    return replace(source, width=right - left, height=bottom - top, strips=iter_strips())


def compute_nearest_indices(box: Box, size: tuple[int, int]) -> tuple[Pixels, Pixels]:
    """Return the input column and row under the center of each output column and row."""
    columns, rows = (
        (start + (2 * np.arange(count) + 1) * length / (2 * count)).astype(np.intp)
        for start, length, count in zip(box[:2], box.size, size, strict=True)
    )
    return columns, rows


def resize_nearest(source: Raster, size: tuple[int, int], box: Box | None = None) -> Raster:
    columns, rows = compute_nearest_indices(box or Box(0, 0, source.width, source.height), size)
    row_count = max(1, _MAX_STRIP_PIXEL_COUNT // size[0])
    strip_rows = np.split(rows, range(row_count, len(rows), row_count))
    windows = source.iter_windows([(part[0], part[-1] + 1) for part in strip_rows], 0, "symmetric")
    strips = (
        window.take(columns, 1).take(part - part[0], 0)
        for window, part in zip(windows, strip_rows, strict=True)
    )
    return replace(source, width=size[0], height=size[1], strips=strips)


def _resize_window(
    window: Pixels, box: Box, size: tuple[int, int], is_upscale: bool, kernel_name: str
) -> Pixels:
    """Resize the region `box` of `window` to `size` (width, height)."""
    from PIL import Image

    color_kernel = Image.Resampling[kernel_name.upper()]

    def resize_image(image: Image.Image, kernel: Image.Resampling) -> Pixels:
        if not is_upscale:
            return np.asarray(image.resize(size, kernel, box))
        # Width first, as for a whole image. Pillow starts with the height of a short strip,
        # and clips between the axes.
        left, top, right, bottom = box
        image = image.resize((size[0], image.height), kernel, (left, 0, right, image.height))
        return np.asarray(image.resize(size, kernel, (0, top, size[0], bottom)))

    def resize_plane(plane: Pixels, kernel: Image.Resampling = color_kernel) -> Pixels:
        if plane.dtype != np.uint16:
            return resize_image(Image.fromarray(plane), kernel)
        # Pillow clips 16-bit planes correctly only as floats.
        values = resize_image(Image.fromarray(plane.astype(np.float32)), kernel)
        return values.round().clip(0, 65535).astype(np.uint16)

    def resize_alpha(alpha: Pixels) -> Pixels:
        # Ringing in alpha would show as a halo around opaque regions.
        if not is_upscale:
            return resize_plane(alpha, Image.Resampling.HAMMING)
        import cv2

        neighborhood = np.ones((3, 3), np.uint8)
        minimum = resize_plane(cv2.erode(alpha, neighborhood), Image.Resampling.BILINEAR)
        maximum = resize_plane(cv2.dilate(alpha, neighborhood), Image.Resampling.BILINEAR)
        return resize_plane(alpha).clip(minimum, maximum)

    channels = window.shape[2]
    if window.dtype == np.float32:
        return np.stack([resize_plane(window[..., channel]) for channel in range(channels)], -1)
    if window.dtype == np.uint8 and channels >= 3:
        # Interleaved RGB is faster than three planes. As RGBA, Pillow would premultiply it.
        rgb = Image.fromarray(window).convert("RGB") if channels == 4 else Image.fromarray(window)
        color = resize_image(rgb, color_kernel)
        if channels == 3:
            return color
        planes = [color[..., channel] for channel in range(3)]
    else:
        color_count = 3 if channels >= 3 else 1
        planes = [resize_plane(window[..., channel]) for channel in range(color_count)]
    if has_alpha(channels):
        planes.append(resize_alpha(window[..., -1]))
    return np.stack(planes, axis=-1)


def resize_raster(
    source: Raster,
    size: tuple[int, int],
    padding_mode: PaddingMode | None,
    workers: WorkerPool,
    box: Box | None = None,
    kernel_name: str = "lanczos",
) -> Raster:
    """Resize `box` to `size` (width, height). Transparent pixels must have had their colors bled.

    With `padding_mode` None, the kernel is truncated at the border, as in `Image.resize`.
    """
    width, height = size
    if not box and size == (source.width, source.height):
        return source
    region = box or Box(0, 0, source.width, source.height)
    if np.allclose(region, aligned := Box(0, 0, *size).translate(*map(round, region[:2])), 0, 1e-6):
        return crop_raster(source, *map(int, aligned))
    ratio, column_ratio = region.size[1] / height, region.size[0] / width
    is_upscale = min(ratio, column_ratio) < 1
    radius = math.ceil(_KERNEL_RADIUS * max(ratio, column_ratio, 1)) + 1
    padding = radius if padding_mode else 0
    row_count = _MAX_STRIP_PIXEL_COUNT // width
    # Pillow downscales a taller strip height first, so splitting it would change its pixels.
    if row_count <= 2 * width:
        row_count = min(row_count, int(_MAX_WINDOW_PIXEL_COUNT / (source.width * ratio)))
    row_count = max(row_count, _MIN_STRIP_HEIGHT)
    row_ranges = [range(top, min(top + row_count, height)) for top in range(0, height, row_count)]
    spans = [
        (
            max(int(region.top + rows.start * ratio) - radius, -padding),
            min(int(region.top + rows.stop * ratio) + radius, source.height + padding),
        )
        for rows in row_ranges
    ]

    def resize_strip(task: tuple[Pixels, tuple[int, int], range]) -> Pixels:
        window, (window_top, _), rows = task
        if not window.any():  # usual for the hidden colors of an image with alpha
            return np.zeros((len(rows), width, source.channels), source.dtype)
        top = region.top + rows.start * ratio - window_top
        strip_box = Box(padding + region.left, top, padding + region.right, top + len(rows) * ratio)
        return _resize_window(window, strip_box, (width, len(rows)), is_upscale, kernel_name)

    windows = source.iter_windows(spans, padding, padding_mode or "symmetric")
    tasks = zip(windows, spans, row_ranges, strict=True)
    return replace(source, width=width, height=height, strips=workers.map(resize_strip, tasks))


def resize_premultiplied(source: Raster, resize: Callable[[Raster], Raster]) -> Raster:
    """Weight colors by alpha. Bleeding does not reach as far as the kernel of a downscale."""

    def premultiply_strip(strip: Pixels) -> Pixels:
        values = strip.astype(np.float32)
        values[..., -1] += _MIN_COLOR_WEIGHT * get_max_value(strip)
        values[..., :-1] *= values[..., -1:]
        return values

    def unpremultiply_strip(values: Pixels) -> Pixels:
        max_value, weight = np.iinfo(source.dtype).max, values[..., -1:]
        color = values[..., :-1] / np.where(weight == 0, 1, weight)
        strip = np.dstack([color, weight - _MIN_COLOR_WEIGHT * max_value])
        return strip.round().clip(0, max_value).astype(source.dtype)

    return resize(source.map(premultiply_strip)).map(unpremultiply_strip)
