"""Derives a graph's receptive radius and cost from its operators and the shapes of its tensors."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import onnx

from dbdn_cli.models.descriptor import LIVE_TENSOR_COUNT
from dbdn_cli.models.onnx.signature import Signature

type Shapes = dict[str, tuple[int, ...]]

# The metadata of a graph that dbdn exported.
PARAMETER_COUNT_KEY = "dbdn.parameter_count"
# An output element depends only on the inputs at the same position in the image.
_POINTWISE_OPERATORS = frozenset(
    "Abs Add BatchNormalization Cast Clip Concat DepthToSpace Div Elu Erf Exp Gelu HardSigmoid "  # noqa: SIM905
    "HardSwish Identity LeakyRelu Max Min Mish Mul Neg Pow PRelu Relu Sigmoid Softplus Split Sqrt "
    "Sub Tanh".split()
)
_UNKNOWN_BYTES_PER_PIXEL = 4096


@dataclass(frozen=True)
class GraphAnalysis:
    """Per input pixel. The first two are None unless the graph is purely convolutional."""

    receptive_radius: int | None
    macs_per_pixel: int | None
    bytes_per_pixel: int
    parameter_count: int


def _get_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}


def _infer_shapes(model: onnx.ModelProto, input_name: str, input_shape: tuple[int, ...]) -> Shapes:
    """Return the shapes that follow from `input_shape`. Modifies `model`."""
    graph = model.graph
    # Declared shapes can be stale, or have symbolic sizes that inference would keep.
    del graph.value_info[:], graph.output[:]
    [tensor] = (value.type.tensor_type for value in graph.input if value.name == input_name)
    tensor.shape.ClearField("dim")
    for size in input_shape:
        tensor.shape.dim.add().dim_value = size
    try:
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    except onnx.shape_inference.InferenceError, onnx.checker.ValidationError:
        return {}
    shapes = {
        value.name: tuple(axis.dim_value for axis in value.type.tensor_type.shape.dim)
        for value in (*graph.input, *graph.value_info)
        if value.type.tensor_type.HasField("shape")
    }
    shapes |= {initializer.name: tuple(initializer.dims) for initializer in graph.initializer}
    return {name: shape for name, shape in shapes.items() if all(shape)}


def _get_operator_radius(node: onnx.NodeProto, shapes: Shapes, height: int) -> Fraction | None:
    """Return how far `node` reads, in pixels of an input of `height` rows, or None if unknown."""
    attributes = _get_attributes(node)
    input_shape, output_shape = shapes.get(node.input[0], ()), shapes.get(node.output[0], ())
    if node.domain not in ("", "ai.onnx") or len(output_shape) != 4:
        return None
    if node.op_type in _POINTWISE_OPERATORS:
        return Fraction(0) if attributes.get("axis", 1) in (1, -3) else None
    if node.op_type == "Transpose":
        return Fraction(0) if attributes.get("perm") in ([0, 3, 1, 2], [0, 2, 3, 1]) else None
    if node.op_type == "Conv" and input_shape[2:] == output_shape[2:] and node.input[1] in shapes:
        kernel_size, dilation = shapes[node.input[1]][2:], max(attributes.get("dilations", [1]))
        distance = max([dilation * (max(kernel_size) // 2), *attributes.get("pads", [])])
        return Fraction(distance * height, input_shape[2])
    if node.op_type == "Resize" and input_shape:
        transformation = attributes.get("coordinate_transformation_mode", b"half_pixel")
        is_upscaling = all(b % a == 0 for a, b in zip(input_shape, output_shape, strict=True))
        if is_upscaling and transformation in (b"asymmetric", b"half_pixel", b"pytorch_half_pixel"):
            return Fraction(2 if attributes.get("mode") == b"cubic" else 1)
    return None


def _count_parameters(model: onnx.ModelProto) -> int:
    for entry in model.metadata_props:
        if entry.key == PARAMETER_COUNT_KEY and entry.value.isdecimal():
            return int(entry.value)
    resize_arguments = {
        name for node in model.graph.node if node.op_type == "Resize" for name in node.input
    }
    return sum(
        math.prod(tensor.dims)
        for tensor in model.graph.initializer
        if tensor.data_type != onnx.TensorProto.INT64 and tensor.name not in resize_arguments
    )


def analyze_graph(graph: bytes, signature: Signature) -> GraphAnalysis:
    model = onnx.load_from_string(graph)
    height, width = signature.size_requirements.compute_padded_size(64, 64)
    shapes = _infer_shapes(model, signature.input_name, signature.get_input_shape(height, width))
    pixel_count = signature.batch_size * height * width

    # The tensors that depend on the image, with their receptive radii.
    radii = {signature.input_name: Fraction(0)}
    is_convolutional, mac_count = True, 0
    for node in model.graph.node:
        # A subgraph can read the image without naming it as an input.
        is_convolutional &= not any(item.HasField("g") for item in node.attribute)
        if input_radii := [radii[name] for name in node.input if name in radii]:
            radius = _get_operator_radius(node, shapes, height)
            radii |= dict.fromkeys(node.output, max(input_radii) + (radius or 0))
            if radius is None:
                is_convolutional = False
            elif node.op_type == "Conv":
                kernel_length = math.prod(shapes[node.input[1]][1:])
                mac_count += math.prod(shapes[node.output[0]]) * kernel_length

    max_length = max(math.prod(shapes.get(name, ())) for name in radii)
    bytes_per_pixel = math.ceil(LIVE_TENSOR_COUNT * 4 * max_length / (height * width))
    if not radii.keys() <= shapes.keys():
        bytes_per_pixel = max(bytes_per_pixel, _UNKNOWN_BYTES_PER_PIXEL)
    return GraphAnalysis(
        math.ceil(max(radii.values())) if is_convolutional else None,
        mac_count // pixel_count if is_convolutional else None,
        bytes_per_pixel,
        _count_parameters(model),
    )
