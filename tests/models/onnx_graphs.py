"""Builds small ONNX graphs whose output is known: nearest-neighbor upscaling of the negative."""

from pathlib import Path

import numpy as np
import onnx
from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info


def compute_expected(pixels, scale):
    return (np.iinfo(pixels.dtype).max - pixels).repeat(scale, 0).repeat(scale, 1)


class GraphBuilder:
    """Each call appends one node that takes the previous node's output."""

    def __init__(self, input_shape=("n", 3, "h", "w"), dtype=np.float32):
        self.input_shape, self.dtype = input_shape, np.dtype(dtype)
        self.nodes, self.initializers, self.output = [], [], "input.1"

    def add_constant(self, value):
        name = f"constant{len(self.initializers)}"
        self.initializers.append(onnx.numpy_helper.from_array(np.asarray(value), name))
        return name

    def add(self, operator, *operands, **attributes):
        names = [item if isinstance(item, str) else self.add_constant(item) for item in operands]
        inputs, self.output = [self.output, *names], f"tensor{len(self.nodes)}"
        self.nodes.append(make_node(operator, inputs, [self.output], **attributes))
        return self

    def add_negative_upscale(self, scale, channel_count=3):
        weight = -np.eye(channel_count, dtype=self.dtype).repeat(scale**2, 0)[..., None, None]
        self.add("Conv", weight, np.ones(len(weight), self.dtype))
        return self.add("DepthToSpace", blocksize=scale, mode="CRD")

    def save(self, path="m.onnx", output_shape=None, **options):
        element_type = onnx.helper.np_dtype_to_tensor_dtype(self.dtype)
        graph = make_graph(
            self.nodes,
            "test",
            [make_tensor_value_info("input.1", element_type, self.input_shape)],
            [make_tensor_value_info(self.output, element_type, output_shape)],
            self.initializers,
        )
        model = make_model(graph, opset_imports=[make_opsetid("", 17)], ir_version=8)
        onnx.save(model, path, **options)
        return Path(path)
