"""Finds the GPUs, checks their output, and measures them against the CPU."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from dbdn_cli.engines.engine import Engine, Precision
from dbdn_cli.images.pixels import Pixels, get_max_value
from dbdn_cli.upscaling.tiling import Tiler
from dbdn_cli.utils import devices
from dbdn_cli.utils.devices import GpuBackend
from dbdn_cli.utils.errors import DbdnError, Parameter

# A GPU needs a large tile to reach its speed, and a slow device must not get one.
_PROBE_SIZES = (32, 64, 128, 256, 512)
_MIN_PROBE_SECONDS = 0.05
_CHECK_SIZE = 16
# From the CPU's float32 output, in 8-bit values.
_MAX_MEAN_DIFFERENCES = {"float32": 0.1, "float16": 1}


class WrongOutputError(Exception):
    """A device computed without an error, but incorrectly."""


def get_backend_name(device: str) -> GpuBackend:
    return "webgpu" if device == "webgpu" else "torch"


def list_gpus(backend: GpuBackend) -> list[str]:
    if backend == "torch":
        return devices.list_torch_gpus() if devices.has_gpu_driver() else []
    from dbdn_cli.engines.onnx_engine import list_webgpu_devices

    return ["webgpu"] if list_webgpu_devices() else []


def resolve_named_device(name: str) -> str:
    """Raises DbdnError if the device `name` is absent."""
    if name != "webgpu":
        return devices.resolve_device(name)
    if not list_gpus("webgpu"):
        raise DbdnError(
            t"{Parameter('device', name)}: no GPU was found. Install its driver, or choose cpu."
        )
    return name


def reject_black_output(engine: Engine, tiles: Pixels) -> Pixels:
    """Drivers return zeros after a reset or a failed allocation, and NaNs are cast to zero."""
    result = engine(tiles)
    for tile, output in zip(tiles, result, strict=True):
        if output.max() == 0 and tile.max() > get_max_value(tile) // 32:
            raise WrongOutputError("returned a black tile")
    return result


def _create_probe(tiler: Tiler, size: int, tile_count: int = 1) -> Pixels:
    shape = (tile_count, *(tiler.fixed_size or (size, size)), 3)
    return np.random.default_rng(0).integers(112, 144, shape, np.uint8)


def check_output(tiler: Tiler, precision: Precision, reference: Tiler) -> None:
    probe = _create_probe(tiler, _CHECK_SIZE)
    with ThreadPoolExecutor(1) as executor:  # an engine changes its thread's current device
        actual = executor.submit(tiler.run_batch, probe).result()
    if (
        abs(actual.astype(int) - reference.run_batch(probe)).mean()
        > _MAX_MEAN_DIFFERENCES[precision]
    ):
        raise WrongOutputError("computed other pixels than the CPU")


def measure_throughput(tiler: Tiler, thread_count: int) -> float:
    """Return the input pixels per second, with as many tiles in flight as a job has."""
    concurrency = min(tiler.max_concurrency or thread_count, thread_count)
    throughput = 0.0
    with ThreadPoolExecutor(concurrency) as executor:
        for size in _PROBE_SIZES:
            batch = _create_probe(tiler, size, tiler.batch_size)
            for _ in range(2):  # the first run of a size compiles kernels and allocates
                start = time.perf_counter()
                list(executor.map(tiler.run_batch, [batch] * concurrency))
                seconds = time.perf_counter() - start
            throughput = max(throughput, concurrency * batch[..., 0].size / seconds)
            if seconds > _MIN_PROBE_SECONDS or tiler.fixed_size or 0 < tiler.tile_size <= size:
                break
    return throughput
