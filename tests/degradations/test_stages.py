import tomllib

import msgspec
import numpy as np
import pytest
from helpers import compute_max_difference, make_noise, make_photo
from hypothesis import given
from hypothesis import strategies as st
from skimage.filters import gaussian, unsharp_mask

from dbdn_cli.degradations.degradation import Degradation, Kernel
from dbdn_cli.degradations.presets import apply_preset
from dbdn_cli.degradations.stages import Stage, apply_stages

KERNELS = Kernel.__args__
FLAT = np.full((200, 200, 3), 128, np.uint8)
LINEAR_STAGES = [
    'type = "blur", sigma = [0.01, 1.5], anisotropic_probability = 0.7, amount = [0.5, 1]',
    'type = "ringing"',
    'type = "sharpen", sigma = [0.5, 1], amount = [0.1, 0.3]',
    *(
        f'type = "resize", size = [0.6, 3], kernels = {{{kernel} = 1}}'
        for kernel in KERNELS
        if kernel != "nearest"
    ),
]
ALL_STAGES = [
    *LINEAR_STAGES,
    'type = "resize", size = [0.1, 4], kernels = {nearest = 1, box = 1}',
    'type = "noise", sigma = [0, 30], gray_probability = 0.5, grain_probability = 0.5, '
    "shot_probability = 0.5",
    'type = "compress", quality = [1, 100], codecs = {jpeg = 1, jpeg444 = 1, webp = 1}',
    'type = "palette", colors = [2, 256], dither_probability = 0.5',
]


def parse_stages(*tables):
    document = tomllib.loads(f"stages = [{', '.join(f'{{{table}}}' for table in tables)}]")
    return msgspec.convert(document["stages"], list[Stage])


def degrade_image(hr, *tables, scale=1, seed=0):
    return apply_stages(parse_stages(*tables), hr, scale, np.random.default_rng(seed))


