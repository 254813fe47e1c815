"""Lengths, fits, sizes outside the network's range, and plain interpolation."""

import io
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import tifffile
from helpers import (
    compute_max_difference,
    compute_mean_difference,
    load_image,
    make_noise,
    make_photo,
    save_image,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps, ImageSequence

from dbdn_cli import DbdnError, Upscaler
from dbdn_cli.models.descriptor import ModelDescriptor
from dbdn_cli.upscaling import interpolation
from dbdn_cli.upscaling.sizing import OutputSize

pytestmark = pytest.mark.filterwarnings("ignore:image:")
get_upscaler = cache(Upscaler)
SIZES = st.integers(1, 90)


@pytest.fixture(autouse=True)
def use_small_strips(monkeypatch):
    monkeypatch.setattr(interpolation, "_MAX_STRIP_PIXEL_COUNT", 500)


def create_counting_upscaler(scale=2):
    """Return an upscaler whose network repeats and inverts pixels, and its input pixel counts."""
    pixel_counts, upscaler = [], Upscaler("fast", threads=1)

    def run_engine(tiles):
        pixel_counts.append(tiles[..., 0].size)
        return ~tiles.repeat(scale, 1).repeat(scale, 2)

    upscaler.model.scales = [scale]
    upscaler.model.get_descriptor = lambda _: ModelDescriptor(
        scale=scale,
        receptive_radius=1,
        padding_mode=None,
        precisions=("float32",),
        macs_per_pixel=1,
        bytes_per_pixel=1,
        is_lightweight=True,
        create_engine=lambda *arguments: run_engine,
    )
    return upscaler, pixel_counts


@pytest.mark.parametrize(
    ("text", "dpi", "expected"),
    [
        *((text, None, (2126, 300)) for text in ("18cm", "18 cm", " 18CM ", "180mm", "18.0cm")),
        *((text, None, (2250, 300)) for text in ("7.5in", "7,5 inches", '7.5"')),
        *((text, None, (2000, None)) for text in (2000, "2000", "2000px", "2000 PX")),
        ("7,5cm", None, (886, 300)),
        (".5in", 5, (3, 5)),
        ("2000", 72, (2000, 72)),
    ],
)
def test_output_size_parses_length(text, dpi, expected):
    size = OutputSize.parse(width=text, dpi=dpi)
    assert (size.width, size.dpi) == expected


@pytest.mark.parametrize(
    "text",
    ["", "cm", "18 km", "-3", "-3cm", "0cm", "0.001mm", "20.5", "1,200mm", "1e9", "9" * 5000, 2.0],
    ids=lambda text: str(text)[:9],
)
def test_output_size_invalid_length_names_parameter(text):
    with pytest.raises(DbdnError, match=r"^height="):
        OutputSize.parse(height=text)


@given(height=SIZES, width=SIZES, size=st.tuples(SIZES, SIZES), kernel=st.booleans())
def test_cover_with_interpolation_matches_pillow(height, width, size, kernel):
    name, image = "lanczos" if kernel else "bicubic", Image.fromarray(make_photo(height, width))
    actual = get_upscaler(name)(image, width=size[0], height=size[1], fit="cover")
    assert actual.size == size
    if not max(size[0] / width, size[1] / height).is_integer():
        expected = ImageOps.fit(image, size, Image.Resampling[name.upper()])
        assert compute_max_difference(actual, expected) <= 2


@given(
    height=SIZES,
    width=SIZES,
    size=st.tuples(st.integers(1, 200), st.integers(1, 200)),
    channels=st.integers(1, 4),
    dtype=st.sampled_from([np.uint8, np.uint16]),
    model=st.sampled_from(["fast", "nearest"]),
)
def test_cover_any_input_has_exact_size_and_color(height, width, size, channels, dtype, model):
    color = np.array([10, 200, 90, 128][:channels], dtype) * (np.iinfo(dtype).max // 255)
    pixels = np.tile(color, (height, width, 1))
    result = get_upscaler(model)(pixels, width=size[0], height=size[1], fit="cover")
    assert result.shape == (size[1], size[0], channels) and (result == color).all()


@pytest.mark.parametrize("channels", [3, 4])
@pytest.mark.parametrize("strength", [0.5, 1])
@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 0, 2)])
def test_cover_equals_center_of_complete_output(axes, strength, channels):
    alpha = (make_photo(20, 200)[..., 0] > 150) * np.uint8(255)
    pixels = np.dstack([make_photo(20, 200), alpha])[..., :channels].transpose(axes)
    upscaler = get_upscaler("fast", 3, strength=strength)
    expected = upscaler(pixels).transpose(axes)[:, 259:340].transpose(axes)
    actual = upscaler(pixels, height=expected.shape[0], width=expected.shape[1], fit="cover")
    assert compute_max_difference(actual, expected) <= 1


