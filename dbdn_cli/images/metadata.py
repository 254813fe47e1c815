"""Image metadata, and its correction for a new size, crop or orientation."""

from contextlib import suppress
from dataclasses import dataclass, field, replace

from dbdn_cli.images import exif, geotiff, photoshop
from dbdn_cli.images.geometry import Resolution, Transform
from dbdn_cli.images.xmp import remove_properties, transform_xmp


@dataclass(frozen=True)
class Metadata:
    icc: bytes | None = None
    exif: bytes | None = None
    xmp: bytes | None = None
    resolution: Resolution | None = None
    # PNG chunks that affect rendering (gamma, primaries), and text chunks.
    png_display: tuple[tuple[bytes, bytes], ...] = ()
    png_text: tuple[tuple[bytes, bytes], ...] = ()
    comments: tuple[bytes, ...] = ()
    photoshop_resources: tuple[photoshop.Resource, ...] = ()  # including IPTC
    georeferencing: geotiff.Tags = field(default_factory=dict)
    # One message for each piece of metadata that was dropped.
    warnings: tuple[str, ...] = ()

    @property
    def dpi(self) -> tuple[float, float] | None:
        resolution = self.resolution
        return (resolution.x, resolution.y) if resolution and resolution.is_dpi else None

    def strip(self) -> Metadata:
        """Keep only the fields that affect rendering."""
        return Metadata(self.icc, resolution=self.resolution, png_display=self.png_display)

    def report_dropped(self, *names: str) -> Metadata:
        warnings = (f"its {name} was dropped." for name in names)
        return replace(self, warnings=(*self.warnings, *warnings))

    def report_color_conversion(self, color_space: str) -> Metadata:
        """The metadata after the decoder has converted the pixels from `color_space`."""
        xmp = self.xmp and remove_properties(self.xmp, "photoshop:(?:ColorMode|ICCProfile)")
        warning = f"its {color_space} colors were converted to sRGB."
        return replace(self, xmp=xmp, warnings=(*self.warnings, warning))

    def transform(self, transform: Transform) -> Metadata:
        """Correct whatever depends on the pixel geometry, or drop it with a warning."""
        resolution = self.resolution and transform.map_resolution(self.resolution)
        if transform.dpi:
            resolution = Resolution(transform.dpi, transform.dpi)
        resources, dropped = photoshop.transform_resources(self.photoshop_resources, transform)
        exif_data = xmp = None
        if tags := exif.parse_exif(self.exif):
            dropped += tags.transform(transform, resolution)
            exif_data = bytes(tags.data)
        elif self.exif:
            dropped.append("corrupt EXIF")
        if self.xmp:
            xmp, dropped_properties = transform_xmp(self.xmp, transform, resolution)
            dropped += dropped_properties
        georeferencing: geotiff.Tags = {}
        if self.georeferencing and not transform.is_reoriented:
            with suppress(ValueError):
                georeferencing = geotiff.scale_georeferencing(self.georeferencing, transform)
        if self.georeferencing and not georeferencing:
            dropped.append("georeferencing")
        return replace(
            self.report_dropped(*dropped),
            resolution=resolution,
            exif=exif_data,
            xmp=xmp,
            photoshop_resources=resources,
            georeferencing=georeferencing,
        )
