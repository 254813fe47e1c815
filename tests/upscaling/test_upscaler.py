import multiprocessing
import os
from functools import cache

import cv2
import numpy as np
import pytest
from helpers import compute_max_difference, compute_mean_difference, make_noise, make_photo
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage.color import rgb2ycbcr
from skimage.metrics import peak_signal_noise_ratio

from dbdn_cli import DbdnError, Upscaler
from dbdn_cli.images import resample
from dbdn_cli.models import catalog
from dbdn_cli.models.dbdn.onnx_engine import DbdnOnnxEngine

BUNDLED = [
    (name, scale) for name, model in catalog.load_catalog().items() for scale in model.scales
]
get_upscaler = cache(Upscaler)


def compute_luma_psnr(hr, result):
    return peak_signal_noise_ratio(rgb2ycbcr(hr)[..., 0], rgb2ycbcr(result)[..., 0], data_range=255)


@pytest.mark.parametrize(("name", "scale"), [pair for pair in BUNDLED if pair[0] != "restore"])
def test_fidelity_model_exceeds_lanczos_by_1_db(name, scale):
    hr = make_photo(360, 360, 0, 60)
    lr = resample.downscale(hr, scale)
    lanczos = np.asarray(Image.fromarray(lr).resize((360, 360), Image.Resampling.LANCZOS))
    assert compute_luma_psnr(hr, get_upscaler(name, scale)(lr)) > compute_luma_psnr(hr, lanczos) + 1


@pytest.mark.parametrize("scale", [1, 2, 4])
def test_restore_sharpens_blurred_edge_and_removes_noise(scale):
    step = np.tile(np.repeat([60.0, 190.0], 32), (48, 1))
    noise = np.random.default_rng(0).normal(0, 6, (48, 64, 3))
    lr = (cv2.GaussianBlur(step, (0, 0), 0.8)[..., None] + noise).round().astype(np.uint8)
    lanczos = np.asarray(Image.fromarray(lr).resize((64 * scale, 48 * scale), Image.LANCZOS))
    restored = get_upscaler("restore", scale)(lr)
    actual_slope, lanczos_slope = (np.diff(x.mean((0, 2))).max() for x in (restored, lanczos))
    assert actual_slope > 1.2 * lanczos_slope
    assert restored[:, : 20 * scale].std() < 0.5 * lanczos[:, : 20 * scale].std()


@pytest.mark.parametrize("full_precision", [False, True])
@pytest.mark.parametrize(("name", "scale"), BUNDLED)
def test_upscaler_flat_color_is_exact_including_border(name, scale, full_precision):
    upscaler = get_upscaler(name, scale, full_precision=full_precision)
    for color in [(0, 0, 0), (255, 255, 255), (255, 0, 0), *make_noise(3, 3)]:
        assert (upscaler(np.full((5, 7, 3), color, np.uint8)) == color).all()
    assert (upscaler(np.full((5, 7), 40_001, np.uint16)) == 40_001).all()


