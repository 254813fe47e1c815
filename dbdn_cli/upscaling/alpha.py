"""Keeps colors correct where alpha varies.

Visible pixels are upscaled from a copy without the hidden colors, those under alpha 0, which
would cause halos. Hidden colors are upscaled separately, because alpha can be a mask.
"""

from collections.abc import Callable
from dataclasses import replace

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dbdn_cli.images.geometry import Box
from dbdn_cli.images.pixels import Pixels, get_max_value
from dbdn_cli.images.raster import PaddingMode, Raster
from dbdn_cli.upscaling.blending import tee_raster
from dbdn_cli.upscaling.interpolation import compute_nearest_indices
from dbdn_cli.upscaling.tiling import Tiler
from dbdn_cli.utils.workers import WorkerPool

_BLEED_RADII = (1, 3, 8)
# A pixel is faint if another within this radius is this many times as opaque.
_FAINT_RADIUS, _FAINT_RATIO = 3, 32
# Distances from hidden detail, within which the network's output is used, and its input is kept.
_DETAIL_RADIUS, _CONTEXT_RADIUS = 4, 16
_STRIP_PIXEL_COUNT = 500_000
# The regression takes about 1 KB for each pixel.
_EDGE_CHUNK_SIZE = 20_000


def _dilate_plane(plane: Pixels, radius: int) -> Pixels:
    return cv2.dilate(plane, np.ones((2 * radius + 1,) * 2, np.uint8))


