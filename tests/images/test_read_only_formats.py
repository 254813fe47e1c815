import struct
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import compute_max_difference, list_files, load_image, make_noise, save_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dbdn_cli.images.read import open_image

LAYOUTS = [("ppm", 3), ("pgm", 1), ("jp2", 1), ("jp2", 3), ("j2k", 4), ("qoi", 3), ("qoi", 4)]
LAYOUTS += [("dds", 3), ("dds", 4), ("ico", 4)]


def read_pixels(name):
    return open_image(Path(name)).frames[0].raster.collect()


def save_psd(pixels, mode=3, layer_count=0, resources=None, is_compressed=False):
    height, width, channels = pixels.shape
    planes = pixels.transpose(2, 0, 1).astype(pixels.dtype.newbyteorder(">"))
    rows = [row.tobytes() for plane in planes for row in plane]
    if is_compressed:  # each row is one literal run
        rows = [bytes([len(row) - 1]) + row for row in rows]
        rows = [len(row).to_bytes(2) for row in rows] + rows
    block = b"".join(
        struct.pack(">4sH2xI", b"8BIM", key, len(data)) + data + bytes(len(data) % 2)
        for key, data in (resources or {}).items()
    )
    layers = struct.pack(">Ih", 2, layer_count) if layer_count else b""
    header = struct.pack(
        ">4sH6xHIIHH", b"8BPS", 1, channels, height, width, 8 * pixels.itemsize, mode
    )
    sections = b"".join(len(data).to_bytes(4) + data for data in (b"", block, layers))
    Path("a.psd").write_bytes(header + sections + int(is_compressed).to_bytes(2) + b"".join(rows))
    return "a.psd"


@pytest.mark.parametrize(("extension", "channels"), LAYOUTS)
def test_input_becomes_png_and_truncation_is_an_error(dbdn, extension, channels):
    pixels = make_noise(16, 16, channels).squeeze() | 1
    path = save_image(f"a.{extension}", pixels)
    dbdn("upscale", path, "-m", "nearest")
    assert np.array_equal(load_image("a_x2.png"), pixels.repeat(2, 0).repeat(2, 1))
    Path(f"cut.{extension}").write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    dbdn("upscale", f"cut.{extension}", "-m", "nearest", check=False).assert_error("corrupt")
    assert "cut_x2.png" not in list_files()


@given(st.sampled_from([1, 15, 255, 1023, 65_535]), st.sampled_from("2356"))
def test_pnm_is_scaled_from_its_maximum_value(max_value, variant):
    shape, dtype = (3, 5, 3 if variant in "36" else 1), "u2" if max_value > 255 else "u1"
    samples = np.random.default_rng(0).integers(max_value + 1, size=shape)
    body = samples.astype(f">{dtype}").tobytes()
    if variant in "23":
        body = "\n".join(map(str, samples.flat)).encode() + b" # end\n"
    Path("a.pnm").write_bytes(f"P{variant}\n# note\n5 3\n{max_value}\n".encode() + body)
    expected = samples / max_value * np.iinfo(dtype).max
    assert compute_max_difference(read_pixels("a.pnm"), expected) <= 0.5


def test_pbm_bits_are_black():
    Path("a.pbm").write_bytes(b"P4\n3 1\n\xa0")
    assert read_pixels("a.pbm").ravel().tolist() == [0, 255, 0]


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_16_bit_jpeg_2000_keeps_its_depth(channels):
    pixels = make_noise(32, 32, channels, dtype=np.uint16)
    pixels[0] = 65_535
    cv2.imwrite("a.jp2", pixels, [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000])
    expected = pixels[..., [2, 1, 0, 3][:channels]] if channels > 1 else pixels  # from BGR
    assert np.array_equal(read_pixels("a.jp2"), expected)


def test_ico_gives_its_largest_size(dbdn):
    Image.fromarray(make_noise(48, 48, 4)).save("a.ico", sizes=[(16, 16), (48, 48), (32, 32)])
    assert "largest of its 3 sizes" in dbdn("upscale", "a.ico", "-m", "nearest").stderr
    assert load_image("a_x2.png").shape == (96, 96, 4)


@given(st.sampled_from([1, 3]), st.sampled_from(["u1", "u2"]), st.integers(0, 2), st.booleans())
def test_psd_selections_are_no_alpha(color_count, dtype, selection_count, is_compressed):
    pixels = make_noise(4, 6, color_count + selection_count, dtype=np.dtype(dtype))
    resources = {1006: b"\7Alpha 1" * selection_count}
    name = save_psd(pixels, color_count, 1, resources, is_compressed)
    assert np.array_equal(read_pixels(name), pixels[..., :color_count])


def test_psd_transparency_loses_its_white_matte():
    matted = np.uint8([[[227, 177, 152, 128], [200, 100, 50, 255]]])
    expected = [[[200, 100, 50, 128], [200, 100, 50, 255]]]
    assert compute_max_difference(read_pixels(save_psd(matted, layer_count=-1)), expected) <= 1


def test_cmyk_psd_becomes_srgb_with_its_resolution(dbdn):
    resolution = struct.pack(">I4xI4x", 300 << 16, 300 << 16)
    save_psd(np.uint8([[[255] * 4, [255, 0, 0, 255]]]), mode=4, resources={1005: resolution})
    assert "CMYK" in dbdn("upscale", "a.psd", "-m", "nearest").stderr
    white, red = load_image("a_x2.png")[0, ::2]
    assert white.min() > 250 and red[0] > 200 and red[1:].max() < 70
    with Image.open("a_x2.png") as image:
        assert image.info["dpi"] == pytest.approx((600, 600), abs=0.1)


def test_psd_without_a_flattened_image_is_rejected(dbdn):
    save_psd(np.full((2, 2, 3), 255, np.uint8), resources={1057: b"\0\0\0\1\0"})
    dbdn("upscale", "a.psd", check=False).assert_error("Maximize Compatibility")


@pytest.mark.parametrize(
    ("name", "data", "remedy"),
    [
        ("a.pdf", b"%PDF-1.7\n", "pdfimages"),
        ("a.cbr", b"Rar!\x1a\7\1\0", "7-Zip"),
        ("a.cb7", b"7z\xbc\xaf\x27\x1c\0\4", "7-Zip"),
    ],
)
def test_pdf_and_cbr_errors_say_how_to_extract_images(dbdn, name, data, remedy):
    Path(name).write_bytes(data)
    dbdn("upscale", name, check=False).assert_error(name, remedy)