@given(
    tables=st.lists(st.sampled_from(ALL_STAGES), max_size=6),
    height=st.integers(4, 70),
    width=st.integers(4, 70),
    channels=st.sampled_from([1, 3]),
    scale=st.integers(1, 4),
    seed=st.integers(0, 999),
)
def test_apply_stages_any_sequence_is_reproducible_and_ends_at_lr_size(
    tables, height, width, channels, scale, seed
):
    hr = make_noise(height, width, channels)
    hr.flags.writeable = False
    first, second = (degrade_image(hr, *tables, scale=scale, seed=seed) for _ in range(2))
    assert (first.shape, first.dtype) == ((height // scale, width // scale, channels), np.uint8)
    assert np.array_equal(first, second)


@pytest.mark.parametrize("table", LINEAR_STAGES)
@pytest.mark.parametrize("seed", range(3))
def test_linear_stage_keeps_centroid_and_flat_color(table, seed):
    y, x = np.mgrid[:123, :163]
    spot = 60 + 150 * np.exp(-((y - 50) ** 2 + (x - 90) ** 2) / 200)
    lr = degrade_image(spot.round().astype(np.uint8)[..., None], table, scale=4, seed=seed)
    weights = lr[..., 0] - 60.0
    centroid = (np.indices(weights.shape) * weights).sum((1, 2)) / weights.sum()
    assert (centroid + 0.5) * 4 - 0.5 == pytest.approx([50, 90], abs=0.25)
    assert (degrade_image(FLAT, table, scale=4, seed=seed) == 128).all()


@pytest.mark.parametrize("kernel", KERNELS)
def test_resize_to_lr_size_equals_fixed_degradation(kernel):
    hr = make_photo(48, 63)
    lr = degrade_image(hr, f'type = "resize", kernels = {{{kernel} = 1}}', scale=3)
    assert np.array_equal(lr, Degradation(kernel)(hr, 3, None))


@pytest.mark.parametrize("scale", [2, 4])
def test_blur_preset_is_gaussian_of_half_lr_pixel(scale):
    hr = make_photo(96, 96)
    blurred = gaussian(hr, scale / 2, mode="mirror", preserve_range=True, channel_axis=2)
    expected = Degradation()(blurred.round().astype(np.uint8), scale, None)
    assert compute_max_difference(apply_preset("blur", hr, scale), expected) <= 2


def test_sharpen_matches_scikit_image():
    hr = make_photo()[..., :1].copy()
    expected = 255 * unsharp_mask(hr[..., 0], radius=1.5, amount=0.8)
    actual = degrade_image(hr, 'type = "sharpen", sigma = [1.5, 1.5], amount = [0.8, 0.8]')
    assert compute_max_difference(actual[6:-6, 6:-6, 0], expected[6:-6, 6:-6]) <= 2


@pytest.mark.parametrize(("frequency", "gain"), [(0.1, 1), (0.9, 0)])
def test_ringing_passes_only_frequencies_below_cutoff(frequency, gain):
    wave = (FLAT + 60 * np.sin(np.pi * frequency * np.arange(200))[:, None]).astype(np.uint8)
    filtered = degrade_image(wave, 'type = "ringing", cutoff = [0.5, 0.5]')
    assert filtered.std() / wave.std() == pytest.approx(gain, abs=0.15)


@pytest.mark.parametrize("variant", ["gray", "grain", "shot"])
def test_noise_variant_has_expected_statistics(variant):
    table = f'type = "noise", sigma = [10, 10], {variant}_probability = 1'
    noise, dark_noise = (degrade_image(image, table).astype(float) for image in (FLAT, FLAT // 4))
    assert noise.std() == pytest.approx(10, abs=0.4)
    assert np.array_equal(noise[..., 0], noise[..., 1]) == (variant == "gray")
    assert (np.corrcoef(noise[1:].flat, noise[:-1].flat)[0, 1] > 0.05) == (variant == "grain")
    assert (dark_noise.std() < 6) == (variant == "shot")


def test_compress_error_falls_with_quality():
    hr = make_photo()
    low, high = (
        np.abs(
            degrade_image(hr, f'type = "compress", quality = [{q}, {q}]') - hr.astype(int)
        ).mean()
        for q in (10, 98)
    )
    assert high < 2 < 5 < low


@pytest.mark.parametrize("dither", [0, 1])
def test_palette_limits_color_count(dither):
    table = f'type = "palette", colors = [12, 12], dither_probability = {dither}'
    assert 6 <= len(np.unique(degrade_image(make_photo(), table).reshape(-1, 3), axis=0)) <= 12


def test_repeat_adds_noise_variances():
    table = 'type = "repeat", count = [4, 4], stages = [{type = "noise", sigma = [5, 5]}]'
    assert degrade_image(FLAT, table).std() == pytest.approx(10, abs=0.2)


def test_choice_follows_weights_and_probabilities():
    noise = '{type = "noise", sigma = [9, 9], probability = 0.5}'
    table = f'type = "choice", branches = [{{stages = []}}, {{weight = 3, stages = [{noise}]}}]'
    is_noisy = [degrade_image(FLAT[:4, :4], table, seed=seed).std() > 0 for seed in range(1000)]
    assert np.mean(is_noisy) == pytest.approx(0.375, abs=0.04)


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ('type = "smear"', "smear"),
        ('type = "blur"', "sigma"),
        ('type = "blur", sigma = [2, 1]', r"`sigma` must be \[min, max\]"),
        ('type = "blur", sigma = [1, inf]', "sigma"),
        ('type = "noise", sigma = [nan, 1]', "sigma"),
        ('type = "ringing", probability = 2', "probability"),
        ('type = "ringing", radius = 2', "radius"),
        ('type = "resize", kernels = {}', "kernels"),
        ('type = "compress", quality = [0, 9]', "quality"),
        ('type = "choice", branches = []', "branches"),
        ('type = "repeat", stages = [{type = "resize", size = [1, 99]}]', r"stages\[0\].size"),
    ],
)
def test_invalid_stage_is_rejected_with_its_key(table, expected):
    with pytest.raises(msgspec.ValidationError, match=expected):
        parse_stages(table)


def test_realworld_preset_is_seeded_by_entire_image():
    other = FLAT.copy()
    other[-1, -1] = 0
    first, second, third = (apply_preset("realworld", hr, 4) for hr in (FLAT, FLAT, other))
    assert np.array_equal(first, second) and not np.array_equal(first[:8], third[:8])
