"""TIFF's color spaces, alpha, compressions and layouts. tifffile writes the inputs."""

import io
import struct
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import pyvips
import tifffile
from decoding import decode_frames
from helpers import compute_max_difference, compute_mean_difference, make_noise, make_photo
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms

from dbdn_cli.images.read import UnreadableImageError, open_image

COLOR_SPACES = ["minisblack", "miniswhite", "rgb", "separated", "cielab", "ycbcr"]
LAYOUTS = st.fixed_dictionaries(
    {
        "compression": st.sampled_from([None, "zlib", "lzma", "zstd"]),
        "planarconfig": st.sampled_from(["contig", "separate"]),
        "tile": st.sampled_from([None, (16, 32)]),
        "byteorder": st.sampled_from("<>"),
        "bigtiff": st.booleans(),
        "predictor": st.booleans(),
    }
)


@cache
def make_samples(color_space):
    """8-bit samples, the gray or sRGB pixels that they stand for, and an ICC profile."""
    photo, profile = make_photo(20, 40), None
    samples = expected = photo
    if color_space.startswith("minis"):
        expected = photo[..., :1]
        samples = expected if color_space == "minisblack" else 255 - expected
    elif color_space == "separated":
        black = pyvips.Image.black(1, 1, bands=3).copy(interpretation="srgb")
        profile = black.icc_transform("cmyk").get("icc-profile-data")
        image = Image.fromarray(photo).convert("CMYK")
        srgb = ImageCms.createProfile("sRGB")
        samples = np.asarray(image)
        expected = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
    elif color_space == "cielab":
        image = Image.fromarray(photo).convert("LAB")
        samples, expected = np.asarray(image).view(np.uint8), image.convert("RGB")
    elif color_space == "ycbcr":
        samples = np.asarray(Image.fromarray(photo).convert("YCbCr"))
    return samples, np.asarray(expected), profile


def write_tiff(samples, **options):
    if samples.shape[2] == 1:
        samples, options["planarconfig"] = samples[..., 0], None
    elif options.get("planarconfig") == "separate":
        samples = samples.transpose(2, 0, 1)
    options["predictor"] = bool(options.get("predictor") and options.get("compression"))
    tifffile.imwrite("a.tif", samples, rowsperstrip=8, **options)


def overwrite_tags(**values):
    with tifffile.TiffFile("a.tif", mode="r+") as file:
        for name, value in values.items():
            file.pages[0].tags[name].overwrite(value)


@pytest.mark.parametrize("color_space", COLOR_SPACES)
@settings(max_examples=15)
@given(
    dtype=st.sampled_from([np.uint8, np.uint16]),
    extra=st.sampled_from([[], [2], [1], [0], [0, 2], [1, 0]]),
    layout=LAYOUTS,
)
def test_open_image_tiff_any_layout_has_expected_color_and_alpha(color_space, dtype, extra, layout):
    samples, expected, profile = make_samples(color_space)
    max_value = np.iinfo(dtype).max
    values = samples * (max_value / 255)
    if color_space == "cielab":  # a and b are signed
        values[..., 1:] = samples[..., 1:].view(np.int8) * ((max_value + 1) / 256)
    elif color_space == "ycbcr":
        values[..., 1:] = samples[..., 1:] * ((max_value + 1) / 256)
    alpha = np.resize(np.array([0, 0.25, 0.75, 1]) * max_value, (20, 40)).round().astype(dtype)
    if 1 in extra:
        black = [0, *[(max_value + 1) / 2] * 2] if color_space == "ycbcr" else 0
        values = (values - black) * (alpha[..., None] / max_value) + black
    planes = [alpha if sample_type else make_noise(20, 40, dtype=dtype) for sample_type in extra]
    # tifffile restricts the layouts of the other color spaces, so their tags are set afterwards.
    is_relabeled = color_space in ("cielab", "ycbcr")
    write_tiff(
        np.dstack([values.round().astype(int).astype(dtype), *planes]),
        photometric="rgb" if is_relabeled else color_space,
        extrasamples=extra,
        iccprofile=profile,
        extratags=[(530, "H", 2, (1, 1), True)] if color_space == "ycbcr" else [],
        **layout,
    )
    if is_relabeled:
        overwrite_tags(PhotometricInterpretation=tifffile.PHOTOMETRIC[color_space.upper()])
    (pixels,) = decode_frames("a.tif")
    assert pixels.dtype == dtype and pixels.shape[2] == expected.shape[2] + any(extra)
    if any(extra):
        assert (pixels[..., -1] == alpha).all()
    visible = alpha > max_value / 2 if 1 in extra else np.s_[:]
    color = pixels[..., : expected.shape[2]] * (255 / max_value)
    tolerance = 0.001 if color_space in COLOR_SPACES[:3] and 1 not in extra else 1.5
    assert compute_mean_difference(color[visible], expected[visible]) < tolerance


