import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from helpers import compute_max_difference, make_noise, make_photo, save_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageFont
from scipy import ndimage

from dbdn_cli import DbdnError
from dbdn_cli.utils.progress import SILENT_REPORTER
from dbdn_train.image_cache import cache_images
from dbdn_train.patches import PatchDataset
from dbdn_train.recipe_files import load_recipe
from dbdn_train.synthetic import fonts

SOURCE_NAMES = ["text", "screentone", "dither", "weave", "gradient", "pattern"]
FLAT_COLOR = np.full((60, 60, 3), (150, 100, 90), np.uint8)


def sample_batch(recipe_text, pixels, scale=2, count=200, step=0):
    Path("r.toml").write_text(recipe_text)
    paths = [save_image(f"{index}.png", image) for index, image in enumerate(pixels)]
    images, (recipe, _) = cache_images(paths, 16, 1, SILENT_REPORTER), load_recipe("r.toml")
    font_paths = fonts.find_fonts(recipe.synthetic.fonts)
    return PatchDataset(images, recipe, scale, 7, range(count), font_paths)[step]


def downscale_by_area(images, scale):
    *batch, height, width, channels = images.shape
    blocks = images.reshape(*batch, height // scale, scale, width // scale, scale, channels)
    return blocks.mean((-4, -2))


# Recorded with 0.3.0. LR values may differ in rounding from CPU to CPU, so they have no checksum.
@pytest.mark.parametrize(
    ("text", "scale", "hr_checksum", "lr_variation"),
    [
        ('base = "photo"', 2, 50129147, 32.7565),
        (
            'format = 1\nbase = "photo"\nsoftened = 0.5\n[inputs]\ncodecs = { jpeg = 0.6 }',
            3,
            2191262125,
            20.0832,
        ),
        ('base = "fast"', 4, 2685413398, 18.3471),
        ('base = "classic"', 3, 3512652500, 20.9862),
        ('base = "quick"', 2, 3718142614, 31.2393),
        ('base = "paper"', 4, 4183056531, 15.7596),
    ],
)
def test_format_1_recipe_samples_released_patches(text, scale, hr_checksum, lr_variation):
    pixels = [make_noise(150, 170, 3, seed=seed) for seed in range(2)]
    lr, hr, _ = sample_batch(text, pixels, scale, count=64, step=5)
    assert zlib.crc32(hr.tobytes()) == hr_checksum
    assert np.abs(np.diff(lr.astype(int), axis=1)).mean() == pytest.approx(lr_variation, abs=0.003)


def test_degradations_apply_with_their_probabilities_and_teacher_fractions():
    text = """
    input_patch_size = 16
    inputs.teacher_fraction = 0
    [[degradations]]
    probability = 0.2
    teacher_fraction = 0.5
    stages = [{ type = "resize" }, { type = "noise", sigma = [5, 5] }]
    [[degradations]]
    probability = 0.5
    stages = [{ type = "resize" }, { type = "repeat", count = [4, 4], stages = [
        { type = "noise", sigma = [5, 5] },
    ] }]
    """
    lr, _, fractions = sample_batch(text, [FLAT_COLOR], count=400)
    for fraction, probability, sigma in ((0, 0.3, 0), (0.5, 0.2, 5), (1, 0.5, 10)):
        assert np.mean(fractions == fraction) == pytest.approx(probability, abs=0.06)
        assert lr[fractions == fraction].std((1, 2)).mean() == pytest.approx(sigma, rel=0.05)


@given(
    name=st.sampled_from(SOURCE_NAMES),
    scale=st.integers(2, 4),
    size=st.integers(1, 24),
    step=st.integers(0, 1000),
)
def test_synthetic_patch_is_aligned_and_reproducible(name, scale, size, step):
    text = f"input_patch_size = {size}\ninputs.kernels.box = 1\nsynthetic.{name} = 1"
    lr, hr, _ = sample_batch(text, [make_photo(100, 100)], scale, count=6, step=step)
    assert hr.shape == (6, size * scale, size * scale, 3) and hr.dtype == lr.dtype == np.uint8
    assert compute_max_difference(downscale_by_area(hr, scale), lr) <= 1
    assert np.array_equal(sample_batch(text, [make_photo(100, 100)], scale, 3, step).hr, hr[:3])


@pytest.mark.parametrize("name", SOURCE_NAMES)
def test_synthetic_source_replaces_its_fraction_of_patches(name):
    hr = sample_batch(f"input_patch_size = 16\nsynthetic.{name} = 0.3", [FLAT_COLOR]).hr
    assert (hr != FLAT_COLOR[0, 0]).any((1, 2, 3)).mean() == pytest.approx(0.3, abs=0.08)


def test_dither_has_two_colors_on_lr_grid_despite_input_kernels():
    text = "input_patch_size = 16\nsoftened = 1\nsynthetic.dither = 1"
    lr, hr, _ = sample_batch(text, [make_photo()], scale=3, count=30)
    assert np.array_equal(lr.repeat(3, 1).repeat(3, 2), hr)
    assert max(len(np.unique(patch.reshape(-1, 3), axis=0)) for patch in lr) == 2


def test_gradient_is_smooth():
    hr = sample_batch("input_patch_size = 24\nsynthetic.gradient = 1", [make_noise(60, 60, 3)]).hr
    curvature = ndimage.laplace(hr.astype(float), axes=(1, 2))[:, 1:-1, 1:-1]
    assert np.abs(curvature).mean() < 1 < hr.std((1, 2)).mean()


@pytest.mark.parametrize("scale", [2, 3, 4])
@pytest.mark.parametrize("character", "Hg,")
def test_glyph_downscales_to_hinted_glyph_of_pillow(scale, character):
    path = next(path for path in fonts.find_fonts([]) if path.name == "DejaVuSans.ttf")
    mask, (left, top) = ImageFont.truetype(path, 11).getmask2(character, anchor="ls")
    expected, actual = np.zeros((32, 32, 1)), np.zeros((32 * scale, 32 * scale, 1))
    width, height = mask.size
    expected[20 + top :, 8 + left :, 0][:height, :width] = np.reshape(mask, (height, width))
    glyph = fonts.render_glyph(path, 11, fonts.HINTING_MODES[0], character, scale)
    height, width = glyph.coverage.shape
    actual[20 * scale - glyph.top :, 8 * scale + glyph.left :, 0][:height, :width] = glyph.coverage
    assert compute_max_difference(downscale_by_area(actual, scale), expected) < 20


def test_fonts_are_found_relative_to_recipe_and_invalid_ones_named():
    Path("recipes/fonts/serif").mkdir(parents=True)
    shutil.copy(fonts.find_fonts([])[0], "recipes/fonts/serif/ü.TTF")
    Path("recipes/fonts/LICENSE").touch()
    Path("recipes/r.toml").write_text('synthetic.fonts = ["fonts"]')
    sources = load_recipe("recipes/r.toml")[0].synthetic.fonts
    assert [path.name for path in fonts.find_fonts(sources)] == ["ü.TTF"]
    Path("recipes/fonts/corrupt.otf").write_text("text")
    with pytest.raises(DbdnError, match=r"corrupt\.otf: not a scalable font"):
        fonts.find_fonts(sources)
    with pytest.raises(DbdnError, match="missing: no font file"):
        fonts.find_fonts(["missing"])


def sample_augmented_colors(key):
    lr, hr, _ = sample_batch(f"input_patch_size = 4\naugmentation.{key} = 1", [FLAT_COLOR])
    assert np.array_equal(lr[:, 0, 0], hr[:, 0, 0])
    return hr[:, 0, 0].astype(float)


def test_channel_permutation_gives_all_six_orders():
    colors = sample_augmented_colors("channel_permutation")
    assert len(np.unique(colors, axis=0)) == 6 and (np.sort(colors) == [90, 100, 150]).all()


def test_saturation_scales_chroma_and_keeps_luma():
    colors = sample_augmented_colors("saturation")
    assert colors @ [0.299, 0.587, 0.114] == pytest.approx(113.8, abs=1)
    assert 1.15 < np.ptp(colors, axis=1).min() / 60 < np.ptp(colors, axis=1).max() / 60 < 1.95


def test_low_contrast_shrinks_differences_at_any_brightness():
    colors = sample_augmented_colors("low_contrast")
    assert np.ptp(colors, axis=1).max() <= 0.4 * 60 + 1 and np.ptp(colors) > 200
