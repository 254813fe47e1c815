"""Runs jobs concurrently, so that files are read and written while the network computes."""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, as_completed
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

from dbdn_cli.batch.conversion import plan_job
from dbdn_cli.batch.estimation import WorkloadEstimator
from dbdn_cli.batch.executors import open_executor
from dbdn_cli.batch.job_plan import JobContext, JobPlan, UnusableContainerError
from dbdn_cli.batch.manifest import Fingerprint
from dbdn_cli.batch.naming import Job
from dbdn_cli.batch.progress import BatchProgress
from dbdn_cli.batch.results import JobPreview, JobResult
from dbdn_cli.batch.tracking import OutdatedOutputError, OutputTracker, fingerprint_input
from dbdn_cli.images.discovery import mark_output_directory
from dbdn_cli.images.read import UnreadableImageError
from dbdn_cli.utils.errors import DbdnError, ModelError, Parameter, format_error
from dbdn_cli.utils.files import open_atomic_file, remove_stale_temporary_files
from dbdn_cli.utils.progress import ProgressCallback, Reporter


@dataclass(frozen=True)
class WriteOptions:
    overwrite: bool
    keep_mtime: bool
    compare: bool


def _get_file_id(path: Path) -> object:
    """Return a key that all links to a file share. Some network drives have no inode numbers."""
    with suppress(OSError):
        if (status := path.stat()).st_ino:
            return status.st_dev, status.st_ino
    return os.path.realpath(path)


