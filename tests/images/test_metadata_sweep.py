"""Each piece of metadata, between each pair of formats, is kept or named in a warning."""

import os
import re
import stat
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from helpers import make_photo, save_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, IptcImagePlugin, PngImagePlugin

from dbdn_cli.images import photoshop
from dbdn_cli.images.geometry import Transform
from dbdn_cli.images.metadata import Metadata

FORMATS = ["jpg", "png", "tif", "webp", "avif", "gif", "bmp", "tga"]
RICH_FORMATS = {"jpg", "png", "tif", "webp", "avif"}
XMP = b"<x>xmp value</x>"
IPTC = b"\x1c\2\x78\0\x0biptc value."
CLIPPING_PATH = struct.pack(">H24s", 6, b"path value")
RESOURCES = b"8BIM\4\4\0\0\0\0\0\x10" + IPTC + b"8BIM\7\xd0\4Path\0\0\0\0\x1a" + CLIPPING_PATH
# The word in a warning: the bytes to find, the inputs that have it, and the outputs that keep it.
PIECES = {
    "EXIF": (b"exif value", RICH_FORMATS, RICH_FORMATS),
    "XMP": (XMP, RICH_FORMATS | {"gif"}, RICH_FORMATS),
    "IPTC": (IPTC, {"jpg", "png", "tif"}, {"jpg", "png", "tif"}),
    "clipping path": (CLIPPING_PATH, {"jpg", "png", "tif"}, {"jpg", "png", "tif"}),
    "comment": (b"comment value", {"jpg", "gif", "tga"}, {"jpg", "png"}),
    "parameters": (b"text value", {"png"}, {"jpg", "png"}),
    "georeferencing": (b"datum value", {"tif"}, {"tif"}),
    "APP5": (b"segment value", {"jpg"}, set()),
    "prVt": (b"chunk value", {"png"}, set()),
    "65000": (b"tag value", {"tif"}, set()),
    "65001": (b"private value", {"jpg", "png", "webp", "avif"}, {"jpg", "png", "webp"}),
    "ImageEditor": (b"extension value", {"gif"}, set()),
}


def pack_segment(marker, data):
    return struct.pack(">BBH", 0xFF, marker, len(data) + 2) + data


def save_with_every_piece(extension):
    exif, chunks = Image.Exif(), PngImagePlugin.PngInfo()
    exif[ExifTags.Base.Artist] = "exif value"
    if extension == "tif":
        exif.update({700: XMP, 34377: RESOURCES, 34737: "datum value", 65000: "tag value"})
    else:
        exif[65001] = "private value"
    chunks.add_itxt("XML:com.adobe.xmp", XMP.decode())
    chunks.add_text("parameters", "text value", zip=True)
    chunks.add_text("Raw profile type 8bim", f"\n8bim\n{len(RESOURCES)}\n{RESOURCES.hex()}\n")
    chunks.add(b"prVt", b"chunk value")
    path = save_image(
        f"a.{extension}",
        make_photo(16, 16),
        exif=exif.tobytes(),
        xmp=XMP,
        pnginfo=chunks,
        comment=b"comment value",
        id_section=b"comment value",
        extra=pack_segment(0xED, b"Photoshop 3.0\0" + RESOURCES)
        + pack_segment(0xE5, b"segment value"),
    )
    if extension == "gif":
        blocks = b"!\xff\x0bXMP DataXMP" + XMP + bytes([1, *range(255, -1, -1), 0])
        blocks += b"!\xff\x0bImageEditor\x0fextension value\0"
        path.write_bytes(path.read_bytes()[:-1] + blocks + b";")
    return path


def read_metadata_bytes(path):
    """The file, followed by its decompressed and decoded PNG text."""
    data = Path(path).read_bytes()
    with Image.open(path) as image:
        for keyword, text in getattr(image, "text", {}).items():
            is_hexadecimal = keyword.startswith("Raw profile")
            data += bytes.fromhex("".join(text.split()[2:])) if is_hexadecimal else text.encode()
    return data


