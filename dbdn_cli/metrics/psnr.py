"""Peak signal-to-noise ratio."""

import math

import cv2

from dbdn_cli.images.pixels import Pixels


def compute_psnr(hr: Pixels, sr: Pixels) -> float:
    mse = cv2.norm(hr, sr, cv2.NORM_L2SQR) / hr.size
    return 10 * math.log10(255**2 / mse) if mse else math.inf
