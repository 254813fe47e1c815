"""Other architectures in `benchmark` and `compare`."""

import numpy as np
import onnx
from helpers import save_image
from onnx import helper, numpy_helper


def save_onnx_model():
    """×2: one 3×3 convolution from 3 to 12 channels, without a bias."""
    nodes = [
        helper.make_node("Conv", ["lr", "weight"], ["features"], pads=[1] * 4),
        helper.make_node("DepthToSpace", ["features"], ["sr"], blocksize=2, mode="CRD"),
    ]
    lr, sr = (
        helper.make_tensor_value_info(
            name, onnx.TensorProto.FLOAT, [1, 3, f"{name}_h", f"{name}_w"]
        )
        for name in ("lr", "sr")
    )
    weight = numpy_helper.from_array(np.full((12, 3, 3, 3), 1 / 27, np.float32), "weight")
    graph = helper.make_graph(nodes, "network", [lr], [sr], [weight])
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), "model.onnx")


def test_foreign_model_has_costs_and_equal_scores_in_both_commands(dbdn):
    save_onnx_model()
    flags = ("-m", "model.onnx", "--json")
    (result,) = dbdn("benchmark", "--data", save_image("hr.png"), *flags).json["results"]
    assert (result["scale"], result["precision"]) == (2, "float32")
    assert result["parameters"] == 12 * 3 * 9
    assert result["multiply_adds"] == 12 * 3 * 9 * 640 * 360
    document = dbdn("compare", "--reference", "hr.png", *flags).json
    assert (document["scale"], document["results"][1]["psnr"]) == (2, result["psnr"])
