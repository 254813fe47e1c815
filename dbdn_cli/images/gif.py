"""Reads GIF."""

import struct
from dataclasses import replace
from pathlib import Path

from dbdn_cli.images import formats, vips
from dbdn_cli.images.gif_metadata import parse_gif_metadata
from dbdn_cli.images.image_file import Animation, ImageFile


def get_palette_bytes(flags: int) -> int:
    return 3 * 2 ** (1 + (flags & 7)) if flags & 0x80 else 0


def _parse_blocks(data: bytearray) -> tuple[int, bytes, list[bytes]]:
    """The offset of the first frame, the data from the trailer on, and its extension blocks.

    libvips accepts a truncated file, and drops its last frames. It also stops at the extra block
    terminator that some encoders write, so that is deleted from `data`.
    """
    offset, first_frame, ends_with_frame = 13 + get_palette_bytes(data[10]), 0, False
    extensions = []
    while offset < len(data) and data[offset] != ord(";"):
        start = offset
        if data.startswith((b"\0!", b"\0,", b"\0;"), offset):
            del data[offset]
            continue
        if data[offset] not in b"!,":
            raise ValueError(f"it has an invalid block at offset {offset}")
        if ends_with_frame := data[offset] == ord(","):
            first_frame = first_frame or offset
        offset += 11 + get_palette_bytes(data[offset + 9]) if ends_with_frame else 2
        while data[offset]:
            offset += data[offset] + 1
        offset += 1
        if not ends_with_frame:
            extensions.append(bytes(data[start:offset]))
    if not first_frame or (offset == len(data) and not ends_with_frame):
        raise IndexError
    return first_frame, bytes(data[offset:]), extensions


def _read_full_canvas(data: bytes, width: int, height: int) -> ImageFile:
    """Prepend a transparent pixel in the last corner as a frame, and skip that frame.

    libvips shrinks a canvas of a common screen size, or above 2,048 pixels, to the first frame.
    """
    control = b"!\xf9\4\5\0\0\0\0"  # keep the canvas; color 0 is transparent
    descriptor = struct.pack("<c4HB6x", b",", width - 1, height - 1, 1, 1, 0x80)
    start = 13 + get_palette_bytes(data[10])
    data = data[:start] + control + descriptor + b"\2\2\x44\1\0" + data[start:]
    image = vips.read_frames(formats.GIF, data, lossless=True)
    durations = image.timing.get_durations()[1:]
    animation = Animation(lambda: durations, image.timing.loop_count)
    return ImageFile(formats.GIF, image.frames[1:], animation=animation if durations[1:] else None)


def read_gif(path: Path) -> ImageFile:
    blocks = bytearray(path.read_bytes())
    try:
        first_frame, trailer, extensions = _parse_blocks(blocks)
    except IndexError:
        raise ValueError("it is truncated") from None
    data = bytes(blocks) + (b"" if trailer else b";")
    width, height = struct.unpack_from("<2H", data, 6)
    left, top, frame_width, frame_height = struct.unpack_from("<4H", data, first_frame + 1)
    if frame_width < width or frame_height < height:
        image = _read_full_canvas(
            data, max(width, left + frame_width), max(height, top + frame_height)
        )
    else:
        image = vips.read_frames(formats.GIF, data, lossless=True)
    warnings = () if trailer else ("it has no trailer, so later frames may be missing.",)
    metadata = parse_gif_metadata(data, extensions)
    frames = [replace(frame, metadata=metadata) for frame in image.frames]
    is_concatenated = formats.GIF.matches_signature(trailer[1:])
    return replace(image, frames=frames, warnings=warnings, is_concatenated=is_concatenated)
