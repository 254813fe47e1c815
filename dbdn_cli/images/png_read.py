"""Reads PNG. libvips decodes the pixels; the animation comes from the chunks."""

import struct
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyvips

from dbdn_cli.images import formats, vips
from dbdn_cli.images.image_file import Animation, Frame, ImageFile
from dbdn_cli.images.library_metadata import get_vips_metadata
from dbdn_cli.images.pixels import Pixels, get_max_value, has_alpha
from dbdn_cli.images.png_chunks import SIGNATURE, pack_chunk, read_chunks
from dbdn_cli.images.png_metadata import parse_png_metadata
from dbdn_cli.images.raster import Raster

_DATA_CHUNKS = (b"IDAT", b"fdAT")
_APNG_COPY_COUNT = 4  # the canvas, its previous state, the decoded frame and the result


class _FrameControl(NamedTuple):
    width: int
    height: int
    left: int
    top: int
    delay_numerator: int
    delay_denominator: int
    dispose: int
    blend: int

    @classmethod
    def parse(cls, data: bytes) -> _FrameControl:
        return cls(*struct.unpack(">4x4I2H2B", data))


def _composite_over(front: Pixels, back: Pixels) -> Pixels:
    max_value = get_max_value(front)
    front_alpha = front[..., -1:] / np.float32(max_value)
    back_alpha = back[..., -1:] / np.float32(max_value) * (1 - front_alpha)
    alpha = front_alpha + back_alpha
    color = (front[..., :-1] * front_alpha + back[..., :-1] * back_alpha) / alpha.clip(min=1e-9)
    return np.dstack([color, alpha * max_value]).round().astype(front.dtype)


def _iter_apng_frames(path: Path, raster: Raster) -> Iterator[Pixels]:
    """Yield each APNG frame, composited on a canvas with the layout of `raster`."""
    header_chunks: dict[bytes, bytes] = {}
    frames: list[tuple[_FrameControl, list[bytes]]] = []
    for chunk_type, data in read_chunks(path):
        if chunk_type in (b"IHDR", b"PLTE", b"tRNS"):
            header_chunks[chunk_type] = data
        elif chunk_type == b"fcTL":
            frames.append((_FrameControl.parse(data), []))
        elif chunk_type in _DATA_CHUNKS and frames:
            frames[-1][1].append(data if chunk_type == b"IDAT" else data[4:])
    canvas = np.zeros((raster.height, raster.width, 2 if raster.channels < 3 else 4), raster.dtype)
    for control, parts in frames:
        size = struct.pack(">II", control.width, control.height)
        header_chunks[b"IHDR"] = size + header_chunks[b"IHDR"][8:]
        region = canvas[control.top :, control.left :][: control.height, : control.width]
        if region.shape[:2] != (control.height, control.width):
            raise ValueError("a frame exceeds the canvas")
        frame_chunks = [*header_chunks.items(), (b"IDAT", b"".join(parts)), (b"IEND", b"")]
        data = SIGNATURE + b"".join(pack_chunk(*chunk) for chunk in frame_chunks)
        image = pyvips.Image.pngload_buffer(data, fail_on="error")
        pixels = vips.create_raster(image if image.hasalpha() else image.addalpha()).collect()
        previous = region.copy()
        region[:] = _composite_over(pixels, region) if control.blend else pixels
        yield canvas[..., : raster.channels].copy()
        if control.dispose:
            region[:] = previous if control.dispose == 2 else 0


def read_png(path: Path) -> ImageFile:
    chunks = [(name, b"" if name in _DATA_CHUNKS else data) for name, data in read_chunks(path)]
    image = vips.load_image("png", path, unlimited=True)
    raster = vips.create_raster(image)
    metadata = parse_png_metadata(chunks, get_vips_metadata(image).icc)
    controls = [_FrameControl.parse(data) for chunk_type, data in chunks if chunk_type == b"fcTL"]
    # Without exactly one valid acTL chunk before the pixels, only the default image counts.
    header_chunks = takewhile(lambda chunk: chunk[0] != b"IDAT", chunks)
    headers = [data for chunk_type, data in header_chunks if chunk_type == b"acTL"]
    frame_count, loop_count = struct.unpack(">ii", headers[0]) if len(headers) == 1 else (0, 0)
    if frame_count > len(controls):
        raise ValueError("frames are missing")
    is_concatenated = (b"IEND", SIGNATURE) in chunks
    if frame_count <= 0:
        buffered_bytes = raster.row_bytes * raster.height if image.get_typeof("interlaced") else 0
        return ImageFile(
            formats.PNG,
            [Frame(raster, metadata)],
            is_concatenated=is_concatenated,
            buffered_bytes=buffered_bytes,
        )

    # Clearing part of the canvas makes even an opaque animation transparent.
    has_cleared_region = any(c.dispose == 1 for c in controls[:-1]) or controls[0].dispose == 2
    if has_cleared_region and not has_alpha(raster.channels):
        raster = replace(raster, channels=raster.channels + 1)
    canvases = _iter_apng_frames(path, raster)
    frames = [Frame(replace(raster, strips=islice(canvases, 1)), metadata) for _ in controls]
    durations = [1000 * c.delay_numerator / (c.delay_denominator or 100) for c in controls]
    animation = Animation(lambda: durations, max(loop_count, 0))
    return ImageFile(
        formats.PNG,
        frames,
        animation=animation,
        is_concatenated=is_concatenated,
        buffered_bytes=_APNG_COPY_COUNT * raster.row_bytes * raster.height,
    )
