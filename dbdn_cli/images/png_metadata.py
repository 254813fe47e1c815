"""Converts between metadata and a PNG's chunks."""

import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress

from dbdn_cli.images import exif, photoshop
from dbdn_cli.images.geometry import Resolution
from dbdn_cli.images.metadata import Metadata

type Chunks = list[tuple[bytes, bytes]]
_DISPLAY_CHUNKS = (b"gAMA", b"cHRM", b"sRGB", b"cICP", b"mDCV", b"cLLI")
_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
# Chunks that the decoder consumes, or that describe the input's encoding or modification time.
# orNT is ImageMagick's copy of the EXIF orientation.
_ENCODING_CHUNKS = b"iCCP tRNS acTL fcTL fdAT sBIT hIST sPLT bKGD iDOT tIME orNT".split()
_XMP_KEYWORD, _COMMENT_KEYWORD = b"XML:com.adobe.xmp", b"Comment"
# GIMP and ImageMagick store binary blocks as hexadecimal text, after a name and a length.
_RAW_PROFILE = b"Raw profile type "
_RAW_PROFILE_ALIASES = {b"app1": b"exif", b"icm": b"icc"}
_RAW_PROFILE_NAMES = (b"exif", b"xmp", b"icc", b"iptc", b"8bim")
# ImageMagick's copies of EXIF and XMP tags, which would go stale.
_COPIED_KEYWORD = re.compile(rb"exif:|tiff:(Orientation|ImageWidth|ImageLength|[XY]Resolution)")
_MAX_TEXT_BYTES = 50_000_000
_METERS_PER_INCH = 0.0254


def get_keyword(data: bytes) -> bytes:
    return data[:80].partition(b"\0")[0]


def _decode_text(chunk_type: bytes, data: bytes, max_bytes: int = _MAX_TEXT_BYTES) -> bytes:
    rest = data.partition(b"\0")[2]
    if chunk_type == b"tEXt":
        return rest
    compressed = chunk_type == b"zTXt" or rest[:1] == b"\1"
    body = rest[1:] if chunk_type == b"zTXt" else rest[2:].split(b"\0", 2)[-1]
    return zlib.decompressobj().decompress(body, max_bytes) if compressed else body


def convert_text_to_comment(chunk_type: bytes, data: bytes, max_bytes: int) -> bytes:
    """A text chunk as "keyword: text" in UTF-8. Decompression stops at `max_bytes`."""
    keyword, text = get_keyword(data), b""
    with suppress(zlib.error):
        text = _decode_text(chunk_type, data, max_bytes)
    if chunk_type != b"iTXt":
        text = text.decode("latin-1").encode()
    return text if keyword == _COMMENT_KEYWORD else b"%s: %s" % (keyword, text)


def _parse_resolution(data: bytes) -> Resolution | None:
    x, y, unit = struct.unpack(">IIB", data)
    if unit == 1:
        return Resolution(x * _METERS_PER_INCH, y * _METERS_PER_INCH)
    return Resolution(x, y, is_dpi=False) if x != y else None


def _parse_photoshop_resources(profiles: dict[bytes, bytes]) -> tuple[photoshop.Resource, ...]:
    # The IPTC profile is either bare or a block of resources.
    iptc = profiles.get(b"iptc", b"").removeprefix(photoshop.PREFIX)
    blocks = (profiles.get(b"8bim", b""), iptc)
    resources = {
        item.identifier: item for data in blocks for item in photoshop.iter_resources(data)
    }
    return photoshop.merge_iptc(resources.values(), None if iptc.startswith(b"8BIM") else iptc)


def parse_png_metadata(chunks: Chunks, icc: bytes | None) -> Metadata:
    exif_data = xmp = resolution = None
    display, profiles, text, dropped, has_copies = {}, {}, [], [], False
    for chunk_type, data in chunks:
        keyword = get_keyword(data) if chunk_type in _TEXT_CHUNKS else b""
        name = keyword.removeprefix(_RAW_PROFILE).lower()
        name = _RAW_PROFILE_ALIASES.get(name, name)
        try:
            if chunk_type == b"pHYs":
                resolution = _parse_resolution(data)
            elif chunk_type in _DISPLAY_CHUNKS:
                display[chunk_type] = data
            elif chunk_type == b"eXIf":
                exif_data = data
            elif keyword == _XMP_KEYWORD:
                xmp = _decode_text(chunk_type, data)
            elif keyword.startswith(_RAW_PROFILE) and name in _RAW_PROFILE_NAMES:
                digits = b"".join(_decode_text(chunk_type, data).split()[2:])
                profiles[name] = bytes.fromhex(digits.decode())
            elif _COPIED_KEYWORD.match(keyword):
                has_copies = True
            elif chunk_type in _TEXT_CHUNKS:
                text.append((chunk_type, data))
            elif chunk_type[:1].islower() and chunk_type not in _ENCODING_CHUNKS:
                dropped.append(f"PNG chunk {repr(chunk_type)[1:]}")
        except ValueError, struct.error, zlib.error:
            dropped.append(f"corrupt PNG chunk {repr(chunk_type)[1:]}")
    exif_data = exif_data or profiles.get(b"exif", b"").removeprefix(exif.PREFIX) or None
    if has_copies and not exif_data:
        dropped.append("PNG text with EXIF values")
    return Metadata(
        icc or profiles.get(b"icc"),
        exif_data,
        xmp or profiles.get(b"xmp"),
        resolution,
        tuple(display.items()),
        tuple(text),
        photoshop_resources=_parse_photoshop_resources(profiles),
    ).report_dropped(*dropped)


def _pack_comment(comment: bytes) -> tuple[bytes, bytes]:
    text = comment.replace(b"\0", b"")
    with suppress(UnicodeDecodeError):
        if not text.decode().isascii():
            return b"iTXt", _COMMENT_KEYWORD + bytes(5) + text
    return b"tEXt", _COMMENT_KEYWORD + b"\0" + text


def _pack_raw_profile(name: bytes, data: bytes) -> tuple[bytes, bytes]:
    text = b"\n%s\n%8d\n%s\n" % (name, len(data), data.hex("\n", -36).encode())
    return b"zTXt", _RAW_PROFILE + name + b"\0\0" + zlib.compress(text)


def iter_metadata_chunks(metadata: Metadata) -> Iterator[tuple[bytes, bytes]]:
    if metadata.icc:
        yield b"iCCP", b"ICC profile\0\0" + zlib.compress(metadata.icc)
    yield from metadata.png_display
    if (resolution := metadata.resolution) and resolution.is_dpi:
        densities = (min(round(dpi / _METERS_PER_INCH), 2**31 - 1) for dpi in resolution[:2])
        yield b"pHYs", struct.pack(">IIB", *densities, 1)
    elif resolution:
        yield b"pHYs", struct.pack(">IIB", *resolution.get_ratio(), 0)
    if metadata.exif:
        yield b"eXIf", metadata.exif
    if metadata.xmp:
        yield b"iTXt", _XMP_KEYWORD + bytes(5) + metadata.xmp
    if metadata.photoshop_resources:
        yield _pack_raw_profile(b"8bim", photoshop.pack_resources(metadata.photoshop_resources))
    yield from metadata.png_text
    yield from map(_pack_comment, metadata.comments)
