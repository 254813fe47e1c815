"""Parses a width or height as people type it: 2000, 2000px, 1080p, 18 cm, 7,5CM or 7.5in."""

import re
from fractions import Fraction
from numbers import Integral
from typing import NamedTuple

from dbdn_cli.upscaling.arguments import check_number, check_type
from dbdn_cli.utils.errors import Parameter, UsageError

_MAX_PIXEL_COUNT = 2**31 - 1
_UNITS_PER_INCH = {
    "cm": Fraction("2.54"),
    "mm": Fraction("25.4"),
    **dict.fromkeys(("in", "inch", "inches", '"', "″", "”"), Fraction(1)),
}
_PIXELS = re.compile(r"(-?\d{1,20})\s*(?:px?|pixels?)?")
_PHYSICAL_LENGTH = re.compile(r"(\d{1,20}|\d{0,20}[.,]\d{1,20})\s*(\D+)")


class Length(NamedTuple):
    pixel_count: int
    is_physical: bool = False


def parse_length(name: str, value: int | str, dpi: float) -> Length:
    """Convert `value` to pixels, rounding half up. Errors name the parameter `name`."""
    check_type(name, value, (Integral, str), 'an integer or a string such as "18cm"')
    text, parameter = str(value).strip().lower(), Parameter(name, value)
    if match := _PIXELS.fullmatch(text):
        check_number(name, int(match[1]), 1, _MAX_PIXEL_COUNT, integer=True)
        return Length(int(match[1]))
    if match := re.fullmatch(r"([\d.,]+)\s*[x×]\s*([\d.,]+)\s*([a-z]*)", text):
        width, height = (
            Parameter("width", match[1] + match[3]),
            Parameter("height", match[2] + match[3]),
        )
        raise UsageError(t"{parameter}: give one length each, as {width} and {height}.")
    match = _PHYSICAL_LENGTH.fullmatch(text)
    if not match or match[2] not in _UNITS_PER_INCH:
        raise UsageError(
            t"{parameter}: give a whole number of pixels, such as 2000, "
            t"or a length in cm, mm or in, such as 18cm."
        )
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", match[1]):
        raise UsageError(
            t"{parameter}: the comma is ambiguous. "
            t"Write {match[1].replace(',', '')} or {match[1].replace(',', '.')}."
        )
    inches = Fraction(match[1].replace(",", ".")) / _UNITS_PER_INCH[match[2]]
    pixel_count = int(inches * Fraction(dpi) + Fraction(1, 2))
    if not 1 <= pixel_count <= _MAX_PIXEL_COUNT:
        raise UsageError(
            t"{parameter}: is {pixel_count:,} pixels at {dpi:g} DPI, "
            t"but must be from 1 to {_MAX_PIXEL_COUNT:,}."
        )
    return Length(pixel_count, is_physical=True)
