"""Converts signed, 32-bit and floating-point TIFF samples to unsigned 16-bit samples."""

from collections.abc import Callable

from tifftools import Tag
from tifftools.constants import Photometric

from dbdn_cli.images.tiff_directories import Directory
from dbdn_cli.images.tiff_samples import get_value, get_values
from dbdn_cli.images.vips import VipsImage
from dbdn_cli.utils.errors import DbdnError

_UNSIGNED, _SIGNED, _FLOAT = 1, 2, 3
_SAMPLE_FORMATS = {_UNSIGNED: "unsigned", _SIGNED: "signed", _FLOAT: "floating-point"}
_SUPPORTED_BITS = {_UNSIGNED: (32,), _SIGNED: (8, 16, 32), _FLOAT: (16, 32)}
_REMEDY = "Save it as gray or RGB with 8 or 16 bits, unsigned."


def _get_sample_type(page: Directory) -> tuple[int, int]:
    return get_value(page, Tag.BitsPerSample), get_value(page, Tag.SampleFormat, _UNSIGNED)


def needs_conversion(page: Directory) -> bool:
    bits, sample_format = _get_sample_type(page)
    return bits > 16 or sample_format in (_SIGNED, _FLOAT)


def format_sample_type(page: Directory) -> str:
    bits, sample_format = _get_sample_type(page)
    return f"{bits}-bit {_SAMPLE_FORMATS.get(sample_format, 'complex')}"


def load_as_16_bit(load: Callable[[], VipsImage], page: Directory, header_only: bool) -> VipsImage:
    """`load` returns a stream. It is called twice, so that the range check buffers no image."""
    (bits, sample_format), name = _get_sample_type(page), format_sample_type(page)
    photometric = get_value(page, Tag.Photometric)
    if bits not in _SUPPORTED_BITS.get(sample_format, ()):
        raise DbdnError(f"has {name} samples. {_REMEDY}")
    if photometric not in (Photometric.MinIsBlack, Photometric.RGB):
        raise DbdnError(f"has {name} samples that are not MinIsBlack or RGB. {_REMEDY}")
    # The integer that stands for opaque is unknown: 255, 65,535 or the maximum of the type.
    has_alpha = any(get_values(page, Tag.ExtraSamples))
    if sample_format != _FLOAT and (has_alpha or get_value(page, Tag.SamplesPerPixel) == 4):
        raise DbdnError(f"has {name} samples with alpha. {_REMEDY}")
    max_value = 1 if sample_format == _FLOAT else 65_535
    if not header_only:
        samples = load().cast("double")
        if not ((samples >= 0) & (samples <= max_value)).min():  # both are false for NaN
            raise DbdnError(f"has {name} samples that are not from 0 to {max_value:,}. {_REMEDY}")
    samples = (load() * (65_535 / max_value)).rint().cast("ushort")
    return samples.copy(interpretation="rgb16" if photometric == Photometric.RGB else "grey16")
