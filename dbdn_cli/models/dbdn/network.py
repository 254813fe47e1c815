"""The Deep Bi-Dense Network (Wang, Shen and Zhang, arXiv 1810.04873): its only definition."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from dbdn_cli.models.dbdn.config import NetworkConfig

DIV2K_MEAN = (0.4488, 0.4371, 0.4040)


class Conv(nn.Module):
    """A convolution over its concatenated inputs, then a ReLU or the first input added."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        size: int,
        *,
        relu: bool = False,
        skip: bool = False,
    ) -> None:
        super().__init__()
        template = nn.Conv2d(in_channels, out_channels, size)
        assert template.bias is not None
        self.weight, self.bias = template.weight, template.bias
        self.padding, self.relu, self.skip = size // 2, relu, skip

    def forward(self, *inputs: Tensor) -> Tensor:
        concatenated = torch.cat(inputs, 1) if len(inputs) > 1 else inputs[0]
        result = functional.conv2d(concatenated, self.weight, self.bias, padding=self.padding)
        if self.skip:
            result = result + inputs[0]
        return result.relu_() if self.relu else result


class ContrastConv(Conv):
    """A first layer whose zero-sum kernels respond only to differences between neighbors.

    Every flat color then gives the same features, so none can drift, and int8 activations
    use their full range for detail.
    """

    def compute_zero_sum_weight(self) -> Tensor:
        # Differences are small; the gain brings the features near unit size, which trains faster.
        return 4 * (self.weight - self.weight.mean((2, 3), keepdim=True))

    def forward(self, *inputs: Tensor) -> Tensor:
        padded = functional.pad(inputs[0], (1, 1, 1, 1), mode="replicate")
        # Half precision would lose small differences between large values.
        device = padded.device.type
        with torch.autocast(device, enabled=False):
            result = functional.conv2d(padded, self.compute_zero_sum_weight(), self.bias)
        if torch.is_autocast_enabled(device):
            return result.to(torch.get_autocast_dtype(device))
        return result


def _select_inputs[T](predecessors: Sequence[T], is_dense: bool) -> Sequence[T]:
    return predecessors if is_dense else predecessors[-1:]


class DenseBlock(nn.Module):
    """Takes all earlier blocks as input. Each layer takes all earlier layers of its block."""

    def __init__(self, config: NetworkConfig, input_count: int) -> None:
        super().__init__()
        features, growth = config.features, config.growth
        self.config = config
        self.compress_input = Conv(
            features * input_count if config.inter_block_dense else features,
            features,
            1 if config.is_small_variant else 3,
            relu=not config.is_small_variant,
        )
        self.layers = nn.ModuleList()
        channel_counts = [features]
        for _ in range(config.layers):
            in_channels = sum(_select_inputs(channel_counts, config.intra_block_dense))
            self.layers.append(Conv(in_channels, growth, 3, relu=True))
            channel_counts.append(growth)
        self.compress_output = Conv(sum(channel_counts), features, 1, skip=True)

    def forward(self, *earlier_blocks: Tensor) -> Tensor:
        inputs = _select_inputs(earlier_blocks, self.config.inter_block_dense)
        feature_maps = [self.compress_input(*inputs)]
        for layer in self.layers:
            feature_maps.append(layer(*_select_inputs(feature_maps, self.config.intra_block_dense)))
        result: Tensor = self.compress_output(*feature_maps)
        return result


class DirectTail(Conv):
    """Predicts the residual of bilinear upsampling, so no layer runs at output resolution."""

    def __init__(self, features: int, scale: int) -> None:
        super().__init__(features, 3 * scale**2, 3)
        self.scale = scale
        with torch.no_grad():
            self.weight *= 0.1
            self.bias.zero_()

    def compute_bilinear_weight(self) -> Tensor:
        """Return bilinear upsampling as a 3×3 convolution that precedes the pixel shuffle."""
        offsets = (torch.arange(self.scale, device=self.weight.device) + 0.5) / self.scale - 0.5
        kernel = torch.stack([(-offsets).relu(), 1 - offsets.abs(), offsets.relu()], 1)
        colors = torch.eye(3, device=self.weight.device)
        return torch.einsum("oi,ay,bx->oabiyx", colors, kernel, kernel).reshape(-1, 3, 3, 3)

    def forward(self, *inputs: Tensor) -> Tensor:
        features, image = inputs
        residual = functional.pixel_shuffle(super().forward(features), self.scale)
        bilinear: Tensor = functional.interpolate(image, scale_factor=self.scale, mode="bilinear")
        return bilinear + residual


def _create_paper_tail(config: NetworkConfig, scale: int) -> nn.Sequential:
    features = config.features
    upsampling: list[nn.Module]
    if config.variant == "dbdn+":
        upsampling = [Conv(features, features * scale**2, 3), nn.PixelShuffle(scale)]
    else:
        strides = (2, 2) if scale == 4 else (scale,)
        upsampling = [nn.ConvTranspose2d(features, features, 3 * s, s, s) for s in strides]
    return nn.Sequential(*upsampling, Conv(features, 3, 3))


class DBDN(nn.Module):
    """Upscales batches of RGB images (N, 3, H, W) with values from 0 to 1."""

    def __init__(self, config: NetworkConfig, scale: int) -> None:
        super().__init__()
        self.config, self.scale = config, scale
        features, is_small = config.features, config.is_small_variant
        self.head = (ContrastConv if is_small else Conv)(3, features, 3)
        self.block_zero = nn.Identity() if is_small else Conv(features, features, 3)
        self.blocks = nn.ModuleList(DenseBlock(config, n + 1) for n in range(config.blocks))
        # In the small variant B0 is L0, so this layer's skip connection is the global one.
        self.compress = Conv(features * (config.blocks + 1), features, 1, skip=is_small)
        self.refine = nn.Identity() if is_small else Conv(features, features, 3)
        self.tail = DirectTail(features, scale) if is_small else _create_paper_tail(config, scale)

    def forward_bi_dense(self, shallow: Tensor) -> Tensor:
        outputs = [self.block_zero(shallow)]
        for block in self.blocks:
            outputs.append(block(*outputs))
        result: Tensor = self.refine(self.compress(*outputs))
        return result

    def forward(self, image: Tensor) -> Tensor:
        if self.config.is_small_variant:
            result: Tensor = self.tail(self.forward_bi_dense(self.head(image)), image)
            return result
        mean = image.new_tensor(DIV2K_MEAN).view(1, 3, 1, 1)
        shallow = self.head((image - mean) * 255)
        output: Tensor = self.tail(self.forward_bi_dense(shallow) + shallow)
        return output.float() / 255 + mean

    @torch.no_grad()
    def zero_flat_response(self) -> None:
        """Shift the small variant's last bias so that flat colors are reproduced exactly."""
        assert isinstance(self.tail, DirectTail)
        radius = self.config.receptive_radius
        black = self.tail.bias.new_zeros(1, 3, 2 * radius + 1, 2 * radius + 1)
        self.tail.bias -= functional.pixel_unshuffle(self(black), self.scale)[0, :, radius, radius]
