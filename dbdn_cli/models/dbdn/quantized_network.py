"""The small DBDN in int8: the same topology, with each convolution replaced by a quantized one.

Activations are uint8. Their scales and zero points, the skip connections and the bilinear
upsampling are folded into the weights, and saturation at zero is the ReLU. Outputs within the
receptive radius of the border are invalid: the tiler pads the image, and crops them.

A 1×1 layer is linear, so the layers that take its output can take its inputs instead. The folded
layout omits each one for which that saves MACs. Older weights files have every layer.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from dbdn_cli.models.dbdn.config import NetworkConfig
from dbdn_cli.models.dbdn.network import DBDN, Conv, DirectTail

# The fast kernels need a multiple of 4 channels, so images have an unused fourth one.
IMAGE_CHANNELS = 4
# The tail takes several copies of the image, as one 7-bit weight cannot represent a bilinear tap.
IMAGE_COPIES = 4
_OUTPUT_MULTIPLE = 16


def _flatten(inputs: tuple[Tensor | tuple[Tensor, ...], ...]) -> tuple[Tensor, ...]:
    return sum((part if isinstance(part, tuple) else (part,) for part in inputs), ())


class FoldedConv(nn.Module):
    """Returns its inputs, without the skip connection's: that is linear in the earlier blocks."""

    def __init__(self, skip: bool) -> None:
        super().__init__()
        self.skip = skip

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return _flatten(inputs[1:] if self.skip else inputs)


class QuantizedConv(nn.Module):
    """round((weight ∗ input + bias) · step), saturated to uint8."""

    weight: Tensor
    bias: Tensor
    step: Tensor  # the requantization scale; weights files store this name

    def __init__(self, out_channels: int, in_channels: int, size: int) -> None:
        super().__init__()
        shape = (out_channels, in_channels, size, size)
        self.register_buffer("weight", torch.zeros(shape, dtype=torch.int8))
        self.register_buffer("bias", torch.zeros(out_channels, dtype=torch.int32))
        self.register_buffer("step", torch.ones(out_channels))

    def forward(self, *inputs: Tensor) -> Tensor:
        inputs = _flatten(inputs)
        features = torch.cat(inputs, 1) if len(inputs) > 1 else inputs[0]
        padding = self.weight.shape[-1] // 2
        if not torch.compiler.is_exporting():
            accumulator = functional.conv2d(
                features.float(), self.weight.float(), self.bias.float(), padding=padding
            )
            return accumulator.mul_(self.step.view(-1, 1, 1)).round_().clamp_(0, 255).byte()
        one, zero = torch.tensor(1.0), torch.tensor(0, dtype=torch.uint8)
        signed_zero = torch.tensor(0, dtype=torch.int8)
        return torch.onnx.ops.symbolic(
            "QLinearConv",
            (features, one, zero, self.weight, self.step, signed_zero, one, zero, self.bias),
            {"pads": [padding] * 4},
            dtype=torch.uint8,
            shape=(features.shape[0], len(self.bias), *features.shape[2:]),
        )


class QuantizedTail(QuantizedConv):
    """Returns output pixels, channels last: (N, H, W, 3)."""

    def __init__(self, features: int, scale: int) -> None:
        out_channels = math.ceil(3 * scale**2 / _OUTPUT_MULTIPLE) * _OUTPUT_MULTIPLE
        super().__init__(out_channels, features + IMAGE_CHANNELS * IMAGE_COPIES, 3)
        self.scale = scale

    def forward(self, *inputs: Tensor) -> Tensor:
        features, image = inputs
        count, _, height, width = image.shape
        scale, run_length = self.scale, 3 * self.scale
        # Channels are ordered row, column, color, so the pixel shuffle copies contiguous runs.
        subpixels = super().forward(features, *[image] * IMAGE_COPIES).permute(0, 2, 3, 1)
        # ONNX Runtime slices such short runs several times faster than it transposes them.
        rows = [subpixels[..., row * run_length : (row + 1) * run_length] for row in range(scale)]
        rows = [row.reshape(count * height, width * run_length) for row in rows]
        return torch.cat(rows, 1).reshape(count, height * scale, width * scale, 3)


def _select_folded_blocks(config: NetworkConfig) -> list[int]:
    """Return the indices of the blocks whose `compress_output` costs more MACs than it saves."""
    if not config.inter_block_dense:  # the next block would lack the skip connection's input
        return []
    dense_channels = config.growth * config.layers
    return [
        index
        for index in range(config.blocks)
        # Each later block takes this one's output, and so does the global compression.
        if (dense_channels - config.features) * (config.blocks - index)
        < config.features + dense_channels
    ]


def create_quantized_layers(network: DBDN, folded: bool) -> dict[str, QuantizedConv | FoldedConv]:
    """Return an uncalibrated replacement for each convolution of `network`, by name."""
    config = network.config
    folded_blocks = _select_folded_blocks(config) if folded else []
    folded_names = [f"blocks.{index}.compress_output" for index in folded_blocks]
    if folded:
        folded_names.append("blocks.0.compress_input")
    layers: dict[str, QuantizedConv | FoldedConv] = {}
    added_channels = 0  # by the folded blocks so far, to the concatenation of all blocks
    for name, layer in network.named_modules():
        if not isinstance(layer, Conv):
            continue
        out_channels, in_channels, size, _ = layer.weight.shape
        if name in folded_names:
            layers[name] = FoldedConv(layer.skip)
            if layer.skip:
                added_channels += in_channels - 2 * config.features
        elif isinstance(layer, DirectTail):
            layers[name] = QuantizedTail(in_channels, layer.scale)
        elif name == "head":
            layers[name] = QuantizedConv(out_channels, IMAGE_CHANNELS, size)
        elif name.endswith(("compress_input", "compress")):
            layers[name] = QuantizedConv(out_channels, in_channels + added_channels, size)
        else:
            layers[name] = QuantizedConv(out_channels, in_channels, size)
    return layers


def replace_convolutions(network: DBDN, folded: bool) -> DBDN:
    for name, layer in create_quantized_layers(network, folded).items():
        network.set_submodule(name, layer)
    return network
