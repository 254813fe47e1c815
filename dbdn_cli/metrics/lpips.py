"""Learned perceptual image patch similarity, version 0.1 on VGG16 (Zhang et al., 2018)."""

import torch
from torch import Tensor, nn

from dbdn_cli.metrics.pretrained import load_pickled_tensors, load_vgg16_tensors
from dbdn_cli.metrics.vgg import VGG16, average_tiles
from dbdn_cli.utils.progress import SILENT_REPORTER, Reporter


def _normalize_channels(features: Tensor) -> Tensor:
    # Unlike a square root, vector_norm has a finite gradient at zero.
    norm: Tensor = torch.linalg.vector_norm(features, dim=1, keepdim=True)
    return features / (norm + 1e-10)


def _compute_channel_distances(sr: Tensor, hr: Tensor) -> Tensor:
    return (_normalize_channels(sr) - _normalize_channels(hr)).square().mean((2, 3))


class LPIPS(nn.Module):
    """Frozen, and differentiable in its inputs. Downloads the weights if necessary."""

    weights: Tensor

    def __init__(self, reporter: Reporter = SILENT_REPORTER) -> None:
        super().__init__()
        tensors = load_pickled_tensors("lpips.pth", reporter)
        self.vgg = VGG16(load_vgg16_tensors(reporter))
        weights = [tensors[f"lin{index}.model.1.weight"] for index in range(len(self.vgg.stages))]
        self.register_buffer("weights", torch.cat(weights, 1).flatten())

    def forward(self, sr: Tensor, hr: Tensor) -> Tensor:
        """Map two RGB batches (N, 3, H, W) from 0 to 1 to N distances, 0 for equal images."""
        stages = self.vgg.reduce_tiles(sr, hr, _compute_channel_distances)
        return (torch.cat([average_tiles(tiles) for tiles in stages], 1) * self.weights).sum(1)
