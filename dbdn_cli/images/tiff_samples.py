"""Decodes the samples of a TIFF page, without interpreting their color or alpha.

libvips lacks some compressions and layouts, and misinterprets others. It is given those pages as a
temporary copy, whose tags describe the same data in a way that it supports.
"""

import io
import lzma
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from compression import zstd
from pathlib import Path
from typing import IO

import numpy as np
import pyvips
import tifftools
from isal import isal_zlib
from tifftools import Datatype, Tag
from tifftools.constants import Compression, Photometric

from dbdn_cli.images import jpeg, vips
from dbdn_cli.images.tiff_directories import Directory
from dbdn_cli.images.vips import VipsImage

type TagChanges = Mapping[int, Sequence[int]]
ASSOCIATED_ALPHA, _UNASSOCIATED_ALPHA, _SEPARATE_PLANES = 1, 2, 2
_DECOMPRESSORS: dict[int, Callable[[bytes], bytes]] = {
    int(Compression.LZMA): lzma.decompress,
    int(Compression.ZSTD): zstd.decompress,
}
_DEFLATE = (int(Compression.AdobeDeflate), int(Compression.Deflate))
_SINGLE_SAMPLE_COLORS = (Photometric.MinIsWhite, Photometric.MinIsBlack, Photometric.Palette)
_CHUNK_BYTES = 1_000_000
# The tags that determine the pixels: size, samples, compression, strips, tiles, color and profile.
_LAYOUT_TAGS = {256, 257, 258, 259, 262, 266, 273, 277, 278, 279, 284, 292, 293, 317, 320}
_LAYOUT_TAGS |= {322, 323, 324, 325, 332, 338, 339, 347, 529, 530, 532, 34675}


def get_values(page: Directory, tag: int) -> list[int]:
    return list(page["tags"].get(int(tag), {}).get("data", []))


def get_value(page: Directory, tag: int, default: int = 0) -> int:
    return int((get_values(page, tag) or [default])[0])


def _is_tiled(page: Directory) -> bool:
    return int(Tag.TileWidth) in page["tags"]


def _get_segment_tags(page: Directory) -> tuple[int, int]:
    """The tags with the offsets and the byte counts of the segments: the strips or tiles."""
    if int(Tag.TileOffsets) in page["tags"]:
        return int(Tag.TileOffsets), int(Tag.TileByteCounts)
    return int(Tag.StripOffsets), int(Tag.StripByteCounts)


def list_segments(page: Directory) -> list[tuple[int, int]]:
    offsets, byte_counts = (get_values(page, tag) for tag in _get_segment_tags(page))
    return list(zip(offsets, byte_counts, strict=False))


def _iter_segment_data(page: Directory) -> Iterator[bytes]:
    for offset, byte_count in list_segments(page):
        page["path_or_fobj"].seek(offset)
        yield page["path_or_fobj"].read(min(byte_count, page["size"]))


def _change_tags(page: Directory, changes: TagChanges) -> Directory:
    """A tag without values is removed."""
    tags = page["tags"] | {
        int(tag): {"datatype": Datatype.LONG8, "data": values} for tag, values in changes.items()
    }
    return page | {"tags": {tag: entry for tag, entry in tags.items() if len(entry["data"])}}


def _replace_segments(page: Directory, segments: Iterator[bytes], compression: int) -> Directory:
    spool, offsets, byte_counts = io.BytesIO(), [], []
    spool.write(bytes(8))  # tifftools rejects offsets within the 8-byte header
    for data in segments:
        offsets.append(spool.tell())
        byte_counts.append(spool.write(data))
    offset_tag, count_tag = _get_segment_tags(page)
    changes = {offset_tag: offsets, count_tag: byte_counts, Tag.Compression: [compression]}
    return _change_tags(page, changes) | {"path_or_fobj": spool, "size": spool.tell()}


