"""Runs `Upscaler` on a model that is no DBDN."""

from concurrent.futures import CancelledError, ThreadPoolExecutor
from threading import Barrier, Event

import numpy as np
import pytest
from custom_networks import create_custom_upscaler, upsample
from helpers import make_noise, make_photo
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import ndimage

from dbdn_cli import Upscaler
from dbdn_cli.images.raster import Raster
from dbdn_cli.models.descriptor import SizeRequirements


def run_strided_network(tiles, stride):
    """Upscale by 2. The output depends on the stride's phase, within 2 * stride - 1 pixels."""
    count, height, width, channels = tiles.shape
    blocks = tiles.reshape(count, height // stride, stride, width // stride, stride, channels)
    features = ndimage.correlate(blocks.sum((2, 4)), np.ones((1, 3, 3, 1)), mode="constant")
    result = tiles + features.repeat(stride, 1).repeat(stride, 2)
    return result.astype(np.uint8).repeat(2, 1).repeat(2, 2)


def create_upscaler(engine, stride=1, padding_mode="symmetric", **options):
    fields = {
        "receptive_radius": 2 * stride - 1,
        "size_requirements": SizeRequirements(multiple=stride),
        "padding_mode": padding_mode,
    }
    return create_custom_upscaler(lambda *_: engine, fields, **options)


@settings(max_examples=300)
@given(
    height=st.integers(1, 140),
    width=st.integers(1, 140),
    stride=st.sampled_from([1, 2, 3, 4, 8]),
    tile=st.sampled_from([None, 0]) | st.integers(5, 90),
    threads=st.integers(1, 7),
    padding=st.sampled_from(["symmetric", "wrap", None]),
    has_memory_limit=st.booleans(),
)
@example(height=131, width=135, stride=2, tile=0, threads=1, padding=None, has_memory_limit=True)
@example(
    height=9, width=11, stride=4, tile=1, threads=2, padding="symmetric", has_memory_limit=False
)
def test_upscaler_strided_network_equals_untiled_output(
    height, width, stride, tile, threads, padding, has_memory_limit
):
    def run_engine(tiles):
        if has_memory_limit and max(tiles.shape[1:3]) >= 4 * stride + 36:
            raise MemoryError
        return run_strided_network(tiles, stride)

    pixels = make_noise(height, width, 3)
    border = 4 * stride if padding else 0
    pad_width = [(border, border + -size % stride) for size in (height, width)]
    padded = np.pad(pixels, [*pad_width, (0, 0)], padding or "symmetric")
    expected = run_strided_network(padded[None], stride)[0, 2 * border :, 2 * border :]
    padding_mode, seamless = "symmetric" if padding else None, padding == "wrap"
    upscaler = create_upscaler(
        run_engine, stride, padding_mode, tile=tile, threads=threads, seamless=seamless
    )
    np.testing.assert_array_equal(upscaler(pixels), expected[: 2 * height, : 2 * width])


def test_upscaler_splits_image_among_threads_only_when_it_runs_alone():
    tile_heights = []

    def run_engine(tiles):
        tile_heights.append(tiles.shape[1])
        return run_strided_network(tiles, 1)

    upscaler, pixels = create_upscaler(run_engine, threads=2), make_noise(100, 20, 3)
    strips = iter(upscaler.upscale_raster(Raster.from_pixels(pixels[:4]), 2).strips)
    next(strips)
    upscaler(pixels)
    assert not list(strips)
    upscaler(pixels)
    assert tile_heights == [6, 102, 52, 52]


def test_upscaler_cancelled_job_leaves_concurrent_and_later_jobs_intact():
    upscaler, pixels = Upscaler("fast", tile=16, threads=2), make_photo(200, 40)
    expected, both_started, cancel_event = upscaler(pixels), Barrier(2, timeout=60), Event()

    def run_job(event):
        strips = iter(upscaler.upscale_raster(Raster.from_pixels(pixels), 2, event).strips)
        first_strip = next(strips)
        both_started.wait()
        cancel_event.set()
        return np.concatenate([first_strip, *strips])

    with ThreadPoolExecutor(2) as executor:
        cancelled, concurrent = (executor.submit(run_job, e) for e in (cancel_event, Event()))
    with pytest.raises(CancelledError):
        cancelled.result()
    np.testing.assert_array_equal(concurrent.result(), expected)
    np.testing.assert_array_equal(upscaler(pixels), expected)


UNBOUNDED = {"receptive_radius": None, "padding_mode": None, "is_lightweight": False}


@given(
    height=st.integers(1, 150),
    width=st.integers(1, 150),
    tile=st.sampled_from([None, 0, 20, 75]),
    requirements=st.builds(
        SizeRequirements,
        minimum=st.sampled_from([1, 48]),
        multiple=st.sampled_from([1, 3, 8]),
        square=st.booleans(),
    )
    | st.builds(SizeRequirements, fixed=st.tuples(st.integers(4, 70), st.integers(4, 70))),
)
def test_upscaler_gives_network_only_sizes_that_it_accepts(height, width, tile, requirements):
    def run_engine(tiles):
        size = tiles.shape[1:3]
        assert requirements.fixed in (None, size) and min(size) >= requirements.minimum
        assert not np.mod(size, requirements.multiple).any()
        assert size[0] == size[1] or not requirements.square
        return upsample(tiles)

    fields, pixels = UNBOUNDED | {"size_requirements": requirements}, make_noise(height, width, 3)
    upscaler = create_custom_upscaler(lambda *_: run_engine, fields, tile=tile)
    np.testing.assert_array_equal(upscaler(pixels), upsample(pixels[None])[0])


def test_upscaler_pads_single_tile_by_reflection_then_edge():
    inputs, pixels = [], make_noise(3, 13, 3)
    fields = UNBOUNDED | {"size_requirements": SizeRequirements(multiple=8)}
    create_custom_upscaler(lambda *_: lambda t: inputs.append(t) or upsample(t), fields)(pixels)
    expected = np.pad(pixels, ((0, 2), (0, 3), (0, 0)), "reflect")
    expected = np.pad(expected, ((0, 3), (0, 0), (0, 0)), "edge")
    np.testing.assert_array_equal(inputs, [[expected]])


@pytest.mark.parametrize("shape", [(500, 512), (1100, 70)])
def test_upscaler_unbounded_network_does_not_depend_on_threads_or_strips(shape, monkeypatch):
    def add_global_sum(tiles):
        return upsample(tiles + tiles.sum(dtype=np.uint8))

    def upscale(threads):
        fields = UNBOUNDED | {"is_lightweight": True}
        return create_custom_upscaler(lambda *_: add_global_sum, fields, threads=threads)(pixels)

    pixels = make_noise(*shape, 3)
    expected = upscale(threads=1)
    assert np.array_equal(expected, add_global_sum(pixels[None])[0]) == (max(shape) <= 512)
    monkeypatch.setattr("dbdn_cli.upscaling.tiling._MAX_STRIP_BYTES", 10_000)
    np.testing.assert_array_equal(upscale(threads=7), expected)


@pytest.mark.parametrize(("channel_count", "expected_call_count"), [(1, 1), (3, 3)])
def test_upscaler_gray_network_runs_on_each_plane(channel_count, expected_call_count):
    shapes, pixels = [], make_noise(9, 11, channel_count)

    def invert(tiles):
        shapes.append(tiles.shape)
        return upsample(~tiles)

    upscaler = create_custom_upscaler(lambda *_: invert, UNBOUNDED | {"input_channels": 1})
    np.testing.assert_array_equal(upscaler(pixels), upsample(~pixels[None])[0])
    assert shapes == [(1, 9, 11, 1)] * expected_call_count
