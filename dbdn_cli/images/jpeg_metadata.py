"""Converts between metadata and a JPEG's marker segments."""

import re
import struct
from collections.abc import Iterator
from dataclasses import replace

from dbdn_cli.images import exif, photoshop
from dbdn_cli.images.geometry import Resolution
from dbdn_cli.images.jpeg_segments import (
    APP0,
    APP1,
    APP2,
    APP13,
    APP14,
    APP15,
    COMMENT,
    Segments,
)
from dbdn_cli.images.metadata import Metadata
from dbdn_cli.images.png_metadata import convert_text_to_comment

_JFIF_PREFIX, _ICC_PREFIX = b"JFIF\0", b"ICC_PROFILE\0"
_XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"
_MAX_SEGMENT_BYTES, _PART_BYTES = 65_533, 65_000
_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
# The decoder extracts these; the last is a thumbnail.
_DECODED_PREFIXES = (exif.PREFIX[:5], _XMP_PREFIX, _ICC_PREFIX, b"JFXX\0")
_DROPPED_SEGMENTS = {
    b"http://ns.adobe.com/xmp/extension/": "extended XMP, such as a phone's depth map,",
    b"urn:iso:std:iso:ts:21496": "HDR gain map",
    b"MPF\0": "secondary image, such as a preview or an HDR gain map,",
    b"JP": "JUMBF data, such as Content Credentials,",
}


def _parse_jfif_density(data: bytes) -> Resolution | None:
    unit, x, y = struct.unpack_from(">BHH", data.ljust(12, b"\0"), 7)
    if units_per_inch := {1: 1, 2: 2.54}.get(unit):
        return Resolution(x * units_per_inch, y * units_per_inch)
    return Resolution(x, y, is_dpi=False) if x != y else None


def _describe_segment(marker: int, data: bytes) -> str:
    for prefix, description in _DROPPED_SEGMENTS.items():
        if data.startswith(prefix):
            return description
    identifier = re.match(rb"[ -~]{3,40}", data)
    return f"APP{marker - APP0} segment" + (f" ({identifier[0].decode()})" if identifier else "")


def parse_jpeg_metadata(segments: Segments, metadata: Metadata) -> Metadata:
    """Complete the decoder's `metadata` from the segments of the file."""
    resolution, comments, photoshop_parts, dropped = None, [], [], set()
    for marker, data in segments:
        if marker == APP0 and data.startswith(_JFIF_PREFIX):
            resolution = _parse_jfif_density(data)
        elif marker == COMMENT:
            comments.append(data)
        elif marker == APP13 and data.startswith(photoshop.PREFIX):
            photoshop_parts.append(data.removeprefix(photoshop.PREFIX))
        elif marker in _FRAME_MARKERS and data[5:6] == b"\4":  # the component count
            metadata = metadata.report_color_conversion("CMYK")
        elif marker == APP14 and data.startswith(b"Adobe"):
            continue  # it describes the encoding
        elif APP0 <= marker <= APP15 and not data.startswith(_DECODED_PREFIXES):
            dropped.add(_describe_segment(marker, data))
    return replace(
        metadata.report_dropped(*dropped),
        resolution=resolution,
        comments=tuple(comments),
        photoshop_resources=tuple(photoshop.iter_resources(b"".join(photoshop_parts))),
    )


def _iter_unsplittable_segments(metadata: Metadata) -> Iterator[tuple[str, int, bytes]]:
    """Yield a name for warnings, the marker and the data."""
    if metadata.exif:
        yield "EXIF", APP1, exif.PREFIX + metadata.exif
    if metadata.xmp:
        yield "XMP", APP1, _XMP_PREFIX + metadata.xmp
    for comment in metadata.comments:
        yield "comment", COMMENT, comment
    for chunk in metadata.png_text:
        yield "PNG text", COMMENT, convert_text_to_comment(*chunk, _MAX_SEGMENT_BYTES + 1)


def list_oversized_metadata(metadata: Metadata) -> list[str]:
    """The names of the metadata blocks that exceed the size of a JPEG segment."""
    segments = _iter_unsplittable_segments(metadata)
    return [name for name, _, data in segments if len(data) > _MAX_SEGMENT_BYTES]


def _split_block(block: bytes) -> list[bytes]:
    return [block[start : start + _PART_BYTES] for start in range(0, len(block), _PART_BYTES)]


def _pack_jfif_header(resolution: Resolution | None) -> bytes:
    if resolution and resolution.is_dpi:
        unit, density = 1, [min(max(round(dpi), 1), 65535) for dpi in resolution[:2]]
    else:
        unit, density = 0, list(resolution.get_ratio() if resolution else (1, 1))
    return _JFIF_PREFIX + struct.pack(">BBBHH2x", 1, 1, unit, *density)


def iter_metadata_segments(metadata: Metadata) -> Iterator[tuple[int, bytes]]:
    yield APP0, _pack_jfif_header(metadata.resolution)
    for _, marker, data in _iter_unsplittable_segments(metadata):
        if len(data) <= _MAX_SEGMENT_BYTES:
            yield marker, data
    icc_parts = _split_block(metadata.icc or b"")
    for number, part in enumerate(icc_parts, 1):
        yield APP2, _ICC_PREFIX + bytes([number, len(icc_parts)]) + part
    for part in _split_block(photoshop.pack_resources(metadata.photoshop_resources)):
        yield APP13, photoshop.PREFIX + part
