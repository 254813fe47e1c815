"""The read-only formats that Pillow decodes, with corrections where it would return wrong pixels.

The plugin classes bypass Pillow's decompression bomb limit, which is below dbdn's own.
"""

import io
import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import cast

import numpy as np
from PIL import Image
from PIL.ImageFile import ImageFile as PillowFile

from dbdn_cli.images import formats, photoshop, vips
from dbdn_cli.images.geometry import Resolution
from dbdn_cli.images.image_file import Frame, ImageFile
from dbdn_cli.images.metadata import Metadata
from dbdn_cli.images.pillow_formats import create_frame
from dbdn_cli.images.pixels import Pixels, get_max_value, unpremultiply_alpha
from dbdn_cli.images.raster import Raster
from dbdn_cli.utils.errors import DbdnError

_DDS_CUBE_MAP_OR_VOLUME = 0x200 | 0x200000
# The number of color channels in each of Photoshop's modes: gray, indexed, RGB, CMYK and duotone.
_PSD_COLOR_COUNTS, _PSD_INDEXED = {1: 1, 2: 1, 3: 3, 4: 4, 8: 1}, 2
_PSD_RESOLUTION, _PSD_CHANNEL_NAMES, _PSD_ICC = 1005, 1006, 1039
_PSD_VERSION, _PSD_EXIF, _PSD_XMP = 1057, 1058, 1060


def _open_with_plugin(name: str, data: bytes) -> PillowFile:
    plugin: type[PillowFile] = resolve_name(f"PIL.{name}ImagePlugin:{name}ImageFile")
    return plugin(io.BytesIO(data))


def _replace_pixels(frame: Frame, dtype: str, decode: Callable[[], Pixels]) -> Frame:
    def iter_strips() -> Iterator[Pixels]:
        yield decode()

    return replace(frame, raster=replace(frame.raster, dtype=np.dtype(dtype), strips=iter_strips()))


def _scale_samples(samples: Pixels, max_value: int) -> Pixels:
    dtype = np.dtype("u2" if max_value > 255 else "u1")
    table = np.linspace(0, np.iinfo(dtype).max, max_value + 1).round().astype(dtype)
    return table.take(samples, mode="clip")


def _convert_cmyk(frame: Frame, decode: Callable[[], Pixels]) -> Frame:
    """`decode` returns CMYK, followed by any alpha."""

    def decode_rgb() -> Pixels:
        image = vips.create_image(decode(), frame.metadata.icc, "cmyk")
        return vips.create_raster(vips.apply_profile(image)).collect()

    metadata = replace(frame.metadata.report_color_conversion("CMYK"), icc=None)
    return Frame(_replace_pixels(frame, frame.raster.dtype.str, decode_rgb).raster, metadata)


def read_qoi(path: Path) -> ImageFile:
    return ImageFile(formats.QOI, [create_frame(_open_with_plugin("Qoi", path.read_bytes()))])


def read_ico(path: Path) -> ImageFile:
    image = _open_with_plugin("Ico", path.read_bytes())
    count = len(image.info["sizes"])
    warnings = (f"only the largest of its {count} sizes was used.",) if count > 1 else ()
    return ImageFile(formats.ICO, [create_frame(image)], warnings=warnings)


def read_dds(path: Path) -> ImageFile:
    data = path.read_bytes()
    image, (flags,) = _open_with_plugin("Dds", data), struct.unpack_from("<I", data, 112)
    is_array = data[84:88] == b"DX10" and int.from_bytes(data[140:144], "little") > 1
    has_surfaces = is_array or flags & _DDS_CUBE_MAP_OR_VOLUME
    warnings = ("only the first of its faces or layers was used.",) if has_surfaces else ()
    return ImageFile(formats.DDS, [create_frame(image)], warnings=warnings)


def read_pnm(path: Path) -> ImageFile:
    data = path.read_bytes()
    image = _open_with_plugin("Ppm", data)
    offset, frame = image.tile[0].offset, create_frame(image)
    (width, height), channels = image.size, frame.raster.channels
    if image.mode == "1":
        end = offset + (width + 7) // 8 * height if data[1:2] == b"4" else len(data)
    else:  # Pillow would reduce color to 8 bits, in a Python loop
        arguments, count = image.tile[0].args, width * height * channels
        max_value = {"I;16B": 65_535}.get(arguments, 255) if isinstance(arguments, str) else 0
        max_value = max_value or cast(tuple[str, int], arguments)[1]
        dtype, is_binary = "u2" if max_value > 255 else "u1", data[1:2] in b"56"
        end = offset + count * int(dtype[1]) if is_binary else len(data)

        def decode() -> Pixels:
            if is_binary:
                samples = np.frombuffer(data, f">{dtype}", count, offset)
            else:
                samples = np.loadtxt([re.sub(rb"#.*|\s", b" ", data[offset:])], "u2", ndmin=1)
            return _scale_samples(samples[:count], max_value).reshape(height, width, channels)

        frame = _replace_pixels(frame, dtype, decode)
    if end > len(data):
        raise ValueError("it is truncated")
    is_concatenated = formats.PNM.matches_signature(data[end : end + 3])
    return ImageFile(formats.PNM, [frame], is_concatenated=is_concatenated)


