"""Applies a frame's orientation to its pixels and its metadata."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dbdn_cli.images import exif, xmp
from dbdn_cli.images.geometry import FLIP_AXES, Resolution, Transform
from dbdn_cli.images.image_file import Frame
from dbdn_cli.images.metadata import Metadata
from dbdn_cli.images.pixels import Pixels

_PLACEHOLDER_DPI = (72, 96)


def _get_orientation(metadata: Metadata) -> int:
    """EXIF's orientation, or XMP's if EXIF has none."""
    tags = exif.parse_exif(metadata.exif)
    value = tags and tags.orientation
    if not value and metadata.xmp:
        value = xmp.get_number(metadata.xmp, "tiff:Orientation")
    return int(value) if value and value in FLIP_AXES else 1


def _select_resolution(metadata: Metadata) -> Resolution | None:
    """The header's resolution, unless EXIF's is more informative. Encoders default to 72 or 96."""
    tags = exif.parse_exif(metadata.exif)
    candidates = (metadata.resolution, tags.resolution if tags else None)
    return max(
        (resolution for resolution in candidates if resolution and resolution.is_valid),
        key=lambda item: (
            not (round(item.x) == round(item.y) and round(item.x) in _PLACEHOLDER_DPI),
            item.is_dpi,
        ),
        default=None,
    )


def reset_orientation(frame: Frame) -> Frame:
    """Orient only the metadata, since the frame's pixels are already oriented."""
    orientation, size = _get_orientation(frame.metadata), (frame.raster.width, frame.raster.height)
    metadata = replace(frame.metadata, resolution=_select_resolution(frame.metadata))
    transform = Transform(size[::-1] if orientation >= 5 else size, size, orientation=orientation)
    return Frame(frame.raster, metadata.transform(transform))


def orient_pixels(pixels: Pixels, orientation: int) -> Pixels:
    """Return an upright view of `pixels`, which have the EXIF `orientation`."""
    return np.flip(pixels.swapaxes(0, 1) if orientation >= 5 else pixels, FLIP_AXES[orientation])


def apply_orientation(frame: Frame) -> Frame:
    raster, orientation = frame.raster, _get_orientation(frame.metadata)

    def iter_strips() -> Iterator[Pixels]:
        yield orient_pixels(frame.raster.collect(), orientation)

    if orientation >= 5:
        raster = replace(raster, width=raster.height, height=raster.width)
    if orientation > 1:
        raster = replace(raster, strips=iter_strips())
    return reset_orientation(Frame(raster, frame.metadata))
