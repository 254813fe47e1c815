"""The terms that a recipe's loss can contain.

Each maps two float batches (N, 3, H, W) from 0 to 1 to the mean of a value per patch, which is
independent of how a batch is split. Those that are linear in the error are in 8-bit units.
"""

from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from dbdn_cli.metrics.luma import LUMA_WEIGHTS

_NORMALIZED_LUMA_WEIGHTS = (LUMA_WEIGHTS / LUMA_WEIGHTS.sum()).tolist()
# The MSEs below which the logarithms become linear.
_LUMA_MSE_FLOOR, _CHROMA_MSE_FLOOR = 1e-4, 3e-5
# Enough periods to average out the image content, and few enough to detect a local pattern.
_CHECKERBOARD_PERIOD_COUNT = 10
_VGG_STRIDE = 16


def _extract_luma(images: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1) @ images.new_tensor(_NORMALIZED_LUMA_WEIGHTS)


def _compute_luma_mse(error: Tensor) -> Tensor:
    return _extract_luma(error).square().mean((1, 2))


def compute_chroma_mse(error: Tensor) -> Tensor:
    """Return each patch's MSE over full-range BT.601 Cb and Cr."""
    luma = _extract_luma(error)
    cb, cr = 0.564 * (error[:, 2] - luma), 0.713 * (error[:, 0] - luma)
    return (cb.square() + cr.square()).mean((1, 2)) / 2


def compute_l1_loss(sr: Tensor, target: Tensor) -> Tensor:
    return (sr - target).abs().mean() * 255


def compute_rmse_loss(sr: Tensor, target: Tensor) -> Tensor:
    return ((sr - target).square().mean((1, 2, 3)) + 1e-10).sqrt().mean() * 255


def compute_log_mse_loss(sr: Tensor, target: Tensor) -> Tensor:
    """The logarithm gives clean and degraded patches equal weight."""
    error = sr - target
    mse = error.square().mean((1, 2, 3))
    return (1 + (0.75 * _compute_luma_mse(error) + 0.25 * mse) / _LUMA_MSE_FLOOR).log().mean()


def compute_luma_loss(sr: Tensor, target: Tensor) -> Tensor:
    return (_compute_luma_mse(sr - target) / _LUMA_MSE_FLOOR).log1p().mean()


def compute_chroma_loss(sr: Tensor, target: Tensor) -> Tensor:
    """In a shared logarithm, the much larger luma error would dominate."""
    return (compute_chroma_mse(sr - target) / _CHROMA_MSE_FLOOR).log1p().mean()


def _compute_gradient_magnitude(images: Tensor) -> Tensor:
    gray = images.mean(1, keepdim=True)
    squared = gray.diff(dim=2)[..., 1:].square() + gray.diff(dim=3)[..., 1:, :].square()
    return (functional.avg_pool2d(squared, 3, 1) + 1e-5).sqrt()


def compute_edge_loss(sr: Tensor, target: Tensor) -> Tensor:
    """Penalize a soft edge, but tolerate one that is a fraction of a pixel off."""
    return compute_l1_loss(_compute_gradient_magnitude(sr), _compute_gradient_magnitude(target))


def compute_checkerboard_loss(sr: Tensor, target: Tensor, period: int) -> Tensor:
    """Return the amplitude of the error that repeats every `period` pixels."""
    row_count, column_count = (length // period for length in sr.shape[2:])
    error = (sr - target)[..., : row_count * period, : column_count * period]
    window = [min(count, _CHECKERBOARD_PERIOD_COUNT) for count in (row_count, column_count)]
    phases = functional.avg_pool2d(functional.pixel_unshuffle(error, period), window)
    variance = phases.reshape(len(sr) * 3, period**2, -1).var(1, correction=0)
    return (variance + 1e-8).sqrt().mean() * 255


def shift_images(images: list[Tensor], rng: Generator) -> list[Tensor]:
    """Crop at one random offset. VGG's pooling would otherwise lock to the pixel shuffle."""
    top, left = rng.integers(_VGG_STRIDE, size=2).tolist()
    return [image[..., top : top - _VGG_STRIDE, left : left - _VGG_STRIDE] for image in images]
