"""Runs WebGPU on Chromium's software adapter, in a process that has its environment variables."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import DBDN_COMMAND, compute_max_difference, load_image, make_photo, save_image

from dbdn_cli import Upscaler

DRIVER_PATH = Path("/usr/lib/chromium/vk_swiftshader_icd.json")
pytestmark = pytest.mark.skipif(
    not DRIVER_PATH.exists(), reason="needs Debian's chromium and libvulkan1"
)


def run_with_driver(command, driver_path):
    variables = {"ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1", "VK_DRIVER_FILES": str(driver_path)}
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def save_onnx_model(path):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18]>
        upscale (float[1, 3, h, w] lr) => (float[1, 3, H, W] sr) {
            subpixels = Conv <pads = [1, 1, 1, 1]> (lr, weight)
            sr = DepthToSpace <blocksize = 2> (subpixels)
        }""")
    weight = np.random.default_rng(0).random((12, 3, 3, 3), np.float32) / 14
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "weight"))
    onnx.save(model, path)


def test_webgpu_tiled_matches_cpu_at_every_scale_and_depth_without_torch():
    save_onnx_model("m.onnx")
    cases = [("fast", 2), ("fast", 3), ("fast", 4), ("m.onnx", 2)]
    pixels = make_photo(4, 16)
    images = [pixels, pixels.astype(np.uint16) * 256 + 77]
    np.savez("images.npz", *images)
    script = f"""
import sys
import numpy as np
from dbdn_cli import Upscaler
results = []
for model, scale in {cases}:
    upscaler = Upscaler(model, scale, device="webgpu", tile=8, threads=2)
    results += [upscaler(image) for image in np.load("images.npz").values()]
    assert upscaler.runtime.get_backend(scale).device == "webgpu"
assert "torch" not in sys.modules
np.savez("results.npz", *results)
"""
    run_with_driver([sys.executable, "-c", script], DRIVER_PATH)
    upscalers = [Upscaler(*case, device="cpu", full_precision=True) for case in cases]
    expected = [upscaler(image) for upscaler in upscalers for image in images]
    with np.load("results.npz") as results:
        for actual, reference in zip(results.values(), expected, strict=True):
            assert actual.dtype == reference.dtype
            assert compute_max_difference(actual, reference) <= 1


def test_webgpu_without_driver_warns_and_continues_on_cpu():
    command = [*DBDN_COMMAND, "upscale", save_image("a.png"), "--device", "webgpu"]
    result = run_with_driver(command, "missing.json")
    assert "Continuing on the CPU" in result.stderr and result.stdout == "a_x2.png\n"
    np.testing.assert_array_equal(load_image("a_x2.png"), Upscaler(device="cpu")(make_photo()))
