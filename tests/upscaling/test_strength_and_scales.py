"""`strength`, scale 1, and the scales that a model has no network for."""

import weakref
from concurrent.futures import CancelledError
from functools import cache
from threading import Event

import numpy as np
import pytest
from helpers import compute_max_difference, make_noise, make_photo
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from dbdn_cli import Upscaler
from dbdn_cli.images.raster import Raster
from dbdn_cli.models import catalog
from dbdn_cli.models.dbdn.onnx_engine import DbdnOnnxEngine
from dbdn_cli.upscaling import blending, interpolation, sizing

X4_MODEL = catalog.BUNDLED_DIRECTORY / "fast_x4.safetensors"
SIZES, DTYPES = st.integers(1, 40), st.sampled_from([np.uint8, np.uint16])
get_upscaler = cache(Upscaler)


@pytest.fixture(autouse=True)
def use_small_strips(monkeypatch):
    monkeypatch.setattr(interpolation, "_MAX_STRIP_PIXEL_COUNT", 1)
    monkeypatch.setattr(blending, "_STRIP_PIXEL_COUNT", 500)


def resize_with_pillow(pixels, height, width, box=None):
    is_16_bit, planes = pixels.dtype == np.uint16, []
    for plane in np.moveaxis(pixels, 2, 0):
        image = Image.fromarray(plane.astype(np.float32) if is_16_bit else plane)
        planes.append(np.asarray(image.resize((width, height), Image.Resampling.LANCZOS, box)))
    return np.dstack(planes).clip(0, np.iinfo(pixels.dtype).max)


def downscale_with_mirrored_border(pixels, height, width):
    padded = np.pad(pixels, ((16, 16), (16, 16), (0, 0)), "symmetric")
    box = (16, 16, 16 + pixels.shape[1], 16 + pixels.shape[0])
    return resize_with_pillow(padded, height, width, box)


@given(
    height=SIZES,
    width=SIZES,
    channels=st.sampled_from([1, 3]),
    dtype=DTYPES,
    model=st.sampled_from(["fast", X4_MODEL]),
    scale=st.sampled_from([1, 1.02, 1.5, 2, 2.7, 4, 6.3]),
    strength=st.sampled_from([0, 0.25, 0.7]),
)
@example(height=33, width=25, channels=1, dtype=np.uint8, model="fast", scale=1.02, strength=0)
def test_strength_blends_model_with_pillow_lanczos(
    height, width, channels, dtype, model, scale, strength
):
    pixels = make_noise(height, width, channels, dtype=dtype)
    output = get_upscaler(model, scale)(pixels)
    baseline = resize_with_pillow(pixels, *output.shape[:2]).astype(float)
    result = get_upscaler(model, scale, strength=strength)(pixels)
    assert (result.shape, result.dtype) == (output.shape, dtype)
    expected = strength * output.astype(float) + (1 - strength) * baseline
    assert compute_max_difference(result, expected) <= 1.25


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_strength_0_alpha_is_lanczos_without_ringing(dtype):
    max_value = np.iinfo(dtype).max
    pixels = np.zeros((24, 24, 2), dtype)
    pixels[8:16, 8:16] = max_value
    alpha = get_upscaler("fast", 4, strength=0)(pixels)[..., 1]
    expected = resize_with_pillow(pixels, 96, 96)[..., 1]
    assert compute_max_difference(alpha[48, 30:34], expected[48, 30:34]) <= 0.5
    assert expected[:26].any() and not alpha[:26].any()
    assert (alpha[38:58, 38:58] == max_value).all()


@pytest.mark.parametrize("scale", [1, 3])
def test_strength_0_loads_no_network(monkeypatch, scale):
    monkeypatch.delattr(catalog.Model, "get_descriptor")
    result = Upscaler(scale=scale, strength=0)(make_photo())
    expected = resize_with_pillow(make_photo(), 48 * scale, 64 * scale)
    assert compute_max_difference(result, expected) <= 1


def test_strength_0_job_can_be_cancelled():
    (cancel_event := Event()).set()
    raster = Upscaler(strength=0).upscale_raster(Raster.from_pixels(make_photo()), 2, cancel_event)
    with pytest.raises(CancelledError):
        raster.collect()


