"""Structural similarity, with a Gaussian window."""

import math

import cv2
import numpy as np

from dbdn_cli.images.pixels import Pixels

SSIM_WINDOW = 11
_C1 = (0.01 * 255) ** 2
_C2 = (0.03 * 255) ** 2
_GAUSSIAN = cv2.getGaussianKernel(SSIM_WINDOW, 1.5)
_STRIP_HEIGHT = 64  # keeps the temporary arrays in the CPU cache


def _compute_window_means(values: Pixels) -> Pixels:
    radius = SSIM_WINDOW // 2
    return cv2.sepFilter2D(values, -1, _GAUSSIAN, _GAUSSIAN)[radius:-radius, radius:-radius]


def _compute_ssim_map(hr: Pixels, sr: Pixels) -> Pixels:
    # Sums and differences need four filters, not five. Centering keeps float32 accurate.
    center = 2 * np.float32(hr.mean())
    total, difference = hr + sr - center, hr - sr
    total_mean, difference_mean = _compute_window_means(total), _compute_window_means(difference)
    squared_bias = difference_mean**2
    total_variance = _compute_window_means(total**2) - total_mean**2 + 2 * _C2
    difference_variance = _compute_window_means(difference**2) - squared_bias
    luminance = (total_mean + center) ** 2 + 2 * _C1
    numerator: Pixels = (luminance - squared_bias) * (total_variance - difference_variance)
    denominator: Pixels = (luminance + squared_bias) * (total_variance + difference_variance)
    return numerator / denominator


def compute_ssim(hr: Pixels, sr: Pixels) -> float:
    """Return the mean SSIM of two float32 (H, W) planes in 0–255, over the complete windows."""
    row_count, column_count = (int(size) - SSIM_WINDOW + 1 for size in hr.shape)
    strip_sums = []
    for top in range(0, row_count, _STRIP_HEIGHT):
        strip = slice(top, top + _STRIP_HEIGHT + SSIM_WINDOW - 1)
        strip_sums.append(_compute_ssim_map(hr[strip], sr[strip]).sum())
    return math.fsum(strip_sums) / (row_count * column_count)