@pytest.mark.parametrize("output_format", FORMATS)
@pytest.mark.parametrize("input_format", FORMATS)
def test_upscale_metadata_is_kept_or_named_in_warning(dbdn, input_format, output_format):
    arguments = ("upscale", save_with_every_piece(input_format), "-m", "fast", "-o")
    stderr = dbdn(*arguments, f"b.{output_format}").stderr
    data = read_metadata_bytes(f"b.{output_format}")
    losses = "".join(line for line in stderr.splitlines() if "dropped" in line)
    for name, (value, input_formats, output_formats) in PIECES.items():
        is_present = input_format in input_formats
        assert (value in data) == (is_present and output_format in output_formats), name
        # A format without EXIF names the block instead of its tags.
        word = (
            "EXIF" if name == "65001" and is_present and output_format not in RICH_FORMATS else name
        )
        is_reported = bool(re.search(rf"{word}\b(?! tag)", losses))
        assert is_reported == (is_present and output_format not in output_formats), name
    dbdn(*arguments, f"c.{output_format}", "--strip")
    assert b"value" not in read_metadata_bytes(f"c.{output_format}")


def save_with_wide_density(extension):
    """Twice as many pixels per unit of length horizontally as vertically, without a unit."""
    options = {"x_resolution": 2, "y_resolution": 1, "resolution_unit": 1}
    path = save_image(f"a.{extension}", make_photo(16, 16), **options)
    data = bytearray(path.read_bytes())
    if extension == "jpg":
        data[13:18] = struct.pack(">BHH", 0, 2, 1)
    elif extension == "png":
        chunk = b"pHYs" + struct.pack(">IIB", 2, 1, 0)
        data[33:33] = (9).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
    elif extension == "gif":
        data[12] = 64 // 2 - 15
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("output_format", FORMATS)
@pytest.mark.parametrize("input_format", ["jpg", "png", "tif", "gif"])
def test_upscale_pixel_aspect_is_kept_or_named_in_warning(dbdn, input_format, output_format):
    path = save_with_wide_density(input_format)
    stderr = dbdn("upscale", path, "-m", "fast", "-o", f"b.{output_format}").stderr
    assert ("aspect ratio" in stderr) == (output_format not in ("jpg", "png", "tif", "webp"))
    with Image.open(f"b.{output_format}") as result:
        info, exif = result.info, dict(result.getexif())
    if output_format in ("tif", "webp"):
        assert exif[282] == 2 * exif[283] and exif[296] == 1
    elif output_format in ("jpg", "png"):
        assert info.get("aspect", info.get("jfif_density")) == (2, 1) and not info.get("jfif_unit")


@pytest.mark.parametrize("output_format", ["gif", "tga"])
def test_upscale_dpi_to_format_without_it_warns(dbdn, output_format):
    save_image("a.png", dpi=(300, 300))
    assert "DPI" in dbdn("upscale", "a.png", "-m", "fast", "--format", output_format).stderr


def test_upscale_iptc_between_jpeg_and_tiff_is_readable(dbdn):
    dbdn("upscale", save_with_every_piece("jpg"), "-m", "fast", "-o", "b.tif")
    dbdn("upscale", "b.tif", "-m", "fast", "-o", "c.jpg")
    for name in ("b.tif", "c.jpg"):
        with Image.open(name) as result:
            assert IptcImagePlugin.getiptcinfo(result) == {(2, 120): b"iptc value."}


@pytest.mark.parametrize(
    ("segment", "warning"),
    [
        (pack_segment(0xE2, b"urn:iso:std:iso:ts:21496:-1\0\0\0\0\0"), "HDR gain map"),
        (pack_segment(0xE2, b"MPF\0"), "secondary image"),
        (pack_segment(0xE1, b"Exif\0\0no TIFF header"), "corrupt EXIF"),
    ],
)
def test_upscale_jpeg_segment_that_is_dropped_warns(dbdn, segment, warning):
    assert warning in dbdn("upscale", save_image("a.jpg", extra=segment), "-m", "fast").stderr


