"""Reads JPEG."""

import itertools
import re
import struct
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyvips

from dbdn_cli.images import formats, vips
from dbdn_cli.images.image_file import Frame, ImageFile
from dbdn_cli.images.jpeg_metadata import parse_jpeg_metadata
from dbdn_cli.images.jpeg_segments import SOS, Segments, parse_segments
from dbdn_cli.images.library_metadata import get_vips_metadata
from dbdn_cli.images.pixels import Pixels
from dbdn_cli.images.raster import Raster

_START, _END = b"\xff\xd8\xff", b"\xff\xd9"
_SOF_SEQUENTIAL, _SOF_PROGRESSIVE, _SOF_ARITHMETIC = (0xC0, 0xC1), 0xC2, (0xC9, 0xCA)
# Metadata that declares an appended image: a Multi-Picture index, or a phone's XMP.
_APPENDED_IMAGE = re.compile(rb"\AMPF\0|Container:Directory|hdrgm:|urn:iso:std:iso:ts:21496")
# libjpeg warnings that cameras and scanners cause, and that do not affect the pixels.
_BENIGN_WARNINGS = re.compile(
    "extraneous bytes|Invalid SOS parameters|unknown JFIF revision|Unknown Adobe color transform"
    "|bad ICC marker|Inconsistent progression"
)
_VIDEO_HEADER = re.compile(rb"ftyp(?:mp4|iso|qt  )")  # not every phone declares it in XMP
_FILL_GRAY = 128
_BLOCK_BYTES = 128  # 64 coefficients


def _find_frame_header(segments: Segments) -> tuple[int, bytes]:
    markers = (*_SOF_SEQUENTIAL, _SOF_PROGRESSIVE, *_SOF_ARITHMETIC)
    return next((segment for segment in segments if segment[0] in markers), (0, b""))


def _has_all_scans(segments: Segments) -> bool:
    """Whether every coefficient reaches full precision. libjpeg accepts missing scans silently."""
    frame_marker, header = _find_frame_header(segments)
    if frame_marker in _SOF_ARITHMETIC:  # its decoder cannot detect that data is missing
        return False
    missing = set(itertools.product(header[6::3], range(64)))
    for scan in (data for marker, data in segments if marker == SOS and len(data) >= 6):
        first, last, bits = scan[-3:] if frame_marker == _SOF_PROGRESSIVE else (0, 63, 0)
        if not bits & 15:
            missing -= set(itertools.product(scan[1:-3:2], range(first, last + 1)))
    return not missing


