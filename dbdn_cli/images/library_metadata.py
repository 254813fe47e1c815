"""The metadata that libvips and Pillow extract while they decode, and what they ignore."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dbdn_cli.images.geometry import Resolution
from dbdn_cli.images.metadata import Metadata

_HEIC_IMAGES = {"aux": "auxiliary image, such as an HDR gain map,", "depth_images": "depth map"}
_HEIF_HEADER_BYTES = 65_536
_KNOWN_WEBP_CHUNKS = {*b"VP8 ,VP8L,VP8X,ALPH,ANIM,ANMF,ICCP,EXIF,XMP ".split(b",")}


def get_vips_metadata(image: Any) -> Metadata:
    names = ("icc-profile-data", "exif-data", "xmp-data")
    icc, exif, xmp = (image.get(name) if image.get_typeof(name) else None for name in names)
    return Metadata(icc, exif, xmp)


def get_pillow_metadata(info: Mapping[Any, Any]) -> Metadata:
    dpi, comment = info.get("dpi"), info.get("id_section")  # TGA's comment
    metadata = Metadata(
        info.get("icc_profile"),
        info.get("exif"),
        info.get("xmp"),
        Resolution(float(dpi[0]), float(dpi[1])) if dpi else None,
        comments=(comment,) if comment else (),
    )
    return metadata.report_dropped(*(name for key, name in _HEIC_IMAGES.items() if info.get(key)))


def list_tga_warnings(data: bytes) -> tuple[str, ...]:
    """TGA 2.0 has an extension area, which starts with its size, the author and comments."""
    offset = int.from_bytes(data[-26:-22], "little") if data.endswith(b"-XFILE.\0") else 0
    has_text = offset and data[offset + 2 : offset + 367].strip(b"\0 ")
    return ("its TGA author and comments were dropped.",) if has_text else ()


def list_webp_warnings(chunk_types: list[bytes]) -> tuple[str, ...]:
    unknown_types = sorted(set(chunk_types) - _KNOWN_WEBP_CHUNKS)
    return tuple(f"its WebP chunk {repr(name)[1:]} was dropped." for name in unknown_types)


def read_heif_header(path: Path) -> bytes:
    """The boxes of an AVIF or HEIC file that precede its pixel data."""
    with path.open("rb") as file:
        return file.read(_HEIF_HEADER_BYTES).partition(b"mdat")[0]


def list_heif_warnings(header: bytes) -> tuple[str, ...]:
    names = []
    if b"tmap" in header[8 : int.from_bytes(header[:4])]:  # among the brands
        names.append("HDR gain map")
    if any(x != y for x, y in re.findall(rb"\0\0\0\x10pasp(.{4})(.{4})", header, re.DOTALL)):
        names.append("pixel aspect ratio")
    return Metadata().report_dropped(*names).warnings
