"""The formats of the three types of input: images, videos and archives."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from dbdn_cli.images import formats as image_formats
from dbdn_cli.images.formats import ImageFormat
from dbdn_cli.utils.errors import Parameter, UsageError
from dbdn_cli.video import formats as video_formats
from dbdn_cli.video.formats import VideoFormat


@dataclass(frozen=True)
class ArchiveFormat:
    extensions: tuple[str, ...]
    page_format: ImageFormat | None = None  # None keeps each page's format


type FileFormat = ImageFormat | VideoFormat | ArchiveFormat

ZIP = ArchiveFormat((".cbz", ".zip"))
CONTAINER_EXTENSIONS = {*ZIP.extensions, *video_formats.READ_EXTENSIONS}
READ_EXTENSIONS = image_formats.READ_EXTENSIONS | CONTAINER_EXTENSIONS


def _is_archive(path: Path) -> bool:
    # Many documents are ZIP files too. A pipe has no extension, and many CBR files are misnamed.
    if path.suffix.lower() in ("", ".cbr"):
        with path.open("rb") as file:
            return file.read(4) == b"PK\3\4"
    return path.suffix.lower() in ZIP.extensions


def get_default_output_format(input_path: Path) -> FileFormat:
    """An unreadable file fails when its job runs. Until then, its extension decides."""
    with suppress(OSError):
        if input_path.is_file():
            image_format = image_formats.detect_format(input_path)
            if image_format and image_format != image_formats.TGA:  # TGA has no signature
                return image_formats.get_default_output_format(image_format)
            if _is_archive(input_path):
                return ZIP
            if video_format := video_formats.detect_format(input_path):
                return video_formats.get_default_output_format(video_format)
            if image_format:
                return image_format
    with suppress(UsageError):
        return get_format_by_extension(input_path.suffix, Parameter("input"), allow_archive=True)
    is_video = input_path.suffix.lower() in video_formats.READ_EXTENSIONS
    return video_formats.MKV if is_video else image_formats.PNG


def get_format_by_extension(
    extension: str, parameter: Parameter, allow_archive: bool = False
) -> FileFormat:
    candidates: list[FileFormat] = [*image_formats.WRITABLE, *video_formats.WRITABLE]
    if allow_archive:
        candidates.append(ZIP)
    for candidate in candidates:
        if f".{extension.lower().lstrip('.')}" in candidate.extensions:
            return candidate
    choices = ", ".join(candidate.extensions[0][1:] for candidate in candidates)
    raise UsageError(t"{parameter}: unsupported output format. Choose from {choices}.")


def apply_format(default_format: FileFormat, requested: FileFormat) -> FileFormat | None:
    """Return the output format for `requested`, or None if it is for another type of file."""
    if type(default_format) is type(requested):
        return requested
    if isinstance(default_format, ArchiveFormat) and isinstance(requested, ImageFormat):
        return replace(default_format, page_format=requested)
    return None


def takes_quality(file_format: FileFormat) -> bool:
    """Pages that keep their format may be lossy."""
    if isinstance(file_format, ArchiveFormat):
        return not file_format.page_format or takes_quality(file_format.page_format)
    return isinstance(file_format, VideoFormat) or file_format in image_formats.LOSSY


def describe_file_type(file_format: FileFormat) -> str:
    names = {ImageFormat: "an image", VideoFormat: "a video", ArchiveFormat: "an archive"}
    return names[type(file_format)]
