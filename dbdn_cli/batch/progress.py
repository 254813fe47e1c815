"""Sums the progress of concurrent jobs."""

from threading import Lock

from dbdn_cli.utils.progress import ProgressCallback


class BatchProgress:
    """Reports a fraction, weighted by cost. A job that has not started has the mean cost."""

    def __init__(self, job_count: int, update: ProgressCallback) -> None:
        self._job_count, self._update, self._lock = job_count, update, Lock()
        self._started_count = self._finished_count = 0
        self._started_cost = self._done_cost = 0.0
        # The cost and the finished fraction of each running job.
        self._running: dict[int, tuple[float, float]] = {}

    def _report_progress(self, detail: str) -> None:
        if self._job_count > 1:
            detail = f"{self._finished_count:,}/{self._job_count:,} files"
        fraction = self._finished_count / self._job_count
        if self._started_cost:
            waiting_count = self._job_count - self._finished_count - len(self._running)
            fraction = self._done_cost / (
                self._started_cost * (1 + waiting_count / self._started_count)
            )
        self._update(min(fraction, 1), detail)

    def _advance_job(self, index: int, fraction: float) -> None:
        cost, previous_fraction = self._running[index]
        self._running[index] = cost, fraction
        self._done_cost += cost * (fraction - previous_fraction)

    def start_job(self, index: int, cost: float) -> None:
        with self._lock:
            self._running[index] = cost, 0
            self._started_count += 1
            self._started_cost += cost
            self._report_progress("")

    def update_job(self, index: int, fraction: float, detail: str) -> None:
        """`detail` is shown only if this is the only job."""
        with self._lock:
            self._advance_job(index, fraction)
            self._report_progress(detail)

    def finish_job(self, index: int) -> None:
        """A job that fails early finishes without a start."""
        with self._lock:
            if index in self._running:
                self._advance_job(index, 1)
                del self._running[index]
            self._finished_count += 1
            self._report_progress("")
