"""Exports a torch module as one self-contained ONNX graph."""

import logging
import warnings

import torch
from torch import nn

from dbdn_cli.models.onnx.analysis import PARAMETER_COUNT_KEY


def export_module(module: nn.Module, channel_count: int) -> bytes:
    """The graph maps the float32 `input` (N, `channel_count`, H, W), of any size, to `output`."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module.eval(),
            (torch.zeros(2, channel_count, 8, 9),),
            input_names=["input"],
            output_names=["output"],
            dynamic_shapes=({0: "batch", 2: "height", 3: "width"},),
            opset_version=18,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    graph = model.graph
    # Debug metadata contains the paths of this installation.
    del graph.value_info[:]
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")
    # The exporter merges identical tensors, so the initializers do not give this count.
    parameter_count = sum(parameter.numel() for parameter in module.parameters())
    model.metadata_props.add(key=PARAMETER_COUNT_KEY, value=str(parameter_count))
    return bytes(model.SerializeToString())
