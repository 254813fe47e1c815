"""Writes PNG and animated PNG as a stream, compressing strips in parallel."""

import itertools
import struct
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, BinaryIO

import numpy as np
from isal import isal_zlib
from zlib_ng import zlib_ng as zlib

from dbdn_cli.images.image_file import ImageFile
from dbdn_cli.images.pixels import Pixels
from dbdn_cli.images.png_chunks import SIGNATURE, pack_chunk
from dbdn_cli.images.png_metadata import iter_metadata_chunks
from dbdn_cli.images.raster import Raster
from dbdn_cli.utils.workers import WorkerPool

_COLOR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}
_STRIP_BYTES, _FILTER_BYTES = 1_000_000, 100_000
_UP, _PAETH = 2, 4
# (library, level, min_ratio), tried in order until the compressed size ratio exceeds min_ratio.
# Photos have few matches to find: zlib would save under 10% in 4 times the time. On smoother strips
# a higher level is fast and effective.
_FAST_COMPRESSORS = ((isal_zlib, 2, 0.28), (zlib, 3, 0.12))


def _predict_paeth(left: Pixels, up: Pixels, up_left: Pixels) -> Pixels:
    up_delta = np.subtract(up, up_left, dtype="i2")
    left_delta = np.subtract(left, up_left, dtype="i2")
    up_left_cost = abs(up_delta + left_delta)
    left_cost, up_cost = abs(up_delta), abs(left_delta)
    # Multiplying by a mask is several times faster than np.where.
    other = up_left + (up - up_left) * (up_cost <= up_left_cost)
    result: Pixels = other + (left - other) * (left_cost <= np.minimum(up_cost, up_left_cost))
    return result


def _filter_rows(rows: Pixels, pixel_bytes: int, filter_type: int) -> Pixels:
    """`rows` are bytes, and start with the row above the strip."""
    result = np.full((len(rows) - 1, 1 + rows.shape[1]), filter_type, np.uint8)
    np.subtract(rows[1:], rows[:-1], out=result[:, 1:])
    if filter_type == _PAETH:
        step = max(1, _FILTER_BYTES // rows.shape[1])
        for top in range(0, len(result), step):
            part = rows[top : top + step + 1]
            current, left = part[:, pixel_bytes:], part[:, :-pixel_bytes]
            prediction = _predict_paeth(left[1:], current[:-1], left[:-1])
            np.subtract(current[1:], prediction, out=result[top : top + step, 1 + pixel_bytes :])
    return result


def _deflate(data: Pixels, library: Any, level: int) -> tuple[bytes, Pixels]:
    compressor = library.compressobj(level, wbits=-15)
    return compressor.compress(data.data) + compressor.flush(library.Z_SYNC_FLUSH), data


def _compress_strip(job: tuple[Pixels, Pixels]) -> tuple[bytes, Pixels]:
    """Return a strip's part of the deflate stream, and the filtered bytes that it encodes."""
    pixels = np.concatenate(job)
    pixel_bytes = pixels.shape[2] * pixels.itemsize
    big_endian = pixels.astype(pixels.dtype.newbyteorder(">"), order="C", copy=False)
    rows = big_endian.reshape(len(pixels), -1).view(np.uint8)
    filtered = _filter_rows(rows, pixel_bytes, _PAETH)
    for library, level, min_ratio in _FAST_COMPRESSORS:
        compressed, _ = _deflate(filtered, library, level)
        if len(compressed) > min_ratio * rows.size:
            return compressed, filtered
    candidates = (filtered, _filter_rows(rows, pixel_bytes, _UP))
    return min((_deflate(data, zlib, 6) for data in candidates), key=lambda pair: len(pair[0]))


def _iter_zlib_stream(raster: Raster, workers: WorkerPool) -> Iterator[bytes]:
    zero_row = np.zeros((1, raster.width, raster.channels), raster.dtype)
    row_count = max(1, _STRIP_BYTES // raster.row_bytes)
    strips = itertools.chain([zero_row], raster.split_strips(row_count))
    header, checksum = b"\x78\x5e", zlib.adler32(b"")
    jobs = ((above[-1:], strip) for above, strip in itertools.pairwise(strips))
    for compressed, filtered in workers.map(_compress_strip, jobs):
        checksum = zlib.adler32(filtered.data, checksum)
        yield header + compressed
        header = b""
    yield b"\3\0" + struct.pack(">I", checksum)  # an empty final deflate block


def _convert_delay(milliseconds: float) -> tuple[int, int]:
    seconds = min(Fraction(milliseconds) / 1000, Fraction(65535))
    delay = seconds.limit_denominator(int(65535 / max(seconds, Fraction(1))))
    return delay.numerator, delay.denominator


def write_png(file: BinaryIO, image: ImageFile, quality: int | None, workers: WorkerPool) -> None:
    first, frame_count = image.frames[0].raster, len(image.frames)
    header = (first.width, first.height, 8 * first.dtype.itemsize, _COLOR_TYPES[first.channels])
    file.write(SIGNATURE + pack_chunk(b"IHDR", struct.pack(">IIBB3x", *header)))
    file.writelines(pack_chunk(*chunk) for chunk in iter_metadata_chunks(image.frames[0].metadata))
    durations, sequence = image.timing.get_durations(), itertools.count()
    if frame_count > 1:
        file.write(pack_chunk(b"acTL", struct.pack(">II", frame_count, image.timing.loop_count)))
    for index, frame in enumerate(image.frames):
        if frame_count > 1:
            control = (next(sequence), first.width, first.height, *_convert_delay(durations[index]))
            file.write(pack_chunk(b"fcTL", struct.pack(">III8xHH2x", *control)))
        for data in _iter_zlib_stream(frame.raster, workers):
            if index:
                file.write(pack_chunk(b"fdAT", struct.pack(">I", next(sequence)) + data))
            else:
                file.write(pack_chunk(b"IDAT", data))
    file.write(pack_chunk(b"IEND"))
