"""Converts between metadata and the tags of a TIFF page."""

import io
import re
from contextlib import suppress

import numpy as np
import tifftools
from tifftools import Datatype, Tag

from dbdn_cli.images import exif, geotiff, photoshop
from dbdn_cli.images.geometry import Resolution, convert_to_rational
from dbdn_cli.images.metadata import Metadata
from dbdn_cli.images.tiff_directories import Directory, read_directories

_DESCRIPTION, _XMP, _IPTC, _PHOTOSHOP, _ICC = 270, 700, 33723, 34377, 34675
# Tags common to EXIF and TIFF: descriptions, make and model, the page's position and number, dates,
# chromaticities, ratings, rights, EXIF, GPS, and Windows's title and keywords.
_DESCRIPTIVE_TAGS = {269, 270, 271, 272, 285, 286, 287, 297, 305, 306, 315, 316, 318, 319}
_DESCRIPTIVE_TAGS |= {18246, 18249, 33432, 34665, 34853, *range(40091, 40096)}
_EXIF_TAGS = _DESCRIPTIVE_TAGS | exif.RESOLUTION_TAGS | {exif.ORIENTATION}
# Tags that describe how the input's pixels are stored, and padding.
_ENCODING_TAGS = {*range(254, 268), 273, *range(277, 282), 284, *range(288, 294), 317, 320}
_ENCODING_TAGS |= {*range(321, 343), 346, 347, *range(512, 533), *range(32995, 32999), 59932}
_CONVERTED_COLOR_SPACES = {5: "CMYK", 8: "Lab", 9: "Lab", 10: "Lab"}  # by photometric value
# Scientific software stores the array shape or the pixel size in the description, and would trust
# a stale one.
_LAYOUT_DESCRIPTION = re.compile(r'\{"shape"|shape=|Aperio |<\?xml.*?<OME\b', re.DOTALL)
_SHAPE_DESCRIPTION = re.compile(r'\{"shape": [^"]*\}|shape=[^=]*')
_IMAGEJ_ORIGIN = re.compile(r"^[xy]origin=.*\n?", re.MULTILINE)  # in pixels


def _describe_unknown_tags(tags: geotiff.Tags, known_tags: set[int]) -> list[str]:
    """Unknown tags can contain file offsets or pixel positions, so they are never copied."""
    unknown_tags = sorted(tags.keys() - _EXIF_TAGS - _ENCODING_TAGS - known_tags)
    return [f"tag {tag} ({Tag[tag].name})" if tag in Tag else f"tag {tag}" for tag in unknown_tags]


def _pack_exif(page: Directory, tags: geotiff.Tags) -> bytes | None:
    block = io.BytesIO()
    if tags:
        tifftools.write_tiff([page | {"tags": tags}], block, bigtiff=False)
    return block.getvalue() or None


def _get_bytes(page: Directory, tag: int) -> bytes | None:
    """The tag's value as stored in the file, even if its type is numeric."""
    entry = page["tags"].get(tag, {})
    if not (data := entry.get("data")):
        return None
    if entry["datatype"] == Datatype.LONG:
        return np.array(data, ">u4" if page["bigEndian"] else "<u4").tobytes()
    return data.encode() if isinstance(data, str) else bytes(data)


def read_tiff_metadata(page: Directory, icc: bytes | None) -> Metadata:
    """`icc` is the profile of the decoded pixels, which is not the page's after a conversion."""
    tags = page["tags"]
    dropped = _describe_unknown_tags(tags, geotiff.TAGS | {_XMP, _IPTC, _PHOTOSHOP, _ICC})
    exif_tags = {tag: tags[tag] for tag in _EXIF_TAGS & tags.keys()}
    description, resolution = str(tags.get(_DESCRIPTION, {}).get("data")), None
    if _LAYOUT_DESCRIPTION.match(description):
        del exif_tags[_DESCRIPTION]
        if not _SHAPE_DESCRIPTION.fullmatch(description):
            dropped.append("description, which states the old pixel geometry,")
    elif description.startswith("ImageJ="):
        if _IMAGEJ_ORIGIN.search(description):
            text = _IMAGEJ_ORIGIN.sub("", description)
            exif_tags[_DESCRIPTION] = {"datatype": Datatype.ASCII, "data": text}
            dropped.append("ImageJ origin")
        if "\nunit=" in description:  # then even 1 pixel per unit is a calibration
            resolution = Resolution(1, 1, is_dpi=False)
    exif_data = _pack_exif(page, exif_tags)
    if parsed := exif.parse_exif(exif_data):
        resolution = parsed.resolution or resolution
    resources = photoshop.iter_resources(_get_bytes(page, _PHOTOSHOP) or b"")
    metadata = Metadata(
        icc,
        exif_data,
        _get_bytes(page, _XMP),
        resolution,
        photoshop_resources=photoshop.merge_iptc(resources, _get_bytes(page, _IPTC)),
        georeferencing={tag: tags[tag] for tag in geotiff.TAGS & tags.keys()},
    ).report_dropped(*dropped)
    photometric = tags.get(int(Tag.Photometric), {}).get("data", [0])[0]
    if color_space := _CONVERTED_COLOR_SPACES.get(photometric):
        return metadata.report_color_conversion(color_space)
    return metadata


def _read_exif_tags(metadata: Metadata) -> geotiff.Tags | None:
    """None if the EXIF is corrupt."""
    with suppress(ValueError):
        return read_directories(io.BytesIO(metadata.exif))[0]["tags"] if metadata.exif else {}
    return None


def list_unsupported_exif_tags(metadata: Metadata) -> list[str]:
    """The names of the EXIF tags that `create_metadata_tags` omits."""
    if (tags := _read_exif_tags(metadata)) is None:
        return ["corrupt EXIF"]
    return [f"EXIF {name}" for name in _describe_unknown_tags(tags, set())]


def create_metadata_tags(metadata: Metadata) -> geotiff.Tags:
    resources = metadata.photoshop_resources
    iptc = b"".join(item.data for item in resources if item.identifier == photoshop.IPTC)
    fields: dict[int, tuple[object, object]] = {
        _ICC: (Datatype.UNDEFINED, metadata.icc),
        _XMP: (Datatype.UNDEFINED, metadata.xmp),  # BYTE is valid too, but needs a list of integers
        _IPTC: (Datatype.UNDEFINED, iptc),
    }
    if any(item.identifier != photoshop.IPTC for item in resources):
        fields[_PHOTOSHOP] = (Datatype.BYTE, photoshop.pack_resources(resources))
    if resolution := metadata.resolution:
        fields[exif.X_RESOLUTION] = (Datatype.RATIONAL, convert_to_rational(resolution.x))
        fields[exif.Y_RESOLUTION] = (Datatype.RATIONAL, convert_to_rational(resolution.y))
        fields[exif.RESOLUTION_UNIT] = (Datatype.SHORT, [2 if resolution.is_dpi else 1])
    tags = {tag: {"datatype": kind, "data": data} for tag, (kind, data) in fields.items() if data}
    exif_tags = _read_exif_tags(metadata) or {}
    descriptive_tags = {tag: exif_tags[tag] for tag in _DESCRIPTIVE_TAGS & exif_tags.keys()}
    return tags | descriptive_tags | metadata.georeferencing
