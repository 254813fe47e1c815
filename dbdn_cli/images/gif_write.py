"""Writes GIF frame by frame. libvips would need all frames in memory at once.

Each frame is encoded as a GIF of its own, in parallel, and its palette becomes a local one.
"""

import io
import itertools
import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from dbdn_cli.images import formats, vips
from dbdn_cli.images.gif import get_palette_bytes
from dbdn_cli.images.image_file import ImageFile
from dbdn_cli.images.pixels import Pixels, convert_to_rgb, has_alpha
from dbdn_cli.utils.workers import WorkerPool

_MIN_DELAY = 20
_KEEP_CANVAS, _CLEAR_CANVAS = 1, 2  # the disposal methods
_MAX_PIXELS_IN_FLIGHT = 30_000_000


class _FrameUpdate(NamedTuple):
    # Both are (height, width) packed RGBA, where 0 is transparent.
    canvas: Pixels | None  # what the previous frames left, or None if that is nothing
    pixels: Pixels
    delay: int
    clears_canvas: bool


def compute_delays(image: ImageFile) -> list[int | None]:
    """Each frame's delay in milliseconds, or None if it must be dropped to keep the total duration.

    GIF counts in hundredths of a second, and viewers play a delay under 20 ms as 100 ms.
    """
    durations = image.timing.get_durations()
    if image.format == formats.GIF:
        return [round(duration) for duration in durations]
    # Viewers play a duration of 0 as 100 ms in every format.
    ends = np.cumsum([duration or 100 for duration in durations])
    total = max(round(ends[-1] / 10) * 10, _MIN_DELAY)
    indices = list(range(len(ends)))
    if total < _MIN_DELAY * len(ends):  # keep the frames that are visible in the middle of a slot
        times = np.arange(_MIN_DELAY // 2, total - _MIN_DELAY // 2 + 1, _MIN_DELAY)
        indices = np.unique(np.searchsorted(ends[:-1], times, "right")).tolist()
    delays: list[int | None] = [None] * len(ends)
    start = 0
    for remaining_count, index in zip(reversed(range(len(indices))), indices, strict=True):
        end = max(round(ends[index] / 10) * 10, start + _MIN_DELAY) if remaining_count else total
        end = min(end, total - _MIN_DELAY * remaining_count)
        delays[index], start = end - start, end
    return delays


def _pack_pixels(strip: Pixels) -> Pixels:
    packed = np.full((*strip.shape[:2], 4), 255, np.uint8)
    packed[..., :3] = convert_to_rgb(strip)[..., :3]
    if has_alpha(strip.shape[2]):
        packed[strip[..., -1] < 128] = 0
    return packed.view(np.uint32)


def _unpack_pixels(packed: Pixels) -> Pixels:
    return np.ascontiguousarray(packed)[..., None].view(np.uint8)


def _iter_updates(image: ImageFile) -> Iterator[_FrameUpdate]:
    delays = compute_delays(image) if len(image.frames) > 1 else [0]
    # A dropped frame is read too, since the next may build on it.
    canvases = (frame.raster.map(_pack_pixels).collect()[..., 0] for frame in image.frames)
    pairs = zip(canvases, delays, strict=True)
    frames = ((pixels, delay) for pixels, delay in pairs if delay is not None)
    canvas, current = None, next(frames)
    first_is_transparent = current[0] == 0  # it follows the last in a loop
    for next_frame in itertools.chain(frames, [None]):
        pixels, delay = current
        # Only disposal can make an opaque pixel transparent again.
        is_transparent = next_frame[0] == 0 if next_frame else first_is_transparent
        clears_canvas = bool(pixels[is_transparent].any())
        yield _FrameUpdate(canvas, pixels, delay, clears_canvas)
        canvas, current = None if clears_canvas else pixels, next_frame or current


def _encode_exactly(packed: Pixels) -> bytes | None:
    """None for more than 256 colors. libvips's quantizer would alter even fewer."""
    counts = Image.fromarray(_unpack_pixels(packed)).getcolors(256)
    if not counts:
        return None
    colors = np.array([color for _, color in counts], np.uint8).view(np.uint32).ravel()
    # Some decoders clear to transparent only if every frame has a transparent color.
    palette = np.union1d(colors, np.zeros(int(len(colors) < 256), np.uint32))
    indexed = Image.fromarray(np.searchsorted(palette, packed).astype(np.uint8))
    indexed.putpalette(_unpack_pixels(palette)[:, :3].tobytes())
    transparency = 0 if palette[0] == 0 else None
    indexed.save(file := io.BytesIO(), "GIF", optimize=False, transparency=transparency)
    return file.getvalue()


def _encode_update(update: _FrameUpdate) -> bytes:
    """The control extension and image of a frame, reduced to what differs from the canvas."""
    canvas, pixels, delay, clears_canvas = update
    left = top = 0
    if canvas is not None:
        is_changed = pixels != canvas
        pixels = pixels * is_changed
        if not clears_canvas:  # disposal clears only the frame's own rectangle
            rows = np.flatnonzero(is_changed.any(axis=1)).tolist() or [0]
            columns = np.flatnonzero(is_changed.any(axis=0)).tolist() or [0]
            left, top = columns[0], rows[0]
            pixels = pixels[top : rows[-1] + 1, left : columns[-1] + 1]
    # The transparent color of unchanged pixels may be the 257th.
    complete = update.pixels[top:, left:][: pixels.shape[0], : pixels.shape[1]]
    data = _encode_exactly(pixels) or _encode_exactly(complete)
    is_quantized = data is None
    data = data or vips.create_image(_unpack_pixels(pixels)).gifsave_buffer(effort=4)
    offset, control = 13 + get_palette_bytes(data[10]), bytes(4)
    palette = data[13:offset]
    while data[offset] == ord("!"):
        if data[offset + 1] == 0xF9:
            control = data[offset + 3 : offset + 7]
        offset += 2
        while data[offset]:
            offset += data[offset] + 1
        offset += 1
    if is_quantized and not control[0] & 1:  # as in `_encode_exactly`; libvips never uses index 255
        control = bytes([1, 0, 0, 255])
    flags = (_CLEAR_CANVAS if clears_canvas else _KEEP_CANVAS) << 2 | control[0] & 1
    header = struct.pack("<3sBHBx", b"!\xf9\4", flags, min(round(delay / 10), 65_535), control[3])
    flags = 0x80 | data[offset + 9] & 0x40 | data[10] & 7  # local palette, interlacing, its size
    descriptor = struct.pack("<c4HB", b",", left, top, pixels.shape[1], pixels.shape[0], flags)
    return header + descriptor + palette + data[offset + 10 : -1]


def write_gif(file: BinaryIO, image: ImageFile, quality: int | None, workers: WorkerPool) -> None:
    width, height = image.frames[0].raster.width, image.frames[0].raster.height
    file.write(b"GIF89a" + struct.pack("<2HB2x", width, height, 0x70))
    if len(image.frames) > 1 and (loop_count := image.timing.loop_count) != 1:
        # The extension counts repetitions, and 0 is infinite.
        file.write(b"!\xff\x0bNETSCAPE2.0\3\1" + struct.pack("<Hx", max(loop_count - 1, 0)))
    max_concurrency = max(1, min(_MAX_PIXELS_IN_FLIGHT // (width * height), workers.thread_count))
    file.writelines(workers.map(_encode_update, _iter_updates(image), max_concurrency))
    file.write(b";")
