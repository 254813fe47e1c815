"""Opens an image file of any supported format, and applies its EXIF orientation."""

import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from dbdn_cli.images import buffering, formats, vips
from dbdn_cli.images.image_file import ImageFile
from dbdn_cli.images.orientation import apply_orientation
from dbdn_cli.images.pixels import Pixels, convert_to_8_bit, flatten_alpha
from dbdn_cli.utils.errors import DbdnError

_MAX_PIXELS_IN_MEMORY = 10**9
_STDIN_NAME = "stdin"  # the temporary copy of standard input


class UnreadableImageError(DbdnError):
    def __init__(self, name: object, cause: str) -> None:
        super().__init__(f"{name}: {cause}")
        self.cause = cause


@contextmanager
def _translate_errors(path: Path, image_format: formats.ImageFormat | None) -> Iterator[None]:
    try:
        yield
    except MemoryError, UnreadableImageError:
        raise
    except DbdnError as error:
        raise UnreadableImageError(path, str(error)) from error
    except Exception as error:  # decoders raise arbitrary exception types
        if isinstance(error, OSError) and error.filename:
            raise UnreadableImageError(path, f"{error.strerror}.") from error
        cause = f"corrupt or unsupported {image_format} file ({vips.format_decoder_error(error)})."
        raise UnreadableImageError(path, cause) from error


def open_image(path: Path) -> ImageFile:
    """Read the headers. Corrupt pixel data raises UnreadableImageError when it is read."""
    with _translate_errors(path, None):
        status = path.stat()
        if path.is_dir():
            raise DbdnError("is a directory. Use `dbdn batch`.")
        if not stat.S_ISREG(status.st_mode):
            raise DbdnError("is not a regular file.")
        if not status.st_size:
            raise DbdnError("the file is empty.")
        image_format = formats.detect_format(path)
        if image_format is None:
            raise DbdnError(formats.describe_unsupported_file(path))

    def iter_strips(strips: Iterable[Pixels]) -> Iterator[Pixels]:
        with _translate_errors(path, image_format):
            yield from strips
            current = path.stat()
            if (current.st_size, current.st_mtime_ns) != (status.st_size, status.st_mtime_ns):
                raise DbdnError("the file changed while it was read.")

    with _translate_errors(path, image_format):
        image: ImageFile = image_format.load_reader()(path)
        frames = [apply_orientation(frame) for frame in image.frames]
        if not all(frame.raster.width > 0 and frame.raster.height > 0 for frame in frames):
            raise ValueError("its width or height is 0")
        pairs = zip(image.frames, frames, strict=True)
        rotated = [new.raster for old, new in pairs if new.raster is not old.raster]
        rotation_bytes = max((raster.row_bytes * raster.height for raster in rotated), default=0)
        decoder_bytes = buffering.estimate_decoder_bytes(image)
        image = replace(image, buffered_bytes=decoder_bytes + rotation_bytes)
        buffering.check_input_memory(image)
        if image.is_concatenated and path.name == _STDIN_NAME:
            raise DbdnError(
                f"is a stream of concatenated {image_format} images. Save each as a file."
            )
    if image.is_concatenated:
        warning = "only the first of its concatenated images was used."
        image = replace(image, warnings=(*image.warnings, warning))
    if animation := image.animation:  # its durations may need decoding too
        get_durations = _translate_errors(path, image_format)(animation.get_durations)
        animation = replace(animation, get_durations=get_durations)
    return replace(image, frames=frames, animation=animation).wrap_strips(iter_strips)


def read_opaque_pixels(path: Path) -> Pixels:
    """The first frame as 8-bit gray or RGB, with any alpha flattened on white."""
    raster = open_image(path).frames[0].raster
    if raster.width * raster.height > _MAX_PIXELS_IN_MEMORY:
        raise UnreadableImageError(path, f"larger than {_MAX_PIXELS_IN_MEMORY // 10**6:,} MP.")
    return raster.map(flatten_alpha).map(convert_to_8_bit).collect()
