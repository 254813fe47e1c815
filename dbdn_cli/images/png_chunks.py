"""Reads and packs PNG chunks."""

import struct
from collections.abc import Iterator
from pathlib import Path

from zlib_ng import zlib_ng as zlib

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_REQUIRED_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"acTL", b"fcTL", b"fdAT")


def pack_chunk(chunk_type: bytes, data: bytes = b"") -> bytes:
    checksum = zlib.crc32(data, zlib.crc32(chunk_type))
    return b"".join((struct.pack(">I4s", len(data), chunk_type), data, struct.pack(">I", checksum)))


def read_chunks(path: Path) -> Iterator[tuple[bytes, bytes]]:
    """Yield each valid chunk. Raises ValueError for a truncated chunk, or a corrupt required one.

    IEND may be missing. Its data is the 8 bytes that follow it.
    """
    remaining_bytes = path.stat().st_size - len(SIGNATURE)
    with path.open("rb") as file:
        file.seek(len(SIGNATURE))
        while remaining_bytes >= 12:
            length, chunk_type = struct.unpack(">I4s", file.read(8))
            if chunk_type == b"IEND":
                yield chunk_type, file.read(12)[4:]
                return
            if (remaining_bytes := remaining_bytes - length - 12) < 0:
                raise ValueError("it is truncated")
            data = file.read(length)
            if int.from_bytes(file.read(4)) == zlib.crc32(data, zlib.crc32(chunk_type)):
                yield chunk_type, data
            elif chunk_type in _REQUIRED_CHUNKS or not chunk_type[:1].islower():
                raise ValueError("CRC mismatch")
