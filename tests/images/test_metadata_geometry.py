"""Metadata that depends on the pixel geometry is transformed, or dropped with a warning."""

import io
import re
import struct
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
import tifffile
from helpers import load_image, make_photo, save_image
from PIL import ExifTags, Image, PngImagePlugin

from dbdn_cli import Upscaler

Tag = ExifTags.Base
SUBJECT_AREA, SUBJECT_LOCATION = 37396, 41492
WIDTH, HEIGHT = 80, 40
MARK_X, MARK_Y, MARK_WIDTH, MARK_HEIGHT = 20, 8, 16, 8  # the center and size of a white rectangle
REGIONS = {
    "attributes": '<mwg-rs:AppliedToDimensions stDim:w="80" stDim:h="40"/>'
    '<mwg-rs:Area stArea:x="0.25" stArea:y="0.2" stArea:w="0.2" stArea:h="0.2"/>',
    "elements": "<mwg-rs:AppliedToDimensions><stDim:h>40</stDim:h><stDim:w>80</stDim:w>"
    "</mwg-rs:AppliedToDimensions><mwg-rs:Area><stArea:h>0.2</stArea:h><stArea:w>0.2</stArea:w>"
    "<stArea:x>0.25</stArea:x><stArea:y>0.2</stArea:y></mwg-rs:Area>",
}


def make_marked_pixels():
    pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    pixels[4:12, 12:28] = 255
    return pixels


def locate_mark(path):
    """The center and size of the white rectangle."""
    rows, columns = np.nonzero(load_image(path, "L") > 127)
    return columns.mean() + 0.5, rows.mean() + 0.5, np.ptp(columns) + 1, np.ptp(rows) + 1


def make_exif(orientation=1, details=None):
    exif = Image.Exif()
    exif[Tag.Orientation] = orientation
    if details:
        exif[ExifTags.IFD.Exif] = details
    return exif.tobytes()


def pack_photoshop_segment(resources):
    data = b"Photoshop 3.0\0" + b"".join(
        struct.pack(">4sH2xI", b"8BIM", identifier, len(value)) + value
        for identifier, value in resources.items()
    )
    return struct.pack(">2sH", b"\xff\xed", len(data) + 2) + data


def get_xmp_number(xmp, name):
    return float(re.search(rf'{name}(?:="|>)([\d.]+)', xmp.decode())[1])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_upscale_positions_follow_the_pixels(dbdn, orientation):
    details = {
        SUBJECT_AREA: (MARK_X, MARK_Y, MARK_WIDTH, MARK_HEIGHT),
        SUBJECT_LOCATION: (MARK_X, MARK_Y),
        Tag.FocalPlaneXResolution: 1000.0,
        Tag.FocalPlaneYResolution: 500.0,
    }
    knot = struct.pack(">H6i", 2, *[round(0.2 * 2**24), round(0.25 * 2**24)] * 3)
    save_image(
        "a.jpg",
        make_marked_pixels(),
        exif=make_exif(orientation, details),
        xmp=REGIONS["attributes" if orientation % 2 else "elements"].encode(),
        extra=pack_photoshop_segment({2000: knot}),
    )
    assert not dbdn("upscale", "a.jpg", "-s", 3, "-m", "fast").stderr
    expected = locate_mark("a_x3.jpg")
    with Image.open("a_x3.jpg") as result:
        details, xmp = result.getexif().get_ifd(ExifTags.IFD.Exif), result.info["xmp"]
        path, size = result.info["photoshop"][2000], result.size
    assert details[SUBJECT_AREA] == pytest.approx(expected, abs=1)
    assert details[SUBJECT_LOCATION] == pytest.approx(expected[:2], abs=1)
    focal_plane = details[Tag.FocalPlaneXResolution], details[Tag.FocalPlaneYResolution]
    assert focal_plane == ((3000, 1500) if orientation < 5 else (1500, 3000))
    area = [get_xmp_number(xmp, f"stArea:{name}") for name in "xywh"]
    assert np.multiply(area, size * 2) == pytest.approx(expected, abs=1)
    assert (get_xmp_number(xmp, "stDim:w"), get_xmp_number(xmp, "stDim:h")) == size
    points = np.frombuffer(path[2:], ">i4").reshape(3, 2)[:, ::-1] / 2**24 * size
    assert points == pytest.approx(np.tile(expected[:2], (3, 1)), abs=1)


@pytest.mark.parametrize(
    ("stale_xmp", "orientation", "warning"),
    [
        ('<MP:RegionInfo><a MPReg:Rectangle="0,0,1,1"/></MP:RegionInfo>', 6, "regions"),
        ('<mwg-rs:Regions><a stArea:x="5" stArea:unit="pixel"/></mwg-rs:Regions>', 1, "regions"),
        ("<exif:SubjectArea><rdf:li>5</rdf:li></exif:SubjectArea>", 1, "subject area"),
        ("<crs:CropLeft>0.1</crs:CropLeft>", 3, "cropping"),
        ("<hdrgm:Version>1.0</hdrgm:Version>", 1, "gain map"),
        ("<GCamera:MotionPhoto>1</GCamera:MotionPhoto>", 1, "video"),
    ],
)
def test_upscale_stale_xmp_is_dropped_with_warning(dbdn, stale_xmp, orientation, warning):
    save_image("a.jpg", exif=make_exif(orientation), xmp=f"<x>{stale_xmp}</x>".encode())
    assert warning in dbdn("upscale", "a.jpg", "-m", "fast").stderr
    with Image.open("a_x2.jpg") as result:
        assert result.info["xmp"] == b"<x></x>"


