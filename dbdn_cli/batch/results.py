"""The result of each job."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from dbdn_cli.batch.job_plan import Workload


@dataclass(frozen=True)
class JobPreview:
    """What a dry run keeps of a plan, which also references the input's content."""

    workload: Workload
    unit: Literal["frame", "page"]
    is_copy: bool

    @property
    def input_size(self) -> tuple[int, int]:
        """Of the first frame."""
        return next(iter(self.workload.resize_plans)).input_size

    @property
    def output_size(self) -> tuple[int, int]:
        return next(iter(self.workload.resize_plans)).output_size

    @property
    def frame_count(self) -> int:
        return self.workload.resize_plans.total()


@dataclass
class JobResult:
    input_path: Path
    output_path: Path | None
    # "planned" replaces "done" in a dry run. "ignored" is an unusable video or archive.
    status: Literal["done", "planned", "skipped", "ignored", "failed"]
    # The cause, without `input_path`. A message, as a traceback would keep pixels in memory.
    error: str | None = None
    seconds: float = 0  # an estimate in a dry run
    warnings: list[str] = field(default_factory=list)
    is_outdated: bool = False
    preview: JobPreview | None = None  # only in a dry run
