"""Reads TIFF. Each page has its own size, bit depth and tags."""

import io
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from tifftools import Tag
from tifftools.constants import Compression, Photometric

from dbdn_cli.images import formats, vips
from dbdn_cli.images.image_file import Frame, ImageFile
from dbdn_cli.images.library_metadata import get_vips_metadata
from dbdn_cli.images.pixels import Pixels, has_alpha
from dbdn_cli.images.tiff_directories import Directory, is_chain_complete, read_directories
from dbdn_cli.images.tiff_metadata import read_tiff_metadata
from dbdn_cli.images.tiff_sample_types import (
    format_sample_type,
    load_as_16_bit,
    needs_conversion,
)
from dbdn_cli.images.tiff_samples import (
    ASSOCIATED_ALPHA,
    get_value,
    get_values,
    has_ycbcr_samples,
    list_segments,
    load_samples,
)
from dbdn_cli.images.vips import VipsImage
from dbdn_cli.utils.errors import DbdnError

_PREVIEW, _MASK = 1, 4  # the bits of NewSubfileType
_EXTRA_CHANNELS_WARNING = "its extra channels, which are not alpha, were dropped."


class _StrictFile(io.BufferedReader):
    """tifftools would copy from a file that has shrunk in an infinite loop."""

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if size and not data:
            raise ValueError("it is truncated")
        return data


def _find_alpha_index(page: Directory) -> int | None:
    """The index among the extra samples. The others are selections or spot colors."""
    extra = get_values(page, Tag.ExtraSamples)
    return next((index for index, sample_type in enumerate(extra) if sample_type), None)


def _has_dropped_channels(page: Directory) -> bool:
    return len(get_values(page, Tag.ExtraSamples)) > (_find_alpha_index(page) is not None)


def _get_rationals(page: Directory, tag: int) -> list[float]:
    values = get_values(page, tag)
    return [a / b for a, b in zip(values[::2], values[1::2], strict=True)]


def _convert_ycbcr_to_rgb(color: VipsImage, page: Directory, max_value: int) -> VipsImage:
    """TIFF 6.0, sections 20 and 21."""
    red, green, blue = _get_rationals(page, Tag.YCbCrCoefficients) or (0.299, 0.587, 0.114)
    middle = (max_value + 1) // 2
    references = _get_rationals(page, Tag.ReferenceBlackWhite)
    black, white = np.reshape(references or [0, max_value, *[middle, max_value] * 2], (3, 2)).T
    gain = np.array([max_value, middle - 1, middle - 1]) / (white - black)
    luma = np.array([red, green, blue])
    to_ycbcr = [luma, ([0, 0, 1] - luma) / (2 - 2 * blue), ([1, 0, 0] - luma) / (2 - 2 * red)]
    return ((color - black.tolist()) * gain.tolist()).recomb(np.linalg.inv(to_ycbcr).tolist())


def _interpret_samples(samples: VipsImage, page: Directory) -> VipsImage:
    """Convert to gray or RGB, followed by any alpha, which is not premultiplied."""
    photometric, sample_type = get_value(page, Tag.Photometric), samples.format
    max_value = 255 if sample_type == "uchar" else 65_535
    is_cmyk = photometric == Photometric.Separated
    extra, alpha_index = get_values(page, Tag.ExtraSamples), _find_alpha_index(page)
    color_count = samples.bands - len(extra)
    if color_count in ((5,) if is_cmyk else (2, 4)):  # alpha that the tags do not declare
        color_count, extra, alpha_index = color_count - 1, [0], 0
    if color_count not in ((4,) if is_cmyk else (1, 3)):
        raise DbdnError(f"has {color_count} color channels. Save it as gray, RGB or CMYK.")
    color = samples[:color_count] if extra else samples
    alpha = None if alpha_index is None else samples[color_count + alpha_index]

    if photometric == Photometric.CIELab and color_count == 3:
        color = color[0].bandjoin(
            color[1:].cast("char" if max_value == 255 else "short", shift=True)
        )
    elif has_ycbcr_samples(page):
        color = _convert_ycbcr_to_rgb(color, page, max_value)
    if alpha_index is not None and extra[alpha_index] == ASSOCIATED_ALPHA:
        if photometric == Photometric.MinIsWhite:  # premultiplied before libvips inverted it
            color = max_value - color.invert() * max_value / alpha
        else:
            color = color * max_value / alpha
    if photometric == Photometric.CIELab and color_count == 3:
        chroma_scale = 256 / (max_value + 1)
        color = vips.convert_lab_to_srgb(color * [100 / max_value, *[chroma_scale] * 2], max_value)
    elif color.format != sample_type:
        color = color.rint().cast(sample_type)
    if is_cmyk:
        color = vips.apply_profile(color.copy(interpretation="cmyk"))
    return color if alpha is None else color.bandjoin(alpha)


