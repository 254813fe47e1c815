"""Gives the codecs the seekable files that they need, for the Python API's paths and streams."""

import inspect
import io
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import IO, BinaryIO, cast

from dbdn_cli.images import formats
from dbdn_cli.images.formats import ImageFormat
from dbdn_cli.images.read import UnreadableImageError
from dbdn_cli.upscaling.arguments import check_type
from dbdn_cli.utils.errors import DbdnError, Parameter, UsageError, format_error
from dbdn_cli.utils.files import open_atomic_file

type PathOrFile = str | os.PathLike[str] | IO[bytes]


def _get_name(file: PathOrFile) -> str | None:
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    return os.fspath(name) if isinstance(name, str | os.PathLike) else None


def _check_file(name: str, file: PathOrFile, method: str, capability: str) -> None:
    expected = "a path or a binary file object, such as io.BytesIO"
    # NamedTemporaryFile, and the uploads of web frameworks, wrap a file object.
    stream = getattr(file, "file", file)
    if not hasattr(file, method) or isinstance(stream, io.TextIOBase):
        check_type(name, file, (str, os.PathLike), expected)
        if "\0" in (_get_name(file) or ""):
            raise UsageError(t"{Parameter(name)}: a path cannot contain a null character.")
    elif inspect.iscoroutinefunction(getattr(file, method)):
        raise UsageError(t"{Parameter(name)}: its {method} method is async. Pass {expected}.")
    elif isinstance(stream, io.IOBase) and (stream.closed or not getattr(stream, capability)()):
        raise UsageError(t"{Parameter(name)}: the file object is closed, or not {capability}.")


def check_files(source: PathOrFile, destination: PathOrFile) -> None:
    _check_file("source", source, "read", "readable")
    _check_file("destination", destination, "write", "writable")
    is_same = source is destination
    with suppress(OSError, ValueError):
        is_same |= os.path.samefile(_get_name(source) or "", _get_name(destination) or "")
    if is_same:
        raise UsageError(t"{Parameter('destination')} is the source, which is never replaced.")


def choose_output_format(destination: PathOrFile, extension: str | None) -> ImageFormat | None:
    """Return the format of `extension`, else that of the destination's name, else None."""
    requested_format = None
    if extension is not None:
        check_type("format", extension, str, 'a string such as "png"')
        requested_format = formats.get_format_by_extension(
            extension, Parameter("format", extension)
        )
    name = _get_name(destination) or ""
    parameter = Parameter("destination", name)
    try:
        named_format = formats.get_format_by_extension(Path(name).suffix, parameter)
    except UsageError:
        if not requested_format and isinstance(destination, str | os.PathLike):
            raise
        return requested_format
    if requested_format not in (None, named_format):
        raise UsageError(t"{Parameter('format', extension)} contradicts {parameter}.")
    return named_format


@contextmanager
def open_source(source: PathOrFile) -> Iterator[Path]:
    """Yield a path with the content of `source`. Errors name `source`, and no temporary file."""
    with ExitStack() as stack:
        if isinstance(source, str | os.PathLike):
            name, path = os.fspath(source), Path(source)
        else:
            directory = TemporaryDirectory(prefix="dbdn-", ignore_cleanup_errors=True)
            name, path = "source", Path(stack.enter_context(directory), "source")
            with path.open("wb") as file:
                shutil.copyfileobj(source, file)
        try:
            yield path
        except UnreadableImageError as error:
            raise DbdnError(f"{name}: {error.cause.replace(str(path), name)}") from error


@contextmanager
def open_destination(
    destination: PathOrFile, source: PathOrFile, overwrite: bool
) -> Iterator[BinaryIO]:
    """Yield a temporary file, which `destination` gets only if it is completed."""
    if not isinstance(destination, str | os.PathLike):
        with NamedTemporaryFile(prefix="dbdn-") as file:  # the TIFF writer spools beside it
            yield cast(BinaryIO, file)
            file.seek(0)
            shutil.copyfileobj(file, destination)
        return
    path = Path(destination)
    exists_error = DbdnError(t"{path} exists. Use {Parameter('overwrite', True)} to replace it.")
    if os.path.lexists(path) and not path.is_file():
        raise DbdnError(f"{path} exists, and is not a file.")
    if path.exists() and not overwrite:
        raise exists_error
    source_path = Path(source) if isinstance(source, str | os.PathLike) else None
    try:
        with open_atomic_file(path, overwrite, source_path) as file:
            yield file
    except OSError as error:
        if error.errno:
            raise DbdnError(format_error(error)) from error
        if isinstance(error, FileExistsError):  # created by another process in the meantime
            raise exists_error from error
        raise
