"""Edits XMP properties in place, so that the rest of the packet stays byte for byte the same."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from dbdn_cli.images.geometry import Resolution, Transform, convert_to_rational

# Property names are regular expressions, separated by spaces. Each starts with a literal, which
# `re` finds many times faster than an alternation. The tables' keys are the names in warnings.
# Pointers to data that phones append to a file.
_APPENDED_DATA = {
    "HDR gain map": r"hdrgm:\w+ HDRGainMap:\w+",
    "motion photo video": r"GCamera:(?:MotionPhoto|MicroVideo)\w* "
    r"Camera:(?:MotionPhoto|MicroVideo)\w*",
    "extended XMP, such as a phone's depth map,": "xmpNote:HasExtendedXMP",
    "XMP list of appended files": "GContainer:Directory Container:Directory",
}
_PIXEL_POSITIONS = {"XMP subject area": "exif:Subject(?:Area|Location)"}
_REGIONS = "Iptc4xmpExt:ImageRegion mwg-rs:Regions acdsee-rs:Regions"
_REGION_DIMENSIONS = "mwg-rs:AppliedToDimensions acdsee-rs:AppliedToDimensions"
_REGION_UNITS = ("stArea:unit", "Iptc4xmpExt:rbUnit")
_RELATIVE_POSITIONS = {
    "XMP list of regions": "MP:RegionInfo Iptc4xmpExt:ImageRegion acdsee-rs:Regions",
    "XMP panorama geometry": r"GPano:\w+",
    "XMP depth map": r"GDepth:\w+",
    "Camera Raw cropping and masking": r"crs:(?:HasCrop|Crop\w+|\w+Corrections|Retouch\w+)",
}


def _compile_value_pattern(name: str, value: str = r"-?[\d.][\d./eE+-]*") -> re.Pattern[bytes]:
    """Matches a property whose `value` is a number by default, as an attribute or an element."""
    return re.compile(rf"""({name}(?:\s*=\s*["']|>\s*))({value})""".encode())


def _replace_properties(
    xmp: bytes, names: str, replacement: bytes | Callable[[re.Match[bytes]], bytes]
) -> bytes:
    """Replace each complete property: an attribute, or an element with its children."""
    names = "|".join(name for name in names.split() if re.search(name.encode(), xmp))
    if not names:
        return xmp
    attribute = rf"""\s(?:{names})\s*=\s*(?:"[^"]*"|'[^']*')"""
    element = rf"<({names})(?:\s[^<>]*?)?(?:/>|>.*?(?:</\1\s*>|\Z))"
    return re.sub(f"{attribute}|{element}".encode(), replacement, xmp, flags=re.DOTALL)


def _parse_number(text: bytes) -> float:
    numerator, _, denominator = text.partition(b"/")
    return float(numerator) / float(denominator or 1)


def get_number(xmp: bytes, name: str) -> float | None:
    with suppress(ValueError, ArithmeticError):
        match = _compile_value_pattern(name).search(xmp)
        return _parse_number(match[2]) if match else None
    return None


def _map_numbers(xmp: bytes, name: str, function: Callable[[float], object]) -> bytes:
    def replace_value(match: re.Match[bytes]) -> bytes:
        try:
            return match[1] + str(function(_parse_number(match[2]))).encode()
        except ValueError, ArithmeticError:
            return match[0]

    return _compile_value_pattern(name).sub(replace_value, xmp)


def _set_numbers(xmp: bytes, values: dict[str, object]) -> bytes:
    """Overwrite the properties that exist."""
    for names, value in values.items():
        for name in names.split():
            xmp = _compile_value_pattern(name).sub(rf"\g<1>{value}".encode(), xmp)
    return xmp


def remove_properties(xmp: bytes, names: str) -> bytes:
    return _replace_properties(xmp, names, b"")


def _format_rational(value: float) -> str:
    return "{}/{}".format(*convert_to_rational(value))


def _transform_resolution(xmp: bytes, prefix: str, transform: Transform) -> bytes:
    names = (f"{prefix}XResolution", f"{prefix}YResolution")
    x, y = (get_number(xmp, name) for name in names)
    if not (x and y and Resolution(x, y).is_valid):
        return xmp
    densities = map(_format_rational, transform.map_resolution(Resolution(x, y))[:2])
    return _set_numbers(xmp, dict(zip(names, densities, strict=True)))


def _transform_area(transform: Transform, match: re.Match[bytes]) -> bytes:
    """Map a Metadata Working Group area, which has a relative center and size."""
    x, y, width, height = (get_number(match[0], f"stArea:{name}") or 0 for name in "xywh")
    if transform.box and b"stArea:d" in match[0]:
        raise ValueError("a diameter is relative to the input's shorter side")
    pairs = zip("xywh", transform.map_relative_area(x, y, width, height), strict=True)
    return _set_numbers(match[0], {f"stArea:{name}": round(value, 6) for name, value in pairs})


def _transform_regions(xmp: bytes, transform: Transform) -> bytes:
    width, height = transform.output_size
    size: dict[str, object] = {"Dim:w": width, "Dim:h": height}
    xmp = _replace_properties(xmp, _REGION_DIMENSIONS, lambda match: _set_numbers(match[0], size))
    if transform.preserves_relative_points:
        return xmp
    return _replace_properties(xmp, "mwg-rs:Area", partial(_transform_area, transform))


def transform_xmp(
    xmp: bytes, transform: Transform, resolution: Resolution | None
) -> tuple[bytes, list[str]]:
    """Return the XMP of the output, which has `resolution`, and the names of what was dropped."""
    stale = _APPENDED_DATA | _PIXEL_POSITIONS
    if not transform.preserves_relative_points:
        stale |= _RELATIVE_POSITIONS
    if any(_compile_value_pattern(name, "pixel").search(xmp) for name in _REGION_UNITS):
        stale["XMP list of regions in pixels"] = _REGIONS
    dropped = []
    for description, names in stale.items():
        previous_length, xmp = len(xmp), remove_properties(xmp, names)
        if len(xmp) < previous_length:
            dropped.append(description)
    xmp = remove_properties(xmp, "xmp:Thumbnails xap:Thumbnails")
    try:
        xmp = _transform_regions(xmp, transform)
    except ValueError:
        xmp = remove_properties(xmp, _REGIONS)
        dropped.append("XMP list of regions, which the crop cuts,")
    xmp = _transform_resolution(xmp, "tiff:", transform)
    xmp = _transform_resolution(xmp, "exif:FocalPlane", transform)
    xmp = _map_numbers(xmp, r"GPano:\w+Pixels", lambda value: round(value * transform.scale_factor))
    values: dict[str, object] = {
        "tiff:ImageWidth exif:PixelXDimension": transform.output_size[0],
        "tiff:ImageLength exif:PixelYDimension": transform.output_size[1],
    }
    if transform.orientation:
        values["tiff:Orientation"] = 1
    if resolution:
        values["tiff:ResolutionUnit"] = 2 if resolution.is_dpi else 1
        values["tiff:XResolution"], values["tiff:YResolution"] = map(
            _format_rational, resolution[:2]
        )
    return _set_numbers(xmp, values), dropped
