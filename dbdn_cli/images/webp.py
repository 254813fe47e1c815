"""WebP. The encoder takes complete frames, so the output is buffered in memory."""

import struct
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from dbdn_cli.images import formats, vips
from dbdn_cli.images.image_file import ImageFile
from dbdn_cli.images.library_metadata import list_webp_warnings
from dbdn_cli.utils.workers import WorkerPool

_DEFAULT_QUALITY = 95


def _list_chunk_types(data: bytes, end: int) -> list[bytes]:
    """The types of the chunks before the offset `end`, including those inside of frames."""
    chunk_types, offset = [], 12
    while offset + 8 <= min(end, len(data)):
        chunk_type, length = struct.unpack_from("<4sI", data, offset)
        chunk_types.append(chunk_type)
        offset += 8 + (16 if chunk_type == b"ANMF" else length + length % 2)
    return chunk_types


def read_webp(path: Path) -> ImageFile:
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[4:8], "little")
    chunk_types = _list_chunk_types(data, end)
    lossless = next((name for name in chunk_types if name in (b"VP8 ", b"VP8L")), None) == b"VP8L"
    return replace(
        vips.read_frames(formats.WEBP, data, lossless),
        warnings=list_webp_warnings(chunk_types),
        is_concatenated=formats.WEBP.matches_signature(data[end:]),
    )


def write_webp(file: BinaryIO, image: ImageFile, quality: int | None, workers: WorkerPool) -> None:
    from dbdn_cli.images.pillow_write import save_frames

    options = {"quality": quality or _DEFAULT_QUALITY, "method": 2}
    if image.lossless and not quality:
        # In lossless mode, `quality` is the effort. Higher efforts gain a few percent, slowly.
        options = {"lossless": True, "exact": True, "quality": 25, "method": 1}
    save_frames(file, image, workers, format="WEBP", **options)
