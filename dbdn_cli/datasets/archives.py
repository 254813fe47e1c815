"""Extracts only the image files of a zip or tar archive."""

import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO, NamedTuple

from filelock import FileLock

from dbdn_cli.images.discovery import is_image_name
from dbdn_cli.utils.errors import DbdnError
from dbdn_cli.utils.formatting import format_bytes
from dbdn_cli.utils.progress import Reporter

# zipfile raises RuntimeError for an encrypted member or an unknown compression method.
_ARCHIVE_ERRORS = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    RuntimeError,
)


class _Member(NamedTuple):
    # PureWindowsPath parses both / and \ as separators, and recognizes drive letters.
    name: PureWindowsPath
    size: int
    open: Callable[[], IO[bytes] | None]


@contextmanager
def _open_regular_files(archive: Path) -> Iterator[list[_Member]]:
    if zipfile.is_zipfile(archive) and not tarfile.is_tarfile(archive):
        with zipfile.ZipFile(archive) as zip_file:
            yield [
                _Member(
                    PureWindowsPath(info.filename), info.file_size, partial(zip_file.open, info)
                )
                for info in zip_file.infolist()
                if not info.is_dir()
            ]
    else:
        with tarfile.open(archive) as tar:
            yield [
                _Member(PureWindowsPath(info.name), info.size, partial(tar.extractfile, info))
                for info in tar
                if info.isfile()
            ]


def _extract_images(archive: Path, directory: Path, reporter: Reporter) -> None:
    with _open_regular_files(archive) as members:
        for member in members:
            has_drive = any(PureWindowsPath(part).drive for part in member.name.parts)
            if member.name.anchor or has_drive or ".." in member.name.parts:
                raise DbdnError(f"{archive}: member {member.name.as_posix()} points outside it.")
        images = [member for member in members if is_image_name(member.name)]
        size = sum(member.size for member in images)
        if size > shutil.disk_usage(directory).free:
            raise DbdnError(f"{archive}: unpacking needs {format_bytes(size)} of free disk space.")
        with reporter.track_progress("Unpacking", len(images), "files") as update:
            for done_count, member in enumerate(images, 1):
                path = directory.joinpath(*member.name.parts)
                path.parent.mkdir(parents=True, exist_ok=True)
                source = member.open()
                assert source is not None
                with source, path.open("wb") as destination:
                    shutil.copyfileobj(source, destination)
                update(done_count, "")


def unpack_archive(
    get_archive: Callable[[], Path],
    directory: Path,
    reporter: Reporter,
    validate: Callable[[Path], None] = lambda directory: None,
) -> Path:
    """Create `directory` atomically from an archive, unless it exists."""
    with FileLock(f"{directory}.lock"):  # creates the parent directories
        if directory.exists():
            return directory
        archive = get_archive()
        staging = Path(f"{directory}.part")
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        try:
            _extract_images(archive, staging, reporter)
            validate(staging)
            return staging.rename(directory)
        except _ARCHIVE_ERRORS as error:
            raise DbdnError(f"{archive}: truncated, encrypted, or not zip or tar.") from error
        finally:
            shutil.rmtree(staging, ignore_errors=True)
