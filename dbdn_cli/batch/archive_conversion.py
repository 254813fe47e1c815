"""Upscales the pages of an archive in parallel, and copies its other members."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event, Lock
from typing import BinaryIO
from zipfile import ZipFile, ZipInfo

from dbdn_cli.batch import archives
from dbdn_cli.batch.executors import open_executor
from dbdn_cli.batch.job_plan import JobContext, JobPlan, Workload
from dbdn_cli.images import formats
from dbdn_cli.images.formats import ImageFormat
from dbdn_cli.images.read import UnreadableImageError
from dbdn_cli.upscaling.file_conversion import Conversion, plan_conversion
from dbdn_cli.utils.errors import DbdnError, ModelError
from dbdn_cli.utils.progress import ProgressCallback

_UNCOMPRESSED_FORMATS = (formats.BMP, formats.TGA)
_UNSTRIPPED_WARNING = "copied with any metadata, such as a GPS location: only pages are stripped."


@dataclass(frozen=True)
class _Page:
    """An upscaled page, in a temporary file."""

    path: Path
    format: ImageFormat
    keeps_name: bool
    warnings: list[str]


@contextmanager
def _name_member_in_errors(member: ZipInfo) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except DbdnError as error:
        cause = error.cause if isinstance(error, UnreadableImageError) else error
        raise DbdnError(t"{archives.format_member_name(member)}: {cause}") from error


def _allocate_name(name: str, output_format: ImageFormat, used_names: set[str]) -> str:
    """Give `name` the extension of `output_format`. `used_names` are case-folded."""
    stem, _, old_extension = name.rpartition(".")
    extension = output_format.extensions[0]
    while f"{stem}{extension}".casefold() in used_names:
        stem += f"_{old_extension}"
    used_names.add(f"{stem}{extension}".casefold())
    return f"{stem}{extension}"


def _format_warning(warning: str, members: list[ZipInfo]) -> str:
    others = f" and {len(members) - 1:,} more" if len(members) > 1 else ""
    return f"{archives.format_member_name(members[0])}{others}: {warning}"


@dataclass(frozen=True)
class _PageConverter:
    """The codecs read files, so each page in flight is in a temporary file with a numeric name."""

    archive: ZipFile
    directory: Path
    page_format: ImageFormat | None
    context: JobContext

    @contextmanager
    def plan_page(self, member: ZipInfo) -> Iterator[Conversion]:
        context, path = self.context, self.directory / f"{id(member)}.input"
        if context.cancel_event.is_set():
            raise CancelledError
        with _name_member_in_errors(member):
            with path.open("wb") as file:
                archives.read_member(self.archive, member, file)
            yield plan_conversion(
                path, context.upscaler, self.page_format, context.options, context.cancel_event
            )
        _remove_file(path)

    def convert_page(self, on_pixels: Callable[[int], None], member: ZipInfo) -> _Page:
        path = self.directory / f"{id(member)}.output"
        with (
            self.plan_page(member) as conversion,
            self.context.budget.reserve(conversion.pixel_count),
            path.open("w+b") as file,
        ):
            page_warnings = conversion.write(file, on_pixels)
        output_format = conversion.output_format
        keeps_name = member.filename.lower().endswith(output_format.extensions) or (
            not self.page_format and output_format == conversion.image.format
        )
        return _Page(path, output_format, keeps_name, page_warnings)


def _remove_file(path: Path) -> None:
    # On Windows, a decoder may still have it open. It is then removed with its directory.
    with suppress(PermissionError):
        path.unlink()


@contextmanager
def _open_converter(
    path: Path, page_format: ImageFormat | None, context: JobContext
) -> Iterator[_PageConverter]:
    with (
        archives.open_archive(path) as archive,
        TemporaryDirectory(prefix="dbdn-", ignore_cleanup_errors=True) as directory,
    ):
        yield _PageConverter(archive, Path(directory), page_format, context)


def _write_members(
    converter: _PageConverter, pages: Iterator[_Page], file: BinaryIO, on_page: Callable[[], None]
) -> list[str]:
    """`pages` are the results for the pages of the archive, in order. Returns the warnings."""
    source, strip_metadata = converter.archive, converter.context.options.strip_metadata
    used_names = {name.casefold() for name in source.namelist()}
    members_by_warning = defaultdict(list)
    with ZipFile(file, "w") as output:
        output.comment = source.comment
        for member in source.infolist():
            if not archives.is_page(member):
                with _name_member_in_errors(member):
                    archives.copy_member(source, member, output)
                if strip_metadata and member.file_size:
                    members_by_warning[_UNSTRIPPED_WARNING].append(member)
                continue
            page, name = next(pages), member.filename
            if not page.keeps_name:
                name = _allocate_name(name, page.format, used_names)
            archives.write_member(
                output, member, name, page.path, page.format in _UNCOMPRESSED_FORMATS
            )
            page.path.unlink()
            for warning in page.warnings:
                members_by_warning[warning].append(member)
            on_page()
    return [_format_warning(*item) for item in members_by_warning.items()]


class _PageProgress:
    def __init__(self, pixel_count: int, page_count: int, update: ProgressCallback) -> None:
        self._pixel_count, self._page_count, self._update = pixel_count, page_count, update
        self._done_pixel_count = self._done_page_count = 0
        self._lock = Lock()

    def add_work(self, pixel_count: int = 0, page_count: int = 0) -> None:
        with self._lock:
            self._done_pixel_count += pixel_count
            self._done_page_count += page_count
            detail = f"{self._done_page_count:,}/{self._page_count:,} pages"
            self._update(self._done_pixel_count / self._pixel_count, detail)


def plan_archive(path: Path, page_format: ImageFormat | None, context: JobContext) -> JobPlan:
    """Read the header of every page, so that most bad pages fail before any upscaling."""
    workload, pixel_count, page_count = Workload(), 0, 0
    with _open_converter(path, page_format, context) as converter:
        for member in filter(archives.is_page, converter.archive.infolist()):
            with converter.plan_page(member) as conversion:
                workload.add_conversion(conversion)
                pixel_count += conversion.pixel_count
                page_count += 1

    def write_archive(file: BinaryIO, on_progress: ProgressCallback) -> list[str]:
        progress = _PageProgress(pixel_count, page_count, on_progress)
        thread_count = context.io_thread_count
        # A failed page cancels the others, but not the rest of the batch.
        page_context = replace(context, cancel_event=Event())
        with (
            _open_converter(path, page_format, page_context) as converter,
            open_executor(thread_count, page_context.cancel_event) as executor,
        ):
            pages = executor.map(
                partial(converter.convert_page, progress.add_work),
                filter(archives.is_page, converter.archive.infolist()),
                buffersize=thread_count,
            )
            return _write_members(converter, pages, file, partial(progress.add_work, page_count=1))

    return JobPlan(workload, write_archive, "page")
