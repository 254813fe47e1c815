"""Writes TIFF. Each page has its own size, bit depth and tags. Strips are compressed in parallel.

libvips would need the complete image first, and writes no EXIF.
"""

import tempfile
from pathlib import Path
from typing import IO, BinaryIO

import tifftools
from tifftools import Datatype, Tag
from zlib_ng import zlib_ng as zlib

from dbdn_cli.images.image_file import Frame, ImageFile
from dbdn_cli.images.pixels import Pixels, has_alpha
from dbdn_cli.images.tiff_directories import Directory
from dbdn_cli.images.tiff_metadata import create_metadata_tags
from dbdn_cli.utils.workers import WorkerPool

_STRIP_BYTES = 1_000_000
_STRAIGHT_ALPHA = 2


def _compress_strip(strip: Pixels) -> bytes:
    differences = strip.astype(strip.dtype.newbyteorder("<"), order="C")
    differences[:, 1:] -= strip[:, :-1]
    return zlib.compress(differences.data, 3)


def _write_strips(spool: IO[bytes], frame: Frame, workers: WorkerPool) -> Directory:
    raster, metadata = frame.raster, frame.metadata
    row_count = min(raster.height, max(1, _STRIP_BYTES // raster.row_bytes))
    offsets, lengths = [], []
    for strip in workers.map(_compress_strip, raster.split_strips(row_count)):
        offsets.append(spool.tell())
        lengths.append(spool.write(strip))
    fields = {
        Tag.ImageWidth: (Datatype.LONG, [raster.width]),
        Tag.ImageLength: (Datatype.LONG, [raster.height]),
        Tag.BitsPerSample: (Datatype.SHORT, [8 * raster.dtype.itemsize] * raster.channels),
        Tag.Compression: (Datatype.SHORT, [8]),  # Deflate
        Tag.Predictor: (Datatype.SHORT, [2]),  # horizontal differences
        Tag.Photometric: (Datatype.SHORT, [2 if raster.channels >= 3 else 1]),
        Tag.SamplesPerPixel: (Datatype.SHORT, [raster.channels]),
        Tag.ExtraSamples: (Datatype.SHORT, [_STRAIGHT_ALPHA] if has_alpha(raster.channels) else []),
        Tag.RowsPerStrip: (Datatype.LONG, [row_count]),
        Tag.StripOffsets: (Datatype.LONG8, offsets),
        Tag.StripByteCounts: (Datatype.LONG, lengths),
    }
    tags = {
        int(tag): {"datatype": datatype, "data": data}
        for tag, (datatype, data) in fields.items()
        if data
    }
    tags |= create_metadata_tags(metadata)
    return {"path_or_fobj": spool, "size": spool.tell(), "tags": tags}


def write_tiff(file: BinaryIO, image: ImageFile, quality: int | None, workers: WorkerPool) -> None:
    # In the output directory, since the system's temporary directory may be a RAM disk.
    with tempfile.TemporaryFile(dir=Path(file.name).parent) as spool:
        spool.write(bytes(8))  # tifftools rejects strip offsets within the 8-byte header
        pages = [_write_strips(spool, frame, workers) for frame in image.frames]
        tifftools.write_tiff(pages, file, bigEndian=False, bigtiff=False)
