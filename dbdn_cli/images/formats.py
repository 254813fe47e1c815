"""The file formats: their signatures, capabilities and codecs."""

import re
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from dbdn_cli.utils.errors import Parameter, UsageError


@dataclass(frozen=True)
class ImageFormat:
    name: str
    extensions: tuple[str, ...]
    signature: bytes  # a regular expression for the start of a file
    max_dimension: int = 2**31 - 1
    max_pixel_count: int = 2**62
    max_bits: int = 8  # per channel
    # Whether the format supports each feature. `metadata` is an ICC profile, EXIF and XMP.
    alpha: bool = True
    multi_frame: bool = False
    metadata: bool = True

    def __str__(self) -> str:
        return self.name

    def matches_signature(self, data: bytes | memoryview) -> bool:
        return bool(re.match(self.signature, data, re.DOTALL))

    def load_reader(self) -> Any:
        return resolve_name(f"dbdn_cli.images.{_CODECS[self][0]}")

    def load_writer(self) -> Any:
        return resolve_name(f"dbdn_cli.images.{_CODECS[self][1]}")


PNG = ImageFormat("PNG", (".png", ".apng"), rb"\x89PNG\r\n\x1a\n", max_bits=16, multi_frame=True)
JPEG = ImageFormat(
    "JPEG", (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"), rb"\xff\xd8\xff", 65_500, alpha=False
)
WEBP = ImageFormat("WebP", (".webp",), rb"RIFF....WEBP", 16_383, multi_frame=True)
TIFF = ImageFormat("TIFF", (".tif", ".tiff"), rb"II[*+]\0|MM\0[*+]", max_bits=16, multi_frame=True)
AVIF = ImageFormat(
    "AVIF", (".avif",), rb"....ftyp(....)*?avi[fs]", 16_384, max_bits=12, multi_frame=True
)
GIF = ImageFormat(
    "GIF", (".gif",), rb"GIF8[79]a", 65_535, 5 * 10**8, multi_frame=True, metadata=False
)
# A DIB is a BMP without the file header. It starts with its header's size, and has one plane.
BMP = ImageFormat(
    "BMP",
    (".bmp", ".dib"),
    rb"BM.{12}[\x0c-\x7c]\0\0\0|(\x0c\0\0\0.{4}|[\x28\x34\x38\x40\x6c\x7c]\0\0\0.{8})\x01\0",
    max_pixel_count=10**9,
    metadata=False,
)
# TGA has no signature, only a few header fields with few valid values.
TGA = ImageFormat(
    "TGA",
    (".tga",),
    rb".[\0\1][\1-\3\x09-\x0b].{13}[\1\x08\x0f\x10\x18\x20]",
    65_535,
    metadata=False,
)
HEIC = ImageFormat("HEIC", (".heic", ".heif", ".hif"), rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)")
PNM = ImageFormat("PNM", (".pnm", ".pbm", ".pgm", ".ppm"), rb"P[1-6]\s")
JPEG_2000 = ImageFormat(
    "JPEG 2000", (".jp2", ".j2k", ".j2c", ".jpf", ".jpx"), rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51"
)
QOI = ImageFormat("QOI", (".qoi",), rb"qoif")
DDS = ImageFormat("DDS", (".dds",), rb"DDS \x7c")
ICO = ImageFormat("ICO", (".ico",), rb"\0\0\x01\0[^\0]\0")
PSD = ImageFormat("PSD", (".psd",), rb"8BPS\0\x01")

# Each format's reader and writer, in the order of detection. They are given by name, so that a run
# imports only the libraries of the formats that it uses.
_CODECS = {
    PNG: ("png_read:read_png", "png_write:write_png"),
    JPEG: ("jpeg:read_jpeg", "jpeg_write:write_jpeg"),
    WEBP: ("webp:read_webp", "webp:write_webp"),
    TIFF: ("tiff:read_tiff", "tiff_write:write_tiff"),
    AVIF: ("avif:read_avif", "avif_write:write_avif"),
    GIF: ("gif:read_gif", "gif_write:write_gif"),
    BMP: ("pillow_formats:read_bmp", "pillow_write:write_bmp"),
    HEIC: ("pillow_formats:read_heic", None),
    PNM: ("pillow_inputs:read_pnm", None),
    JPEG_2000: ("pillow_inputs:read_jpeg_2000", None),
    QOI: ("pillow_inputs:read_qoi", None),
    DDS: ("pillow_inputs:read_dds", None),
    ICO: ("pillow_inputs:read_ico", None),
    PSD: ("pillow_inputs:read_psd", None),
    TGA: ("pillow_formats:read_tga", "pillow_write:write_tga"),
}
WRITABLE = [image_format for image_format, (_, writer) in _CODECS.items() if writer]
LOSSY = (JPEG, WEBP, AVIF)
READ_EXTENSIONS = {extension for codec in _CODECS for extension in codec.extensions}
# The error for each signature of a file that contains images, but cannot be read.
_UNSUPPORTED_SIGNATURES = {
    b"%PDF-": "is a PDF. Extract its images with `pdfimages -all FILE.pdf page`, or render its "
    "pages with `pdftoppm -png FILE.pdf page`, and upscale those.",
    b"7z\xbc\xaf\x27\x1c": "is a 7z archive (CB7). Extract it with 7-Zip, and run `dbdn batch` on "
    "the directory, or zip that as a CBZ.",
    b"Rar!\x1a\x07": "is a RAR archive (CBR). Extract it with 7-Zip or `unar`, and run "
    "`dbdn batch` on the directory, or zip that as a CBZ.",
}


def _read_header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(48)


def describe_unsupported_file(path: Path) -> str:
    """The cause and remedy for a file in which `detect_format` finds no format."""
    header = _read_header(path)
    for signature, message in _UNSUPPORTED_SIGNATURES.items():
        if header.startswith(signature):
            return message
    *names, last_name = map(str, _CODECS)
    return f"not a {', '.join(names)} or {last_name} image."


def detect_format(path: Path) -> ImageFormat | None:
    """Detect the format from the file's content, ignoring its extension."""
    header = _read_header(path)
    return next((codec for codec in _CODECS if codec.matches_signature(header)), None)


def get_default_output_format(input_format: ImageFormat) -> ImageFormat:
    # PNG supports the alpha, bit depth and metadata of every read-only format.
    return input_format if input_format in WRITABLE else PNG


def get_format_by_extension(extension: str, parameter: Parameter) -> ImageFormat:
    for image_format in WRITABLE:
        if f".{extension.lower().lstrip('.')}" in image_format.extensions:
            return image_format
    choices = ", ".join(image_format.extensions[0][1:] for image_format in WRITABLE)
    raise UsageError(t"{parameter}: unsupported output format. Choose from {choices}.")