@given(
    height=st.integers(1, 37),
    width=st.integers(1, 37),
    channels=st.integers(1, 4),
    dtype=st.sampled_from([np.uint8, np.uint16]),
    scale=st.sampled_from([2, 3, 4, 1.5, 2.7, 5]),
    tile=st.integers(13, 40),
)
def test_upscaler_any_size_mode_and_scale_tiles_exactly(
    height, width, channels, dtype, scale, tile
):
    pixels = np.dstack([make_photo(height, width), make_noise(height, width) // 128 * 255])
    pixels = pixels[..., {1: [1], 2: [1, 3], 3: [0, 1, 2], 4: [0, 1, 2, 3]}[channels]]
    lsb = np.iinfo(dtype).max // 255
    pixels = pixels.astype(dtype) * lsb
    untiled, tiled = (get_upscaler("fast", scale, tile=size)(pixels) for size in (0, tile))
    assert untiled.shape == (int(height * scale + 0.5), int(width * scale + 0.5), channels)
    assert untiled.dtype == dtype and compute_max_difference(untiled, tiled) <= lsb
    if channels % 2:
        assert abs(untiled.mean() - pixels.mean()) < 3 * lsb


@pytest.mark.parametrize("shape", [(1, 1), (1, 5000), (5000, 1)])
def test_upscaler_extreme_aspect_ratio_has_expected_shape(shape):
    assert get_upscaler("fast", 3)(make_noise(*shape)).shape == (3 * shape[0], 3 * shape[1])


@pytest.mark.parametrize(
    ("mode", "result_mode"),
    [
        *((mode, mode) for mode in ("RGB", "RGBA", "L", "LA")),
        ("1", "L"),
        ("P", "RGB"),
        ("CMYK", "RGB"),
    ],
)
def test_upscaler_pillow_image_returns_expected_mode(mode, result_mode):
    result = get_upscaler("photo", 3)(Image.fromarray(make_photo()).convert(mode))
    assert (result.mode, result.size) == (result_mode, (192, 144))


def test_upscaler_16_bit_and_float_inputs_keep_dtype():
    ramp = np.tile(np.arange(30_000, 30_640, 10, dtype=np.uint16), (8, 1))
    result = get_upscaler()(Image.fromarray(ramp))
    assert result.mode == "I;16"
    assert compute_max_difference(np.asarray(result)[8, 8:-8], np.arange(8, 120) * 5 + 29_997.5) < 8
    floats = get_upscaler()(make_photo() / np.float32(255))
    assert (
        floats.dtype == np.float32
        and compute_mean_difference(floats * 255, get_upscaler()(make_photo())) < 1
    )


@pytest.mark.parametrize(
    "image",
    [
        np.zeros((0, 3), np.uint8),
        make_noise(2, 2, 5),
        np.full((2, 2), 9.0),
        np.eye(2, dtype=int),
        "a",
    ],
)
def test_upscaler_unsupported_input_raises(image):
    with pytest.raises(DbdnError):
        get_upscaler()(image)


def make_disk(transparent_color):
    pixels = np.full((60, 60, 4), (220, 40, 40, 0), np.uint8)
    pixels[..., 3] = cv2.circle(np.zeros((60, 60), np.uint8), (30, 30), 18, 255, -1, cv2.LINE_AA)
    pixels[pixels[..., 3] == 0, :3] = transparent_color
    return pixels


@pytest.mark.parametrize("strength", [0, 0.5, 1])
@pytest.mark.parametrize("scale", [2, 2.5, 4])
def test_upscaler_transparent_colors_cause_no_halo(scale, strength):
    result, other = (
        get_upscaler("photo", scale, strength=strength)(make_disk(transparent_color))
        for transparent_color in ((0, 255, 0), 0)
    )
    is_visible = result[..., 3] > 0
    assert (result[..., 3] == other[..., 3]).all() and (result == other)[is_visible].all()
    assert compute_max_difference(result[result[..., 3] > 0, :3], (220, 40, 40)) <= 2
    distance = np.hypot(*(np.indices(result.shape[:2]) + 0.5) / scale - 30.5)
    assert (result[distance < 15, 3] == 255).all() and (result[distance > 22, 3] == 0).all()


def test_upscaler_alpha_edges_are_as_sharp_as_gray_edges():
    pixels = make_disk(0)
    alpha, gray = get_upscaler("photo", 4)(pixels)[..., 3], get_upscaler("photo", 4)(pixels[..., 3])
    transition_counts = [((plane > 25) & (plane < 230)).sum() for plane in (alpha, gray)]
    assert transition_counts[0] <= 1.02 * transition_counts[1]


def test_upscaler_constant_alpha_skips_network(monkeypatch):
    calls, run = [], DbdnOnnxEngine.__call__
    monkeypatch.setattr(DbdnOnnxEngine, "__call__", lambda *args: calls.append(1) or run(*args))
    result = Upscaler()(np.dstack([make_photo(), np.full((48, 64), 77, np.uint8)]))
    assert len(calls) == 1 and (result[..., 3] == 77).all()


@pytest.mark.parametrize("strength", [0, 0.5, 1])
@pytest.mark.parametrize("scale", [1, 2, 1.5, 6])
@pytest.mark.parametrize("model", ["photo", catalog.BUNDLED_DIRECTORY / "fast_x4.safetensors"])
def test_upscaler_seamless_equals_center_of_repeated_texture(model, scale, strength):
    texture, size = make_photo(32, 32), int(32 * scale)
    repeated = get_upscaler(model, scale, strength=strength)(np.tile(texture, (3, 3, 1)))
    seamless = get_upscaler(model, scale, strength=strength, seamless=True)(texture)
    assert compute_max_difference(seamless, repeated[size:-size, size:-size]) <= 1


def test_upscaler_ensemble_equals_mean_of_flips_and_rotations():
    pixels, upscaler = make_photo(20, 30), get_upscaler()
    rotated = [np.rot90(upscaler(np.rot90(pixels, k)), -k) for k in range(4)]
    flipped = [np.rot90(upscaler(np.rot90(pixels[:, ::-1], k)), -k)[:, ::-1] for k in range(4)]
    assert (
        compute_max_difference(get_upscaler(ensemble=True)(pixels), np.mean(rotated + flipped, 0))
        <= 0.5
    )


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_upscaler_in_forked_process_gives_same_output():
    upscaler = Upscaler("fast", tile=32, threads=2)
    expected = upscaler(make_photo())
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(upscaler(make_photo()), expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
