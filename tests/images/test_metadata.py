import io
import re
import struct
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
import pyvips
import tifffile
from helpers import (
    compute_max_difference,
    compute_mean_difference,
    load_image,
    make_photo,
    save_image,
)
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin

from dbdn_cli import Upscaler

Tag = ExifTags.Base
METADATA_FORMATS = ["jpg", "png", "webp", "tif", "avif"]
XMP = (
    b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:ImageWidth="64" '
    b'GCamera:MotionPhoto="stale"><Container:Directory a="1">stale</Container:Directory >'
    b"<exif:PixelYDimension>48</exif:PixelYDimension><dc:title>Seaport</dc:title>"
    b"<xmp:Thumbnails>stale</xmp:Thumbnails></rdf:Description></x:xmpmeta>"
)


def make_p3_profile():
    black = pyvips.Image.black(1, 1, bands=3).copy(interpretation="srgb")
    return black.icc_transform("p3").get("icc-profile-data")


def save_with_metadata(name):
    exif = Image.Exif()
    exif[Tag.Make] = "Maker"
    exif[ExifTags.IFD.Exif] = {Tag.ExifImageWidth: 64, Tag.DateTimeOriginal: "2020:01:02 03:04:05"}
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSMapDatum: "secret location"}
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", XMP.decode(), zip=True)
    text.add_text("Comment", "secret words")
    if name.endswith("tif"):
        exif[Tag.XMLPacket] = XMP
    options = {
        "xmp": XMP,
        "pnginfo": text,
        "comment": "secret words",
        "icc_profile": make_p3_profile(),
    }
    return save_image(name, exif=exif.tobytes(), **options)


@pytest.mark.parametrize("output_format", METADATA_FORMATS)
@pytest.mark.parametrize("input_format", METADATA_FORMATS)
def test_upscale_with_metadata_keeps_and_updates_it(dbdn, input_format, output_format):
    dbdn("upscale", save_with_metadata(f"a.{input_format}"), "-o", f"b.{output_format}")
    with Image.open(f"b.{output_format}") as result:
        exif, xmp = result.getexif(), result.info["xmp"]
        assert result.info["icc_profile"] == make_p3_profile()
        assert exif[Tag.Make] == "Maker"
        assert exif.get_ifd(ExifTags.IFD.Exif)[Tag.ExifImageWidth] == 128
        assert exif.get_ifd(ExifTags.IFD.Exif)[Tag.DateTimeOriginal] == "2020:01:02 03:04:05"
        assert exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSMapDatum] == "secret location"
    assert b'ImageWidth="128"' in xmp and b">96<" in xmp and b"Seaport" in xmp
    assert b"stale" not in xmp
    if input_format == output_format and input_format in ("jpg", "png"):
        assert b"secret words" in Path(f"b.{output_format}").read_bytes()


@pytest.mark.parametrize("extension", METADATA_FORMATS)
def test_upscale_with_strip_keeps_only_profile(dbdn, extension):
    dbdn("upscale", save_with_metadata(f"a.{extension}"), "--strip")
    data = Path(f"a_x2.{extension}").read_bytes()
    assert not any(text in data for text in (b"secret", b"Maker", b"Seaport", b"2020:"))
    with Image.open(io.BytesIO(data)) as result:
        assert result.info["icc_profile"] == make_p3_profile()


