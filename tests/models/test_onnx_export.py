import os
from pathlib import Path

import numpy as np
import pytest
from helpers import compute_max_difference, list_files, make_photo, save_random_weights
from onnx_graphs import GraphBuilder

from dbdn_cli import Upscaler
from dbdn_cli.engines.onnx_engine import onnxruntime
from dbdn_cli.models.dbdn.config import NetworkConfig


@pytest.mark.parametrize(("name", "scale"), [("fast", 3), ("paper.safetensors", 4)])
def test_exported_graph_matches_full_precision(dbdn, name, scale):
    save_random_weights("paper.safetensors", NetworkConfig("dbdn", 4, 4, 1, 1), 4)
    result = dbdn("models", "export", name, "-s", scale, "-o", "out/m.onnx", "--json").json
    graph = Path(result["output"]).read_bytes()
    assert (
        list_files("out") == ["m.onnx"] and os.fsencode(Path(np.__file__).parents[1]) not in graph
    )
    session, upscaler = (
        onnxruntime.InferenceSession(graph),
        Upscaler(name, scale, full_precision=True),
    )
    half_gray = make_photo(40, 70)
    half_gray[:, :40] = 255 * (np.random.default_rng(0).random((40, 40, 1)) > 0.5)
    for pixels in (half_gray, make_photo(1, 1), make_photo(3, 37)):
        images = np.stack([pixels, pixels[::-1], pixels[:, ::-1]])
        [outputs] = session.run(None, {"input": images.transpose(0, 3, 1, 2) / np.float32(255)})
        assert outputs.min() >= 0 and outputs.max() <= 1
        for image, output in zip(images, outputs, strict=True):
            assert compute_max_difference(255 * output.transpose(1, 2, 0), upscaler(image)) <= 1
    reloaded = Upscaler("out/m.onnx")(half_gray)
    assert compute_max_difference(reloaded, upscaler(half_gray)) <= 1


@pytest.mark.parametrize(
    ("arguments", "words", "exit_code"),
    [
        (["fast", "-s", 5], ["--scale 5", "2, 3, 4"], 2),
        (["fast", "-o", "m.png"], ["m.png", ".onnx"], 2),
        (["fast", "-o", "m.onnx"], ["m.onnx", "--overwrite"], 1),
        (["m.onnx", "-o", "new.onnx"], ["m.onnx", "no DBDN"], 1),
        (["realesr-general"], ["realesr-general", "no DBDN"], 1),
    ],
)
def test_export_invalid_request_is_rejected(dbdn, arguments, words, exit_code):
    content = GraphBuilder().add_negative_upscale(2).save().read_bytes()
    dbdn("models", "export", *arguments, check=False).assert_error(*words, exit_code=exit_code)
    assert list_files() == ["m.onnx"] and Path("m.onnx").read_bytes() == content