def read_jpeg_2000(path: Path) -> ImageFile:
    data = path.read_bytes()
    image = _open_with_plugin("Jpeg2K", data)
    frame = create_frame(image)
    bits = (data[data.index(b"\xff\x4f\xff\x51") + 42] & 127) + 1  # in the SIZ segment

    def decode_with_opencv() -> Pixels:
        import cv2

        cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
        samples = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
        if samples is None:
            raise ValueError("rejected by the decoder")
        order = {1: [0], 2: [0, -1], 3: [2, 1, 0], 4: [2, 1, 0, 3]}[frame.raster.channels]
        return _scale_samples(np.atleast_3d(samples)[..., order], 2**bits - 1)

    if bits > 16 or (bits > 8 and image.mode == "CMYK"):
        raise DbdnError(f"{bits}-bit {image.mode} JPEG 2000 is not supported. Save it as TIFF.")
    if image.mode == "CMYK":
        frame = _convert_cmyk(frame, lambda: np.asarray(image))
    elif bits > 8:  # Pillow would reduce color to 8 bits, and white would overflow to black
        frame = _replace_pixels(frame, "u2", decode_with_opencv)
    return ImageFile(formats.JPEG_2000, [frame])


def _remove_white_matte(pixels: Pixels) -> Pixels:
    max_value = get_max_value(pixels)
    pixels = unpremultiply_alpha(np.dstack([max_value - pixels[..., :-1], pixels[..., -1]]))
    pixels[..., :-1] = max_value - pixels[..., :-1]
    return pixels


def read_psd(path: Path) -> ImageFile:
    """Pillow's plugin has no 16 bits, and takes a saved selection for alpha or for pixel data."""
    file = io.BytesIO(path.read_bytes())
    plane_count, height, width, bits, mode = struct.unpack(">12xHIIHH", file.read(26))
    if bits not in (8, 16) or mode not in _PSD_COLOR_COUNTS:
        raise DbdnError("only gray, indexed, RGB and CMYK PSD of 8 or 16 bits is supported.")
    palette, block, layers = (file.read(int.from_bytes(file.read(4))) for _ in range(3))
    resources = tuple(photoshop.iter_resources(block))
    fields = {resource.identifier: resource.data for resource in resources}
    if fields.get(_PSD_VERSION, b"")[4:5] == b"\0":
        raise DbdnError("has no flattened image. Save it with Maximize Compatibility.")
    color_count, names = _PSD_COLOR_COUNTS[mode], fields.get(_PSD_CHANNEL_NAMES)
    # A negative layer count declares the first extra channel as transparency.
    is_matted = layers[4:5] >= b"\x80" or (names or b"").startswith(b"\x0cTransparency")
    has_alpha = plane_count > color_count and (is_matted or not names)
    used_count, is_compressed = color_count + has_alpha, int.from_bytes(file.read(2))
    if is_compressed > 1 or plane_count < color_count:
        raise ValueError("its flattened image cannot be decoded")
    file.seek(2 * plane_count * height * is_compressed, io.SEEK_CUR)  # the rows' byte counts

    def decode() -> Pixels:
        size, decoder = (width * bits // 8, height * used_count), ("raw", "packbits")[is_compressed]
        planes = np.asarray(Image.frombytes("L", size, file.read(), decoder, "L"))
        pixels = np.dstack(list(planes.view(f">u{bits // 8}").reshape(used_count, height, width)))
        pixels = pixels.astype(f"u{bits // 8}")
        if has_alpha and is_matted:
            pixels = _remove_white_matte(pixels)
        if mode == _PSD_INDEXED:
            colors = np.frombuffer(palette, np.uint8).reshape(3, -1).T
            pixels = np.dstack([colors[pixels[..., 0]], pixels[..., 1:]])
        if color_count == 4:  # inks are stored inverted
            pixels[..., :4] = ~pixels[..., :4]
        return pixels

    x_density, y_density = struct.unpack(">I4xI4x", fields.get(_PSD_RESOLUTION, bytes(16)))
    resolution = Resolution(x_density / 65_536, y_density / 65_536)
    icc, exif, xmp = map(fields.get, (_PSD_ICC, _PSD_EXIF, _PSD_XMP))
    metadata = Metadata(icc, exif, xmp, resolution, photoshop_resources=resources)
    channels = (1 if color_count == 1 and mode != _PSD_INDEXED else 3) + has_alpha
    frame = Frame(Raster(width, height, channels, np.dtype(f"u{bits // 8}"), ()), metadata)
    frame = _replace_pixels(frame, frame.raster.dtype.str, decode)
    warnings = ["its layers were flattened."] if any(layers[4:6]) else []
    if plane_count > used_count:
        warnings.append("its extra channels, which are not alpha, were dropped.")
    frame = _convert_cmyk(frame, decode) if color_count == 4 else frame
    return ImageFile(formats.PSD, [frame], warnings=tuple(warnings))
