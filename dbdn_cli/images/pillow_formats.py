"""Reads BMP, TGA and HEIC, which libvips lacks, and frames for other readers that use Pillow."""

import io
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np
from PIL import BmpImagePlugin, Image, TgaImagePlugin

from dbdn_cli.images import color, formats
from dbdn_cli.images.image_file import Frame, ImageFile, get_primary_image_warnings
from dbdn_cli.images.library_metadata import (
    get_pillow_metadata,
    list_heif_warnings,
    list_tga_warnings,
    read_heif_header,
)
from dbdn_cli.images.orientation import reset_orientation
from dbdn_cli.images.pillow_conversion import convert_from_pillow, get_pixel_mode
from dbdn_cli.images.pixels import Pixels, expand_limited_range, unpremultiply_alpha
from dbdn_cli.images.raster import Raster
from dbdn_cli.utils.errors import DbdnError

_TGA_FOOTER_BYTES = 26


def create_frame(image: Image.Image, index: int = 0) -> Frame:
    def iter_strips() -> Iterator[Pixels]:
        image.seek(index)
        yield convert_from_pillow(image)

    channels = 1 if image.mode.startswith("I") else Image.getmodebands(get_pixel_mode(image))
    raster = Raster(*image.size, channels, np.dtype(np.uint8), iter_strips())
    return Frame(raster, get_pillow_metadata(image.info))


# The plugin classes bypass Pillow's decompression bomb limit, which is below dbdn's own.
def read_bmp(path: Path) -> ImageFile:
    data = path.read_bytes()
    if data.startswith(b"BM"):
        image, header = BmpImagePlugin.BmpImageFile(io.BytesIO(data)), memoryview(data)[14:]
    else:
        image, header = BmpImagePlugin.DibImageFile(io.BytesIO(data)), memoryview(data)
    if header[0] == 124 and bytes(header[56:60]) == b"DEBM":  # version 5, with an embedded profile
        start, length = struct.unpack_from("<II", header, 112)
        image.info["icc_profile"] = bytes(header[start : start + length])
    size = int.from_bytes(data[2:6], "little")  # some writers store 0
    is_concatenated = data[:2] == data[size : size + 2] == b"BM" and size > 0
    return ImageFile(formats.BMP, [create_frame(image)], is_concatenated=is_concatenated)


class _TgaImage(TgaImagePlugin.TgaImageFile):
    """Accepts run-length packets that cross rows, as TGA 1.0 does, by decoding a single row."""

    def load(self) -> Any:
        file, tiles = self.fp, self.tile
        try:
            return super().load()
        except OSError:
            if not (file and tiles and tiles[0].codec_name == "tga_rle"):
                raise
        raw_mode, orientation, bits = cast(tuple[str, int, int], tiles[0].args)
        file.seek(0)
        data, mode = file.read(), {8: "L", 16: "LA", 24: "RGB", 32: "RGBA"}[bits]
        size, packets = (self.width * self.height, 1), data[tiles[0].offset :]
        row = Image.frombytes(mode, size, packets, "tga_rle", mode, 1, bits)
        self.fp = io.BytesIO(data + row.tobytes() + data[-_TGA_FOOTER_BYTES:])
        self.tile = [type(tiles[0])("raw", None, len(data), (raw_mode, 0, orientation))]
        return super().load()


def read_tga(path: Path) -> ImageFile:
    data = path.read_bytes()
    image: Image.Image = _TgaImage(io.BytesIO(data))
    # Many writers declare no alpha bits whether they use them or not, so check the pixels.
    if image.mode == "RGBA" and not data[17] & 15 and not image.getbbox(alpha_only=True):
        image = image.convert("RGB")
    return ImageFile(formats.TGA, [create_frame(image)], warnings=list_tga_warnings(data))


def read_heic(path: Path) -> ImageFile:
    try:
        import pillow_heif
    except ImportError:
        raise DbdnError(
            "reading HEIC needs the extra `heic`. In dbdn's directory, run: pip install '.[heic]'"
        ) from None

    def iter_strips() -> Iterator[Pixels]:
        pixels = np.atleast_3d(np.asarray(image))[:, : image.size[0]]
        yield pixels | pixels >> image.info["bit_depth"] if pixels.itemsize == 2 else pixels

    images = pillow_heif.open_heif(path, convert_hdr_to_8bit=False)
    image = images[images.primary_index]
    layout, _, depth = image.mode.partition(";")
    (width, height), dtype = image.size, np.dtype("u2" if depth else "u1")
    raster = Raster(width, height, len(layout), dtype, iter_strips())
    nclx = image.info.get("nclx_profile")
    if nclx and not nclx["full_range_flag"] and raster.channels < 3:  # libheif expands only color
        raster = raster.map(expand_limited_range)
    if image.premultiplied_alpha:
        raster = raster.map(unpremultiply_alpha)
    frame = reset_orientation(Frame(raster, get_pillow_metadata(image.info)))  # already applied
    if nclx:
        frame = color.apply_cicp(frame, nclx["color_primaries"], nclx["transfer_characteristics"])
    warnings = get_primary_image_warnings(len(images)) + list_heif_warnings(read_heif_header(path))
    return ImageFile(formats.HEIC, [frame], lossless=False, warnings=warnings)
