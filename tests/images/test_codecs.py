"""Bit depth, alpha, color and frames, checked with independent decoders."""

import io
import struct
import sys
from pathlib import Path

import numpy as np
import pillow_heif
import png
import pytest
import pyvips
import tifffile
from helpers import (
    compute_max_difference,
    compute_mean_difference,
    list_files,
    load_image,
    make_noise,
    make_photo,
    save_image,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageDraw, ImageSequence
from skimage.data import gravel, immunohistochemistry

from dbdn_cli import Upscaler
from dbdn_cli.images import formats
from dbdn_cli.images.image_file import Frame, ImageFile
from dbdn_cli.images.metadata import Metadata
from dbdn_cli.images.raster import Raster
from dbdn_cli.images.read import open_image
from dbdn_cli.images.write import write_image
from dbdn_cli.utils.workers import WorkerPool

EXTENSIONS = ["png", "jpg", "webp", "tif", "avif", "gif", "bmp", "tga"]
COLORS = [(250, 10, 10), (10, 250, 10), (10, 10, 250)]


def read_png(path):
    width, height, rows, info = png.Reader(bytes=Path(path).read_bytes()).asDirect()
    return np.array(list(rows)).reshape(height, width, -1), info["bitdepth"]


def write_pixels(pixels, output_format, quality=None):
    with Path("written").open("w+b") as file:
        image = ImageFile(formats.PNG, [Frame(Raster.from_pixels(pixels), Metadata())])
        write_image(file, image, output_format, quality, False, WorkerPool(2))
    return Path("written")


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_upscale_each_format_keeps_format_and_pixels(dbdn, extension):
    input_path = save_image(f"a.{extension}")
    dbdn("upscale", input_path)
    with Image.open(input_path) as before, Image.open(f"a_x2.{extension}") as after:
        assert after.format == before.format
        assert compute_mean_difference(after.convert("RGB"), Upscaler()(before.convert("RGB"))) < 3


@pytest.mark.parametrize("extension", ["png", "webp", "tif", "avif", "bmp", "tga"])
def test_upscale_lossless_input_keeps_exact_color_and_alpha(dbdn, extension):
    pixels = np.dstack([make_photo(), make_noise(48, 64) // 128 * 200])
    dbdn("upscale", save_image("a.png", pixels), "-o", f"b.{extension}")
    expected = Upscaler()(pixels)
    assert (load_image(f"b.{extension}") == expected).all()
    dbdn("upscale", f"b.{extension}")
    assert (load_image(f"b_x2.{extension}") == Upscaler()(expected)).all()


@given(
    shape=st.tuples(st.integers(1, 70), st.integers(1, 70), st.integers(1, 4)),
    dtype=st.sampled_from([np.uint8, np.uint16]),
    flat=st.booleans(),
)
def test_write_png_and_tiff_any_layout_round_trips(monkeypatch, shape, dtype, flat):
    monkeypatch.setattr("dbdn_cli.images.png_write._STRIP_BYTES", 2000)
    monkeypatch.setattr("dbdn_cli.images.tiff_write._STRIP_BYTES", 2000)
    pixels = np.broadcast_to(make_noise(1 if flat else shape[0], *shape[1:], dtype=dtype), shape)
    assert (read_png(write_pixels(pixels, formats.PNG))[0] == pixels).all()
    assert (tifffile.imread(write_pixels(pixels, formats.TIFF)).reshape(shape) == pixels).all()


@pytest.mark.parametrize("shape", [(1, 1, 3), (64, 9, 3), (333, 201, 3), (200, 77, 1)])
def test_write_jpeg_in_strips_matches_pillow(monkeypatch, shape):
    monkeypatch.setattr("dbdn_cli.images.jpeg_write._STRIP_BYTES", 1)
    pixels = make_photo(*shape[:2])[..., : shape[2]]
    reference = save_image(
        "reference.jpg", pixels.squeeze(2) if shape[2] == 1 else pixels, quality=95, subsampling=0
    )
    assert (load_image(write_pixels(pixels, formats.JPEG)) == load_image(reference)).all()
    with Image.open("written") as actual, Image.open(reference) as expected:
        assert (actual.quantization, actual.layer) == (expected.quantization, expected.layer)


@pytest.mark.parametrize("content", ["photo", "grain", "gray grain", "text", "shapes", "gradient"])
def test_write_png_size_is_within_15_percent_of_pillow(dbdn, content):
    images = {
        "photo": make_photo(300, 300),
        "grain": immunohistochemistry()[:300, :300],
        "gray grain": np.dstack([gravel()[:300, :300]] * 3),
        "gradient": np.asarray(Image.radial_gradient("L")),
    }
    image = Image.fromarray(images.get(content, np.full((300, 300, 3), 255, np.uint8)))
    for row in range(0, 300, 15):
        if content == "text":
            ImageDraw.Draw(image).text((4, row), f"Line {row}: the quick brown fox jumps", "black")
        elif content == "shapes":
            ImageDraw.Draw(image).ellipse((row, row // 2, row + 70, row + 40), (row % 256, 90, 200))
    dbdn("upscale", save_image("a.png", np.asarray(image)))
    assert (
        Path("a_x2.png").stat().st_size
        <= 1.15 * save_image("b.png", load_image("a_x2.png")).stat().st_size
    )


@pytest.mark.parametrize("extension", ["jpg", "webp", "avif"])
def test_upscale_low_quality_shrinks_output(dbdn, extension):
    dbdn("upscale", save_image("a.png"), "-o", f"default.{extension}")
    dbdn("upscale", "a.png", "-o", f"low.{extension}", "--quality", 30)
    assert 2 * Path(f"low.{extension}").stat().st_size < Path(f"default.{extension}").stat().st_size


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif", "a.bmp", "a.tga"])
@pytest.mark.parametrize("mode", ["L", "1"])
def test_upscale_gray_input_stays_gray(dbdn, name, mode):
    Image.fromarray(make_photo()).convert(mode).save(name)
    with Image.open(dbdn("upscale", name).stdout.strip()) as result:
        assert result.mode == "L" and abs(np.mean(result) - make_photo().mean()) < 10


@pytest.mark.parametrize("name", ["palette.png", "key.png", "palette.gif"])
def test_upscale_palette_or_color_key_becomes_alpha(dbdn, name):
    image = Image.new("P", (20, 20), 0)
    image.putpalette([255, 0, 255, 0, 90, 200])
    image.paste(1, (0, 0, 10, 20))
    if name == "key.png":
        image.convert("RGB").save(name, transparency=(255, 0, 255))
    else:
        image.save(name, transparency=0)
    dbdn("upscale", name, "-o", "out.png")
    result = load_image("out.png")
    assert (
        compute_max_difference(result[:, :16], (0, 90, 200, 255)) <= 1
        and not result[:, 24:, 3].any()
    )


def test_upscale_16_bit_input_keeps_precision_or_scales_to_8_bits(dbdn):
    ramp = np.broadcast_to(np.arange(40_000, 40_200, 5, dtype=np.uint16)[:, None], (9, 40, 3))
    png.from_array(ramp.reshape(9, -1).tolist(), "RGB;16").save("a.png")
    tifffile.imwrite("b.tif", ramp.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
    dbdn("upscale", "a.png", "b.tif")
    result, depth = read_png("a_x2.png")
    assert depth == 16 and (tifffile.imread("b_x2.tif") == result).all()
    assert len(np.unique(result[9, :, 1])) > 70
    assert "16 bits" in dbdn("upscale", "a.png", "--format", "bmp").stderr
    assert (load_image("a_x2.bmp") == np.round(result / 257)).all()


def test_upscale_10_bit_avif_keeps_high_bit_depth(dbdn):
    white = pyvips.Image.new_from_array(np.full((16, 16, 3), 65535, np.uint16))
    white.copy(interpretation="rgb16").heifsave(
        "a.avif", compression="av1", bitdepth=10, lossless=True
    )
    dbdn("upscale", "a.avif", "-o", "a.png")
    assert (read_png("a.png")[0] == 65535).all()
    dbdn("upscale", "a.avif")
    assert pyvips.Image.new_from_file("a_x2.avif").get("bits-per-sample") > 8


def test_upscale_alpha_to_jpeg_flattens_on_white(dbdn):
    result = dbdn(
        "upscale", save_image("a.png", np.full((9, 9, 4), (0, 0, 200, 51), np.uint8)), "-o", "a.jpg"
    )
    assert (
        "white" in result.stderr
        and compute_max_difference(load_image("a.jpg"), (204, 204, 244)) <= 2
    )


@pytest.mark.parametrize("name", ["a.jpg", "a.tif"])
def test_upscale_cmyk_input_applies_profile(dbdn, name):
    profile = pyvips.Image.black(1, 1, bands=3).copy(interpretation="srgb").icc_transform("cmyk")
    profile = profile.get("icc-profile-data")
    image = Image.new("CMYK", (16, 16), (200, 30, 120, 20))
    image.save(name, icc_profile=profile)
    expected = ImageCms.profileToProfile(
        image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
    ).getpixel((0, 0))
    dbdn("upscale", name, "-o", "out.png")
    assert compute_max_difference(load_image("out.png"), expected) <= 3
    assert compute_max_difference(expected, image.convert("RGB").getpixel((0, 0))) > 20
    with Image.open("out.png") as result:
        assert "icc_profile" not in result.info


def read_animation(path):
    with Image.open(path) as image:
        frames = [
            (frame.convert("RGB").getpixel((3, 3)), frame.info["duration"])
            for frame in ImageSequence.Iterator(image)
        ]
        # GIF counts repeats, the other formats count iterations.
        loop = image.info.get("loop")
        loop_count = (1 if loop is None else loop and loop + 1) if image.format == "GIF" else loop
    return [color for color, _ in frames], [duration for _, duration in frames], loop_count


@pytest.mark.parametrize("loop", [None, 0, 3])
@pytest.mark.parametrize("output_format", ["gif", "webp", "png"])
@pytest.mark.parametrize("input_format", ["gif", "webp", "png"])
def test_upscale_animation_keeps_frames_durations_and_loop_count(
    dbdn, input_format, output_format, loop
):
    first, *rest = (Image.new("RGB", (12, 10), color) for color in COLORS)
    options = {} if loop is None else {"loop": loop}
    first.save(
        f"a.{input_format}", append_images=rest, duration=[40, 250, 1000], lossless=True, **options
    )
    dbdn("upscale", f"a.{input_format}", "-o", f"b.{output_format}")
    colors, *timing = read_animation(f"b.{output_format}")
    assert compute_max_difference(colors, COLORS) <= 4
    assert timing == list(read_animation(f"a.{input_format}")[1:])


def test_upscale_animated_avif_keeps_frames_and_durations(dbdn):
    first, *rest = (Image.new("RGB", (16, 16), color) for color in COLORS)
    first.save("a.avif", append_images=rest, duration=[40, 250, 1000])
    dbdn("upscale", "a.avif")
    colors, durations, _ = read_animation("a_x2.avif")
    assert compute_max_difference(colors, COLORS) <= 6 and durations == [40, 250, 1000]
    dbdn("upscale", "a.avif", "--format", "png")
    assert read_animation("a_x2.png")[2] == 0


@pytest.mark.parametrize("disposal", [0, 1, 2])
@pytest.mark.parametrize("blend", [0, 1])
@pytest.mark.parametrize("default_image", [False, True])
def test_open_image_apng_applies_blend_and_disposal(disposal, blend, default_image):
    frames = [Image.new("RGBA", (12, 12)) for _ in range(4)]
    for index, frame in enumerate(frames):
        frame.paste((*COLORS[index % 3], 255), (index, 2 * index, 6 + index, 12))
    frames[0].save(
        "a.png",
        append_images=frames[1:],
        disposal=disposal,
        blend=blend,
        default_image=default_image,
    )
    # Pillow wrongly composites over the default image, so it cannot be the oracle.
    canvas, expected = np.zeros((12, 12, 4), np.uint8), []
    for chunk_type, data in png.Reader(bytes=Path("a.png").read_bytes()).chunks():
        if chunk_type == b"fcTL":
            width, height, left, top, dispose, over = struct.unpack(">4x4I4x2B", data)
            region = np.s_[top : top + height, left : left + width]
            previous, pixels = (
                canvas.copy(),
                np.asarray(frames[default_image + len(expected)])[region],
            )
            canvas[region] = np.where(pixels[..., 3:], pixels, canvas[region]) if over else pixels
            expected.append(canvas.copy())
            canvas[region] = (canvas[region], 0, previous[region])[dispose]
    actual = [frame.raster.collect() for frame in open_image(Path("a.png")).frames]
    assert np.array_equal(actual, expected)


def test_upscale_multipage_tiff_keeps_each_layout(dbdn):
    pages = [make_photo(20, 30), make_noise(11, 7, dtype=np.uint16)]
    with tifffile.TiffWriter("a.tif") as writer:
        writer.write(pages[0])
        writer.write(make_photo(4, 6), subfiletype=1)  # a preview
        writer.write(pages[1])
    dbdn("upscale", "a.tif")
    with tifffile.TiffFile("a_x2.tif") as result:
        for page, lr in zip(result.pages, pages, strict=True):
            assert (page.asarray() == Upscaler()(lr)).all()
    dbdn("upscale", "a.tif", "--format", "png", check=False).assert_error("a.tif", "--format tif")


def test_upscale_animation_to_jpeg_fails(dbdn):
    save_image("a.gif", append_images=[Image.fromarray(make_photo(top=200))])
    dbdn("upscale", "a.gif", "--format", "jpg", check=False).assert_error("a.gif", "2 frames")
    assert list_files() == ["a.gif"]


def test_upscale_mpo_input_writes_primary_image(dbdn):
    save_image("a.jpg", format="MPO", append_images=[Image.new("RGB", (8, 8))])
    dbdn("upscale", "a.jpg")
    with Image.open("a_x2.jpg") as result:
        assert (result.format, result.size) == ("JPEG", (128, 96))


def test_upscale_wrong_extension_detects_format_from_content(dbdn):
    save_image("really-png.jpg", format="PNG")
    save_image("bare", format="WEBP")
    assert dbdn("upscale", "really-png.jpg", "bare").stdout.split() == [
        "really-png_x2.png",
        "bare_x2.webp",
    ]


def test_upscale_heic_input_requires_extra(dbdn, monkeypatch):
    pillow_heif.from_pillow(Image.fromarray(make_photo())).save("a.heic", quality=95)
    dbdn("upscale", "a.heic")
    assert compute_mean_difference(load_image("a_x2.png"), Upscaler()(make_photo())) < 3
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    dbdn("upscale", "a.heic", "-s", 3, check=False).assert_error("a.heic", "[heic]")


@pytest.mark.parametrize(("extension", "width"), [("webp", 8192), ("jpg", 32_751)])
def test_upscale_output_over_format_limit_fails(dbdn, extension, width):
    input_path = save_image("a.png", np.zeros((1, width), np.uint8))
    dbdn("upscale", input_path, "--format", extension, check=False).assert_error(
        "a.png", "png or tif"
    )
    assert list_files() == ["a.png"]


def test_upscale_output_over_max_megapixels_fails_before_decoding(dbdn):
    header = struct.pack(">IIBB3x", 60_000, 60_000, 8, 2)
    with open("huge.png", "wb") as file:
        png.write_chunks(file, [(b"IHDR", header), (b"IDAT", b"x"), (b"IEND", b"")])
    dbdn("upscale", "huge.png", check=False).assert_error("14,400 MP", "--max-megapixels")
    dbdn("upscale", "huge.png", "--max-megapixels", 20_000, check=False).assert_error("corrupt")


def test_open_image_200_megapixel_jpeg_decodes():
    pyvips.Image.black(16_320, 12_240).jpegsave("a.jpg")
    assert (
        sum(strip.size for strip in open_image(Path("a.jpg")).frames[0].raster.strips)
        == 199_756_800
    )


@pytest.mark.parametrize("extra", [[0], [2, 0], [0, 2]])
def test_upscale_tiff_mask_channel_is_dropped(dbdn, extra):
    planes = [np.full((48, 64), 255 if is_alpha else 0, np.uint8) for is_alpha in extra]
    tifffile.imwrite(
        "a.tif", np.dstack([make_photo(), *planes]), photometric="rgb", extrasamples=extra
    )
    assert "extra channels" in dbdn("upscale", "a.tif").stderr
    result = tifffile.imread("a_x2.tif")
    assert result.shape == (96, 128, 2 + len(extra))
    assert (result[..., :3] == Upscaler()(make_photo())).all() and (result[..., 3:] == 255).all()


def test_upscale_tga_unused_alpha_is_dropped(dbdn):
    data = bytearray(
        save_image("a.tga", np.dstack([make_photo(), np.zeros((48, 64), "u1")])).read_bytes()
    )
    data[17] &= 0xF0
    Path("a.tga").write_bytes(data)
    dbdn("upscale", "a.tga")
    assert np.array_equal(load_image("a_x2.tga"), Upscaler()(make_photo()))


@pytest.mark.parametrize("orientation", [1, 6])
def test_upscale_lab_tiff_becomes_srgb(dbdn, orientation):
    Image.fromarray(make_photo()).convert("LAB").save("a.tif", tiffinfo={274: orientation})
    dbdn("upscale", "a.tif")
    expected = np.rot90(make_photo(), -1 if orientation == 6 else 0)
    assert compute_mean_difference(load_image("a_x2.tif"), Upscaler()(expected)) < 2


def test_write_image_gray_with_alpha_to_bmp_stores_rgba():
    pixels = make_noise(5, 7, 2)
    assert (load_image(write_pixels(pixels, formats.BMP)) == pixels[..., [0, 0, 0, 1]]).all()