def _find_faint_pixels(alpha: Pixels) -> Pixels:
    mask: Pixels = (alpha > 0) & (alpha <= _dilate_plane(alpha, _FAINT_RADIUS) // _FAINT_RATIO)
    return mask


def _bleed_colors(tiles: Pixels) -> Pixels:
    """Replace the color of transparent and faint pixels with nearby visible color."""
    result = tiles.copy()
    for tile in result:
        color, alpha = tile[..., :-1], tile[..., -1:]
        unfilled, is_faint = alpha[..., 0] == 0, _find_faint_pixels(alpha[..., 0])
        color[unfilled] = 0
        if unfilled.all() or not (unfilled.any() or is_faint.any()):
            continue
        premultiplied = np.dstack([color * alpha.astype(np.float32), alpha])
        for radius in _BLEED_RADII:
            sums = cv2.boxFilter(premultiplied, -1, (2 * radius + 1,) * 2, normalize=False)
            if radius == _FAINT_RADIUS:
                unfilled |= is_faint
            fillable = unfilled & (sums[..., -1] > 0)
            fillable_sums = sums[fillable]
            color[fillable] = (fillable_sums[:, :-1] / fillable_sums[:, -1:]).round()
            unfilled &= ~fillable
    return result


def _find_hidden_detail(pixels: Pixels, radius: int) -> Pixels:
    """Return a mask of the pixels within `radius` of adjacent hidden pixels that differ."""
    is_hidden = pixels[..., -1] == 0
    mask = np.zeros_like(is_hidden)
    if not is_hidden.any():
        return mask
    packed = np.ascontiguousarray(pixels).view(f"u{pixels[0, 0].nbytes}")[..., 0]
    mask[1:] = is_hidden[1:] & is_hidden[:-1] & (packed[1:] != packed[:-1])
    mask[:, 1:] |= is_hidden[:, 1:] & is_hidden[:, :-1] & (packed[:, 1:] != packed[:, :-1])
    return _dilate_plane(mask.view(np.uint8), radius).view(bool)


def _isolate_hidden_detail(tiles: Pixels) -> Pixels:
    """Zero everything else, so that opaque images and flat backgrounds cost no network pass."""
    result = np.zeros_like(tiles)
    for tile, result_tile in zip(tiles, result, strict=True):
        mask = _find_hidden_detail(tile, _CONTEXT_RADIUS)
        result_tile[mask] = tile[mask]
    return result


def _predict_edge_colors(neighborhoods: Pixels, sr: Pixels) -> Pixels:
    """Return the corrected colors of the pixels `sr` (N, C), from their inputs (N, C, 3, 3)."""
    samples = neighborhoods.reshape(*sr.shape, 9).astype(np.float32)
    colors, alphas = samples[:, :-1], samples[:, -1:]
    deviations = alphas - alphas.mean(2, keepdims=True)
    slope_weights = deviations / (deviations**2).sum(2, keepdims=True)

    low, high = alphas.min(2), alphas.max(2)
    color, alpha = sr[:, :-1], sr[:, -1:].clip(low, high)
    premultiplied = colors * alphas
    slope = (premultiplied * slope_weights).sum(2)
    predicted = (premultiplied.mean(2) + slope * (alpha - alphas.mean(2))) / alpha
    # The error of unweighted mixing. Limiting the change to it preserves texture.
    error = np.abs((colors * slope_weights).sum(2)) * (alpha - low) * (high - alpha) / alpha
    corrected: Pixels = predicted.clip(color - 2 * error, color + 2 * error)
    return corrected.round().clip(0, get_max_value(sr))


def _correct_edge_colors(lr: Pixels, sr: Pixels, rows: Pixels, columns: Pixels) -> None:
    """Weight colors by alpha at edges. `sr[y, x]` lies in `lr[rows[y], columns[x]]`.

    Unweighted, the color of a faint shadow darkens the edge of an opaque shape. Where two layers
    meet, premultiplied color is linear in alpha, so a 3×3 regression predicts it.
    """
    kernel = np.ones((3, 3), np.uint8)
    minimum, maximum = cv2.erode(lr[..., -1], kernel), cv2.dilate(lr[..., -1], kernel)
    # The neighborhoods that contain alpha 0 are left to bleeding.
    is_edge = (minimum > 0) & (minimum < maximum - maximum // 8)
    if not is_edge.any():
        return
    neighborhoods = sliding_window_view(lr, (3, 3), (0, 1))
    coordinates = np.argwhere(is_edge[rows][:, columns])
    for start in range(0, len(coordinates), _EDGE_CHUNK_SIZE):
        y, x = coordinates[start : start + _EDGE_CHUNK_SIZE].T
        sr[y, x, :-1] = _predict_edge_colors(neighborhoods[rows[y] - 1, columns[x] - 1], sr[y, x])


def _restore_hidden_colors(
    lr: Pixels, sr: Pixels, rows: Pixels, columns: Pixels, detail: Pixels
) -> None:
    """Undo the bleeding in `sr`, with `detail` where hidden colors vary, and `lr` elsewhere."""
    # The maximum alpha at which an output pixel still shows only the bled input pixel.
    max_alpha = lr[..., -1] * _find_faint_pixels(lr[..., -1])
    alpha = np.ascontiguousarray(sr[..., -1])
    if alpha.min() > max_alpha.max():
        return
    is_bled = alpha <= max_alpha.take(columns, 1).take(rows, 0)
    restored = lr.take(columns, 1).take(rows, 0)
    if (has_detail := _find_hidden_detail(lr, _DETAIL_RADIUS)).any():
        uses_detail = has_detail[rows][:, columns] & (alpha == 0)
        np.copyto(restored[..., :-1], detail, where=uses_detail[..., None])
    restored[..., -1] = alpha
    cv2.copyTo(restored, is_bled.view(np.uint8), sr)


def upscale_with_alpha(
    source: Raster,
    upscale: Callable[[Raster], Raster],
    upscale_sparse: Callable[[Raster], Raster],
    padding_mode: PaddingMode,
    workers: WorkerPool,
    box: Box | None = None,
) -> Raster:
    """`upscale` processes each channel, and crops to `box`.

    `upscale_sparse` also does, but skips all-zero tiles.
    """
    source, visible = tee_raster(source)
    source, hidden = tee_raster(source)
    visible = Tiler(_bleed_colors, 1, max(_BLEED_RADII), 512, padding_mode)(visible, workers)
    isolate = Tiler(_isolate_hidden_detail, 1, _CONTEXT_RADIUS + 1, 512, padding_mode)
    hidden = isolate(hidden, workers).map(lambda strip: strip[..., :-1])
    output, detail = upscale(visible), upscale_sparse(hidden)

    padding, row_count = _DETAIL_RADIUS + 1, max(1, _STRIP_PIXEL_COUNT // output.width)
    region = box or Box(0, 0, source.width, source.height)
    columns, all_rows = compute_nearest_indices(region, (output.width, output.height))
    columns += padding
    strip_rows = np.split(all_rows, range(row_count, output.height, row_count))
    spans = [(rows[0] - padding, rows[-1] + 1 + padding) for rows in strip_rows]

    def merge_strips(task: tuple[Pixels, Pixels, Pixels, Pixels]) -> Pixels:
        sr, detail_strip, lr, rows = task
        sr, rows = np.require(sr, requirements=["C", "W"]), rows - rows[0] + padding
        if (output.width, output.height) != region.size:
            _correct_edge_colors(lr, sr, rows, columns)
        _restore_hidden_colors(lr, sr, rows, columns, detail_strip)
        return sr

    tasks = zip(
        output.split_strips(row_count),
        detail.split_strips(row_count),
        source.iter_windows(spans, padding, padding_mode),
        strip_rows,
        strict=True,
    )
    return replace(output, strips=workers.map(merge_strips, tasks))
