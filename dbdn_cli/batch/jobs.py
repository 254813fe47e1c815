"""Turns the inputs of a command into jobs."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from string.templatelib import Template
from typing import Self

from dbdn_cli.batch import file_formats
from dbdn_cli.batch.attribution import find_source_input
from dbdn_cli.batch.job_plan import NoPagesError, UnusableContainerError
from dbdn_cli.batch.manifest import Manifest, Record
from dbdn_cli.batch.naming import Job, OutputNamer
from dbdn_cli.images import formats
from dbdn_cli.images.discovery import (
    IgnoredPaths,
    find_images,
    is_output_directory,
    mark_output_directory,
)
from dbdn_cli.images.read import open_image
from dbdn_cli.upscaling.sizing import OutputSize
from dbdn_cli.utils.errors import DbdnError, Parameter, UsageError


def plan_file_jobs(
    input_paths: list[Path],
    output: str | None,
    namer: OutputNamer,
    temporary_paths: Container[Path] = (),
) -> list[Job]:
    """`output` names a file or a directory.

    None puts each output beside its input, or for `temporary_paths` in the working directory.
    """
    input_paths, output_path = list(dict.fromkeys(input_paths)), Path(output or "")
    if output is None:
        directories = {p: Path() if p in temporary_paths else p.parent for p in input_paths}
        jobs = [namer.create_job_in_directory(p, directories[p], True) for p in input_paths]
    elif output_path.is_dir() or not output_path.suffix or output.endswith(("/", "\\")):
        jobs = [namer.create_job_in_directory(path, output_path, True) for path in input_paths]
    elif len(input_paths) == 1:
        jobs = [namer.create_job_for_file(input_paths[0], output_path)]
    else:
        raise UsageError(t"{Parameter('output', output)}: several inputs need a directory.")
    return namer.assign_unique_paths(jobs)


def _is_unmarked_subdirectory(output: Path, directory: Path) -> bool:
    is_inside = output.exists() and output.resolve().is_relative_to(directory.resolve())
    return is_inside and not is_output_directory(output)


def _explain_documents(paths: list[Path]) -> Template:
    """The reader's error says how to get the images out of a PDF or CBR file."""
    try:
        for path in paths:
            if path.suffix.lower() in (".pdf", ".cbr"):
                open_image(path)
    except DbdnError as error:
        return t"\n{error}"
    return t""


def check_input_directory(directory: Path) -> None:
    if not directory.is_dir():
        cause = "is a file. Use `dbdn upscale`" if directory.exists() else "no such directory"
        raise DbdnError(f"{directory}: {cause}.")


def find_batch_inputs(
    directory: Path,
    output: Path,
    recursive: bool,
    images_only: bool,
    on_error: Callable[[OSError], None],
) -> tuple[list[Path], IgnoredPaths]:
    """Check that `output` can mirror `directory`, and return the inputs and what was ignored."""
    parameter, ignored = Parameter("output", output), IgnoredPaths()
    extensions = formats.READ_EXTENSIONS if images_only else file_formats.READ_EXTENSIONS
    if output.exists() and not output.is_dir():
        raise DbdnError(t"{parameter}: is a file, not a directory.")
    if output.exists() and output.samefile(directory):
        raise UsageError(t"{parameter}: would replace the inputs. Choose another directory.")
    if recursive and _is_unmarked_subdirectory(output, directory) and any(find_images(output)):
        raise UsageError(t"{parameter}: contains some of the inputs. Choose another directory.")
    paths = list(
        find_images(directory, recursive, on_error, ignored=ignored, extensions=extensions)
    )
    # A symlink can lead to `output`, which has no marker if it also contains other files.
    if not directory.resolve().is_relative_to(resolved_output := output.resolve()):
        is_in_output = cache(lambda parent: parent.resolve().is_relative_to(resolved_output))
        paths = [path for path in paths if not is_in_output(path.parent)]
    for directories in (ignored.subdirectories, ignored.output_directories):
        directories[:] = [path for path in directories if path.resolve() != resolved_output]
    if not paths:
        hint = (
            t" Add {Parameter('recursive')} for subdirectories." if ignored.subdirectories else t""
        )
        hint += _explain_documents(ignored.files)
        raise DbdnError(t"{directory}: contains no images in a supported format." + hint)
    return paths, ignored


def get_ignored_error_types(jobs: list[Job]) -> tuple[type[UnusableContainerError], ...]:
    """Beside images, a video or an archive may be incidental, and so may a ZIP of documents."""
    if not all(job.is_container for job in jobs):
        return (UnusableContainerError,)
    return (NoPagesError,) if len(jobs) > 1 else ()


def create_output_directory(directory: Path, output: Path) -> None:
    """Create `output` for the images of `directory`. It is marked unless it has other uses."""
    output.mkdir(parents=True, exist_ok=True)
    is_subdirectory = _is_unmarked_subdirectory(output, directory)
    if not any(output.iterdir()) or (is_subdirectory and not any(find_images(output))):
        mark_output_directory(output)


def plan_directory_jobs(
    input_paths: list[Path],
    directory: Path,
    output: Path,
    namer: OutputNamer,
    get_manifest: Callable[[Path], Manifest],
    output_size: OutputSize,
) -> list[Job]:
    """Mirror `input_paths`, which are in `directory`, in `output`."""
    get_output_directory = cache(lambda parent: output / parent.relative_to(directory))
    jobs = [
        namer.create_job_in_directory(path, get_output_directory(path.parent), False)
        for path in input_paths
    ]
    get_groups = cache(lambda parent: get_manifest(parent).group_records_by_input())

    def get_records(job: Job) -> list[Record]:
        return get_groups(job.output_path.parent).get(job.input_path.name, [])

    def is_source(job: Job, group: list[Job]) -> bool:
        path, candidates = job.output_path, [other.input_path for other in group]
        if get_manifest(path.parent).get_records(path.name):
            return False
        return find_source_input(path, candidates, output_size) == job.input_path

    return namer.assign_unique_paths(jobs, get_records, is_source)


@dataclass(frozen=True)
class Shard:
    number: int  # from 1 to `count`
    count: int

    @classmethod
    def parse(cls, shard: str) -> Self:
        """Parse "I/N", with 1 <= I <= N."""
        match = re.fullmatch(r"(\d+)/(\d+)", shard)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            parameter = Parameter("shard", shard)
            raise UsageError(t"{parameter}: use I/N with I from 1 to N, such as 2/8.")
        return cls(int(match[1]), int(match[2]))

    def select_jobs(self, jobs: list[Job], directory: Path) -> list[Job]:
        """A job's shard is a hash of its input's path in `directory`, the same on every system."""
        if self.count == 1:
            return jobs
        return [job for job in jobs if self._contains(job.input_path.relative_to(directory))]

    def _contains(self, relative_path: Path) -> bool:
        key = os.fsencode(unicodedata.normalize("NFC", relative_path.as_posix()))
        return int.from_bytes(hashlib.sha256(key).digest()) % self.count == self.number - 1