def _count_blocks(header: bytes) -> int:
    """The number of 8×8 blocks in all components of the frame `header`."""
    height, width = struct.unpack_from(">2H", header, 1)
    factors = [(byte >> 4, byte & 15) for byte in header[7::3]]
    max_x, max_y = (max(axis) for axis in zip(*factors, strict=True))
    return sum((width * x // (8 * max_x)) * (height * y // (8 * max_y)) for x, y in factors)


def _estimate_buffered_bytes(segments: Segments, file_size: int) -> int:
    """With several scans, libjpeg keeps all coefficients. Raises if the data cannot cover them."""
    marker, header = _find_frame_header(segments)
    if not header:
        return 0
    block_count = _count_blocks(header)
    if marker not in _SOF_ARITHMETIC and block_count > 8 * file_size:  # a Huffman code has a bit
        raise ValueError("it is truncated")
    has_several_scans = sum(segment[0] == SOS for segment in segments) > 1
    return _BLOCK_BYTES * block_count if has_several_scans or marker == _SOF_PROGRESSIVE else 0


def _get_layout(segments: Segments) -> tuple[bytes, bool]:
    """The size, channel count and presence of EXIF, which the frames of a stream share."""
    has_exif = any(data.startswith(b"Exif\0") for _, data in segments)
    return _find_frame_header(segments)[1][1:6], has_exif


def _load_jpeg(data: bytes, fail_on: str, convert_cmyk: bool) -> vips.VipsImage:
    image = vips.load_image("jpeg", data, fail_on, unlimited=True)
    return vips.apply_profile(image) if convert_cmyk and image.interpretation == "cmyk" else image


def _load_raster(
    data: bytes, segments: Segments, has_end_marker: bool, convert_cmyk: bool
) -> tuple[vips.VipsImage, Raster]:
    image = _load_jpeg(data, "warning", convert_cmyk)
    raster, is_cmyk = vips.create_raster(image), _find_frame_header(segments)[1][5:6] == b"\4"
    strips = _iter_verified_strips(raster.strips, data, has_end_marker, is_cmyk, convert_cmyk)
    return image, replace(raster, strips=strips)


def _iter_verified_strips(
    strips: Iterable[Pixels], data: bytes, has_end_marker: bool, is_cmyk: bool, convert_cmyk: bool
) -> Iterator[Pixels]:
    """`strips` are those of `data`, and raise at libjpeg's first warning."""

    def decode_strips(data: bytes) -> Iterable[Pixels]:
        return vips.create_raster(_load_jpeg(data, "truncated", convert_cmyk)).strips

    # libjpeg only warns of corrupt data and fills in gray, so most warnings are errors here.
    strip_count, may_be_truncated = 0, not has_end_marker
    try:
        for strip in strips:
            yield strip
            strip_count += 1
        # libvips ignores a warning in the last row of blocks. In CMYK, the fill is another color.
        may_be_truncated |= is_cmyk or bool((strip[-1, -1] == _FILL_GRAY).all())
    except pyvips.Error as error:
        if not (has_end_marker and _BENIGN_WARNINGS.search(error.detail or "")):
            raise
        yield from itertools.islice(decode_strips(data), strip_count, None)
        may_be_truncated = True  # libjpeg reports only its first warning
    if may_be_truncated:  # if data is missing, more data changes the pixels
        extended = data[:-2].rstrip(b"\xff") + bytes(range(254, 0, -1)) + _END
        if not all(map(np.array_equal, decode_strips(data), decode_strips(extended), strict=True)):
            raise ValueError("it is truncated")


def verify_jpeg(data: bytes) -> None:
    """Raise if `data`, a strip or tile of a TIFF, is truncated or corrupt."""
    segments, end = parse_segments(data + _END)
    data = data[:end].removesuffix(_END) + _END
    _, raster = _load_raster(data, segments, has_end_marker=True, convert_cmyk=False)
    deque(raster.strips, maxlen=0)


def read_jpeg(path: Path) -> ImageFile:
    data, warnings, is_concatenated = path.read_bytes(), tuple[str, ...](), False
    segments, end = parse_segments(data)
    if end is None:
        # An interrupted download may end in zeros, which libjpeg would decode as pixels.
        if not _has_all_scans(segments) or data.endswith(bytes(16)):
            raise ValueError("it is truncated")
        data += _END
    elif data.startswith(_START, end) and not any(_APPENDED_IMAGE.search(d) for _, d in segments):
        is_concatenated = _get_layout(segments) == _get_layout(parse_segments(data, end)[0])
        warnings = () if is_concatenated else ("the JPEG image appended to it was dropped.",)
    has_video = end is not None and bool(_VIDEO_HEADER.search(data, end))
    data = data[:end]
    image, raster = _load_raster(data, segments, has_end_marker=end is not None, convert_cmyk=True)
    buffered_bytes = _estimate_buffered_bytes(segments, len(data))
    metadata = parse_jpeg_metadata(segments, get_vips_metadata(image))
    frame = Frame(raster, metadata.report_dropped("motion photo video") if has_video else metadata)
    return ImageFile(
        formats.JPEG,
        [frame],
        lossless=False,
        warnings=warnings,
        is_concatenated=is_concatenated,
        buffered_bytes=buffered_bytes,
    )