@pytest.mark.parametrize("frame_count", [1, 2])
def test_upscale_webp_with_unknown_chunk_warns(dbdn, frame_count):
    first, *rest = (Image.fromarray(make_photo(16, 16, 9 * i)) for i in range(frame_count))
    first.save("a.webp", save_all=True, append_images=rest, xmp=XMP)
    assert "dropped" not in dbdn("upscale", "a.webp", "-m", "fast").stderr
    chunks = Path("a.webp").read_bytes()[8:] + b"PSAI\3\0\0\0abc\0"
    Path("b.webp").write_bytes(b"RIFF" + len(chunks).to_bytes(4, "little") + chunks)
    stderr = dbdn("upscale", "b.webp", "-m", "fast").stderr
    assert stderr.count("dropped") == 1 and "WebP chunk 'PSAI'" in stderr


@pytest.mark.parametrize("horizontal_spacing", [1, 2])
def test_upscale_avif_with_non_square_pixels_warns(dbdn, horizontal_spacing):
    data = save_image("a.avif", make_photo(16, 16)).read_bytes()
    # Replacing the optional pixi box, which has the same size, keeps all offsets valid.
    start = data.index(b"\0\0\0\x10pixi") + 4
    box = b"pasp" + struct.pack(">II", horizontal_spacing, 1)
    Path("a.avif").write_bytes(data[:start] + box + data[start + len(box) :])
    stderr = dbdn("upscale", "a.avif", "-m", "fast").stderr
    assert ("pixel aspect ratio was dropped" in stderr) == (horizontal_spacing != 1)


@pytest.mark.parametrize("xmp", [b"", b'<x GCamera:MotionPhoto="1"/>'])
def test_upscale_motion_photo_warns_once(dbdn, xmp):
    path = save_image("a.jpg", make_photo(16, 16), xmp=xmp)
    path.write_bytes(path.read_bytes() + b"MotionPhoto_Data\0\0\0\x18ftypmp42")
    assert dbdn("upscale", path, "-m", "fast").stderr.count("motion photo video") == 1


def test_upscale_gif_icc_profile_is_kept_or_applied(dbdn):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    parts = [profile[start : start + 255] for start in range(0, len(profile), 255)]
    block = b"!\xff\x0bICCRGBG1012" + b"".join(bytes([len(part)]) + part for part in parts)
    path = save_image("a.gif", make_photo(16, 16))
    path.write_bytes(path.read_bytes()[:-1] + block + b"\0;")
    dbdn("upscale", path, "-m", "fast", "-o", "b.png")
    with Image.open("b.png") as result:
        assert result.info["icc_profile"] == profile
    assert "converted to sRGB" in dbdn("upscale", path, "-m", "fast").stderr


@pytest.mark.parametrize("author", [b"", b"An author"])
def test_upscale_tga_with_text_in_extension_area_warns(dbdn, author):
    data = save_image("a.tga", make_photo(16, 16)).read_bytes()[:-26]  # without the footer
    footer = struct.pack("<II18s", len(data), 0, b"TRUEVISION-XFILE.")
    Path("a.tga").write_bytes(data + struct.pack("<H493s", 495, author) + footer)
    assert ("TGA author" in dbdn("upscale", "a.tga", "-m", "fast").stderr) == bool(author)


