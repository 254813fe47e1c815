"""Rewrites the parts of a graph that fail or are slow in ONNX Runtime."""

import onnx
from onnx import numpy_helper
from onnx.helper import make_node


def clear_symbolic_sizes(graph: bytes) -> bytes:
    """Remove the names of dynamic axes, and the declared shapes of intermediate tensors.

    Exporters often name the input's and the output's axes alike. ONNX Runtime then takes their
    sizes as equal, and fails when it reuses one's buffer for the other.
    """
    model = onnx.load_from_string(graph)
    del model.graph.value_info[:]
    for value in (*model.graph.input, *model.graph.output):
        for axis in value.type.tensor_type.shape.dim:
            axis.ClearField("dim_param")
    return bytes(model.SerializeToString())


def replace_prelu(graph: bytes) -> bytes:
    """Compute each PRelu(x) after a convolution as slope·x + (1 − slope)·Relu(x).

    ONNX Runtime convolves in a blocked memory layout, and converts from it and back around
    every PRelu. Depthwise convolutions, Relu and Add stay in that layout.
    """
    model = onnx.load_from_string(graph)
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    convolved = {node.output[0] for node in model.graph.node if node.op_type == "Conv"}
    nodes = []
    for node in model.graph.node:
        is_candidate = node.op_type == "PRelu" and node.input[0] in convolved
        tensor = initializers.get(node.input[1]) if is_candidate else None
        is_per_channel = tensor and tensor.dims[-2:] == [1, 1] and max(tensor.dims) > 1
        if not (tensor and is_per_channel and tensor.data_type == onnx.TensorProto.FLOAT):
            nodes.append(node)
            continue
        slopes = numpy_helper.to_array(tensor).reshape(-1, 1, 1, 1)
        source, result = node.input[0], node.output[0]
        slope, complement, rectified, linear, positive = (f"{result}/dbdn/{n}" for n in range(5))
        model.graph.initializer.append(numpy_helper.from_array(slopes, slope))
        model.graph.initializer.append(numpy_helper.from_array(1 - slopes, complement))
        nodes += [
            make_node("Relu", [source], [rectified]),
            make_node("Conv", [source, slope], [linear], group=len(slopes)),
            make_node("Conv", [rectified, complement], [positive], group=len(slopes)),
            make_node("Add", [linear, positive], [result]),
        ]
    if len(nodes) == len(model.graph.node):
        return graph
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return bytes(model.SerializeToString())