@pytest.mark.parametrize("extension", [*METADATA_FORMATS, "heic"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_upscale_exif_orientation_is_applied_and_reset(dbdn, extension, orientation):
    image = Image.fromarray(make_photo())
    exif = image.getexif()
    exif[Tag.Orientation], exif[Tag.Make] = orientation, "Maker"
    expected = ImageOps.exif_transpose(image)
    if extension == "heic":
        pillow_heif.from_bytes("RGB", image.size, image.tobytes()).save(
            "a.heic", quality=95, exif=exif.tobytes()
        )
    else:
        image.save(
            f"a.{extension}", exif=exif.tobytes(), quality=None if extension == "tif" else 95
        )
    with Image.open(dbdn("upscale", f"a.{extension}").stdout.strip()) as result:
        assert result.getexif().get(Tag.Orientation, 1) == 1
        assert compute_mean_difference(result, Upscaler()(expected)) < 4


def test_upscale_exif_loses_thumbnail_and_keeps_maker_note_offset(dbdn):
    note, thumbnail = b"absolute offsets", b"\xff\xd8 old thumbnail \xff\xd9"
    exif = b"MM\0*" + struct.pack(">IHHHIII", 8, 1, 34665, 4, 1, 26, 60)
    exif += struct.pack(">HHHIII", 1, 37500, 7, len(note), 44, 0) + note
    exif += struct.pack(">HHHIIHHIII", 2, 513, 4, 1, 90, 514, 4, 1, len(thumbnail), 0) + thumbnail
    dbdn("upscale", save_image("a.jpg", exif=b"Exif\0\0" + exif))
    with Image.open("a_x2.jpg") as result:
        assert result.info["exif"][6 + 44 :].startswith(note)
        assert not result.getexif().get_ifd(ExifTags.IFD.IFD1)
    assert b"old thumbnail" not in Path("a_x2.jpg").read_bytes()


def read_dpi(path):
    with Image.open(path) as image:
        exif = image.getexif()
        if Tag.XResolution in exif:
            return float(exif[Tag.XResolution]), float(exif[Tag.YResolution])
        return (
            image.info["dpi"] if any(image.info.get("dpi", [])) and image.format != "TIFF" else None
        )


@pytest.mark.parametrize("output_format", [*METADATA_FORMATS, "bmp"])
@pytest.mark.parametrize("input_format", ["jpg", "png", "tif", "bmp"])
def test_upscale_dpi_is_scaled_only_if_present(dbdn, input_format, output_format):
    dbdn(
        "upscale",
        save_image(f"a.{input_format}", dpi=(300, 150)),
        "-s",
        3,
        "-o",
        f"b.{output_format}",
    )
    assert read_dpi(f"b.{output_format}") == pytest.approx((900, 450), abs=0.1)
    unknown = {"dpi": (0, 0)} if input_format == "bmp" else {}
    dbdn("upscale", save_image(f"c.{input_format}", **unknown), "-o", f"d.{output_format}")
    assert read_dpi(f"d.{output_format}") is None


def test_upscale_png_gamma_is_kept_or_applied(dbdn):
    linear = PngImagePlugin.PngInfo()
    linear.add(b"gAMA", struct.pack(">I", 100_000))
    dbdn("upscale", save_image("a.png", np.full((8, 8), 55, np.uint8), pnginfo=linear), "--strip")
    with Image.open("a_x2.png") as result:
        assert result.info["gamma"] == 1 and (np.asarray(result) == 55).all()
    dbdn("upscale", "a.png", "--format", "tif")
    assert (load_image("a_x2.tif") == round(255 * (55 / 255) ** (1 / 2.2))).all()


def test_upscale_profile_to_bmp_converts_to_srgb(dbdn):
    image = Image.new("RGB", (8, 8), (200, 90, 60))
    image.save("a.png", icc_profile=make_p3_profile())
    expected = ImageCms.profileToProfile(
        image, io.BytesIO(make_p3_profile()), ImageCms.createProfile("sRGB")
    )
    assert "sRGB" in dbdn("upscale", "a.png", "--format", "bmp").stderr
    assert compute_max_difference(load_image("a_x2.bmp"), expected.getpixel((0, 0))) <= 1


def test_upscale_jpeg_profile_over_segment_size_is_kept(dbdn):
    profile = make_p3_profile() + bytes(150_000)
    dbdn("upscale", save_image("a.jpg", icc_profile=profile))
    with Image.open("a_x2.jpg") as result:
        assert result.info["icc_profile"] == profile


def load_as_srgb(path):
    with Image.open(path) as image:
        if profile := image.info.get("icc_profile"):
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image.convert("RGB"), io.BytesIO(profile), srgb)
        return image.convert("RGB")


def save_with_cicp(name, image, primaries, transfer):
    """Describe the color space with CICP code points (H.273) instead of an ICC profile."""
    if name.endswith("heic"):
        cicp = {"color_primaries": primaries, "transfer_characteristics": transfer}
        pillow_heif.from_pillow(image).save(name, quality=-1, chroma=444, **cicp)
    elif name.endswith("avif"):
        image.save(name, quality=100, append_images=[image] if "frames" in name else [])
        cicp = b"colrnclx" + struct.pack(">HH", primaries, transfer)
        Path(name).write_bytes(re.sub(b"(?s)colrnclx....", cicp, Path(name).read_bytes()))
    else:
        chunks = PngImagePlugin.PngInfo()
        chunks.add(b"cICP", bytes([primaries, transfer, 0, 1]))
        image.save(name, pnginfo=chunks)


CICP_FILES = ["a.heic", "a.avif", "frames.avif", "a.png"]


@pytest.mark.parametrize("name", [*CICP_FILES, "primaries.png", "a.bmp"])
def test_upscale_display_p3_in_any_encoding_keeps_colors(dbdn, name):
    image = Image.new("RGB", (64, 64), (200, 90, 60))
    image.save("expected.png", icc_profile=make_p3_profile())
    if name in CICP_FILES:
        save_with_cicp(name, image, 12, 13)
    elif name == "primaries.png":
        chunks = PngImagePlugin.PngInfo()
        p3 = (31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000)
        chunks.add(b"cHRM", struct.pack(">8I", *p3))
        image.save(name, pnginfo=chunks)
    else:
        pixels = image.tobytes("raw", "BGR")
        header = struct.pack("<IiiHH40x4s52x", 124, 64, 64, 1, 24, b"DEBM")
        header += struct.pack("<II4x", 124 + len(pixels), len(make_p3_profile()))
        Path(name).write_bytes(
            struct.pack("<2s8xI", b"BM", 138) + header + pixels + make_p3_profile()
        )
    dbdn("upscale", name, "-o", "b.tif")
    # Without the conversion, green and blue would differ by 9 and 15 LSB.
    assert (
        compute_max_difference(load_as_srgb("b.tif"), load_as_srgb("expected.png").getpixel((0, 0)))
        <= 4
    )


@pytest.mark.parametrize(("primaries", "overridden"), [(12, "sRGB"), (12, "iCCP"), (1, "iCCP")])
def test_upscale_png_cicp_overrides_other_color_chunks(dbdn, primaries, overridden):
    image, chunks = Image.new("RGB", (64, 64), (200, 90, 60)), PngImagePlugin.PngInfo()
    profiles = {1: ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()}
    profiles[12] = make_p3_profile()
    image.save("expected.png", icc_profile=profiles.pop(primaries))
    chunks.add(b"cICP", bytes([primaries, 13, 0, 1]))
    if overridden == "sRGB":
        chunks.add(b"sRGB", b"\0")
        profiles.clear()
    image.save("a.png", pnginfo=chunks, icc_profile=next(iter(profiles.values()), None))
    dbdn("upscale", "a.png", "-o", "b.tif")
    assert (
        compute_max_difference(load_as_srgb("b.tif"), load_as_srgb("expected.png").getpixel((0, 0)))
        <= 4
    )


@pytest.mark.parametrize("name", CICP_FILES)
def test_upscale_hdr_input_to_tiff_fails(dbdn, name):
    save_with_cicp(name, Image.fromarray(make_photo()), 9, 16)
    dbdn("upscale", name, "-o", "b.tif", check=False).assert_error(name, "HDR")


@pytest.mark.parametrize("flags", [[], ["--strip"]])
@pytest.mark.parametrize("output_format", ["webp", "avif"])
def test_upscale_exif_without_resolution_gains_dpi(dbdn, output_format, flags):
    exif = Image.Exif()
    exif[Tag.Make], exif[Tag.Software] = "Maker", "Program"
    dbdn(
        "upscale",
        save_image("a.jpg", dpi=(300, 150), exif=exif),
        "-o",
        f"b.{output_format}",
        *flags,
    )
    assert read_dpi(f"b.{output_format}") == (600, 300)
    with Image.open(f"b.{output_format}") as result:
        assert result.getexif().get(Tag.Software) == (None if flags else "Program")


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize(("datatype", "count"), [(7, 12), (4, 3)])
def test_upscale_tiff_keeps_iptc_and_drops_shape_description(dbdn, byte_order, datatype, count):
    caption = b"\x1c\2\x78\0\7Seaport"
    tifffile.imwrite(
        "a.tif", make_photo(), byteorder=byte_order, extratags=[(33723, datatype, count, caption)]
    )
    dbdn("upscale", "a.tif")
    data = Path("a_x2.tif").read_bytes()
    assert caption in data and b"shape" not in data


def test_upscale_panorama_xmp_is_rescaled_and_extended_xmp_warns(dbdn):
    xmp = b'<a GPano:FullPanoWidthPixels="100" xmpNote:HasExtendedXMP="0A"/>'
    assert "extended XMP" in dbdn("upscale", save_image("a.jpg", xmp=xmp), "-s", 3).stderr
    with Image.open("a_x3.jpg") as result:
        assert result.info["xmp"] == b'<a GPano:FullPanoWidthPixels="300"/>'
