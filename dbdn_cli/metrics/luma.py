"""The luma channel that PSNR and SSIM are computed on."""

import cv2
import numpy as np

from dbdn_cli.images.pixels import Pixels

LUMA_WEIGHTS = np.array([65.481, 128.553, 24.966]) / 255


def extract_luma(image: Pixels, border: int) -> Pixels:
    """Return unrounded BT.601 luma, less `border` pixels per side. Gray values are unchanged."""
    values = image[border:-border, border:-border].astype(np.float32)
    if image.shape[2] == 1:
        return values[..., 0]
    return cv2.transform(values, np.append(LUMA_WEIGHTS, 16)[None])