@pytest.mark.parametrize("scale", [1, 2.5, 6])
def test_strength_buffers_bounded_number_of_input_strips(scale):
    references = []

    def iter_strips():
        for _ in range(150):
            references.append(weakref.ref(strip := make_noise(16, 8, 3)))
            yield strip

    upscaler = Upscaler(X4_MODEL, strength=0.5, tile=32, threads=2)
    source = Raster(8, 150 * 16, 3, np.dtype(np.uint8), iter_strips())
    live_counts = [
        sum(reference() is not None for reference in references)
        for _ in upscaler.upscale_raster(source, scale).strips
    ]
    assert len(references) == 150 and max(live_counts) < 45


@given(
    height=SIZES,
    width=SIZES,
    channels=st.sampled_from([2, 4]),
    dtype=DTYPES,
    strength=st.sampled_from([0, 0.3, 1]),
    seamless=st.booleans(),
)
def test_scale_1_keeps_size_and_alpha(height, width, channels, dtype, strength, seamless):
    pixels = make_noise(height, width, channels, dtype=dtype)
    pixels[..., -1] |= np.iinfo(dtype).max // 16  # no color is bled
    upscaler = get_upscaler(X4_MODEL, 1, strength=strength, seamless=seamless)
    expected = np.dstack([upscaler(pixels[..., :-1]), pixels[..., -1]])
    np.testing.assert_array_equal(upscaler(pixels), expected, strict=True)


def test_scale_1_ignores_transparent_colors_except_at_strength_0():
    pixels = make_noise(30, 30, 4)
    pixels[:15, :, 3], pixels[15:] = 0, (220, 40, 40, 255)
    result = get_upscaler(X4_MODEL, 1)(pixels)
    assert not result[:15, :, 3].any() and compute_max_difference(result[15:], pixels[15:]) <= 2
    np.testing.assert_array_equal(get_upscaler(X4_MODEL, 1, strength=0)(pixels), pixels)


@given(height=SIZES, width=SIZES, dtype=DTYPES, scale=st.sampled_from([1, 1.5, 2, 3]))
def test_x4_model_at_lower_scale_equals_pillow_downscale(height, width, dtype, scale):
    pixels = make_noise(height, width, 3, dtype=dtype)
    result = get_upscaler(X4_MODEL, scale)(pixels)
    expected = downscale_with_mirrored_border(get_upscaler(X4_MODEL, 4)(pixels), *result.shape[:2])
    assert compute_max_difference(result, expected) <= 1


@pytest.mark.parametrize("strength", [0.3, 1])
@pytest.mark.parametrize("scale", [1, 2, 3, 4.1, 6, 8])
def test_x4_model_flat_color_is_exact_at_any_scale(scale, strength):
    upscaler = get_upscaler(X4_MODEL, scale, strength=strength)
    for color in [(0, 0, 0), (255, 255, 255), *make_noise(2, 3), *make_noise(2, 4)]:
        assert (upscaler(np.full((5, 7, len(color)), color, np.uint8)) == color).all()
    assert (upscaler(np.full((5, 7), 40_001, np.uint16)) == 40_001).all()


@pytest.mark.parametrize("scale", [6, 8])
def test_x4_model_at_higher_scale_downscales_between_passes(monkeypatch, scale):
    upscale_x4, pixels = get_upscaler(X4_MODEL, 4), make_photo(20, 24)
    expected = upscale_x4(downscale_with_mirrored_border(upscale_x4(pixels), 5 * scale, 6 * scale))
    calls, run = [], DbdnOnnxEngine.__call__
    monkeypatch.setattr(DbdnOnnxEngine, "__call__", lambda *args: calls.append(1) or run(*args))
    np.testing.assert_array_equal(Upscaler(X4_MODEL, scale, threads=1)(pixels), expected)
    assert len(calls) == 2


def test_multi_scale_model_downscales_after_last_pass():
    pixels = make_photo(20, 24)
    upscaled_x6 = get_upscaler("fast", 3)(get_upscaler("fast", 2)(pixels))
    expected = downscale_with_mirrored_border(upscaled_x6, 100, 120)
    assert compute_max_difference(get_upscaler("fast", 5)(pixels), expected) <= 1


@given(width=SIZES, height=SIZES, scale_factor=st.floats(1, 16), native_scale=st.integers(2, 4))
def test_plan_passes_single_scale_never_upscales_with_lanczos_or_overshoots(
    width, height, scale_factor, native_scale
):
    passes = sizing.plan_passes(width, height, scale_factor, [native_scale])
    size = np.array([width, height])
    for scale, input_size in passes:
        assert (input_size <= size).all()
        size = np.array(input_size) * scale
    excess = size - sizing.compute_scaled_size(width, height, scale_factor)
    assert excess.min() >= 0 and (len(passes) == 1 or excess.max() < native_scale)
