"""Writes JPEG. Strips are encoded in parallel, and concatenated at restart markers.

libvips alone would need the complete image first, rewrite the EXIF, and invent a resolution.
"""

import math
import struct
from typing import BinaryIO

from dbdn_cli.images import vips
from dbdn_cli.images.image_file import ImageFile
from dbdn_cli.images.jpeg_metadata import iter_metadata_segments
from dbdn_cli.images.jpeg_segments import (
    APP0,
    SOF0,
    SOS,
    pack_segment,
    parse_segments,
)
from dbdn_cli.images.pixels import Pixels
from dbdn_cli.utils.workers import WorkerPool

_STRIP_BYTES = 2_000_000
_DEFAULT_QUALITY = 95


def write_jpeg(file: BinaryIO, image: ImageFile, quality: int | None, workers: WorkerPool) -> None:
    raster, metadata = image.frames[0].raster, image.frames[0].metadata

    def encode_strip(strip: Pixels) -> bytes:
        # Standard Huffman tables make every strip's header the same. A restart after each row of
        # 8×8 MCUs makes the rows independent.
        encoded: bytes = vips.create_image(strip).jpegsave_buffer(
            Q=quality or _DEFAULT_QUALITY,
            subsample_mode="off",
            restart_interval=math.ceil(raster.width / 8),
            keep="none",
        )
        return encoded

    # Restart markers count from 0 to 7, so after 8 rows of MCUs the next is always number 7.
    row_count = 64 * max(1, _STRIP_BYTES // (64 * raster.row_bytes))
    file.write(b"\xff\xd8")
    file.writelines(pack_segment(*segment) for segment in iter_metadata_segments(metadata))
    for index, encoded in enumerate(workers.map(encode_strip, raster.split_strips(row_count))):
        header, scan_start = parse_segments(encoded, last_marker=SOS)
        if index:
            file.write(b"\xff\xd7")
        else:
            for marker, data in header:
                if marker == SOF0:
                    data = data[:1] + struct.pack(">H", raster.height) + data[3:]
                if marker != APP0:
                    file.write(pack_segment(marker, data))
        file.write(encoded[scan_start:-2])
    file.write(b"\xff\xd9")
