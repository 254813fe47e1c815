"""Exports a DBDN with its weights and the upscaler's processing, for other programs to run."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from dbdn_cli.models.dbdn.network import DBDN
from dbdn_cli.models.dbdn.serialization import load_network
from dbdn_cli.models.dbdn.weights import Weights
from dbdn_cli.models.onnx.export import export_module

_LUMA_WEIGHTS = (0.299, 0.587, 0.114)


def _pad_symmetric(images: Tensor, padding: int) -> Tensor:
    """ONNX's Pad has no symmetric mode, and cannot reflect by more than the image's size."""
    for axis in (2, 3):
        size = images.shape[axis]
        # The exporter takes a dynamic divisor only as a tensor.
        period = torch.full((1,), 2 * size, dtype=torch.int64)
        positions = torch.arange(-padding, size + padding) % period
        images = images.index_select(axis, torch.minimum(positions, period - 1 - positions))
    return images


class _StandaloneNetwork(nn.Module):
    def __init__(self, network: DBDN) -> None:
        super().__init__()
        self.network = network

    def _preserve_gray(self, lr: Tensor, sr: Tensor) -> Tensor:
        """Make each pixel of `sr` gray whose receptive field in `lr` is gray."""
        radius = self.network.config.receptive_radius
        chroma = lr.amax(1, keepdim=True) - lr.amin(1, keepdim=True)
        chroma = functional.max_pool2d(chroma, (2 * radius + 1, 1), 1, (radius, 0))
        chroma = functional.max_pool2d(chroma, (1, 2 * radius + 1), 1, (0, radius))
        chroma = functional.interpolate(chroma, scale_factor=self.network.scale)
        luma = (sr * sr.new_tensor(_LUMA_WEIGHTS).view(1, 3, 1, 1)).sum(1, keepdim=True)
        return torch.where(chroma == 0, luma, sr)

    def forward(self, lr: Tensor) -> Tensor:
        config = self.network.config
        if config.is_small_variant:
            border = config.receptive_radius * self.network.scale
            sr = self.network(_pad_symmetric(lr, config.receptive_radius))
            sr = sr[:, :, border:-border, border:-border]
        else:
            sr = self.network(lr)
        return self._preserve_gray(lr, sr.clamp(0, 1)).clamp(0, 1)


def export_standalone_graph(weights: Weights) -> bytes:
    """The graph maps float32 RGB (N, 3, H, W) of any size, from 0 to 1, to the same."""
    return export_module(_StandaloneNetwork(load_network(weights)), channel_count=3)