def test_cover_at_fractional_scale_is_aligned_with_lanczos():
    image = Image.fromarray(make_photo(40, 200))
    actual = get_upscaler("fast")(image, width=121, height=107, fit="cover")
    reference = np.asarray(ImageOps.fit(image, (123, 107), Image.Resampling.LANCZOS))
    errors = [compute_mean_difference(actual, reference[:, x : x + 121]) for x in range(3)]
    assert errors[1] < min(errors[0], errors[2])


def test_cover_skips_network_for_cropped_regions():
    upscaler, pixel_counts = create_counting_upscaler()
    upscaler(make_noise(50, 2000, 3), width=100, height=100, fit="cover")
    assert 50 * 50 <= sum(pixel_counts) <= 50 * 100


def test_cover_downscale_has_no_halo_from_transparent_colors():
    pixels = np.full((400, 500, 4), (0, 255, 0, 0), np.uint8)
    pixels[100:300, 150:350] = (220, 40, 40, 255)
    result = get_upscaler("fast")(pixels, width=20, height=20, fit="cover")
    assert compute_max_difference(result[result[..., 3] > 8, :3], (220, 40, 40)) <= 2
    assert tuple(result[0, 0]) == (0, 255, 0, 0) and result[10, 10, 3] == 255


@pytest.mark.parametrize("extension", ["jpg", "png", "tif"])
def test_print_size_has_exact_pixels_and_dpi(extension):
    exif = Image.Exif()
    exif[ExifTags.Base.XResolution] = exif[ExifTags.Base.YResolution] = 180
    source = save_image("a.jpg", exif=exif)
    get_upscaler("fast").upscale_file(
        source, f"b.{extension}", width="18mm", height="1,3 cm", fit="cover"
    )
    with Image.open(f"b.{extension}") as result:
        assert result.size == (213, 154)
        assert result.info["dpi"] == pytest.approx((300, 300), abs=0.01)
        assert result.getexif()[ExifTags.Base.XResolution] == 300


def test_print_size_of_large_image_keeps_pixels_and_length():
    result = get_upscaler().upscale_file(save_image("a.png"), "b.png", width="2in", dpi=20)
    with Image.open("b.png") as image:
        assert image.width / image.info["dpi"][0] == pytest.approx(2, abs=0.01)
        assert (np.asarray(image) == make_photo()).all() and "32 DPI" in result.warnings[0]


@pytest.mark.parametrize("width", [10, 64])
def test_large_image_keeps_its_pixels_without_network(width):
    upscaler, pixel_counts = create_counting_upscaler()
    pixels = make_noise(48, 64, 4)
    with pytest.warns(UserWarning, match="64×48 it is already large enough"):
        result = upscaler(pixels, width=width, height=1000)
    assert (result == pixels).all() and not np.shares_memory(result, pixels) and not pixel_counts


@pytest.mark.parametrize(
    ("options", "is_copy"),
    [
        ({}, True),
        ({"dpi": 150}, True),
        ({"height": 48, "fit": "cover"}, True),
        ({"height": 40, "fit": "cover"}, False),
        ({"dpi": 300}, False),
        ({"strip": True}, False),
        ({"quality": 50}, False),
        ({"format": "png"}, False),
    ],
)
def test_large_image_is_copied_only_if_nothing_changes(options, is_copy):
    source, output = save_image("a.jpg", dpi=(150, 150)), io.BytesIO()
    result = get_upscaler().upscale_file(source, output, width=64, **options)
    assert (output.getvalue() == source.read_bytes()) == is_copy
    assert "large enough" in result.warnings[0]


def test_large_corrupt_image_is_not_copied():
    Path("a.jpg").write_bytes(save_image("a.jpg", make_noise(99, 99, 3)).read_bytes()[:3000])
    with pytest.raises(DbdnError, match=r"^a\.jpg: corrupt"):
        get_upscaler().upscale_file("a.jpg", "b.jpg", width=10)
    assert not Path("b.jpg").exists()


def test_scale_above_16_is_network_then_lanczos():
    upscaler, image = get_upscaler("fast"), Image.fromarray(make_photo(6, 8))
    with pytest.warns(UserWarning, match="×40.*×16.*Lanczos"):
        actual = np.asarray(upscaler(image, width=320))
    expected = np.asarray(upscaler(image, 16).resize((320, 240), Image.Resampling.LANCZOS))
    assert compute_max_difference(actual[8:-8, 8:-8], expected[8:-8, 8:-8]) <= 1


