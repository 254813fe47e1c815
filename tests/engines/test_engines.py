import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, BrokenBarrierError

import numpy as np
import onnx
import pytest
import torch
from helpers import compute_max_difference, make_noise, make_photo, save_image, save_random_weights
from skimage.metrics import peak_signal_noise_ratio

from dbdn_cli import Upscaler
from dbdn_cli.engines.torch_engine import TorchEngine
from dbdn_cli.images import resample
from dbdn_cli.images.pixels import pad_to_four_channels
from dbdn_cli.models import catalog
from dbdn_cli.models.dbdn.config import NetworkConfig
from dbdn_cli.models.dbdn.graphs import BUNDLED_GRAPHS_DIRECTORY, get_graph_name
from dbdn_cli.models.dbdn.onnx_engine import DbdnOnnxEngine
from dbdn_cli.models.dbdn.quantized_network import replace_convolutions
from dbdn_cli.models.dbdn.serialization import load_network
from dbdn_cli.models.dbdn.weights import open_weights
from dbdn_cli.utils import devices

BUNDLED = [
    (name, scale) for name, model in catalog.load_catalog().items() for scale in model.scales
]
WITH_INT8 = [(name, scale) for name, scale in BUNDLED if name != "classic"]


@pytest.mark.parametrize(("name", "scale"), BUNDLED)
def test_onnx_engine_bundled_graph_matches_torch(name, scale):
    weights, tiles = catalog.Model(name).get_weights(scale), make_photo(30, 41)[None]
    torch_result = TorchEngine(load_network(weights), "cpu", half=False)(tiles)
    assert (
        compute_max_difference(DbdnOnnxEngine(weights, 1, full_precision=True)(tiles), torch_result)
        <= 1
    )
    assert (
        compute_max_difference(
            TorchEngine(load_network(weights), "cpu", half=True)(tiles), torch_result
        )
        <= 1
    )


@pytest.mark.parametrize(("name", "scale"), WITH_INT8)
def test_int8_graph_matches_quantized_network_and_cannot_overflow(name, scale):
    weights, tiles = catalog.Model(name).get_weights(scale), make_noise(1, 30, 41, 3)
    tensors = weights.load_tensors("int8")
    quantized_network = replace_convolutions(load_network(weights), weights.is_int8_folded)
    quantized_network.load_state_dict({key: torch.tensor(value) for key, value in tensors.items()})
    expected = quantized_network(torch.from_numpy(pad_to_four_channels(tiles)).permute(0, 3, 1, 2))
    assert (
        compute_max_difference(DbdnOnnxEngine(weights, 1, full_precision=False)(tiles), expected)
        <= 1
    )
    assert all(abs(t.astype(int)).max() <= 64 for t in tensors.values() if t.dtype == np.int8)


@pytest.mark.parametrize(("name", "scale"), WITH_INT8)
def test_int8_psnr_is_within_0_05_db_of_float32(name, scale):
    hr = make_photo(240, 240, 20, 100)
    lr = resample.downscale(hr, scale)
    float_psnr, int8_psnr = (
        peak_signal_noise_ratio(hr, Upscaler(name, scale, full_precision=full)(lr))
        for full in (True, False)
    )
    assert 0 < abs(float_psnr - int8_psnr) <= 0.05


@pytest.mark.parametrize(("variant", "scale"), [("dbdn", 4), ("dbdn+", 3), ("small", 2)])
def test_custom_network_is_exported_once_and_tiles_exactly(variant, scale, monkeypatch):
    path = save_random_weights("m.safetensors", NetworkConfig(variant, 8, 8, 2, 1), scale)
    pixels = make_photo(40, 50)
    torch_result = TorchEngine(load_network(open_weights(path)), "cpu", half=False)(pixels[None])
    assert (
        compute_max_difference(
            DbdnOnnxEngine(open_weights(path), 1, False)(pixels[None]), torch_result
        )
        <= 1
    )
    monkeypatch.delattr(torch.onnx, "export")
    untiled, tiled = (Upscaler(path, scale, tile=tile)(pixels) for tile in (0, 9))
    assert compute_max_difference(untiled, tiled) <= 1