def _convert_to_deflate(page: Directory, segments: Iterator[bytes]) -> Directory:
    """Unlike uncompressed data, Deflate keeps the predictor."""
    return _replace_segments(page, (isal_zlib.compress(data, 0) for data in segments), _DEFLATE[0])


def _write_copy(page: Directory, file: IO[bytes]) -> None:
    segments = [(offset, byte_count) for offset, byte_count in list_segments(page) if byte_count]
    if not segments or any(
        not 8 <= offset <= page["size"] - byte_count for offset, byte_count in segments
    ):
        raise ValueError("it is truncated")
    tags = {tag: dict(entry) for tag, entry in page["tags"].items() if tag in _LAYOUT_TAGS}
    tifftools.write_tiff([page | {"tags": tags}], file)
    file.seek(0)


def _load_copy(page: Directory, fail_on: str) -> VipsImage:
    with tempfile.TemporaryFile() as file:
        _write_copy(page, file)
        return vips.load_image("tiff", file.fileno(), fail_on, unlimited=True)


def _verify_segments(page: Directory) -> None:
    """libtiff skips Deflate's checksum, and fills corrupt JPEG data with gray."""
    compression = get_value(page, Tag.Compression)
    if compression in _DEFLATE and get_value(page, Tag.FillOrder, 1) == 1:
        for data in filter(None, _iter_segment_data(page)):
            stream = isal_zlib.decompressobj()
            while stream.decompress(data, _CHUNK_BYTES) and not stream.eof:
                data = stream.unconsumed_tail
            if not stream.eof:
                raise ValueError("its Deflate data is incomplete")
    elif compression == Compression.JPEG:
        tables = bytes(get_values(page, Tag.JPEGTables))[:-2]
        for data in filter(None, _iter_segment_data(page)):
            jpeg.verify_jpeg(tables + data[2:] if tables else data)


def _is_ycbcr(page: Directory) -> bool:
    """Except for interleaved JPEG, which libjpeg converts to RGB."""
    is_planar = get_value(page, Tag.PlanarConfig) == _SEPARATE_PLANES
    return (
        get_value(page, Tag.Photometric) == Photometric.YCbCr
        and get_value(page, Tag.SamplesPerPixel) >= 3
        and (is_planar or get_value(page, Tag.Compression) != Compression.JPEG)
    )


def _needs_pillow(page: Directory) -> bool:
    is_subsampled = get_values(page, Tag.YCbCrSubsampling) != [1, 1]  # the default is 2×2
    return (
        get_value(page, Tag.Compression) == Compression.OldJPEG
        or get_value(page, Tag.BitsPerSample) == 12
        or (_is_ycbcr(page) and is_subsampled and get_value(page, Tag.SamplesPerPixel) == 3)
    )


def has_ycbcr_samples(page: Directory) -> bool:
    """Whether `load_samples` returns YCbCr. Pillow converts it to RGB."""
    return _is_ycbcr(page) and not _needs_pillow(page)


def _load_with_pillow(page: Directory, index: int, header_only: bool) -> VipsImage:
    from PIL import Image, TiffImagePlugin

    from dbdn_cli.images.pillow_conversion import convert_from_pillow

    class UnrotatedImage(TiffImagePlugin.TiffImageFile):
        def getexif(self) -> Image.Exif:
            return Image.Exif()

    compression, is_12_bit = get_value(page, Tag.Compression, 1), False
    if compression == Compression.OldJPEG:  # its tags point into the file, so it cannot be copied
        page["path_or_fobj"].seek(0)
        image = UnrotatedImage(io.BytesIO(page["path_or_fobj"].read()))
        image.seek(index)
    else:
        if compression == 1 and not header_only:  # Pillow's own decoder ignores subsampling
            page = _convert_to_deflate(page, _iter_segment_data(page))
        is_12_bit = get_value(page, Tag.BitsPerSample) == 12
        # Pillow requires little-endian tags for 12 bits, whose data has no byte order.
        _write_copy(page | {"bigEndian": False}, copy := io.BytesIO())
        image = UnrotatedImage(copy)
    pixels = convert_from_pillow(Image.new(image.mode, (1, 1)) if header_only else image)
    if is_12_bit:
        pixels = np.left_shift(pixels, 4) | pixels >> 8
    result = vips.create_image(pixels, image.info.get("icc_profile"))
    return result.embed(0, 0, *image.size) if header_only else result


