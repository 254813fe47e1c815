"""Finds the most detailed region of an image."""

import cv2
import numpy as np

from dbdn_cli.images.pixels import Pixels


def _sum_detail(pixels: Pixels, starts: range) -> Pixels:
    detail = np.abs(cv2.Laplacian(pixels[..., 0 if pixels.shape[2] < 3 else 1], cv2.CV_16S))
    return np.add.reduceat(detail.sum(0), starts)


def find_detailed_region(pixels: Pixels, size: int) -> tuple[int, int]:
    """The top and left of the `size`×`size` region with the largest Laplacian magnitude."""
    height, width = pixels.shape[:2]
    cell_size = max(1, size // 4)
    starts = range(0, width, cell_size)
    cells = np.array(
        [_sum_detail(pixels[top : top + cell_size], starts) for top in range(0, height, cell_size)]
    )
    region_sums = cv2.boxFilter(
        cells.astype(float), -1, (4, 4), anchor=(0, 0), borderType=cv2.BORDER_CONSTANT
    )
    row, column = divmod(int(region_sums.argmax()), region_sums.shape[1])
    top, left = min(row * cell_size, height - size), min(column * cell_size, width - size)
    return max(0, top), max(0, left)
