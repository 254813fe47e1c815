import itertools
import math

import numpy as np
import pytest
from helpers import compute_max_difference, make_noise
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from dbdn_cli.images.raster import Raster
from dbdn_cli.upscaling.interpolation import resize_raster
from dbdn_cli.upscaling.sizing import plan_passes
from dbdn_cli.upscaling.tiling import Tiler
from dbdn_cli.utils.workers import WorkerPool

WORKERS = WorkerPool(2)
SCIPY_MODES = {"symmetric": "reflect", "wrap": "wrap", None: "constant"}


def compute_window_sums(tiles, receptive_radius, scale, mode="constant"):
    """Every pixel within `receptive_radius` affects the output."""
    sums = tiles.astype(int)
    for axis in (1, 2):
        sums = ndimage.correlate1d(sums, np.ones(2 * receptive_radius + 1), axis, mode=mode)
    return sums.astype(np.uint8).repeat(scale, 1).repeat(scale, 2)


def create_raster(pixels, strip_height):
    strips = (pixels[top : top + strip_height] for top in range(0, len(pixels), strip_height))
    return Raster(pixels.shape[1], pixels.shape[0], pixels.shape[2], pixels.dtype, strips)


@settings(max_examples=200)
@given(
    height=st.integers(1, 50),
    width=st.integers(1, 50),
    tile_size=st.integers(0, 30),
    receptive_radius=st.integers(0, 6),
    scale=st.integers(1, 3),
    padding_mode=st.sampled_from(list(SCIPY_MODES)),
    batch_size=st.integers(1, 4),
    strip_height=st.integers(1, 20),
)
def test_tiler_any_tile_size_equals_untiled_output(
    height, width, tile_size, receptive_radius, scale, padding_mode, batch_size, strip_height
):
    pixels = make_noise(height, width, 2)
    tiler = Tiler(
        lambda t: compute_window_sums(t, receptive_radius, scale),
        scale,
        receptive_radius,
        tile_size,
        padding_mode,
        batch_size=batch_size,
    )
    expected = compute_window_sums(
        pixels[None], receptive_radius, scale, SCIPY_MODES[padding_mode]
    )[0]
    assert (tiler(create_raster(pixels, strip_height), WORKERS).collect() == expected).all()


def test_tiler_out_of_memory_halves_tile():
    def run_with_memory_limit(tiles, max_pixel_count=50 * 50):
        if tiles[..., 0].size > max_pixel_count:
            raise MemoryError
        return compute_window_sums(tiles, 3, 2)

    pixels = make_noise(131, 257, 1)
    result = Tiler(run_with_memory_limit, 2, 3, 128, batch_size=3)(
        Raster.from_pixels(pixels), WORKERS
    ).collect()
    assert (result == compute_window_sums(pixels[None], 3, 2, "reflect")[0]).all()
    with pytest.raises(MemoryError):
        Tiler(lambda tiles: run_with_memory_limit(tiles, 0), 2, 3, 128)(
            Raster.from_pixels(pixels), WORKERS
        ).collect()


def test_tiler_tall_image_buffers_few_rows():
    strip_counter = itertools.count()
    strips = (np.zeros((10, 64, 3), np.uint8) for _ in strip_counter)
    source = Raster(64, 100_000, 3, np.dtype(np.uint8), strips)
    next(iter(Tiler(lambda tiles: tiles, 1, 2, 32)(source, WORKERS).strips))
    assert next(strip_counter) < 20


@pytest.mark.parametrize(
    ("scale_factor", "passes"),
    [(1.1, (2,)), (2.5, (3,)), (4, (4,)), (5, (2, 3)), (7, (2, 4)), (9, (3, 3)), (16, (4, 4))],
)
def test_plan_passes_returns_cheapest_sequence(scale_factor, passes):
    def plan_scales(native_scales):
        return tuple(scale for scale, _ in plan_passes(64, 48, scale_factor, native_scales))

    assert plan_scales((2, 3, 4)) == passes
    assert plan_scales((2,)) == (2,) * math.ceil(math.log2(scale_factor))


@pytest.mark.parametrize("size", [(301, 4001), (399, 3000)])
def test_resize_raster_streamed_matches_pillow(size):
    pixels = make_noise(4400, 400, 1) // 2 + 64  # clipping would depend on which axis comes first
    expected = np.asarray(Image.fromarray(pixels[..., 0]).resize(size, Image.Resampling.LANCZOS))
    result = resize_raster(create_raster(pixels, 700), size, "symmetric", WORKERS).collect()[..., 0]
    assert compute_max_difference(result[4:-4, 4:-4], expected[4:-4, 4:-4]) <= 2
