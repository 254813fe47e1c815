"""Gives each input a unique output path."""

import hashlib
import os
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from dbdn_cli.batch import file_formats
from dbdn_cli.batch.file_formats import ArchiveFormat, FileFormat
from dbdn_cli.batch.manifest import Record
from dbdn_cli.images.formats import ImageFormat
from dbdn_cli.utils.errors import Parameter, UsageError

_MAX_NAME_LENGTH = 255
_PRESERVED_ENDING_LENGTH = 40  # characters; enough for `_jpeg_2_w1920h1080_compare.png`


@dataclass(frozen=True)
class Job:
    input_path: Path
    output_path: Path
    output_format: FileFormat
    comparison_path: Path | None = None
    is_name_shortened: bool = False

    @property
    def is_container(self) -> bool:
        """Whether the input is a video or an archive."""
        return not isinstance(self.output_format, ImageFormat)


def _measure_name(name: str) -> int:
    # Windows and macOS limit the characters of a name, and other systems its bytes.
    if sys.platform in ("win32", "darwin"):
        return len(name.encode("utf-16-le", "surrogatepass")) // 2
    return len(os.fsencode(name))


def _shorten_name(path: Path) -> Path:
    """Replace the middle of a name that is too long with a hash, so that it stays unique."""
    if _measure_name(path.name) <= _MAX_NAME_LENGTH:
        return path
    digest = hashlib.sha256(os.fsencode(path.name)).hexdigest()[:8]
    beginning, ending = path.name, f"~{digest}~{path.name[-_PRESERVED_ENDING_LENGTH:]}"
    while _measure_name(beginning + ending) > _MAX_NAME_LENGTH:
        beginning = beginning[:-1]
    return path.with_name(beginning + ending)


def _normalize_path(path: Path) -> str:
    # Many file systems ignore letter case and Unicode normalization.
    return unicodedata.normalize("NFC", str(path)).casefold()


class _PathAllocator:
    """Allocates each path at most once."""

    def __init__(self) -> None:
        self._owners: dict[str, Job] = {}
        self._allocated: set[str] = set()
        self.shortened_jobs: set[Job] = set()

    def reserve(self, path: Path, job: Job) -> bool:
        """Keep `path` for `job`. Returns False if another job reserved it first."""
        return self._owners.setdefault(_normalize_path(path), job) is job

    def allocate(self, path: Path, job: Job) -> Path:
        """Return `path`, or the first numbered variant of it that `job` can have."""
        numbered_path, candidate, number = path, _shorten_name(path), 1
        while not self.reserve(candidate, job) or _normalize_path(candidate) in self._allocated:
            number += 1
            numbered_path = path.with_stem(f"{path.stem}_{number}")
            candidate = _shorten_name(numbered_path)
        if candidate != numbered_path:
            self.shortened_jobs.add(job)
        self._allocated.add(_normalize_path(candidate))
        return candidate


class OutputNamer:
    def __init__(self, size_label: str, extension: str | None, compare: bool) -> None:
        """`extension` selects the format of all images and pages, or of all videos."""
        self.size_label, self._extension, self._compare = size_label, extension, compare
        self._parameter = Parameter("format", extension)
        self._format = extension and file_formats.get_format_by_extension(
            extension, self._parameter
        )

    def get_output_format(self, input_path: Path) -> FileFormat:
        default_format = file_formats.get_default_output_format(input_path)
        requested = self._format and file_formats.apply_format(default_format, self._format)
        return requested or default_format

    def check_format_is_used(self, jobs: list[Job]) -> None:
        requested = self._format
        if requested and not any(
            file_formats.apply_format(j.output_format, requested) for j in jobs
        ):
            file_type = file_formats.describe_file_type(requested)
            raise UsageError(
                t"{self._parameter}: is the format of {file_type}, but no input is one."
            )

    def create_job_in_directory(self, input_path: Path, directory: Path, add_label: bool) -> Job:
        output_format, extension = self.get_output_format(input_path), input_path.suffix
        if extension.lower() not in output_format.extensions:
            is_requested = self._extension and output_format == self._format
            extension = str(
                self._extension if is_requested else output_format.extensions[0]
            ).lower()
        stem = f"{input_path.stem}_{self.size_label}" if add_label else input_path.stem
        return Job(input_path, directory / f"{stem}.{extension.lstrip('.')}", output_format)

    def create_job_for_file(self, input_path: Path, output_path: Path) -> Job:
        parameter, default_format = (
            Parameter("output", output_path),
            self.get_output_format(input_path),
        )
        output_format = file_formats.get_format_by_extension(output_path.suffix, parameter, True)
        if type(output_format) is not type(default_format) and input_path.is_file():
            file_type = file_formats.describe_file_type(default_format)
            raise UsageError(
                t"{parameter}: {input_path} is {file_type}, so its output needs an extension "
                t"such as {default_format.extensions[0]}."
            )
        if isinstance(default_format, ArchiveFormat):
            return Job(input_path, output_path, default_format)
        if self._format not in (None, output_format):
            raise UsageError(t"{self._parameter} contradicts {parameter}.")
        return Job(input_path, output_path, output_format)

    def assign_unique_paths(
        self,
        jobs: list[Job],
        get_records: Callable[[Job], list[Record]] = lambda job: [],
        is_source: Callable[[Job, list[Job]], bool] = lambda job, group: False,
    ) -> list[Job]:
        """Rename the outputs that collide, and add the comparison paths.

        `get_records` returns the records of a job's input. Those outputs keep their names. So
        does an output without a record, if `is_source` attributes it to `job` among `group`.
        """
        self.check_format_is_used(jobs)
        allocator, paths = _PathAllocator(), {}
        groups: dict[str, list[Job]] = defaultdict(list)
        for job in jobs:
            groups[_normalize_path(job.output_path)].append(job)
            for record in get_records(job):
                path = job.output_path.with_name(record.output.name)
                is_output = not record.is_comparison and path.suffix == job.output_path.suffix
                if allocator.reserve(path, job) and is_output:
                    paths[job] = path
        for group in groups.values():
            # Both a.jpg and a.png are renamed, since a file with the plain name that is attributed
            # to neither could be the output of either.
            extensions_differ = len({job.input_path.suffix.lower() for job in group}) > 1
            pending_jobs = [job for job in group if job not in paths]
            for job in pending_jobs:
                stem = f"{job.output_path.stem}_{job.input_path.suffix[1:]}"
                renamed_path = job.output_path.with_stem(stem)
                paths[job] = renamed_path if extensions_differ else job.output_path
                if (
                    len(group) > 1
                    and not (extensions_differ and os.path.lexists(renamed_path))
                    and is_source(job, group)
                    and allocator.reserve(job.output_path, job)
                ):
                    paths[job] = job.output_path
            if not extensions_differ:
                for job in pending_jobs:
                    allocator.reserve(job.output_path, job)
        renamed_jobs = []
        for job in jobs:
            path, comparison_path = allocator.allocate(paths[job], job), None
            if self._compare and not job.is_container:
                stem = path.stem.removesuffix(f"_{self.size_label}")
                name = f"{stem}_{self.size_label}_compare.png"
                comparison_path = allocator.allocate(path.with_name(name), job)
            is_shortened = job in allocator.shortened_jobs
            renamed_jobs.append(
                Job(job.input_path, path, job.output_format, comparison_path, is_shortened)
            )
        return renamed_jobs
