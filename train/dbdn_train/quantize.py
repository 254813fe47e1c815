"""Post-training quantization of the small variant, layer by layer.

Activations are uint8, with a scale and a zero point per channel. Weights are int8, symmetric per
output channel. Each layer's weights are the least-squares map from the quantized activations of
the preceding layers to the float layer's output, rounded by GPTQ. That corrects earlier errors,
and absorbs the input scales, the skip connection and the folded layers.

Sample 0 of the calibration batch is a flat image. Activations are centered on their response to
it, and each bias maps that response to the zero point, so flat colors stay exact.
"""

import copy
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from dbdn_cli.images.pixels import Pixels
from dbdn_cli.models.dbdn.network import DBDN, ContrastConv, Conv, DirectTail
from dbdn_cli.models.dbdn.quantized_network import (
    IMAGE_COPIES,
    FoldedConv,
    QuantizedConv,
    create_quantized_layers,
)
from dbdn_cli.utils.progress import SILENT_REPORTER, Reporter

# Seven bits: without VNNI, x86 adds pairs of products in 16 bits, and larger weights overflow.
_MAX_WEIGHT = 63
_REGRESSION_PATCH_COUNT = 128
# The fraction of calibration activations that saturates at each end of a channel's range.
_CLIPPED_FRACTION = 3e-6