def _read_page(path: Path, pages: list[Directory], index: int) -> Frame:
    page = pages[index]

    def load_page(page_index: int, header_only: bool = False) -> VipsImage:
        with _StrictFile(io.FileIO(path)) as file:  # reopened, to limit open files
            source = pages[page_index] | {"path_or_fobj": file}
            load = partial(load_samples, path, source, page_index, header_only)
            if not needs_conversion(source):
                return _interpret_samples(load(), source)
            return _interpret_samples(load_as_16_bit(load, source, header_only), source)

    def add_mask(image: VipsImage) -> VipsImage:
        """A mask page, as GDAL writes it, marks the transparent pixels of the preceding page."""
        following = pages[index + 1 : index + 2]
        if has_alpha(image.bands) or not (following and _is_mask_of(following[0], page)):
            return image
        mask = load_page(index + 1)[0].copy_memory()
        return image if mask.min() == 255 else image.bandjoin(mask.cast(image.format, shift=True))

    def iter_strips() -> Iterator[Pixels]:
        yield from vips.create_raster(add_mask(load_page(index))).strips

    header = add_mask(load_page(index, header_only=True))
    metadata = read_tiff_metadata(page, get_vips_metadata(header).icc)
    return Frame(replace(vips.create_raster(header), strips=iter_strips()), metadata)


def _is_mask_of(mask: Directory, page: Directory) -> bool:
    return get_value(mask, Tag.NewSubfileType) & (_MASK | _PREVIEW) == _MASK and all(
        get_value(mask, tag) == get_value(page, tag) for tag in (Tag.ImageWidth, Tag.ImageLength)
    )


def read_tiff(path: Path) -> ImageFile:
    with path.open("rb") as file:
        pages = read_directories(file)
        subfile_types = [get_value(page, Tag.NewSubfileType) for page in pages]
        indices = [i for i, bits in enumerate(subfile_types) if not bits & (_PREVIEW | _MASK)]
        if not indices and int(Tag.SubIFD) in pages[0]["tags"]:
            raise DbdnError("is a camera raw file. Convert it to TIFF or JPEG first.")
        if not is_chain_complete(file, pages[-1]):
            raise ValueError("pages are missing")
        # A file ends with its last IFD, whose end is the current position, or with its pixels.
        is_concatenated = False
        for end in (file.tell(), max(map(sum, list_segments(pages[-1])), default=0) or file.tell()):
            file.seek(end)
            is_concatenated |= formats.TIFF.matches_signature(file.read(4))
        frames = [_read_page(path, pages, index) for index in indices or [0]]
    lossless = get_value(pages[0], Tag.Compression) not in (Compression.OldJPEG, Compression.JPEG)
    warnings = [_EXTRA_CHANNELS_WARNING] if any(map(_has_dropped_channels, pages)) else []
    for name in sorted({format_sample_type(page) for page in pages if needs_conversion(page)}):
        warnings.append(f"its {name} samples were converted to unsigned 16-bit precision.")
    return ImageFile(
        formats.TIFF, frames, lossless, warnings=tuple(warnings), is_concatenated=is_concatenated
    )
