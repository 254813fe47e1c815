"""Writes AVIF. The encoder takes complete frames, so the output is buffered in memory."""

from typing import BinaryIO

import numpy as np
import pyvips
from pyvips import ForeignKeep

from dbdn_cli.images import exif, vips
from dbdn_cli.images.image_file import ImageFile
from dbdn_cli.images.library_metadata import get_vips_metadata
from dbdn_cli.images.metadata import Metadata
from dbdn_cli.utils.workers import WorkerPool

_DEFAULT_QUALITY = 90


def list_unsupported_exif_tags(metadata: Metadata) -> list[str]:
    """libvips rewrites EXIF without the tags that it does not know, in any output format."""
    if not (original := exif.parse_exif(metadata.exif)):
        return []
    probe = pyvips.Image.black(1, 1).copy()
    probe.set_type(pyvips.GValue.blob_type, "exif-data", exif.PREFIX + bytes(original.data))
    decoded = pyvips.Image.webpload_buffer(probe.webpsave_buffer())
    rewritten = exif.parse_exif(get_vips_metadata(decoded).exif)
    missing_tags = original.tags - (rewritten.tags if rewritten else set())
    return [f"EXIF tag {tag}" for tag in sorted(missing_tags)]


def write_avif(file: BinaryIO, image: ImageFile, quality: int | None, workers: WorkerPool) -> None:
    lossless = image.lossless and not quality
    quality = quality or (100 if lossless else _DEFAULT_QUALITY)
    if len(image.frames) > 1:  # only Pillow encodes sequences, and it has no lossless mode
        from dbdn_cli.images.pillow_write import save_frames

        options = {"quality": quality, "subsampling": "4:4:4", "max_threads": workers.thread_count}
        save_frames(file, image, workers, format="AVIF", speed=9, **options)
        return
    raster, metadata = image.frames[0].raster, image.frames[0].metadata
    # libvips always puts a resolution into EXIF, where 72 dpi stands for "unknown".
    xres, yres = (dpi / 25.4 for dpi in metadata.dpi or (72, 72))
    output = vips.create_image(raster.collect(), metadata.icc).copy(xres=xres, yres=yres)
    keep = ForeignKeep.ICC | ForeignKeep.XMP
    if metadata.exif:  # otherwise libvips would generate EXIF
        keep |= ForeignKeep.EXIF
        output.set_type(pyvips.GValue.blob_type, "exif-data", exif.PREFIX + metadata.exif)
    if metadata.xmp:
        output.set_type(pyvips.GValue.blob_type, "xmp-data", metadata.xmp)
    pyvips.concurrency_set(workers.thread_count)
    encoded = output.heifsave_buffer(
        compression="av1",
        Q=quality,
        lossless=lossless,
        bitdepth=8 if raster.dtype == np.uint8 else 12,
        subsample_mode="off",
        effort=0,
        keep=keep,
    )
    file.write(encoded)
