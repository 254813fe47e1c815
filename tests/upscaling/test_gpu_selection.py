"""Simulates GPUs by engines that advance a clock, fail, or compute wrong pixels."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from custom_networks import WarningRecorder, create_custom_upscaler, upsample
from helpers import make_noise

from dbdn_cli import DbdnError, Upscaler
from dbdn_cli.upscaling import gpus

PIXELS = make_noise(90, 70, 3)
LARGE_JOB_MACS = 10**10


def raise_error(error):
    def run_engine(tiles):
        raise error

    return run_engine


FAULTY_ENGINES = {
    "check its driver": raise_error(RuntimeError("no kernel image is available")),
    "out of memory": raise_error(MemoryError()),
    "black": lambda tiles: upsample(tiles) * 0,
}


@pytest.fixture
def machine(monkeypatch):
    """`seconds_per_pixel` lists the devices. `engines` overrides what they compute."""
    machine = SimpleNamespace(seconds_per_pixel={"cpu": 1e-5}, engines={}, clock=0, calls=[])
    machine.reporter = WarningRecorder()

    def list_gpus(backend):
        names = [name for name in machine.seconds_per_pixel if name != "cpu"]
        return [name for name in names if (name == "webgpu") == (backend == "webgpu")]

    def create_engine(device, precision, thread_count):
        def run_engine(tiles):
            machine.calls.append(device)
            machine.clock += tiles[..., 0].size * machine.seconds_per_pixel[device]
            return machine.engines.get(device, upsample)(tiles)

        if machine.engines.get(device) == "uncreatable":
            raise RuntimeError("no adapter")
        return run_engine

    def upscale(macs_per_pixel=1, backends=("torch", "webgpu"), **options):
        """Return the device that is in use after two images."""
        fields = {"gpu_backends": backends, "macs_per_pixel": macs_per_pixel}
        upscaler = create_custom_upscaler(
            create_engine, fields, reporter=machine.reporter, **{"threads": 1} | options
        )
        for _ in range(2):
            np.testing.assert_array_equal(upscaler(PIXELS), upsample(PIXELS[None])[0])
        assert upscaler.runtime.get_backend(2).device == machine.calls[-1]
        return machine.calls[-1]

    machine.upscale = upscale
    monkeypatch.setattr(gpus, "list_gpus", list_gpus)
    monkeypatch.setattr(gpus, "time", SimpleNamespace(perf_counter=lambda: machine.clock))
    return machine


@pytest.mark.parametrize("order", list(itertools.permutations(["cpu", "cuda:0", "webgpu"])))
def test_auto_selects_fastest_device(order, machine):
    machine.seconds_per_pixel = dict(zip(order, (1e-6, 2e-6, 1e-3), strict=True))
    assert machine.upscale(LARGE_JOB_MACS) == order[0]
    assert not machine.reporter.warnings


def test_auto_skips_backend_whose_libraries_do_not_load(machine, monkeypatch):
    def list_gpus(backend):
        if backend == "torch":
            raise OSError("libcudnn.so.9: cannot open shared object file")
        return ["webgpu"]

    machine.seconds_per_pixel["webgpu"] = 1e-9
    monkeypatch.setattr(gpus, "list_gpus", list_gpus)
    assert machine.upscale(LARGE_JOB_MACS) == "webgpu"
    assert len(machine.reporter.warnings) == 1


def test_webgpu_library_that_does_not_load_raises_dbdn_error(monkeypatch):
    def register_webgpu():
        raise RuntimeError("Failed to load library")

    monkeypatch.setattr("dbdn_cli.engines.onnx_engine._register_webgpu", register_webgpu)
    with pytest.raises(DbdnError, match="no GPU"):
        Upscaler(device="webgpu")


@pytest.mark.parametrize(
    ("device", "precision"), [("cpu", "int8"), ("cuda:1", "float16"), ("mps", "float16")]
)
def test_only_8_bit_images_use_reduced_precision(device, precision, monkeypatch):
    monkeypatch.setattr(gpus, "resolve_named_device", lambda name: name)
    runtime = Upscaler("fast", device=device).runtime
    assert runtime.get_backend(2) == (device, precision)
    assert runtime.get_backend(2, is_16_bit=True) == (device, "float32")


def test_auto_small_job_touches_no_gpu(machine):
    machine.seconds_per_pixel["webgpu"] = 1e-9
    machine.upscale()
    assert set(machine.calls) == {"cpu"}


@pytest.mark.parametrize(
    ("cause", "engine"),
    [
        *FAULTY_ENGINES.items(),
        ("check its driver", "uncreatable"),
        ("other pixels", lambda tiles: upsample(tiles)[..., ::-1]),
    ],
)
def test_auto_skips_faulty_gpu_with_warning(cause, engine, machine):
    machine.seconds_per_pixel |= {"cuda:0": 1e-9, "cuda:1": 1e-8, "cuda:2": 1e-8}
    machine.engines["cuda:0"] = engine
    assert machine.upscale(LARGE_JOB_MACS) == "cuda:1"
    (warning,) = machine.reporter.warnings
    assert "cuda:0" in warning and cause in warning and "cuda:2" not in machine.calls


@pytest.mark.parametrize("working_call_count", [0, 3])
@pytest.mark.parametrize("cause", FAULTY_ENGINES)
def test_gpu_failure_in_job_continues_on_cpu_with_one_warning(cause, working_call_count, machine):
    engines = itertools.chain(
        [upsample] * working_call_count, itertools.repeat(FAULTY_ENGINES[cause])
    )
    machine.seconds_per_pixel["webgpu"] = 0
    machine.engines["webgpu"] = lambda tiles: next(engines)(tiles)
    assert machine.upscale(device="webgpu", tile=20, threads=3) == "cpu"
    (warning,) = machine.reporter.warnings
    assert "webgpu" in warning and cause in warning and "kernel" not in warning


@pytest.mark.parametrize("engine", ["uncreatable", lambda tiles: upsample(tiles) | 1])
def test_webgpu_that_fails_its_check_continues_on_cpu_with_warning(engine, machine):
    machine.seconds_per_pixel["webgpu"], machine.engines["webgpu"] = 0, engine
    assert machine.upscale(device="webgpu") == "cpu"
    assert len(machine.reporter.warnings) == 1


def test_gpu_out_of_memory_halves_tile_and_stays_on_gpu(machine):
    def run_small_tiles(tiles):
        return (upsample if tiles[..., 0].size < 2000 else FAULTY_ENGINES["out of memory"])(tiles)

    machine.seconds_per_pixel["webgpu"], machine.engines["webgpu"] = 0, run_small_tiles
    assert machine.upscale(device="webgpu") == "webgpu"
    assert machine.calls.count("cpu") == 1  # the check of its output


def test_device_that_model_does_not_support_warns_and_names_others(machine):
    machine.seconds_per_pixel["webgpu"] = 0
    assert machine.upscale(backends=("torch",), device="webgpu") == "cpu"
    (warning,) = machine.reporter.warnings
    assert "webgpu" in warning and "cuda" in warning


def test_absent_webgpu_device_raises(machine):
    with pytest.raises(DbdnError, match="device=webgpu: no GPU"):
        Upscaler(device="webgpu")
