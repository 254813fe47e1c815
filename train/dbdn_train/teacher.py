"""A frozen model whose outputs are the training targets."""

from pathlib import Path

import cv2
import torch
from torch import Tensor
from torch.nn import functional

from dbdn_cli.models.network_file import read_network_file
from dbdn_cli.models.torch_module import load_torch_module
from dbdn_cli.utils.errors import ModelError

# Below the frequencies that this Gaussian passes, in LR pixels, the target is the ground truth.
_LOW_PASS_SIGMA, _LOW_PASS_RADIUS = 2.5, 6


def _apply_low_pass(images: Tensor, scale: int) -> Tensor:
    kernel = cv2.getGaussianKernel(2 * _LOW_PASS_RADIUS + 1, _LOW_PASS_SIGMA)
    weight = images.new_tensor(kernel @ kernel.T).expand(3, 1, -1, -1)
    lr = functional.pad(functional.avg_pool2d(images, scale), [_LOW_PASS_RADIUS] * 4, "replicate")
    blurred = functional.conv2d(lr, weight, groups=3)
    result: Tensor = functional.interpolate(blurred, scale_factor=scale, mode="bilinear")
    return result


class Teacher:
    def __init__(self, path: Path, scale: int, device: torch.device) -> None:
        self.scale = scale
        file = read_network_file(path)
        self.network, native_scale, channel_count = load_torch_module(file, device)
        if channel_count != 3:
            raise ModelError(f"Teacher {path}: does not map RGB images to RGB images.")
        if native_scale < scale:
            raise ModelError(f"Teacher {path}: its scale is {native_scale}, less than {scale}.")

    @torch.no_grad()
    def compute_target(self, lr: Tensor, hr: Tensor, fractions: Tensor) -> Tensor:
        """Interpolate each image from `hr` to the teacher's output, by its entry in `fractions`.

        The output first gets the lowest frequencies of `hr`, which removes its color shifts.
        """
        sr = self.network(lr).clamp(0, 1)
        if sr.shape != hr.shape:
            sr = functional.interpolate(sr, hr.shape[2:], mode="bicubic", antialias=True)
        corrected = (sr + _apply_low_pass(hr - sr, self.scale)).clamp(0, 1)
        return hr.lerp(corrected, fractions.to(hr).view(-1, 1, 1, 1))
