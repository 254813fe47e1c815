"""Reads AVIF."""

import math
import re
from dataclasses import replace
from pathlib import Path

from dbdn_cli.images import color, formats, vips
from dbdn_cli.images.image_file import Animation, Frame, ImageFile, get_primary_image_warnings
from dbdn_cli.images.library_metadata import get_vips_metadata, list_heif_warnings, read_heif_header
from dbdn_cli.images.orientation import reset_orientation
from dbdn_cli.images.pixels import expand_limited_range, has_alpha, unpremultiply_alpha

_FULL_RANGE = 0x80  # in an nclx box
_HIGH_BIT_DEPTH, _MONOCHROME = 0x40, 0x10  # in an av1C box


def _list_av1_flags(header: bytes) -> bytes:
    return b"".join(re.findall(rb"av1C\x81.(.)", header, re.DOTALL))


def _parse_loop_count(header: bytes) -> int:
    """The track's duration divided by that of its repeating edit list. 0 means infinite."""
    edits, track = header.find(b"elst") + 4, header.find(b"tkhd") + 4
    if edits < 4:  # no edit list
        return 0
    if not header[edits + 3] & 1:  # the repeat flag
        return 1
    # A box starts with its version, and version 1 has 64-bit times. All ones means indefinite.
    period = int.from_bytes(header[edits + 8 :][: 8 if header[edits] else 4])
    duration = header[track + 28 :][:8] if header[track] else header[track + 20 :][:4]
    return math.ceil(int.from_bytes(duration) / period) if period and duration.strip(b"\xff") else 0


def _read_avif_sequence(path: Path, header: bytes) -> ImageFile:
    from PIL.AvifImagePlugin import AvifImageFile

    from dbdn_cli.images.pillow_formats import create_frame

    image = AvifImageFile(path)

    def decode_durations() -> list[float]:
        durations = []
        for index in range(image.n_frames):
            image.seek(index)
            image.load()
            durations.append(image.info["duration"])
        return durations

    frames = [create_frame(image, index) for index in range(image.n_frames)]
    animation = Animation(decode_durations, _parse_loop_count(header))
    is_high_bit_depth = any(flags & _HIGH_BIT_DEPTH for flags in _list_av1_flags(header))
    warnings = ("its frames were decoded with 8 bits.",) if is_high_bit_depth else ()
    return ImageFile(formats.AVIF, frames, lossless=False, animation=animation, warnings=warnings)


def _read_primary_image(path: Path, header: bytes, is_full_range: bool) -> ImageFile:
    image = vips.load_image("heif", path)
    metadata, raster = get_vips_metadata(image), vips.create_raster(image)
    if (bits := vips.get_field(image, "bits-per-sample") or 8) > 8:
        raster = raster.map(lambda strip: strip | strip >> bits)  # extend the range to 65,535
    # libheif leaves both to its caller. Alpha is monochrome too, so check every AV1 configuration.
    if not is_full_range and all(flags & _MONOCHROME for flags in _list_av1_flags(header)):
        raster = raster.map(expand_limited_range)
    if has_alpha(raster.channels) and re.search(rb"\0\0\0[\x0e\x12]prem", header):
        raster = raster.map(unpremultiply_alpha)
    # The decoder has already applied the orientation.
    frame = reset_orientation(Frame(raster, metadata))
    return ImageFile(
        formats.AVIF, [frame], warnings=get_primary_image_warnings(image.get("n-pages"))
    )


def read_avif(path: Path) -> ImageFile:
    header = read_heif_header(path)
    nclx = re.search(rb"colrnclx\0(.)\0(.)\0(.)(.)", header, re.DOTALL)
    primaries, transfer, matrix, flags = (
        b"".join(nclx.groups()) if nclx else (1, 13, 6, _FULL_RANGE)
    )
    if b"avis" in header[8 : int.from_bytes(header[:4])]:  # among the brands
        image = _read_avif_sequence(path, header)
    else:
        image = _read_primary_image(path, header, bool(flags & _FULL_RANGE))
        image = replace(image, lossless=matrix == 0)
    frames = [color.apply_cicp(frame, primaries, transfer) for frame in image.frames]
    return replace(image, frames=frames, warnings=image.warnings + list_heif_warnings(header))