def _convolve(activations: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    # Replicate padding keeps the flat sample flat.
    padded = functional.pad(activations, [weight.shape[-1] // 2] * 4, mode="replicate")
    return functional.conv2d(padded, weight.float(), bias.float())


def _subtract_flat_response(activations: Tensor) -> Tensor:
    return activations - activations[:1, :, :1, :1]


def _solve_least_squares(inputs: Tensor, targets: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return the size × size kernels, one row per output channel, and the inputs' Gram matrix."""
    column_count = inputs.shape[1] * size**2
    gram = torch.zeros(column_count, column_count, dtype=torch.float64)
    cross = torch.zeros(targets.shape[1], column_count, dtype=torch.float64)
    centered = _subtract_flat_response(inputs[:_REGRESSION_PATCH_COUNT])
    padded = functional.pad(centered, [size // 2] * 4, mode="replicate")
    for patch, target in zip(padded, targets, strict=False):
        columns = functional.unfold(patch, size)
        gram += columns @ columns.T
        cross += target.flatten(1) @ columns.T
    # Ridge regularization keeps the weights of rarely active channels small.
    gram.diagonal().add_(0.01 * padded[:, 0].numel())
    return torch.linalg.solve(gram, cross.T).T, gram


def _round_gptq(weight: Tensor, gram: Tensor) -> Tensor:
    """Round column by column in activation order, compensating each error in the later columns."""
    order = gram.diagonal().argsort(descending=True)
    cholesky = torch.linalg.cholesky(torch.linalg.inv(gram[order][:, order]), upper=True)
    weight = weight[:, order]
    for column in range(weight.shape[1]):
        rounded = weight[:, column].round().clamp(-_MAX_WEIGHT, _MAX_WEIGHT)
        error = (weight[:, column] - rounded) / cholesky[column, column]
        weight[:, column:] -= error[:, None] * cholesky[column, column:]
    return weight[:, order.argsort()].round().float()


def _round_to_zero_sum(weight: Tensor) -> Tensor:
    """Round 3×3 kernels, and set each center so that its kernel sums to zero."""
    rounded = weight.round()
    rounded[..., 1, 1] -= rounded.sum((2, 3))
    return rounded


def _compute_output_range(output: Tensor, relu: bool) -> tuple[Tensor, Tensor]:
    """Return each channel's scale, and its zero point: the quantized flat response."""
    channels = output.transpose(0, 1).flatten(1)
    rank, flat_response = 1 + int(_CLIPPED_FRACTION * channels.shape[1]), channels[:, 0]
    high = channels.topk(rank).values[:, -1].maximum(flat_response)
    low = channels.topk(rank, largest=False).values[:, -1].minimum(flat_response)
    if relu:  # saturation at 0 implements it, so the zero point may be negative
        low = torch.zeros_like(low)
    output_scale = ((high - low) / 255).clamp(min=1e-5)
    return output_scale, ((flat_response - low) / output_scale).round().clamp(min=-1000)


class _Activations(NamedTuple):
    float32: Tensor
    quantized: Tensor


class _LayerCalibrator(nn.Module):
    """Replaces `layer` for one forward pass, during which it fills in `quantized_layer`."""

    def __init__(self, layer: Conv, quantized_layer: QuantizedConv | FoldedConv) -> None:
        super().__init__()
        self.layer, self.quantized_layer = layer, quantized_layer

    def forward(self, *inputs: _Activations) -> _Activations:
        layer, quantized_layer = self.layer, self.quantized_layer
        float_inputs, quantized_inputs = zip(*inputs, strict=True)
        if isinstance(quantized_layer, FoldedConv):
            quantized_output = torch.cat(quantized_layer(*quantized_inputs), 1)
            return _Activations(layer(*float_inputs), quantized_output)
        if isinstance(layer, DirectTail):
            self._calibrate_tail(layer, quantized_layer, *inputs[0])
            return inputs[1]
        float_input, quantized_input = torch.cat(float_inputs, 1), torch.cat(quantized_inputs, 1)
        weight: Tensor = layer.weight
        if isinstance(layer, ContrastConv):
            weight = layer.compute_zero_sum_weight()
        output = _convolve(float_input, weight, layer.bias)
        if layer.skip:
            output += float_input[:, : output.shape[1]]
        output_scale, zero_point = _compute_output_range(output, layer.relu)

        if isinstance(layer, ContrastConv):  # its input is the image, which has no error to correct
            weight = weight / 255 / output_scale.view(-1, 1, 1, 1)
            # The center needs headroom for the rounding errors of its eight neighbors.
            requantization_scale = weight.abs().amax((1, 2, 3)) / (_MAX_WEIGHT - 5)
            weight = _round_to_zero_sum(weight / requantization_scale.view(-1, 1, 1, 1))
        else:
            targets = _subtract_flat_response(output) / output_scale.view(-1, 1, 1)
            matrix, gram = _solve_least_squares(quantized_input, targets, weight.shape[-1])
            requantization_scale = (matrix.abs().amax(1) / _MAX_WEIGHT).clamp(min=1e-5).float()
            weight = _round_gptq(matrix / requantization_scale[:, None], gram)
            weight = weight.view(quantized_layer.weight.shape)
        flat_accumulator = weight.sum((2, 3)) @ quantized_input[0, :, 0, 0]
        bias = (zero_point / requantization_scale).round() - flat_accumulator
        quantized_layer.weight[:, : weight.shape[1]] = weight
        quantized_layer.bias[:] = bias
        quantized_layer.step[:] = requantization_scale

        accumulator = _convolve(quantized_input, weight, bias)
        quantized_output = (accumulator * requantization_scale.view(-1, 1, 1)).round().clamp(0, 255)
        return _Activations(output.relu() if layer.relu else output, quantized_output)

    def _calibrate_tail(
        self,
        layer: DirectTail,
        quantized_layer: QuantizedConv,
        float_input: Tensor,
        quantized_input: Tensor,
    ) -> None:
        """Fuse the residual and the bilinear upsampling of the image into one convolution."""
        residual = _subtract_flat_response(_convolve(float_input, layer.weight, layer.bias)) * 255
        matrix, gram = _solve_least_squares(quantized_input, residual, 3)
        bilinear = layer.compute_bilinear_weight()
        # Accumulator units per output LSB: an integer, so that a flat color passes unchanged.
        gain = torch.minimum(
            _MAX_WEIGHT / matrix.abs().amax(1).float(),
            (_MAX_WEIGHT - 1) * IMAGE_COPIES / bilinear.amax((1, 2, 3)),
        )
        gain = gain.floor().clamp(min=1)
        weight = _round_gptq(matrix * gain[:, None], gram).view(layer.weight.shape)
        image_weight = _round_to_zero_sum(bilinear * gain.view(-1, 1, 1, 1))
        image_weight[..., 1, 1] += bilinear.sum((2, 3)).round() * gain[:, None]
        image_weight = functional.pad(image_weight, (0, 0, 0, 0, 0, 1))  # the unused 4th channel
        # These sum to `image_weight` exactly, and each is within _MAX_WEIGHT.
        copy_weights = [(image_weight + index) // IMAGE_COPIES for index in range(IMAGE_COPIES)]

        # Reorder the output channels from (color, row, column) to (row, column, color).
        order = torch.arange(len(gain)).view(3, -1).T.flatten()
        flat_accumulator = weight.sum((2, 3)) @ quantized_input[0, :, 0, 0]
        quantized_layer.weight[: len(order)] = torch.cat([weight, *copy_weights], 1)[order]
        quantized_layer.bias[: len(order)] = -flat_accumulator[order]
        quantized_layer.step[: len(order)] = 1 / gain[order]


@torch.no_grad()
def quantize_network(
    network: DBDN, lr_patches: Pixels, reporter: Reporter = SILENT_REPORTER
) -> DBDN:
    """Return a quantized copy of `network`, calibrated on uint8 (N, H, W, 3) patches."""
    images = torch.from_numpy(lr_patches).permute(0, 3, 1, 2).float()
    images = torch.cat([torch.zeros_like(images[:1]), images])
    network = copy.deepcopy(network)
    layers = create_quantized_layers(network, folded=True)
    with reporter.track_progress("Calibrating", len(layers), "fraction") as update:
        for done, (name, layer) in enumerate(layers.items(), 1):
            calibrator = _LayerCalibrator(cast(Conv, network.get_submodule(name)), layer)
            calibrator.register_forward_hook(lambda *_, done=done: update(done, ""))
            network.set_submodule(name, calibrator)
        network(_Activations(images / 255, images))
    for name, layer in layers.items():
        network.set_submodule(name, layer)
    return network
