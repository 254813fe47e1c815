"""Decoding through libvips, as a stream of strips."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyvips

from dbdn_cli.images.formats import ImageFormat
from dbdn_cli.images.image_file import Animation, Frame, ImageFile
from dbdn_cli.images.library_metadata import get_vips_metadata
from dbdn_cli.images.pixels import Pixels
from dbdn_cli.images.raster import Raster

# Cached operations would keep files open and their pixels in memory.
pyvips.cache_set_max(0)

type VipsImage = Any
_DTYPES: dict[str, np.dtype[Any]] = {"uchar": np.dtype(np.uint8), "ushort": np.dtype(np.uint16)}
_STRIP_BYTES = 1_000_000


def load_image(
    loader: str, data: Path | int | bytes, fail_on: str = "error", **options: object
) -> VipsImage:
    """`data` is a path, a file descriptor or the file's content.

    Pass JPEG, WebP and GIF as bytes. libvips would map those files into memory, and a file that
    shrinks while it is mapped kills the process with SIGBUS.
    """
    options |= {"access": "sequential", "fail_on": fail_on}
    if isinstance(data, bytes):
        return getattr(pyvips.Image, f"{loader}load_buffer")(data, **options)
    if isinstance(data, int):
        source = pyvips.Source.new_from_descriptor(data)
    else:  # a Source, since libvips parses brackets in a file name as options
        source = pyvips.Source.new_from_file(os.fsencode(data))
    return getattr(pyvips.Image, f"{loader}load_source")(source, **options)


def format_decoder_error(error: Exception) -> str:
    """The first line of a libvips or Pillow error, without its prefix."""
    if isinstance(error, pyvips.Error):
        text = error.detail or "rejected by the decoder"
    else:
        text = str(error) or type(error).__name__
    return re.sub(r"^\w+: ", "", text.strip().partition("\n")[0])


def get_field(image: VipsImage, name: str) -> Any:
    return image.get(name) if image.get_typeof(name) else None


def create_image(pixels: Pixels, icc: bytes | None = None, space: str | None = None) -> VipsImage:
    gray, rgb = ("b-w", "srgb") if pixels.dtype == np.uint8 else ("grey16", "rgb16")
    image = pyvips.Image.new_from_array(pixels)
    image = image.copy(interpretation=space or (gray if pixels.shape[2] < 3 else rgb))
    if icc:
        image.set_type(pyvips.GValue.blob_type, "icc-profile-data", icc)
    return image


def _remove_profile(image: VipsImage) -> VipsImage:
    image = image.copy()
    image.remove("icc-profile-data")
    return image


def apply_profile(image: VipsImage) -> VipsImage:
    """Convert to sRGB. CMYK without a usable profile gets libvips's generic press profile."""
    fallback = {"input_profile": "cmyk"} if image.interpretation == "cmyk" else {}
    depth = 16 if image.format == "ushort" else 8
    return _remove_profile(
        image.icc_transform("srgb", embedded=True, intent="perceptual", depth=depth, **fallback)
    )


def convert_lab_to_srgb(image: VipsImage, max_value: int) -> VipsImage:
    """`image` is floating-point Lab with a D50 white, where libvips's `colourspace` assumes D65."""
    lab = image.copy(interpretation="lab")
    return _remove_profile(lab.icc_export(output_profile="srgb", depth=max_value.bit_length()))


def create_raster(image: VipsImage, frame_index: int = 0, frame_count: int = 1) -> Raster:
    """One of the `frame_count` frames that libvips stacks vertically in `image`."""
    width, height, channels = image.width, image.height // frame_count, image.bands
    dtype = _DTYPES[image.format]
    row_count = max(8, _STRIP_BYTES // (width * channels * dtype.itemsize) // 8 * 8)

    def iter_strips() -> Iterator[Pixels]:
        region = pyvips.Region.new(image)
        for top in range(0, height, row_count):
            data = region.fetch(0, frame_index * height + top, width, min(row_count, height - top))
            yield np.frombuffer(data, dtype).reshape(-1, width, channels)

    return Raster(width, height, channels, dtype, iter_strips())


def read_frames(image_format: ImageFormat, data: bytes, lossless: bool) -> ImageFile:
    """Read a WebP or GIF file, which may be animated."""
    image = load_image(image_format.name.lower(), data, n=-1)
    # get_n_pages() returns 1 for 10,000 frames or more.
    count, metadata = get_field(image, "n-pages") or 1, get_vips_metadata(image)
    frames = [Frame(create_raster(image, index, count), metadata) for index in range(count)]
    animation = Animation(lambda: image.get("delay"), image.get("loop")) if count > 1 else None
    return ImageFile(image_format, frames, lossless, animation)
