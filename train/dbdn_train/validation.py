"""Scores a network on held-out images."""

import math
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dbdn_cli.images import resample
from dbdn_cli.images.pixels import Pixels, pad_to_four_channels
from dbdn_cli.metrics.luma import extract_luma
from dbdn_cli.metrics.psnr import compute_psnr
from dbdn_cli.models.dbdn.network import DBDN
from dbdn_cli.models.dbdn.quantized_network import QuantizedTail
from dbdn_train.config import TrainingConfig
from dbdn_train.degradation import sample_degradation
from dbdn_train.image_cache import CachedImage, Images
from dbdn_train.loss_terms import compute_chroma_mse
from dbdn_train.losses import Loss
from dbdn_train.trainer import convert_to_batch, count_parameters

# A few seconds on a laptop CPU.
_MAX_CPU_MACS = 3e11
_PERCEPTUAL_MACS_PER_HR_PIXEL = 6e5
# An exactly reproduced flat or gray image must not make the mean infinite.
_MAX_PSNR = 60
# Both PSNRs use the studio range of BT.601.
_CHROMA_RANGE = 224 / 255


class Scores(NamedTuple):
    psnr: float
    chroma_psnr: float
    loss: float


class _Sample(NamedTuple):
    lr: Pixels
    hr: Pixels
    target: Tensor


class Validation:
    """Center crops: of the user's pairs, or degraded according to the recipe with fixed seeds."""

    def __init__(
        self, images: Images, config: TrainingConfig, loss: Loss, device: torch.device
    ) -> None:
        self.recipe, self.scale, self.loss, self.device = config.recipe, config.scale, loss, device
        size, max_count = 480, 100
        if device.type == "cpu":
            size, macs_per_pixel = 240, count_parameters(config) / self.scale**2
            if self.recipe.has_perceptual_loss:
                macs_per_pixel += _PERCEPTUAL_MACS_PER_HR_PIXEL
            max_count = max(1, int(_MAX_CPU_MACS / macs_per_pixel / size**2))
        self.samples = [
            self._create_sample(image, size, seed) for seed, image in enumerate(images[:max_count])
        ]
        self.bicubic_scores = self._score(
            [resample.upscale(sample.lr, self.scale) for sample in self.samples]
        )

    def _convert_to_batch(self, image: Pixels) -> Tensor:
        return convert_to_batch(np.array(image[None]), self.device)

    def _create_sample(self, image: CachedImage, size: int, seed: int) -> _Sample:
        scale, stride = self.scale, self.scale if image.lr else 1
        top, left = (max(0, n - size) // 2 // stride * stride for n in (image.height, image.width))
        crop = image.load_pixels()[top : top + size, left : left + size]
        hr, rng = resample.crop_to_multiple(crop, scale), np.random.default_rng(seed)
        if image.lr:
            lr, teacher_fraction = image.lr.load_pixels()[top // scale :, left // scale :], 0.0
            lr = lr[: size // scale, : size // scale]
        else:
            degrade, teacher_fraction, _ = sample_degradation(self.recipe, rng)
            lr = degrade(hr, scale, rng)
        lr_batch, hr_batch = self._convert_to_batch(lr), self._convert_to_batch(hr)
        target = self.loss.compute_target(lr_batch, hr_batch, torch.tensor(teacher_fraction))
        return _Sample(lr, hr, target)

    def _score_sample(self, index: int, sr: Pixels) -> Scores:
        (_, hr, target), border = self.samples[index], self.scale
        psnr = compute_psnr(extract_luma(hr, border), extract_luma(sr, border))
        sr_batch, hr_batch = self._convert_to_batch(sr), self._convert_to_batch(hr)
        chroma_mse = compute_chroma_mse((sr_batch - hr_batch)[..., border:-border, border:-border])
        chroma_psnr = -10 * (chroma_mse * _CHROMA_RANGE**2).log10().item()
        loss = self.loss(sr_batch, hr_batch, target, np.random.default_rng(index)).item()
        return Scores(min(psnr, _MAX_PSNR), min(chroma_psnr, _MAX_PSNR), loss)

    def _score(self, sr_images: list[Pixels]) -> Scores:
        scores = [self._score_sample(index, sr) for index, sr in enumerate(sr_images)]
        return Scores(*map(fmean, zip(*scores, strict=True)))

    @torch.no_grad()
    def evaluate(self, network: DBDN) -> Scores:
        """Return the mean scores of the 8-bit outputs, or NaNs if an output is not finite."""
        # `dbdn upscale` mirrors the borders for the small variant.
        padding = network.config.receptive_radius if network.config.is_small_variant else 0
        valid = slice(padding * self.scale, -padding * self.scale or None)
        device, sr_images = next(iter(network.state_dict().values())).device, []
        for lr, _, _ in self.samples:
            tiles = np.pad(lr, ((padding, padding), (padding, padding), (0, 0)), "symmetric")[None]
            if isinstance(network.tail, QuantizedTail):
                sr = network(torch.from_numpy(pad_to_four_channels(tiles)).permute(0, 3, 1, 2))
            else:
                sr = network(convert_to_batch(tiles, device)).permute(0, 2, 3, 1) * 255
            if not sr.isfinite().all():
                return Scores(math.nan, math.nan, math.nan)
            sr_images.append(sr[0, valid, valid].round().clamp(0, 255).cpu().numpy())
        return self._score(sr_images)
