"""Decides whether an existing output is up to date, and records new outputs."""

import hashlib
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from dbdn_cli.batch.file_formats import ArchiveFormat
from dbdn_cli.batch.job_plan import UnusableContainerError
from dbdn_cli.batch.manifest import Fingerprint, Manifest, Record, Settings
from dbdn_cli.batch.naming import Job
from dbdn_cli.images.read import UnreadableImageError, open_image
from dbdn_cli.models.catalog import Model
from dbdn_cli.upscaling.sizing import OutputSize
from dbdn_cli.utils.cache import compute_sha256
from dbdn_cli.utils.errors import DbdnError, Parameter

# On FAT, two writes that are up to 2 s apart can get the same timestamp.
_TIMESTAMP_RESOLUTION_SECONDS = 2
_OVERWRITE, _UPDATE = Parameter("overwrite"), Parameter("update")


class OutdatedOutputError(DbdnError):
    """An output was made from another input, or with other settings."""


def get_model_id(model: Model) -> str:
    """A catalog name stands for any release of its weights; other models are their content."""
    if model.is_named:
        return model.name
    return "sha256:" + ",".join(map(model.get_sha256, model.scales))


def fingerprint_input(path: Path, previous: Fingerprint | None = None) -> Fingerprint:
    """Hash the file, unless its status shows that `previous` is still valid."""
    status = path.stat()
    # A replacement can have the same size and mtime, but not the same ctime and inode too.
    stat_key = status.st_mtime_ns, status.st_ctime_ns, status.st_ino
    if previous and (previous.size, previous.stat_key) == (status.st_size, stat_key):
        return replace(previous, name=path.name)
    if not path.is_file():
        raise UnreadableImageError(path, "is not a regular file.")
    is_recent = abs(time.time() - status.st_ctime) < _TIMESTAMP_RESOLUTION_SECONDS
    return Fingerprint(
        path.name, status.st_size, compute_sha256(path), None if is_recent else stat_key
    )


def _find_record(path: Path, records: list[Record]) -> Record | None:
    """Return the one of `records` that describes the content of `path`, with its current mtime."""
    status = path.stat()
    candidates = [record for record in reversed(records) if record.output.size == status.st_size]
    # Versions of an output share their mtime if it is the input's.
    matches = [record for record in candidates if record.output.stat_key == (status.st_mtime_ns,)]
    if len(matches) == 1:
        return matches[0]
    sha256 = compute_sha256(path) if any(record.output.sha256 for record in candidates) else None
    for record in candidates:
        if record.output.sha256 == sha256:
            return replace(record, output=replace(record.output, stat_key=(status.st_mtime_ns,)))
    return None


def _read_image_size(path: Path) -> tuple[int, int]:
    raster = open_image(path).frames[0].raster
    return raster.width, raster.height


def _read_output_size(path: Path) -> tuple[int, int]:
    try:
        return _read_image_size(path)
    except UnreadableImageError as error:
        message = t"its output {path} is not a readable image. Use {_OVERWRITE} to replace it."
        raise DbdnError(message) from error


