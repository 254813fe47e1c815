"""The marker segments of a JPEG file."""

import re
import struct

type Segments = list[tuple[int, bytes]]
APP0, APP1, APP2, APP13, APP14, APP15 = 0xE0, 0xE1, 0xE2, 0xED, 0xEE, 0xEF
COMMENT, SOF0, SOS, _EOI = 0xFE, 0xC0, 0xDA, 0xD9
_MARKER = re.compile(rb"\xff[^\0\1\xd0-\xd8\xff]")  # only those with a segment, and the end marker


def parse_segments(
    data: bytes, start: int = 0, last_marker: int = _EOI
) -> tuple[Segments, int | None]:
    """The image's segments through `last_marker`, and the offset after it, if it exists.

    Like libjpeg, it skips extraneous bytes between segments.
    """
    segments, end = [], start + 2
    while match := _MARKER.search(data, end):
        marker, offset = match[0][1], match.end()
        end = offset if marker == _EOI else offset + int.from_bytes(data[offset : offset + 2])
        segments.append((marker, data[offset + 2 : end]))
        if marker == last_marker:
            return segments, end
    return segments, None


def pack_segment(marker: int, data: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(data) + 2) + data
