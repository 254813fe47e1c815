import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from threading import Event, Lock

import cv2
import numpy as np
import pytest
from custom_networks import WarningRecorder, create_custom_upscaler, upsample
from helpers import load_image, make_noise, make_photo, save_image
from hypothesis import given
from hypothesis import strategies as st

from dbdn_cli import Upscaler
from dbdn_cli.models.catalog import Model
from dbdn_cli.upscaling import alpha, runtime
from dbdn_cli.upscaling.tile_planning import plan_tiles
from dbdn_cli.utils.memory import get_available_memory
from dbdn_cli.utils.workers import WorkerPool

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs cgroups or RLIMIT_AS")


@linux_only
@pytest.mark.parametrize("name", ["a/memory.max", "a/b/memory.max", "memory/memory.limit_in_bytes"])
def test_get_available_memory_follows_cgroup_limit(name, tmp_path):
    def write_file(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    write_file("membership", "0::/a/b\n")
    write_file("memory.max", "max\n")
    assert get_available_memory(tmp_path, tmp_path / "membership") > 100e6
    write_file(name, "1000000\n")  # less than this process uses
    assert get_available_memory(tmp_path, tmp_path / "membership") == 0


@given(thread_count=st.integers(1, 256))
def test_plan_tiles_classic_stays_within_budget_and_uses_all_threads(thread_count):
    descriptor = Model("classic").get_descriptor(2)
    options = {"tile_size": None, "ensemble": False, "available_memory": 10**12}
    plan = plan_tiles(descriptor, "cpu", "float32", thread_count=thread_count, **options)
    concurrency = plan.max_concurrency or thread_count
    pixel_count = concurrency * (plan.tile_size + 2 * plan.overlap) ** 2
    assert pixel_count * descriptor.bytes_per_pixel < 1.3e9
    assert concurrency + plan.engine_thread_count - 1 == thread_count


def test_concurrent_images_share_one_budget(monkeypatch):
    monkeypatch.setattr(runtime, "get_available_memory", lambda: 10**9)
    lock, is_over_budget, running, peaks = Lock(), Event(), [], []

    def run_engine(tiles):
        with lock:
            running.append(tiles[..., 0].size * 100_000)
            peaks.append(sum(running))
            if sum(running) > 300e6:
                is_over_budget.set()
        is_over_budget.wait(0.05)  # lets the other threads enter, if they can
        with lock:
            running.pop()
        return upsample(tiles)

    fields = {"bytes_per_pixel": 100_000, "is_lightweight": False}
    upscaler = create_custom_upscaler(lambda *_: run_engine, fields, threads=6)
    with ThreadPoolExecutor(6) as executor:
        list(executor.map(upscaler, [make_noise(33, 33, 3)] * 6))
    assert len(peaks) == 6 and max(peaks) <= 300e6


def test_tile_larger_than_memory_is_halved_before_allocation_with_warning(monkeypatch):
    """A container kills the process instead of failing an allocation."""
    monkeypatch.setattr(runtime, "get_available_memory", lambda: 10**8)
    pixels, reporter, byte_counts = make_noise(300, 200, 3), WarningRecorder(), []

    def run_engine(tiles):
        byte_counts.append(tiles[..., 0].size * 10_000)
        return upsample(tiles)

    upscaler = create_custom_upscaler(
        lambda *_: run_engine, {"bytes_per_pixel": 10_000}, tile=0, reporter=reporter
    )
    np.testing.assert_array_equal(upscaler(pixels), upsample(pixels[None])[0])
    assert max(byte_counts) < 10**8 / 2 and len(reporter.warnings) == 1


def exhaust_opencv_memory(*_):
    cv2.resize(np.zeros((1, 1), np.float64), (2**28, 2**28))


def test_opencv_allocation_failure_in_worker_raises_memory_error():
    with pytest.raises(MemoryError):
        list(WorkerPool(2).map(exhaust_opencv_memory, [0]))
    with pytest.raises(cv2.error):
        list(WorkerPool(2).map(lambda size: cv2.resize(np.zeros((1, 1)), size), [(0, 0)]))


def test_opencv_allocation_failure_halves_tile():
    def run_engine(tiles):
        return exhaust_opencv_memory() if tiles.shape[2] > 100 else upsample(tiles)

    pixels, upscaler = make_noise(9, 150, 3), create_custom_upscaler(lambda *_: run_engine, {})
    np.testing.assert_array_equal(upscaler(pixels), upsample(pixels[None])[0])


def test_alpha_edge_correction_in_chunks_bounds_memory_and_keeps_pixels(monkeypatch):
    lr, indices = make_noise(102, 102, 4), np.arange(1, 101).repeat(2)
    original, outputs, peaks = lr[indices][:, indices], [], []
    for chunk_size in (999, 10**9):
        monkeypatch.setattr(alpha, "_EDGE_CHUNK_SIZE", chunk_size)
        outputs.append(np.roll(original, 1, 0))
        tracemalloc.start()
        alpha._correct_edge_colors(lr, outputs[-1], indices, indices)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert np.array_equal(*outputs) and (outputs[0] != np.roll(original, 1, 0)).any()
    assert peaks[0] < peaks[1] / 5


@linux_only
@pytest.mark.parametrize(
    ("megabytes", "options"),
    [
        (200, "--tile 0"),
        (300, "--tile 0 --threads 16"),
        # The estimate is wrong, so ONNX Runtime's allocation fails.
        (250, "--tile 0 underestimate"),
    ],
)
def test_upscale_under_address_space_limit_halves_tile(megabytes, options):
    pixels = np.tile(make_photo(300, 330), (3, 3, 1))
    save_image("a.bmp", pixels)
    script = """
import resource, sys
import pyvips
from dbdn_cli import Upscaler, cli
from dbdn_cli.engines import onnx_engine
from dbdn_cli.upscaling import tile_planning
megabytes, *options = sys.argv[1:]
if options[-1] == "underestimate":
    options.pop()
    tile_planning._TILE_FRACTION = 100
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + int(megabytes) * 10**6,) * 2)
sys.exit(cli.run(["upscale", "a.bmp", "-m", "fast", "-o", "b.png", *options]))
"""
    command = [sys.executable, "-c", script, str(megabytes), *options.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "do not fit in memory" in result.stderr, result.stderr
    expected = Upscaler("fast")(pixels[:320])
    np.testing.assert_array_equal(load_image("b.png")[:560], expected[:560])
