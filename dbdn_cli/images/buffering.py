"""Estimates from the headers what the codecs buffer, and rejects what cannot fit in memory."""

from dbdn_cli.images import formats
from dbdn_cli.images.image_file import ImageFile
from dbdn_cli.utils.errors import DbdnError, Parameter
from dbdn_cli.utils.formatting import format_bytes
from dbdn_cli.utils.memory import get_available_memory

# Peak bytes per pixel of one 8-bit RGB frame. PNG, JPEG and TIFF stream.
_DECODER_BYTES = {formats.WEBP: 9, formats.AVIF: 19, formats.JPEG_2000: 16}
_DEFAULT_DECODER_BYTES = 7  # the library's image, and its copy as an array
_ENCODER_BYTES = {
    formats.WEBP: 11,
    formats.AVIF: 38,
    formats.GIF: 20,
    formats.BMP: 7,
    formats.TGA: 7,
}
_LOSSLESS_WEBP_BYTES = 35
_STREAMED_FORMATS = (formats.PNG, formats.JPEG, formats.TIFF)
_NEGLIGIBLE_BYTES = 50_000_000  # not worth the system calls of a check


def _count_frame_pixels(image: ImageFile) -> int:
    return max(frame.raster.width * frame.raster.height for frame in image.frames)


def estimate_decoder_bytes(image: ImageFile) -> int:
    if image.format in _STREAMED_FORMATS:
        return image.buffered_bytes
    return _DECODER_BYTES.get(image.format, _DEFAULT_DECODER_BYTES) * _count_frame_pixels(image)


def _describe_shortage(byte_count: int) -> str | None:
    if byte_count < _NEGLIGIBLE_BYTES or byte_count <= (available := get_available_memory()):
        return None
    return f"about {format_bytes(byte_count)} of memory, and {format_bytes(available)} is available"


def check_input_memory(image: ImageFile) -> None:
    if shortage := _describe_shortage(image.buffered_bytes):
        raster = image.frames[0].raster
        raise DbdnError(
            f"decoding its {raster.width}×{raster.height} pixels needs {shortage}. "
            "Save it upright, as TIFF or non-interlaced PNG, which are streamed."
        )


def check_output_memory(
    image: ImageFile, output_format: formats.ImageFormat, quality: int | None
) -> None:
    pixel_bytes = _ENCODER_BYTES.get(output_format, 0)
    if output_format == formats.WEBP and image.lossless and not quality:
        pixel_bytes = _LOSSLESS_WEBP_BYTES
    byte_count = pixel_bytes * _count_frame_pixels(image)
    if byte_count and (shortage := _describe_shortage(byte_count + image.buffered_bytes)):
        raster = image.frames[0].raster
        raise DbdnError(
            t"{output_format} output of {raster.width}×{raster.height} needs {shortage}. "
            t"Use {Parameter('format', 'png or tif')}, which are streamed."
        )
