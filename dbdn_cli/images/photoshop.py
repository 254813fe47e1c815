"""Photoshop's image resources: IPTC captions, clipping paths and editor settings."""

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dbdn_cli.images.geometry import Transform

PREFIX = b"Photoshop 3.0\0"
IPTC = 1028
_SIGNATURE = b"8BIM"
_GUIDES, _SLICES = 1032, 1050
_PATHS = {1025, *range(2000, 2998)}
_KNOT_SELECTORS, _PATH_RECORD_BYTES, _FIXED_POINT_ONE = (1, 2, 4, 5), 26, 2**24
# Thumbnails; copies of the resolution, ICC profile, EXIF and XMP; the JPEG quality; and the state
# of channels and layers, which the output lacks.
_OBSOLETE = {1033, 1036, 1005, 1039, 1058, 1059, 1060, 1030}
_OBSOLETE |= {1006, 1007, 1022, 1024, 1026, 1045, 1053, 1067, 1069, 1072, 1077}
_PIXEL_POSITIONS = {
    _GUIDES: "guide layout",
    _SLICES: "slice layout",
    1038: "color sampler list",
    1073: "color sampler list",
    1074: "measurement scale",
    1080: "count data",
    3000: "live shape data",
}


class Resource(NamedTuple):
    identifier: int
    name: bytes
    data: bytes


def _pad_to_even(data: bytes) -> bytes:
    return data + bytes(len(data) % 2)


def iter_resources(block: bytes) -> Iterator[Resource]:
    """Yield the resources up to the first that is corrupt."""
    offset = 0
    while block.startswith(_SIGNATURE, offset) and offset + 12 <= len(block):
        identifier, name_length = struct.unpack_from(">HB", block, offset + 4)
        start = offset + 12 + name_length // 2 * 2
        length = int.from_bytes(block[start - 4 : start])
        if start + length > len(block):
            return
        name = block[offset + 7 : offset + 7 + name_length]
        yield Resource(identifier, name, block[start : start + length])
        offset = start + length + length % 2


def pack_resources(resources: Iterable[Resource]) -> bytes:
    return b"".join(
        _pad_to_even(struct.pack(">4sHB", _SIGNATURE, identifier, len(name)) + name)
        + _pad_to_even(len(data).to_bytes(4) + data)
        for identifier, name, data in resources
    )


def merge_iptc(resources: Iterable[Resource], iptc: bytes | None) -> tuple[Resource, ...]:
    """Add `iptc`, which TIFF and PNG store separately. It replaces the resources' own copy."""
    if not iptc:
        return tuple(resources)
    return Resource(IPTC, b"", iptc), *(item for item in resources if item.identifier != IPTC)


def _is_default(resource: Resource) -> bool:
    """Photoshop always stores an empty guide list, and one slice that covers the image."""
    data = resource.data
    if resource.identifier == _SLICES:
        count_offset = 24 + 2 * int.from_bytes(data[20:24])  # after the bounds and a UTF-16 name
        return data[:4] == b"\0\0\0\6" and data[count_offset : count_offset + 4] == b"\0\0\0\1"
    return resource.identifier == _GUIDES and data[12:] == bytes(4)


def _transform_path(path: bytes, transform: Transform) -> bytes:
    """A knot has three points, each with a relative y and x in 8.24 fixed point."""
    result = bytearray(path)
    for start in range(0, len(path) - _PATH_RECORD_BYTES + 1, _PATH_RECORD_BYTES):
        if int.from_bytes(path[start : start + 2]) in _KNOT_SELECTORS:
            for offset in range(start + 2, start + _PATH_RECORD_BYTES, 8):
                y, x = (
                    value / _FIXED_POINT_ONE for value in struct.unpack_from(">ii", path, offset)
                )
                x, y = (
                    round(v * _FIXED_POINT_ONE) % 2**32 for v in transform.map_relative_point(x, y)
                )
                struct.pack_into(">II", result, offset, y, x)
    return bytes(result)


def transform_resources(
    resources: Iterable[Resource], transform: Transform
) -> tuple[tuple[Resource, ...], list[str]]:
    """Return the resources of the output, and the names of what was dropped."""
    kept, dropped = [], []
    for resource in resources:
        if resource.identifier in _OBSOLETE or _is_default(resource):
            continue
        if resource.identifier in _PIXEL_POSITIONS:
            dropped.append(f"Photoshop {_PIXEL_POSITIONS[resource.identifier]}")
        elif resource.identifier in _PATHS and not transform.preserves_relative_points:
            kept.append(resource._replace(data=_transform_path(resource.data, transform)))
        else:
            kept.append(resource)
    return tuple(kept), dropped


def describe_resource(resource: Resource) -> str:
    if resource.identifier == IPTC:
        return "IPTC"
    return "clipping path" if resource.identifier in _PATHS else "Photoshop resources"