@dataclass(frozen=True)
class OutputTracker:
    """Tracks the outputs of one batch. `path` is always a job's output or comparison."""

    get_manifest: Callable[[Path], Manifest]
    settings: Settings
    output_size: OutputSize
    # Whether an outdated output may be regenerated.
    update: bool

    def _get_settings(self, job: Job) -> Settings:
        """Any other output has its format in its name."""
        if isinstance(job.output_format, ArchiveFormat) and job.output_format.page_format:
            return self.settings | {"format": job.output_format.page_format.name}
        return self.settings

    def _create_record(
        self, job: Job, input_fingerprint: Fingerprint, output_fingerprint: Fingerprint
    ) -> Record:
        is_comparison = output_fingerprint.name != job.output_path.name
        return Record(input_fingerprint, output_fingerprint, self._get_settings(job), is_comparison)

    def _cache_record(self, path: Path, record: Record) -> None:
        """Save the next run from reading the files, unless the directory is read-only."""
        with suppress(OSError):
            self.get_manifest(path.parent).append_record(record)

    def _adopt_output(self, job: Job, path: Path) -> None:
        """Accept an output without a record if its size is right, and track it from now on."""
        if job.is_container:
            raise UnusableContainerError(
                t"its output {path} exists, but dbdn has no record of writing it. "
                t"Use {_OVERWRITE} to replace it."
            )
        if path == job.output_path:
            input_size, actual = _read_image_size(job.input_path), _read_output_size(path)
            if actual != (expected := self.output_size.plan_resize(*input_size).output_size):
                raise OutdatedOutputError(
                    t"its output {path} is out of date: it is {actual[0]}×{actual[1]}, not "
                    t"{expected[0]}×{expected[1]}. dbdn has no record of writing it, so only "
                    t"{_OVERWRITE} replaces it."
                )
        status = path.stat()
        output = Fingerprint(path.name, status.st_size, None, (status.st_mtime_ns,))
        self._cache_record(
            path, self._create_record(job, fingerprint_input(job.input_path), output)
        )

    def _check_replaceable(
        self, path: Path, record: Record, settings: Settings, is_input_changed: bool
    ) -> None:
        """Raise OutdatedOutputError, unless this batch may regenerate the outdated `path`."""
        if record.output.sha256 is None:
            remedy = t"dbdn has no record of writing it, so only {_OVERWRITE} replaces it."
        elif self._is_edited(path, record):
            remedy = t"It was edited since, so only {_OVERWRITE} replaces it."
        elif not self.update:
            remedy = t"Use {_UPDATE} to regenerate it."
        else:
            return
        changes = [t"the input"] if is_input_changed else []
        for name in sorted(record.settings | settings):
            if record.settings.get(name) != settings.get(name):
                changes.append(t"{Parameter(name)}")
        cause = changes.pop()
        if changes:
            cause = reduce(lambda first, second: first + t", " + second, changes) + t" and " + cause
        raise OutdatedOutputError(
            t"its output {path} is out of date: " + cause + t" changed. " + remedy
        )

    def _is_edited(self, path: Path, record: Record) -> bool:
        if not self.update:
            return _find_record(path, [record]) is None
        # Some editors preserve the mtime, and a concurrent batch may have replaced the file.
        sha256, manifest = compute_sha256(path), self.get_manifest(path.parent)
        manifest.read_new_records()
        return all(other.output.sha256 != sha256 for other in manifest.get_records(path.name))

    def needs_update(self, job: Job, path: Path, warnings: list[str]) -> bool:
        """Check the existing `path`. Raises if it is outdated, but must not be replaced."""
        manifest = self.get_manifest(path.parent)
        if not (matching_record := _find_record(path, manifest.get_records(path.name))):
            manifest.read_new_records()  # a concurrent batch may have written it
            matching_record = _find_record(path, manifest.get_records(path.name))
        if not (records := manifest.get_records(path.name)):
            self._adopt_output(job, path)
            return False
        record = matching_record or records[-1]
        input_fingerprint = fingerprint_input(job.input_path, record.input)
        is_input_changed = input_fingerprint.sha256 != record.input.sha256
        settings = self._get_settings(job)
        if is_input_changed or record.settings != settings:
            self._check_replaceable(path, record, settings, is_input_changed)
            return True
        if not matching_record:
            if not job.is_container:
                _read_output_size(path)
            warnings.append(f"its output {path} was edited, and is kept.")
        if (current_record := replace(record, input=input_fingerprint)) not in records:
            self._cache_record(path, current_record)
        return False

    def record_output(
        self, job: Job, path: Path, file: BinaryIO, input_fingerprint: Fingerprint
    ) -> None:
        """Record the temporary `file`, before it is published as `path`."""
        current_input = fingerprint_input(job.input_path, input_fingerprint)
        if current_input.sha256 != input_fingerprint.sha256:
            raise DbdnError("it changed while it was being read. Run the command again.")
        file.flush()
        file.seek(0)
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
        status = os.fstat(file.fileno())
        # Publishing the file changes its ctime, but not its mtime.
        output = Fingerprint(path.name, status.st_size, sha256, (status.st_mtime_ns,))
        self.get_manifest(path.parent).append_record(
            self._create_record(job, current_input, output)
        )