@pytest.mark.parametrize("artists", [["one", "one"], ["one", "two"]])
def test_upscale_metadata_per_page_is_kept_in_tiff_or_warns(dbdn, artists):
    with tifffile.TiffWriter("a.tif") as writer:
        for artist in artists:
            writer.write(make_photo(16, 16), metadata=None, extratags=[(315, "s", 0, artist)])
    assert "page 1" not in dbdn("upscale", "a.tif", "-m", "fast").stderr
    with tifffile.TiffFile("a_x2.tif") as result:
        assert [page.tags["Artist"].value for page in result.pages] == artists
    stderr = dbdn("upscale", "a.tif", "-m", "fast", "-o", "b.png").stderr
    assert ("only page 1's was kept" in stderr) == (artists[0] != artists[1])
    with Image.open("b.png") as result:
        assert result.getexif()[ExifTags.Base.Artist] == "one"


def test_upscale_png_text_over_jpeg_segment_size_warns(dbdn):
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text("workflow", "x" * 70_000, zip=True)
    save_image("a.png", pnginfo=chunks)
    assert "PNG text is too large" in dbdn("upscale", "a.png", "-m", "fast", "-o", "b.jpg").stderr


@pytest.mark.parametrize(("name", "mode"), [("a.jpg", "CMYK"), ("a.tif", "CMYK"), ("a.tif", "LAB")])
def test_upscale_color_space_conversion_warns(dbdn, name, mode):
    Image.new(mode, (16, 16)).save(name)
    assert mode in dbdn("upscale", name, "-m", "fast").stderr.upper()


@pytest.mark.parametrize("stray_bytes", [b"\0\0", b"junk", b"\xff\0\xff\xff"])
def test_upscale_jpeg_with_stray_bytes_keeps_comment(dbdn, stray_bytes):
    # 128 is also the gray with which libjpeg fills a truncated image.
    path = save_image("a.jpg", np.full((32, 32, 3), 128, np.uint8), comment="A comment")
    path.write_bytes(path.read_bytes().replace(b"\xff\xfe", stray_bytes + b"\xff\xfe", 1))
    dbdn("upscale", path, "-m", "fast")
    with Image.open("a_x2.jpg") as result:
        assert result.info["comment"] == b"A comment" and (np.asarray(result) == 128).all()


@given(st.data(), st.integers(1, 8))
def test_transform_corrupt_exif_and_resources_keeps_other_metadata(data, orientation):
    def corrupt(block):
        block = bytearray(block)
        for _ in range(4):
            block[data.draw(st.integers(0, len(block) - 1))] = data.draw(st.integers(0, 255))
        return bytes(block[: len(block) - data.draw(st.integers(0, 16))])

    exif = Image.Exif()
    exif.update({274: 6, 282: 300.0, 34665: {37396: (1, 2, 3, 4), 41486: 5.0, 40962: 8}})
    resources = tuple(photoshop.iter_resources(corrupt(RESOURCES)))
    metadata = Metadata(None, corrupt(exif.tobytes()), XMP, photoshop_resources=resources)
    result = metadata.transform(Transform((8, 8), (16, 16), 2, orientation))
    assert result.xmp == XMP
    assert result.exif or "its corrupt EXIF was dropped." in result.warnings


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no permission bits")
@pytest.mark.parametrize(
    ("input_mode", "expected"), [(0o600, 0o600), (0o640, 0o640), (0o444, 0o644), (0o777, 0o644)]
)
def test_upscale_output_is_no_more_readable_than_input(dbdn, input_mode, expected):
    save_image("in/a.png").chmod(input_mode)
    previous_umask = os.umask(0o022)
    try:
        Path("replaced.png").touch()
        dbdn("upscale", "in/a.png", "-m", "fast", "-o", "replaced.png", "--overwrite")
        dbdn("upscale", "in/a.png", "-m", "fast", "-o", "new.png", "--compare")
        dbdn("batch", "in", "-m", "fast", "-o", "out")
    finally:
        os.umask(previous_umask)
    outputs = [*Path().glob("*.png"), *Path("out").glob("*.png")]
    assert [stat.S_IMODE(path.stat().st_mode) for path in outputs] == [expected] * 4