def _has_unsupported_planes(page: Directory) -> bool:
    """libvips rejects separate planes in tiles, and scrambles those of gray with alpha."""
    return (
        get_value(page, Tag.PlanarConfig) == _SEPARATE_PLANES
        and get_value(page, Tag.SamplesPerPixel) > 1
        and (_is_tiled(page) or get_value(page, Tag.Photometric) in _SINGLE_SAMPLE_COLORS)
    )


def _load_planes(page: Directory, fail_on: str) -> VipsImage:
    """Load each plane as an image of its own."""
    plane_count, planes = get_value(page, Tag.SamplesPerPixel), []
    for index in range(plane_count):
        changes: dict[int, list[int]] = {
            Tag.SamplesPerPixel: [1],
            Tag.BitsPerSample: [get_value(page, Tag.BitsPerSample)],
            Tag.SampleFormat: get_values(page, Tag.SampleFormat)[:1],
            Tag.PlanarConfig: [1],
            Tag.ExtraSamples: [],
        }
        if index or get_value(page, Tag.Photometric) not in _SINGLE_SAMPLE_COLORS:
            changes[Tag.Photometric] = [Photometric.MinIsBlack]
        for tag in _get_segment_tags(page):
            values = get_values(page, tag)
            count = len(values) // plane_count
            changes[tag] = values[index * count : (index + 1) * count]
        planes.append(_load_copy(_change_tags(page, changes), fail_on))
    return pyvips.Image.bandjoin(planes[0], planes[1:])


def load_samples(path: Path, page: Directory, index: int, header_only: bool) -> VipsImage:
    """Palettes are expanded, and 0 is black. With `header_only`, the pixels are not valid."""
    photometric, compression = get_value(page, Tag.Photometric), get_value(page, Tag.Compression)
    if not header_only:
        _verify_segments(page)
    if _needs_pillow(page):
        return _load_with_pillow(page, index, header_only)

    changes: dict[int, list[int]] = {}
    if ASSOCIATED_ALPHA in (extra := get_values(page, Tag.ExtraSamples)):
        changes[Tag.ExtraSamples] = [_UNASSOCIATED_ALPHA] * len(extra)
    if photometric == Photometric.CIELab or has_ycbcr_samples(page):
        changes[Tag.Photometric] = [Photometric.RGB]
    elif photometric == Photometric.Mask:
        changes[Tag.Photometric] = [Photometric.MinIsBlack]
    decompress, has_planes = _DECOMPRESSORS.get(compression), _has_unsupported_planes(page)
    # libvips finds a page by walking all IFDs, so only the first is read in place.
    if not (changes or decompress or has_planes or index or _is_tiled(page)):
        return vips.load_image("tiff", path, unlimited=True)

    # A corrupt tile is only a warning. So is an unusual tag, but the copy has none of those.
    is_sparse = (0, 0) in list_segments(page)
    fail_on = "warning" if _is_tiled(page) and not (header_only or is_sparse) else "error"
    if header_only:
        placeholders = (bytes(1) for _ in list_segments(page))
        page = _replace_segments(
            page, placeholders, _DEFLATE[0] if decompress else compression or 1
        )
    elif decompress:
        page = _convert_to_deflate(page, map(decompress, _iter_segment_data(page)))
    page = _change_tags(page, changes)
    return _load_planes(page, fail_on) if has_planes else _load_copy(page, fail_on)
