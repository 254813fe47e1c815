"""Names the metadata that an output format cannot store."""

from collections.abc import Iterator

from dbdn_cli.images import photoshop
from dbdn_cli.images.formats import AVIF, BMP, JPEG, PNG, TIFF, WEBP, ImageFormat
from dbdn_cli.images.image_file import ImageFile
from dbdn_cli.images.metadata import Metadata
from dbdn_cli.images.png_metadata import get_keyword


def _iter_unsupported_names(
    metadata: Metadata, image: ImageFile, output_format: ImageFormat
) -> Iterator[str]:
    if not output_format.metadata:
        if metadata.exif:
            yield "EXIF"
        if metadata.xmp:
            yield "XMP"
    if output_format not in (PNG, JPEG):
        if metadata.comments:
            yield "comment"
        for _, data in metadata.png_text:
            yield f"PNG text {repr(get_keyword(data))[1:]}"
    if output_format not in (PNG, JPEG, TIFF):
        yield from map(photoshop.describe_resource, metadata.photoshop_resources)
    if metadata.georeferencing and output_format != TIFF:
        yield "georeferencing"
    if (resolution := metadata.resolution) and output_format not in (PNG, JPEG, TIFF, WEBP):
        if not resolution.is_dpi:
            yield "pixel aspect ratio" if resolution.x != resolution.y else "resolution"
        elif output_format not in (AVIF, BMP):
            yield "DPI resolution"
    if output_format == TIFF:
        from dbdn_cli.images import tiff_metadata

        yield from tiff_metadata.list_unsupported_exif_tags(metadata)
    elif output_format == AVIF and len(image.frames) == 1:  # Pillow encodes sequences
        from dbdn_cli.images import avif_write

        yield from avif_write.list_unsupported_exif_tags(metadata)


def iter_metadata_warnings(
    metadata: Metadata, image: ImageFile, output_format: ImageFormat
) -> Iterator[str]:
    if names := dict.fromkeys(_iter_unsupported_names(metadata, image, output_format)):
        yield f"metadata that is not supported in {output_format} was dropped: {', '.join(names)}."
    if output_format == JPEG:
        from dbdn_cli.images.jpeg_metadata import list_oversized_metadata

        for name in list_oversized_metadata(metadata):
            yield f"its {name} is too large for JPEG, so it was dropped."
    if metadata.photoshop_resources and output_format == PNG != image.format:
        names = dict.fromkeys(map(photoshop.describe_resource, metadata.photoshop_resources))
        yield f"few programs read this metadata from a PNG: {', '.join(names)}."
