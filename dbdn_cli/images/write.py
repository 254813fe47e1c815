"""Converts an image to what a format supports, and writes it."""

from dataclasses import replace
from typing import BinaryIO

import numpy as np

from dbdn_cli.images import buffering, color, exif, formats
from dbdn_cli.images.formats import ImageFormat
from dbdn_cli.images.image_file import Frame, ImageFile
from dbdn_cli.images.metadata_support import iter_metadata_warnings
from dbdn_cli.images.pixels import convert_to_8_bit, flatten_alpha, has_alpha
from dbdn_cli.utils.errors import DbdnError, Parameter
from dbdn_cli.utils.workers import WorkerPool

_MAX_LOOP_COUNT = 65_535


def check_format_limits(
    image: ImageFile, output_format: ImageFormat, quality: int | None = None
) -> None:
    """Raise if `output_format` cannot store `image`, or buffer it. No pixels are decoded."""
    rasters = [frame.raster for frame in image.frames]
    layouts = {(raster.width, raster.height, raster.channels, raster.dtype) for raster in rasters}
    width, height = rasters[0].width, rasters[0].height
    alternatives = "png or tif"
    if len(rasters) > 1 and not output_format.multi_frame:
        limit = f"one frame, not {len(rasters)} frames"
        alternatives = "png, webp or gif" if image.animation else "tif"
    elif len(layouts) > 1 and output_format != formats.TIFF:
        limit, alternatives = "no pages that differ in size, channels or bit depth", "tif"
    elif width * height > output_format.max_pixel_count:
        limit = f"at most {output_format.max_pixel_count // 10**6:,} MP, not {width}×{height}"
    elif max(width, height) > output_format.max_dimension:
        limit = f"a width and height of up to {output_format.max_dimension:,}, not {width}×{height}"
    else:
        buffering.check_output_memory(image, output_format, quality)
        return
    raise DbdnError(t"{output_format} supports {limit}. Use {Parameter('format', alternatives)}.")


def _add_resolution_to_exif(frame: Frame) -> Frame:
    metadata = frame.metadata
    if not metadata.resolution:
        return frame
    tags = exif.Exif(metadata.exif or exif.EMPTY)
    tags.add_resolution_tags()
    tags.set_resolution(metadata.resolution)
    return replace(frame, metadata=replace(metadata, exif=bytes(tags.data)))


def _convert_frame(
    frame: Frame, output_format: ImageFormat, max_bits: int, warnings: set[str]
) -> Frame:
    if output_format != formats.PNG:
        frame = color.apply_png_chunks(frame)
    raster, metadata = frame.raster, frame.metadata
    stores_gray_as_rgb = raster.channels < 3 and output_format in (formats.WEBP, formats.AVIF)
    if metadata.icc and (stores_gray_as_rgb or not output_format.metadata):
        frame = color.convert_to_srgb(frame)
        warnings.add(
            f"{output_format} does not support its color profile, so it was converted to sRGB."
        )
    raster = frame.raster
    if has_alpha(raster.channels) and not output_format.alpha:
        raster = raster.map(flatten_alpha)
        warnings.add(f"{output_format} does not support alpha, so it was flattened on white.")
    if raster.dtype == np.uint16 and max_bits < 16:
        raster = raster.map(convert_to_8_bit) if max_bits == 8 else raster
        warnings.add(f"its 16 bits were scaled to {output_format}'s {max_bits}.")
    return replace(frame, raster=raster)


def write_image(
    file: BinaryIO,
    image: ImageFile,
    output_format: ImageFormat,
    quality: int | None,
    strip_metadata: bool,
    workers: WorkerPool,
) -> list[str]:
    """Write `image`, and return a warning for each feature that `output_format` loses."""
    warnings = set(image.warnings).union(*(frame.metadata.warnings for frame in image.frames))
    frames = image.frames
    if strip_metadata:
        frames = [replace(frame, metadata=frame.metadata.strip()) for frame in frames]
    for frame in frames:
        warnings.update(iter_metadata_warnings(frame.metadata, image, output_format))
    if output_format != formats.TIFF and any(f.metadata != frames[0].metadata for f in frames):
        warnings.add(f"{output_format} has no metadata per page, so only page 1's was kept.")
    if output_format in (formats.WEBP, formats.AVIF):
        frames = list(map(_add_resolution_to_exif, frames))
    is_avif_sequence = output_format == formats.AVIF and len(frames) > 1
    max_bits = 8 if is_avif_sequence else output_format.max_bits
    frames = [_convert_frame(frame, output_format, max_bits, warnings) for frame in frames]
    image = replace(image, frames=frames)
    if output_format == formats.GIF and image.format != formats.GIF:
        from dbdn_cli.images.gif_write import compute_delays  # imports Pillow

        warnings.add("GIF supports 256 colors, and no partial transparency.")
        if None in compute_delays(image):
            warnings.add("GIF supports 50 frames per second, so some frames were dropped.")
    if image.animation and output_format == formats.TIFF:
        warnings.add("its frames became pages, which have no timing.")
    if is_avif_sequence and image.timing.loop_count:
        warnings.add("the AVIF loops infinitely, since its encoder does not support a loop count.")
    elif image.timing.loop_count > _MAX_LOOP_COUNT and output_format != formats.PNG:
        image = replace(image, animation=replace(image.timing, loop_count=0))
    output_format.load_writer()(file, image, quality, workers)
    return sorted(warnings)
