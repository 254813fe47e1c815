import numpy as np
import pytest
from custom_networks import create_custom_upscaler, upsample
from helpers import make_noise
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from scipy import ndimage

from dbdn_cli import Upscaler
from dbdn_cli.images import resample
from dbdn_cli.images.morphology import erode_mask
from dbdn_cli.upscaling.flat_regions import skip_flat_regions


def run_zero_padded_network(tiles, radius):
    """Each position in the receptive field has its own weight, and each subpixel its own bias."""
    result = tiles.astype(int)
    for axis in (1, 2):
        result = ndimage.correlate1d(result, np.arange(1, 4 * radius + 2, 2), axis, mode="constant")
    biases = np.tile([[1, 2], [3, 4]], tiles.shape[1:3])[..., None]
    return (upsample(result) + biases).astype(tiles.dtype)


@given(seed=st.integers(0, 999), radius=st.integers(0, 12), size=st.integers(1, 40))
def test_erode_mask_matches_scipy(seed, radius, size):
    mask = make_noise(size, 37, seed=seed) > 1
    expected = ndimage.minimum_filter(mask, 2 * radius + 1, mode="constant", cval=True)
    np.testing.assert_array_equal(erode_mask(mask, radius), expected)


@settings(max_examples=100)
@given(
    height=st.integers(1, 220),
    width=st.integers(1, 220),
    radius=st.integers(0, 9),
    dtype=st.sampled_from([np.uint8, np.uint16]),
    seed=st.integers(0, 999),
)
def test_skip_flat_regions_equals_network_everywhere(height, width, radius, dtype, seed):
    rng, tiles = np.random.default_rng(seed), np.full((1, height, width, 3), 200, dtype)
    for _ in range(rng.integers(7)):
        top, left = rng.integers(height), rng.integers(width)
        region = tiles[0, top : top + rng.integers(1, 90), left : left + rng.integers(1, 90)]
        # A flat color, stripes in either direction, or noise; in all channels or only the last.
        shape = [rng.choice([1, size]) for size in region.shape[:2]]
        region[..., rng.choice([0, 2]) :] = rng.integers(256, size=(*shape, 1))
    result = skip_flat_regions(lambda t: run_zero_padded_network(t, radius), 2, radius, tiles)
    np.testing.assert_array_equal(result, run_zero_padded_network(tiles, radius))


@pytest.mark.parametrize(("mode", "max_fraction"), [("RGB", 0.3), ("L", 0.3), ("RGBA", 0.6)])
def test_upscaler_logo_runs_network_only_near_its_outline(mode, max_fraction):
    logo, pixel_counts = Image.new("RGBA", (700, 700), (20, 90, 200, 100)), []
    ImageDraw.Draw(logo).ellipse((60, 60, 640, 640), fill=(250, 200, 0, 255))

    def run_engine(tiles):
        pixel_counts.append(tiles[..., 0].size)
        return upsample(tiles)

    create_custom_upscaler(lambda *_: run_engine, {"receptive_radius": 6})(logo.convert(mode))
    assert 0 < sum(pixel_counts) < max_fraction * 700**2


@pytest.mark.parametrize(("name", "scale"), [("fast", 2), ("photo", 3), ("restore", 4)])
@pytest.mark.parametrize("slope", [0.1, 0.45, 0.9])
def test_int8_gradient_is_no_worse_than_lanczos(name, scale, slope):
    y, x = np.mgrid[:180, :240] * slope
    hr = np.dstack([10 + x * 1.03, 240 - y * 1.21, 5 + 0.57 * (x + y)]).round().astype(np.uint8)
    lr = resample.downscale(hr, scale)
    lanczos = Image.fromarray(lr).resize((240, 180), Image.Resampling.LANCZOS)
    lanczos_error, error = (
        np.square(hr - np.asarray(sr, float)).mean() for sr in (lanczos, Upscaler(name, scale)(lr))
    )
    assert error <= lanczos_error


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_int8_smooth_regions_are_bilinear_at_any_tile_size(scale):
    y, x = np.mgrid[:110, :120]
    pixels = np.dstack([20 + 1.7 * x, 220 - 0.6 * y, 0.4 * (x + y)]).round().astype(np.uint8)
    pixels[70:80, 90:97] = make_noise(10, 7, 3)
    untiled, *tiled = (Upscaler("fast", scale, tile=tile)(pixels) for tile in (0, 13, 50))
    np.testing.assert_array_equal(tiled, [untiled] * 2)
    zoom = (scale, scale, 1)
    bilinear = ndimage.zoom(pixels.astype(float), zoom, order=1, mode="nearest", grid_mode=True)
    errors = abs(untiled - bilinear)
    assert errors[: 50 * scale].max() < 0.501 and errors.max() > 5


@pytest.mark.parametrize("period", [2, 3, 4, 6])
def test_int8_pale_weave_is_not_treated_as_smooth(period, monkeypatch):
    wave = np.cos(np.arange(48) * 2 * np.pi / period + 0.7)
    weave = np.outer(wave, wave)
    pixels = np.dstack([(230 + 3 * weave / weave.std()).round().astype(np.uint8)] * 3)
    result = Upscaler("fast")(pixels)
    monkeypatch.setattr("dbdn_cli.models.dbdn.smooth_regions._MAX_SECOND_DIFFERENCE", -1)
    np.testing.assert_array_equal(result, Upscaler("fast")(pixels))