def test_upscale_photoshop_guides_warn_and_thumbnail_is_removed(dbdn):
    no_guides, guide = struct.pack(">4I", 1, 576, 576, 0), struct.pack(">5I2x", 1, 576, 576, 1, 64)
    for guides in (no_guides, guide):
        resources = {1032: guides, 1036: b"thumbnail!", 1035: b"copyright URL!"}
        save_image("a.jpg", extra=pack_photoshop_segment(resources))
        stderr = dbdn("upscale", "a.jpg", "-m", "fast", "--overwrite").stderr
        assert ("guide" in stderr) == (guides == guide)
        with Image.open("a_x2.jpg") as result:
            assert result.info["photoshop"] == {1035: b"copyright URL!"}


@pytest.mark.parametrize("has_exif", [False, True])
@pytest.mark.parametrize("extension", ["jpg", "png", "webp", "tif", "avif", "heic"])
def test_upscale_xmp_orientation_is_applied_once(dbdn, extension, has_exif):
    xmp, image = b'<a tiff:Orientation="6"/>', Image.fromarray(make_marked_pixels())
    options = {"xmp": xmp, "exif": make_exif(6)} if has_exif else {"xmp": xmp}
    if extension == "heic":
        pillow_heif.from_bytes("RGB", image.size, image.tobytes()).save("a.heic", **options)
    elif extension == "tif":
        image.save("a.tif", tiffinfo={700: xmp} | ({274: 6} if has_exif else {}))
    else:
        chunks = PngImagePlugin.PngInfo()
        chunks.add_text("Raw profile type xmp", f"\nxmp\n{len(xmp):8}\n{xmp.hex()}\n")
        image.save(f"a.{extension}", pnginfo=chunks, **options)
    dbdn("upscale", f"a.{extension}", "-o", "b.png", "-m", "fast")
    # Pillow stores no rotation in an AVIF without EXIF, and there the container alone decides.
    is_rotated = has_exif or extension != "avif"
    assert locate_mark("b.png")[:2] == pytest.approx((64, 40) if is_rotated else (40, 16), abs=1)
    with Image.open("b.png") as result:
        assert result.info["xmp"] == b'<a tiff:Orientation="1"/>'
        assert not any(key.startswith("Raw profile") for key in result.info)


@pytest.mark.parametrize("extension", ["jpg", "png"])
@pytest.mark.parametrize(("header_dpi", "exif_dpi"), [(72, 300), (96, 300), (300, 72)])
def test_upscale_two_resolutions_ignores_placeholder(dbdn, extension, header_dpi, exif_dpi):
    exif = Image.Exif()
    exif[Tag.XResolution] = exif[Tag.YResolution] = exif_dpi
    save_image(f"a.{extension}", dpi=(header_dpi, header_dpi), exif=exif)
    dbdn("upscale", f"a.{extension}", "-m", "fast")
    with Image.open(f"a_x2.{extension}") as result:
        assert result.info["dpi"] == pytest.approx((600, 600), abs=0.1)
        assert float(result.getexif()[Tag.XResolution]) == pytest.approx(600, abs=0.1)


@pytest.mark.parametrize(("density", "scale"), [(4, 2), (1, 3), (0.0025, 2)])
def test_upscale_imagej_calibration_is_scaled(dbdn, density, scale):
    options = {"imagej": True, "resolution": (density, density), "metadata": {"unit": "um"}}
    tifffile.imwrite("a.tif", make_photo()[..., 0], **options)
    dbdn("upscale", "a.tif", "-s", scale, "-o", "b.tif", "-m", "fast")
    with tifffile.TiffFile("b.tif") as result:
        assert result.pages[0].resolution == pytest.approx((density * scale,) * 2)
        assert result.pages[0].resolutionunit == 1 and result.imagej_metadata["unit"] == "um"


def test_upscale_ome_description_is_dropped_with_warning(dbdn):
    tifffile.imwrite("a.tif", make_photo(), ome=True, metadata={"PhysicalSizeX": 0.5})
    assert "description" in dbdn("upscale", "a.tif", "-m", "fast").stderr
    assert b"PhysicalSize" not in Path("a_x2.tif").read_bytes()


def compute_world_corners(path):
    """The world positions of the image's outer corners, by the GeoTIFF standard."""
    with tifffile.TiffFile(path) as file:
        keys, (height, width) = file.geotiff_metadata, file.pages[0].shape[:2]
    corners = np.array([[0, 0], [width, height]]) - (keys["GTRasterTypeGeoKey"] - 1) / 2
    if "ModelTransformation" in keys:
        matrix = np.array(keys["ModelTransformation"])
        return corners @ matrix[:2, :2].T + matrix[:2, 3]
    column, row, _, x, y, _ = keys["ModelTiepoint"]
    return (corners - (column, row)) * keys["ModelPixelScale"][:2] * (1, -1) + (x, y)