def test_torch_engine_float16_overflow_falls_back_to_float32():
    path = save_random_weights("m.safetensors", NetworkConfig("dbdn", 8, 8, 1, 1), 2)
    engines = [TorchEngine(load_network(open_weights(path)), "cpu", half) for half in (True, False)]
    for engine in engines:
        engine.network.head.weight.data *= 1e4
        engine.network.tail[1].weight.data /= 1e4
    half, full = (engine(make_photo()[None]) for engine in engines)
    assert (half == full).all() and full.mean() > 50


def test_cpu_commands_import_no_torch_and_disable_telemetry():
    save_image("a.png")
    save_image("16.png", make_noise(9, 9, dtype=np.uint16))
    script = """
import os, sys
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
from dbdn_cli.cli import run
run(["--help"]), run(["train", "--help"]), run(["--version"])
assert not {"numpy", "rich"} & set(sys.modules)
for model in ("photo", "classic", "fast"):
    for scale in "234":
        assert not run(["upscale", "a.png", "16.png", "-m", model, "-s", scale, "--overwrite"])
assert not run(["models"]) and not run(["benchmark", "--data", "a.png"])
assert "torch" not in sys.modules and os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_bundled_graphs_contain_no_paths_or_weights():
    graphs = list(BUNDLED_GRAPHS_DIRECTORY.glob("*.onnx"))
    expected = {
        get_graph_name(catalog.Model(name).get_weights(scale), int8)
        for models, int8 in ((BUNDLED, False), (WITH_INT8, True))
        for name, scale in models
    }
    assert {path.name for path in graphs} == expected
    for path in graphs:
        assert b".py" not in path.read_bytes()
        graph = onnx.load(path, load_external_data=False).graph
        assert sum(len(tensor.raw_data) for tensor in graph.initializer) < 1000


def test_torch_engine_selects_its_gpu_before_any_other_cuda_call(monkeypatch):
    engine, calls = TorchEngine(torch.nn.Identity(), "cpu", half=False), []
    engine.device = torch.device("cuda:3")

    def pin_memory(tensor):
        calls.append("pin_memory")
        raise RuntimeError("CUDA out of memory")

    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    with pytest.raises(MemoryError):
        engine(make_photo()[None])
    assert calls == [torch.device("cuda:3"), "pin_memory"]


def test_torch_engines_never_run_concurrently_on_mps():
    barrier = Barrier(2)

    class WaitingNetwork(torch.nn.Module):
        def forward(self, images):
            barrier.wait(timeout=0.3)  # passes only if the other engine runs too
            return torch.zeros(images.shape)

    # "meta" takes the code path of MPS.
    engines = [TorchEngine(WaitingNetwork(), "meta", half=False) for _ in range(2)]
    for engine in engines:
        engine._upscale_tiles = lambda tiles, *_, network=engine.network: network(tiles)
    with ThreadPoolExecutor(2) as executor:
        futures = [executor.submit(engine, make_noise(1, 4, 4, 3)) for engine in engines]
    assert all(isinstance(future.exception(), BrokenBarrierError) for future in futures)


def test_torch_engine_scales_float16_output_in_float32():
    class HalfOutput(torch.nn.Module):
        def forward(self, images):
            return images.half()

    tiles = make_noise(1, 9, 9, 3, dtype=np.uint16)
    expected = ((tiles / np.float32(65535)).astype(np.float16).astype(np.float32) * 65535).round()
    np.testing.assert_array_equal(TorchEngine(HalfOutput(), "cpu", half=True)(tiles), expected)


def test_gpu_batched_tiling_matches_cpu(monkeypatch):
    # "cpu:0" takes the GPU code path, on torch's CPU device.
    monkeypatch.setattr(devices, "resolve_device", lambda name: "cpu:0")
    pixels = np.dstack([make_photo(50, 150), make_photo(50, 150, 200)[..., 0]])
    upscaler = Upscaler(device="cuda", tile=30, full_precision=True)
    torch_result = upscaler(pixels)
    assert upscaler.runtime.get_backend(2) == ("cpu:0", "float32")
    assert compute_max_difference(torch_result, Upscaler(full_precision=True)(pixels)) <= 1
