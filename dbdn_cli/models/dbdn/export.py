"""Exports the torch network as an ONNX graph without weights, one per network configuration."""

import logging
import warnings

import onnx
import torch
from torch import Tensor, nn

from dbdn_cli.models.dbdn.network import DBDN
from dbdn_cli.models.dbdn.quantized_network import IMAGE_CHANNELS, replace_convolutions
from dbdn_cli.models.dbdn.serialization import load_network
from dbdn_cli.models.dbdn.weights import Weights


# The bundled and cached graphs store the attribute and parameter names of these two wrappers.
class _FloatNetwork(nn.Module):
    """Maps integer tiles (N, H, W, 3) with values from 0 to `peak` to the same."""

    def __init__(self, network: DBDN) -> None:
        super().__init__()
        self.network = network

    def forward(self, tiles: Tensor, peak: Tensor) -> Tensor:
        result: Tensor = self.network(tiles.float().permute(0, 3, 1, 2) / peak)
        result = (result * peak).permute(0, 2, 3, 1)
        return result.round().clamp(min=0).minimum(peak).to(tiles.dtype)


class _QuantizedNetwork(nn.Module):
    def __init__(self, network: DBDN, folded: bool) -> None:
        super().__init__()
        self.int8 = replace_convolutions(network, folded)

    def forward(self, tiles: Tensor) -> Tensor:
        result: Tensor = self.int8(tiles.permute(0, 3, 1, 2))
        return result


def _reuse_concatenations(graph: onnx.GraphProto) -> None:
    """Rewrite Concat(a, b, c) as Concat(ab, c). ONNX Runtime has a cost per input per pixel."""
    concatenations: dict[tuple[str, ...], str] = {}
    for node in graph.node:
        if node.op_type == "Concat" and node.attribute[0].i == 1:
            inputs = tuple(node.input)
            for count in range(2, len(inputs)):
                if inputs[:count] in concatenations:
                    node.input[:] = concatenations[inputs[:count]], *inputs[count:]
            concatenations[inputs] = node.output[0]


def export_graph(weights: Weights, int8: bool) -> bytes:
    network = load_network(weights)
    module = _QuantizedNetwork(network, weights.is_int8_folded) if int8 else _FloatNetwork(network)
    example_inputs: tuple[Tensor, ...]
    if int8:
        example_inputs = (torch.zeros(1, 8, 9, IMAGE_CHANNELS, dtype=torch.uint8),)
    else:
        example_inputs = (torch.zeros(1, 8, 9, 3, dtype=torch.uint16), torch.tensor(255.0))
    tile_axes = {1: "height", 2: "width"}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module.eval(),
            example_inputs,
            dynamic_shapes=(tile_axes,) if int8 else (tile_axes, None),
            opset_version=18,
            optimize=False,  # it would fold weights into the graph
            verbose=False,
        )
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    graph, names = model.graph, module.state_dict().keys()
    for tensor in graph.initializer:
        if tensor.name in names:
            onnx.external_data_helper.set_external_data(tensor, "weights")
            tensor.ClearField("raw_data")
    if int8:
        _reuse_concatenations(graph)
    # Debug metadata contains the paths of this installation.
    del graph.value_info[:]
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")
    return bytes(model.SerializeToString())
