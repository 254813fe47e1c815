"""The feature maps of VGG16 (Simonyan and Zisserman, 2015)."""

from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor, nn
from torch.nn import functional

# The indices of each stage's convolutions in torchvision's `features`.
_STAGE_LAYERS = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
# Both are multiples of the last stage's stride, and the padding exceeds its receptive radius.
TILE_SIZE = 768
_TILE_PADDING = 112

type TileStatistics = list[tuple[int, Tensor]]  # the area and the value of each tile


def _apply_max_pooling(features: Tensor) -> Tensor:
    return functional.max_pool2d(features, 2)


def _create_convolution(weight: Tensor, bias: Tensor) -> nn.Conv2d:
    # The meta device skips random initialization, which would advance the global generator.
    layer = nn.Conv2d(weight.shape[1], weight.shape[0], 3, padding=1, device="meta")
    layer.load_state_dict({"weight": weight, "bias": bias}, assign=True)
    return layer.requires_grad_(False)


class VGG16(nn.Module):
    """Frozen, and differentiable in its input. `tensors` is from `load_vgg16_tensors`."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, tensors: dict[str, Tensor], pool: Callable[[Tensor], Tensor] = _apply_max_pooling
    ) -> None:
        super().__init__()
        self.pool, self.stages = pool, nn.ModuleList()
        for indices in _STAGE_LAYERS:
            stage = nn.Sequential()
            for index in indices:
                weight, bias = (tensors[f"features.{index}.{key}"] for key in ("weight", "bias"))
                stage.extend([_create_convolution(weight, bias), nn.ReLU(inplace=True)])
            self.stages.append(stage)
        self.register_buffer("mean", torch.tensor(_IMAGENET_MEAN).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(_IMAGENET_STD).view(3, 1, 1))

    def forward(self, images: Tensor) -> list[Tensor]:
        """Map RGB (N, 3, H, W) from 0 to 1 to relu1_2, relu2_2, relu3_3, relu4_3 and relu5_3."""
        features = [self.stages[0]((images - self.mean) / self.std)]
        for stage in self.stages[1:]:
            features.append(stage(self.pool(features[-1])))
        return features

    def _compute_tile(self, images: Tensor, top: int, left: int) -> list[Tensor]:
        """Return the part of `forward(images)` that corresponds to one tile, in float32."""
        above, before = min(top, _TILE_PADDING), min(left, _TILE_PADDING)
        bottom, right = (start + TILE_SIZE + _TILE_PADDING for start in (top, left))
        tiles = []
        for index, padded in enumerate(
            self(images[..., top - above : bottom, left - before : right])
        ):
            y, x, size = (length // 2**index for length in (above, before, TILE_SIZE))
            tiles.append(padded[..., y : y + size, x : x + size].float())
        return tiles

    def reduce_tiles(
        self, sr: Tensor, hr: Tensor, reduce: Callable[[Tensor, Tensor], Tensor]
    ) -> list[TileStatistics]:
        """Apply `reduce` to each stage's features, tile by tile so that memory use is bounded."""
        statistics: list[TileStatistics] = [[] for _ in self.stages]
        for top, left in product(*(range(0, size, TILE_SIZE) for size in hr.shape[2:])):
            tiles = (self._compute_tile(images, top, left) for images in (sr, hr))
            for stage_statistics, sr_tile, hr_tile in zip(statistics, *tiles, strict=True):
                # Max pooling drops an odd row or column, which can leave the last tile empty.
                if area := hr_tile.shape[2] * hr_tile.shape[3]:
                    stage_statistics.append((area, reduce(sr_tile, hr_tile)))
        return statistics


def average_tiles(statistics: TileStatistics) -> Tensor:
    total_area = sum(area for area, _ in statistics)
    return torch.stack([area / total_area * value for area, value in statistics]).sum(0)
