"""Gray stored as color, alpha as a mask or a shadow, and 16-bit images of low range."""

import weakref
from functools import cache

import cv2
import numpy as np
import pytest
from helpers import compute_max_difference, load_image, make_noise, make_photo
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from dbdn_cli import Upscaler
from dbdn_cli.images.raster import Raster
from dbdn_cli.models.catalog import Model
from dbdn_cli.models.dbdn.onnx_engine import DbdnOnnxEngine
from dbdn_cli.upscaling import value_range

get_upscaler = cache(Upscaler)


def make_dither(height, width):
    return (make_noise(height, width, 1) // 128 * 255).repeat(3, 2)


@pytest.mark.parametrize(("name", "mode"), [("a.png", "RGB"), ("a.png", "P"), ("a.gif", "P")])
def test_upscale_gray_stored_as_color_is_exactly_gray(dbdn, name, mode):
    Image.fromarray(make_dither(30, 40)).convert(mode).save(name)
    dbdn("upscale", name, "-s", 4, "-o", output := f"output_{name}")
    assert not np.ptp(load_image(output, "RGB"), axis=2).any()


@settings(max_examples=15)
@given(
    height=st.integers(1, 40),
    width=st.integers(1, 40),
    scale=st.sampled_from([1, 2, 2.5]),
    tile=st.sampled_from([0, 17]),
    dtype=st.sampled_from([np.uint8, np.uint16]),
)
def test_upscaler_gray_rgb_equals_gray_with_any_model(
    custom_model, height, width, scale, tile, dtype
):
    pixels = make_noise(height, width, 1, dtype=dtype)
    upscaler = get_upscaler(custom_model, scale, tile=tile)
    assert (upscaler(pixels.repeat(3, 2)) == upscaler(pixels)).all()


@pytest.mark.parametrize("tile", [13, 29, 50])
def test_upscaler_gray_region_of_color_image_has_no_tile_seam(tile):
    pixels = make_dither(90, 90)
    pixels[35:45, 35:45] = (255, 0, 0)
    result = get_upscaler("fast", tile=tile)(pixels)
    assert (result == get_upscaler("fast", tile=0)(pixels)).all()
    assert not np.ptp(result[:20], axis=2).any()
    assert compute_max_difference(result[80, 80], (255, 0, 0)) < 20


def test_upscaler_color_photo_equals_network_output():
    pixels, radius = make_photo(), Model("fast").get_descriptor(2).receptive_radius
    padded = np.pad(pixels, ((radius, radius), (radius, radius), (0, 0)), "symmetric")
    expected = DbdnOnnxEngine(Model("fast").get_weights(2), 1, False)(padded[None])[0]
    valid = slice(2 * radius, -2 * radius)
    assert (get_upscaler("fast")(pixels) == expected[valid, valid]).all()


@settings(max_examples=20)
@given(
    color_count=st.sampled_from([1, 3]),
    dtype=st.sampled_from([np.uint8, np.uint16]),
    scale=st.sampled_from([1, 2, 2.5, 5]),
    strength=st.sampled_from([0, 0.5, 1]),
    mask_value=st.sampled_from([0, 200]),
)
def test_upscaler_color_under_alpha_0_is_upscaled(color_count, dtype, scale, strength, mask_value):
    color, alpha = make_photo(24, 30, 90, 200)[..., :color_count], np.zeros((24, 30), np.uint8)
    alpha[8:14, 8:14] = mask_value
    pixels = np.dstack([color, alpha]).astype(dtype) * (np.iinfo(dtype).max // 255)
    upscaler = get_upscaler("fast", scale, strength=strength)
    result = upscaler(pixels)
    is_hidden = result[..., -1] == 0
    assert is_hidden.mean() > 0.85
    assert (result[..., :-1] == upscaler(pixels[..., :-1]))[is_hidden].all()


def make_shape_with_shadow(color, shadow_alpha):
    mask = cv2.circle(np.zeros((48, 48), np.uint8), (24, 24), 14, 1, -1)[..., None]
    return np.where(mask, (*color, 255), (0, 0, 0, shadow_alpha)).astype(np.uint8)


def test_upscaler_flat_hidden_color_is_kept_without_network_pass(monkeypatch):
    calls, run = [], DbdnOnnxEngine.__call__
    monkeypatch.setattr(DbdnOnnxEngine, "__call__", lambda *args: calls.append(1) or run(*args))
    pixels = make_shape_with_shadow((220, 40, 40), 0)
    pixels[pixels[..., 3] == 0, 1] = 255
    result = Upscaler(threads=1)(pixels)
    assert len(calls) == 2 and (result[:16] == (0, 255, 0, 0)).all()


@pytest.mark.parametrize("scale", [2, 2.5, 4])
@pytest.mark.parametrize(("shadow_alpha", "tolerance"), [(2, 5), (20, 25), (60, 25)])
def test_upscaler_shape_with_shadow_has_no_outline(scale, shadow_alpha, tolerance):
    result = get_upscaler("photo", scale)(make_shape_with_shadow((255,) * 3, shadow_alpha))
    darkness_on_white = (255.0 - result[..., 0]) * result[..., 3] / 255
    assert darkness_on_white.max() <= shadow_alpha + tolerance
    assert compute_max_difference(result[0], (0, 0, 0, shadow_alpha)) <= 3


@pytest.mark.parametrize("channels", [2, 4])
def test_upscaler_any_alpha_is_independent_of_tile_size(channels):
    pixels = make_noise(50, 60, channels)
    pixels[10:30, :25, -1] = 0
    assert (get_upscaler("fast", tile=17)(pixels) == get_upscaler("fast", tile=0)(pixels)).all()


@pytest.mark.parametrize(("bit_count", "offset"), [(8, 0), (10, 0), (12, 0), (10, 30_000)])
def test_upscaler_low_range_is_as_accurate_as_full_range(monkeypatch, bit_count, offset):
    monkeypatch.setattr(value_range, "_MAX_BUFFER_BYTES", 1000)
    hr, gain = make_photo(96, 96) * 2.0 ** (bit_count - 8), 2 ** (16 - bit_count)
    lr = cv2.resize(hr, (48, 48), interpolation=cv2.INTER_AREA).round().astype(np.uint16)
    source = Raster(48, 48, 3, lr.dtype, iter(np.split(lr + offset, 6)))
    low_error = get_upscaler().upscale_raster(source, 2).collect() - (hr + offset)
    full_error = get_upscaler()(lr * gain) / gain - hr
    assert np.mean(low_error**2) < 1.05 * np.mean(full_error**2)


@pytest.mark.parametrize(
    "strip",
    [
        make_dither(100, 500),
        make_noise(100, 500, 2) // 2,
        make_noise(100, 500, 1, dtype="u2") // 64,
    ],
    ids=["gray", "alpha", "low_range"],
)
def test_upscaler_special_channels_buffer_bounded_number_of_strips(strip):
    references = []

    def iter_strips():
        for _ in range(1000):
            references.append(weakref.ref(copy := strip.copy()))
            yield copy

    source = Raster(500, 100_000, strip.shape[2], strip.dtype, iter_strips())
    next(iter(Upscaler("fast", tile=64, threads=1).upscale_raster(source, 2).strips))
    assert sum(reference() is not None for reference in references) < 30