def test_open_image_premultiplied_min_is_white_tiff_has_expected_gray():
    samples = np.array([[[0, 51], [17, 51], [51, 51], [85, 255]]], np.uint8)
    write_tiff(samples, photometric="miniswhite", extrasamples=[1])
    assert decode_frames("a.tif")[0][0, :, 0].tolist() == [255, 170, 0, 170]


def test_open_image_planar_gray_tiff_with_alpha_decodes():
    pixels = make_noise(20, 40, 2)
    write_tiff(pixels, photometric="minisblack", extrasamples=[2], planarconfig="separate")
    assert np.array_equal(decode_frames("a.tif"), [pixels])


def test_open_image_ycbcr_tiff_applies_coefficients_and_reference_values():
    # BT.709's limited-range code for red.
    tags = [
        (529, "2I", 3, (2126, 10_000, 7152, 10_000, 722, 10_000), True),
        (530, "H", 2, (1, 1), True),
        (532, "2I", 6, (16, 1, 235, 1, 128, 1, 240, 1, 128, 1, 240, 1), True),
    ]
    write_tiff(np.full((8, 8, 3), (63, 102, 240), np.uint8), photometric="rgb", extratags=tags)
    overwrite_tags(PhotometricInterpretation=6)
    assert compute_max_difference(decode_frames("a.tif"), (255, 0, 0)) <= 2


def write_single_strip(data, width, height, bits, photometric, compression=1, extra_tags=()):
    """A layout that tifffile cannot write. `data` is at offset 8, and every tag has one value."""
    tags = {256: width, 257: height, 258: bits, 259: compression, 262: photometric, 273: 8}
    tags |= {277: 3 if photometric == 6 else 1, 278: height, 279: len(data), **dict(extra_tags)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, tags[tag]) for tag in sorted(tags))
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    Path("a.tif").write_bytes(b"II*\0" + struct.pack("<I", 8 + len(data)) + data + directory)


def test_open_image_subsampled_ycbcr_tiff_becomes_rgb():
    write_single_strip(bytes([124] * 4 + [86, 182]) * 16, 8, 8, 8, photometric=6)  # 2×2 by default
    assert compute_max_difference(decode_frames("a.tif"), (200, 100, 50)) <= 1


def test_open_image_12_bit_tiff_is_scaled_to_16_bits():
    write_single_strip(bytes.fromhex("000555aaafff"), 4, 1, 12, photometric=1)
    assert decode_frames("a.tif")[0].ravel().tolist() == [0, 0x5555, 0xAAAA, 0xFFFF]


@pytest.mark.parametrize("orientation", [1, 6])
def test_open_image_old_jpeg_tiff_decodes(orientation):
    Image.fromarray(make_photo()).save(jpeg := io.BytesIO(), "JPEG", quality=95)
    tags = {274: orientation, 513: 8, 514: len(jpeg.getvalue())}
    write_single_strip(jpeg.getvalue(), 64, 48, 8, 6, compression=6, extra_tags=tags)
    expected = np.rot90(make_photo(), -1 if orientation == 6 else 0)
    assert compute_mean_difference(decode_frames("a.tif")[0], expected) < 4


