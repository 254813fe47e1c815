"""The metadata in a GIF's header and extension blocks."""

from collections.abc import Iterator

from dbdn_cli.images.geometry import Resolution
from dbdn_cli.images.metadata import Metadata

_COMMENT, _APPLICATION, _PLAIN_TEXT = b"!\xfe", b"!\xff\x0b", b"!\1"
_XMP, _ICC = b"XMP DataXMP", b"ICCRGBG1012"
# The loop count, which the decoder reads, and ImageMagick's note of its default gamma.
_IGNORED_APPLICATIONS = (b"NETSCAPE2.0", b"ANIMEXTS1.0", b"ImageMagick")
_XMP_TRAILER_BYTES = 258


def _iter_sub_blocks(data: bytes) -> Iterator[bytes]:
    offset = 0
    while length := data[offset]:
        yield data[offset + 1 : offset + 1 + length]
        offset += 1 + length


def parse_gif_metadata(data: bytes, extensions: list[bytes]) -> Metadata:
    """`data` is the file, and `extensions` are its complete extension blocks."""
    icc = xmp = None
    comments, dropped = [], set()
    for block in extensions:
        identifier, payload = block[3:14], block[14:]
        if block.startswith(_COMMENT):
            comments.append(b"".join(_iter_sub_blocks(block[2:])))
        elif block.startswith(_APPLICATION + _XMP):
            xmp = payload[:-_XMP_TRAILER_BYTES]  # it is not split into sub-blocks
        elif block.startswith(_APPLICATION + _ICC):
            icc = b"".join(_iter_sub_blocks(payload))
        elif block.startswith(_APPLICATION) and identifier not in _IGNORED_APPLICATIONS:
            dropped.add(f"GIF extension {repr(identifier)[1:]}")
        elif block.startswith(_PLAIN_TEXT):
            dropped.add("GIF plain text extension")
    pixel_width = (data[12] + 15) / 64 if data[12] else 1  # relative to its height
    resolution = Resolution(1, pixel_width, is_dpi=False) if pixel_width != 1 else None
    return Metadata(icc, None, xmp, resolution, comments=tuple(comments)).report_dropped(*dropped)