@dataclass
class BatchRunner:
    """Runs one batch."""

    context: JobContext
    options: WriteOptions
    # No output may replace one of these.
    input_paths: list[Path]
    # Decides what happens to an existing output. Without it, that fails its job.
    tracker: OutputTracker | None
    format_parameter: Callable[[Parameter], str] = str
    # Plans the jobs and estimates their time, but writes nothing.
    dry_run: bool = False
    # These are a warning instead of a failure.
    ignored_error_types: tuple[type[UnusableContainerError], ...] = ()

    def __post_init__(self) -> None:
        self._input_ids = set(map(_get_file_id, self.input_paths))
        self._temporary_paths: set[str] = set()  # of the unfinished outputs

    def _needs_writing(self, job: Job, path: Path, warnings: list[str]) -> bool:
        """Return False if `path` is up to date. Raises if it is not, but must not be replaced."""
        if not os.path.lexists(path):
            return True
        if _get_file_id(path) in self._input_ids:
            raise DbdnError(t"its output {path} is an input. Choose another {Parameter('output')}.")
        if not path.is_file():
            raise DbdnError(f"its output {path} exists, and is not a file.")
        if self.options.overwrite:
            return True
        if not self.tracker:
            raise DbdnError(t"{path} exists. Use {Parameter('overwrite')} to replace it.")
        return self.tracker.needs_update(job, path, warnings)

    def _list_pending_paths(self, job: Job, warnings: list[str]) -> list[Path]:
        paths = filter(None, (job.output_path, job.comparison_path))
        return [path for path in paths if self._needs_writing(job, path, warnings)]

    @contextmanager
    def _open_output(
        self, job: Job, path: Path, input_fingerprint: Fingerprint | None
    ) -> Iterator[BinaryIO]:
        """Raises FileExistsError if another process writes `path` in the meantime."""
        if not self.tracker and not os.path.lexists(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
            mark_output_directory(path.parent)
        is_update = bool(self.tracker) and path.exists()
        with open_atomic_file(path, self.options.overwrite or is_update, job.input_path) as file:
            self._temporary_paths.add(file.name)
            yield file
            if not self._needs_writing(job, path, []):
                raise FileExistsError(path)
            if self.options.keep_mtime:
                file.flush()
                os.utime(file.name, ns=(time.time_ns(), job.input_path.stat().st_mtime_ns))
            if self.tracker and input_fingerprint:
                self.tracker.record_output(job, path, file, input_fingerprint)
        self._temporary_paths.discard(file.name)

    def _write_file(
        self, file: BinaryIO, job: Job, path: Path, plan: JobPlan, on_progress: ProgressCallback
    ) -> list[str]:
        if path == job.output_path:
            return plan.write(file, on_progress)
        from dbdn_cli.comparison.preview import write_comparison

        with self.context.budget.reserve(plan.workload.encoded_pixel_counts.total()):
            write_comparison(file, job.input_path, self.context.upscaler)
        return []

    def _convert_file(
        self, job: Job, progress: BatchProgress, index: int, result: JobResult
    ) -> None:
        # Planning reads an image's content, so the hash must precede it. A video may be rejected
        # long before it is hashed.
        plan = plan_job(job, self.context) if job.is_container else None
        fingerprint = fingerprint_input(job.input_path) if self.tracker else None
        plan = plan or plan_job(job, self.context)
        progress.start_job(index, plan.workload.compute_relative_cost(self.context.upscaler))
        on_progress = partial(progress.update_job, index)
        for path in self._list_pending_paths(job, result.warnings):
            try:
                with self._open_output(job, path, fingerprint) as file:
                    warnings = self._write_file(file, job, path, plan, on_progress)
            except FileExistsError as error:
                # With an errno, the existing file is in the way of a parent directory.
                if error.errno:
                    raise
                if self._needs_writing(job, path, []):
                    raise OutdatedOutputError(
                        f"another batch wrote its output {path} with other settings."
                    ) from error
            else:
                result.warnings += warnings
                result.status = "done"
        if job.is_name_shortened and result.status == "done":
            result.warnings.append("its output's name is too long, so a hash replaces its middle.")
        if self.options.compare and job.is_container and result.status == "done":
            result.warnings.append("only images get a comparison.")

    def _preview_job(self, job: Job, result: JobResult) -> None:
        plan = plan_job(job, self.context)
        result.preview = JobPreview(plan.workload, plan.unit, plan.is_copy)
        result.status = "planned"

    @contextmanager
    def _capture_error(self, result: JobResult) -> Iterator[None]:
        """Fail only the job of `result`, unless no job of the batch could succeed."""
        try:
            yield
        except ModelError, CancelledError:
            raise
        except self.ignored_error_types as error:
            result.status = "ignored"
            result.warnings.append(f"ignored: {format_error(error, self.format_parameter)}")
        except UnreadableImageError as error:
            result.status, result.error = "failed", error.cause
        except Exception as error:
            if os.environ.get("DBDN_DEBUG") == "1" and not isinstance(error, DbdnError):
                raise
            result.status, result.error = "failed", format_error(error, self.format_parameter)
            result.is_outdated = isinstance(error, OutdatedOutputError)

    def _run_job(self, job: Job, progress: BatchProgress, index: int) -> JobResult:
        start, result = time.monotonic(), JobResult(job.input_path, job.output_path, "skipped")
        with self._capture_error(result):
            if self.dry_run:
                self._preview_job(job, result)
            else:
                self._convert_file(job, progress, index, result)
        result.seconds = time.monotonic() - start
        progress.finish_job(index)
        return result

    def _check_job(self, job: Job) -> JobResult | None:
        """Return the result of a job that has nothing to write."""
        result = JobResult(job.input_path, job.output_path, "skipped")
        with self._capture_error(result):
            if not (self.tracker or self.dry_run) or self._list_pending_paths(job, result.warnings):
                return None
        return result

    def _run_images(
        self, jobs: list[Job], reporter: Reporter, on_result: Callable[[Job, JobResult], None]
    ) -> None:
        label = "Reading headers" if self.dry_run else "Upscaling"
        try:
            with (
                open_executor(self.context.io_thread_count, self.context.cancel_event) as executor,
                reporter.track_progress(label, 1, "fraction") as update,
            ):
                progress = BatchProgress(len(jobs), update)
                futures = {
                    executor.submit(self._run_job, job, progress, index): job
                    for index, job in enumerate(jobs)
                }
                for future in as_completed(futures):
                    on_result(futures[future], future.result())
        except KeyboardInterrupt:
            for path in self._temporary_paths.copy():  # their threads may still be encoding
                with suppress(OSError):
                    os.unlink(path)
            raise

    def _run_containers(
        self, jobs: list[Job], reporter: Reporter, on_result: Callable[[Job, JobResult], None]
    ) -> None:
        """One at a time, since the frames or pages of each occupy all threads."""
        for number, job in enumerate(jobs, 1):
            label = (f"{number}/{len(jobs)} " if len(jobs) > 1 else "") + job.input_path.name
            with reporter.track_progress(label, 1, "fraction") as update:
                result = self._run_job(job, BatchProgress(1, update), 0)
            on_result(job, result)

    def run(
        self, jobs: list[Job], reporter: Reporter, on_result: Callable[[JobResult], None]
    ) -> list[JobResult]:
        """Return the results in order. `on_result` gets each one as soon as it is known."""
        results: dict[Job, JobResult] = {}

        def add_result(job: Job, result: JobResult) -> None:
            results[job] = result
            on_result(result)

        with reporter.track_progress("Checking", len(jobs), "files") as update:
            for index, job in enumerate(jobs):
                update(index, "")
                if result := self._check_job(job):
                    add_result(job, result)
        if not self.dry_run:
            for directory in {job.output_path.parent for job in jobs}:
                remove_stale_temporary_files(directory)
        pending = [job for job in jobs if job not in results]
        self._run_images([job for job in pending if not job.is_container], reporter, add_result)
        self._run_containers([job for job in pending if job.is_container], reporter, add_result)
        if self.dry_run:
            with reporter.track_step("Timing a sample"):
                estimator = WorkloadEstimator(self.context)
                for result in results.values():
                    preview = result.preview
                    result.seconds = estimator.estimate_seconds(preview.workload) if preview else 0
        return [results[job] for job in jobs]