@pytest.mark.parametrize("is_opaque", [False, True])
def test_open_image_tiff_mask_page_becomes_alpha(is_opaque):
    mask = (make_noise(48, 64) > 99) | is_opaque
    with tifffile.TiffWriter("a.tif") as writer:
        writer.write(make_photo())
        writer.write(mask, subfiletype=4, photometric="mask")
    expected = make_photo() if is_opaque else np.dstack([make_photo(), mask * 255])
    assert np.array_equal(decode_frames("a.tif"), [expected])


def test_open_image_tiff_with_strip_over_50_megabytes_decodes():
    pixels = np.full((7300, 7300), 7, np.uint8)
    tifffile.imwrite("a.tif", pixels, compression="zlib", rowsperstrip=7300)
    assert np.array_equal(decode_frames("a.tif")[0][..., 0], pixels)


def test_open_image_tiff_with_large_layers_tag_decodes():
    tifffile.imwrite("a.tif", make_photo(), extratags=[(37724, 7, None, bytes(30_000_000), True)])
    assert np.array_equal(decode_frames("a.tif"), [make_photo()])


def test_open_image_tiled_tiff_with_invalid_resolution_unit_decodes():
    tifffile.imwrite("a.tif", make_photo(), tile=(16, 16))
    overwrite_tags(ResolutionUnit=9)
    assert np.array_equal(decode_frames("a.tif"), [make_photo()])


def test_open_image_sparse_tiff_tile_is_black():
    tile = make_photo(16, 16)
    tifffile.imwrite(
        "a.tif",
        iter([tile, None]),
        shape=(16, 32, 3),
        dtype="u1",
        tile=(16, 16),
        compression="zlib",
    )
    assert np.array_equal(decode_frames("a.tif"), [np.hstack([tile, 0 * tile])])


@pytest.mark.parametrize("dtype", ["f2", "f4", "i1", "i2", "i4", "u4"])
@settings(max_examples=10)
@given(channels=st.integers(1, 4), layout=LAYOUTS)
def test_open_image_tiff_sample_type_in_range_becomes_16_bits(dtype, channels, layout):
    noise = make_noise(20, 40, channels, dtype=np.uint16)
    noise[0, 0], noise[0, 1] = 0, 65_535
    if dtype[0] == "f":
        samples = (noise / 65_535).astype(dtype)
        expected, layout = samples.astype(float) * 65_535, layout | {"predictor": False}
    else:
        noise = noise[..., : 1 if channels < 3 else 3]
        samples = expected = np.minimum(noise, min(np.iinfo(dtype).max, 65_535)).astype(dtype)
    extra = [2] if samples.shape[2] in (2, 4) else []
    photometric = "minisblack" if channels < 3 else "rgb"
    write_tiff(samples, photometric=photometric, extrasamples=extra, **layout)
    (pixels,) = decode_frames("a.tif")
    assert pixels.dtype == np.uint16 and np.abs(pixels - expected.astype(float)).max() < 0.51
    (warning,) = open_image(Path("a.tif")).warnings
    assert "16-bit precision" in warning


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("f4", -0.001), ("f4", 1.001), ("f4", np.nan), ("f2", np.inf), ("i2", -1), ("u4", 65_536)],
)
def test_open_image_tiff_sample_out_of_range_fails_with_cause(dtype, value):
    samples = np.zeros((300, 4, 3), dtype)
    samples[-1, -1, -1] = value
    write_tiff(samples, photometric="rgb")
    with pytest.raises(UnreadableImageError, match=r"-bit .* samples that are not from 0 to"):
        decode_frames("a.tif")


@pytest.mark.parametrize(
    ("dtype", "channels", "photometric"),
    [("c8", 1, "minisblack"), ("f8", 1, "minisblack"), ("f4", 1, "miniswhite"), ("i2", 4, "rgb")],
)
def test_open_image_unsupported_tiff_sample_type_fails_with_cause(dtype, channels, photometric):
    write_tiff(np.zeros((4, 4, channels), dtype), photometric=photometric)
    with pytest.raises(UnreadableImageError, match=r"-bit .* samples"):
        decode_frames("a.tif")