def test_x1_network_is_followed_by_lanczos(recwarn):
    upscaler, pixels = create_counting_upscaler(scale=1)[0], make_photo()
    assert (upscaler(pixels, 1) == ~pixels).all() and not recwarn
    with pytest.warns(UserWarning, match="×3.*×1.*Lanczos"):
        actual = upscaler(pixels, 3)
    expected = np.asarray(Image.fromarray(~pixels).resize((192, 144), Image.Resampling.LANCZOS))
    assert compute_max_difference(actual[9:-9, 9:-9], expected[9:-9, 9:-9]) <= 1


@given(
    shape=st.tuples(st.integers(1, 20), st.integers(1, 20), st.integers(1, 4)),
    dtype=st.sampled_from([np.uint8, np.uint16]),
    scale=st.integers(1, 40),
)
def test_nearest_gives_exact_blocks(shape, dtype, scale):
    pixels = make_noise(*shape, dtype=dtype)
    assert np.array_equal(
        get_upscaler("nearest")(pixels, scale), pixels.repeat(scale, 0).repeat(scale, 1)
    )


@pytest.mark.parametrize("color_count", [4, 256])
@pytest.mark.parametrize(("extension", "frame_count"), [("png", 1), ("gif", 1), ("gif", 3)])
def test_nearest_keeps_palette_and_hard_alpha(extension, frame_count, color_count):
    frames = [
        Image.fromarray(make_noise(40, 40, seed=seed) & (color_count - 1)) for seed in (0, 1, 2)
    ]
    for frame in frames:
        frame.putpalette((100 + make_noise(color_count * 3) // 8).tobytes())  # similar colors
    options = {"transparency": 0, "append_images": frames[1:frame_count]}
    frames[0].save(f"a.{extension}", **options, **{"disposal": 2} if extension == "gif" else {})
    get_upscaler("nearest", 6).upscale_file(f"a.{extension}", f"b.{extension}")
    with Image.open(f"a.{extension}") as source, Image.open(f"b.{extension}") as result:
        for pair in zip(*map(ImageSequence.Iterator, (source, result)), strict=True):
            lr, sr = (np.asarray(frame.convert("RGBA")) for frame in pair)
            expected = lr.repeat(6, 0).repeat(6, 1)
            assert (sr[..., 3] == expected[..., 3]).all() and (sr == expected)[sr[..., 3] > 0].all()


@pytest.mark.parametrize("scale", [2, 2.5, 20])
@pytest.mark.parametrize("name", ["lanczos", "bicubic"])
def test_interpolation_matches_pillow(name, scale):
    image = Image.fromarray(make_photo(12, 16))
    expected = image.resize((int(16 * scale), int(12 * scale)), Image.Resampling[name.upper()])
    assert compute_max_difference(get_upscaler(name, scale)(image), expected) <= 1


def test_cover_of_geotiff_keeps_positions():
    tags = [(33550, 12, 3, (10, 20, 0)), (33922, 12, 6, (0, 0, 0, 1000, 2000, 0))]
    tifffile.imwrite("a.tif", make_photo(), extratags=[*tags, (34735, 3, 4, (1, 1, 0, 0))])
    get_upscaler("nearest").upscale_file("a.tif", "b.tif", width=96, height=96, fit="cover")
    assert (load_image("b.tif")[::2, ::2] == make_photo()[:, 8:56]).all()
    with tifffile.TiffFile("b.tif") as result:
        scale, (column, row, _, x, y, _) = (result.pages[0].tags[tag].value for tag, *_ in tags)
    assert scale[:2] == (5, 10)
    assert (x - column * scale[0], y + row * scale[1]) == (1000 + 8 * 10, 2000)


@pytest.mark.parametrize("flags", ["--width 16", "--width 16 --height 12 --fit cover"])
def test_equal_size_is_restored_by_restore_and_copied_by_fast(dbdn, flags):
    source = save_image("a.png", make_noise(12, 16, 3))
    dbdn(source, "-m", "restore", "-s", 1)
    assert not dbdn(source, "-m", "restore", *flags.split(), "-o", "b.png").stderr
    assert np.array_equal(load_image("b.png"), load_image("a_x1.png"))
    dbdn(source, "-m", "fast", *flags.split(), "-o", "c.png")
    assert Path("c.png").read_bytes() == source.read_bytes() != Path("b.png").read_bytes()


def test_larger_input_warns_that_restore_did_not_run(dbdn):
    assert "did not run" in dbdn(save_image("a.png"), "-m", "restore", "--width", 2).stderr