@pytest.mark.parametrize("raster_type", [1, 2])  # PixelIsArea, PixelIsPoint
@pytest.mark.parametrize("has_matrix", [False, True])
def test_upscale_geotiff_covers_the_same_area(dbdn, raster_type, has_matrix):
    tags = [(33550, 12, 3, (10, 20, 0)), (33922, 12, 6, (5, 7, 0, 1000, 2000, 0))]
    if has_matrix:
        tags = [(34264, 12, 16, (9, 2, 0, 1000, 3, -8, 0, 2000, *[0] * 7, 1))]
    tags.append((34735, 3, 8, (1, 1, 0, 1, 1025, 0, 1, raster_type)))
    tifffile.imwrite("a.tif", make_photo(47, 63), extratags=tags, byteorder=">")
    assert not dbdn("upscale", "a.tif", "-s", 2.5, "-o", "b.tif", "-m", "fast").stderr
    assert compute_world_corners("b.tif") == pytest.approx(compute_world_corners("a.tif"))
    dbdn("upscale", "a.tif", "--strip", "-o", "c.tif", "-m", "fast")
    with tifffile.TiffFile("c.tif") as stripped:
        assert not stripped.is_geotiff


def test_upscaler_pillow_image_has_no_stale_metadata():
    thumbnail = b"\xff\xd8 old thumbnail \xff\xd9"
    exif = b"MM\0*" + struct.pack(">IHHHIIHHIH2xI", 8, 2, 256, 4, 1, 64, 274, 3, 1, 6, 38)
    exif += struct.pack(">HHHIIHHIII", 2, 513, 4, 1, 68, 514, 4, 1, len(thumbnail), 0) + thumbnail
    xmp = b'<a tiff:Orientation="6" tiff:ImageWidth="64"/>'
    with Image.open(save_image("a.jpg", exif=b"Exif\0\0" + exif, xmp=xmp)) as image:
        result = Upscaler("fast")(image)
    assert result.info["xmp"] == b'<a tiff:Orientation="6" tiff:ImageWidth="128"/>'
    file = io.BytesIO()
    result.save(file, "JPEG", exif=result.info["exif"])
    assert b"old thumbnail" not in file.getvalue()
    assert dict(Image.open(file).getexif()) == {Tag.ImageWidth: 128, Tag.Orientation: 6}


def save_marked_image_with_positions(orientation):
    knot = struct.pack(">H6i", 2, *[round(0.2 * 2**24), round(0.25 * 2**24)] * 3)
    return save_image(
        "a.jpg",
        make_marked_pixels(),
        exif=make_exif(orientation, {SUBJECT_AREA: (MARK_X, MARK_Y, MARK_WIDTH, MARK_HEIGHT)}),
        xmp=f"<mwg-rs:Regions>{REGIONS['attributes']}</mwg-rs:Regions><crs:CropTop/>".encode(),
        extra=pack_photoshop_segment({2000: knot}),
    )


# The last crop cuts through the rectangle.
@pytest.mark.parametrize(
    ("orientation", "width", "height"), [(1, 180, 120), (6, 100, 160), (3, 144, 120)]
)
def test_cover_positions_follow_the_pixels(orientation, width, height):
    source, upscaler = save_marked_image_with_positions(orientation), Upscaler("lanczos")
    result = upscaler.upscale_file(source, "b.jpg", width=width, height=height, fit="cover")
    assert result.warnings == ("its Camera Raw cropping and masking was dropped.",)
    expected = locate_mark("b.jpg")
    with Image.open("b.jpg") as image:
        details, xmp = image.getexif().get_ifd(ExifTags.IFD.Exif), image.info["xmp"]
        y, x = np.frombuffer(image.info["photoshop"][2000][2:10], ">i4") / 2**24
    assert details[SUBJECT_AREA] == pytest.approx(expected, abs=1)
    area = [get_xmp_number(xmp, f"stArea:{name}") for name in "xywh"]
    assert np.multiply(area, (width, height) * 2) == pytest.approx(expected, abs=1)
    center = (132, 96) if orientation == 3 else expected[:2]
    assert (x * width, y * height) == pytest.approx(center, abs=1)


@pytest.mark.parametrize("orientation", [1, 3])
def test_cover_drops_positions_outside_the_crop(orientation):
    source, upscaler = save_marked_image_with_positions(orientation), Upscaler("lanczos")
    result = upscaler.upscale_file(source, "b.jpg", width=40, height=80, fit="cover")
    assert all(name in str(result.warnings) for name in ("subject area", "list of regions"))
    with Image.open("b.jpg") as image:
        assert not image.getexif().get_ifd(ExifTags.IFD.Exif).get(SUBJECT_AREA)
        assert b"stArea" not in image.info.get("xmp", b"")
