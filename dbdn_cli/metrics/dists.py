"""Deep image structure and texture similarity (Ding et al., 2020), without resizing."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from dbdn_cli.metrics.pretrained import load_pickled_tensors, load_vgg16_tensors
from dbdn_cli.metrics.vgg import VGG16, TileStatistics, average_tiles
from dbdn_cli.utils.progress import SILENT_REPORTER, Reporter

_EPSILON = 1e-6


def _apply_l2_pooling(features: Tensor) -> Tensor:
    """Pool with a 3×3 Hann window, which is a 2×2 box applied twice."""
    energy = functional.pad(features.float().square(), (1, 1, 1, 1))
    return (functional.avg_pool2d(functional.avg_pool2d(energy, 2, 1), 2) + 1e-12).sqrt()


def _compute_moments(sr: Tensor, hr: Tensor) -> Tensor:
    """Return (2, 3, N, C): the variances, then the means, of `sr`, `hr` and their difference."""
    moments = [torch.stack(torch.var_mean(x, (2, 3), correction=0)) for x in (sr, hr, sr - hr)]
    return torch.stack(moments, 1)


def _merge_moments(tiles: TileStatistics) -> Tensor:
    """Return the moments of the entire feature maps, by the law of total variance."""
    variance, mean = average_tiles(tiles)
    variance_of_means = average_tiles([(area, (value[1] - mean) ** 2) for area, value in tiles])
    return torch.stack([variance + variance_of_means, mean])


def _compute_dissimilarity(second_moments: Tensor) -> Tensor:
    """Return 1 − (2xy + ε) / (x² + y² + ε) in a form that is free of cancellation."""
    sr, hr, difference = second_moments.unbind()
    return difference / (sr + hr + _EPSILON)


class DISTS(nn.Module):
    """Frozen, and differentiable in its inputs. Downloads the weights if necessary."""

    alpha: Tensor
    beta: Tensor

    def __init__(self, reporter: Reporter = SILENT_REPORTER) -> None:
        super().__init__()
        tensors = load_pickled_tensors("dists.pth", reporter)
        self.vgg = VGG16(load_vgg16_tensors(reporter), _apply_l2_pooling)
        total = tensors["alpha"].sum() + tensors["beta"].sum()
        for name in ("alpha", "beta"):
            self.register_buffer(name, tensors[name].flatten() / total)

    def forward(self, sr: Tensor, hr: Tensor) -> Tensor:
        """Map two RGB batches (N, 3, H, W) from 0 to 1 to N distances, 0 for equal images."""
        stages = map(_merge_moments, self.vgg.reduce_tiles(sr, hr, _compute_moments))
        variances, means = torch.cat([_compute_moments(sr, hr), *stages], -1)
        texture, structure = _compute_dissimilarity(means**2), _compute_dissimilarity(variances)
        return (self.alpha * texture + self.beta * structure).sum(1)
