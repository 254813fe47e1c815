import threading
from contextlib import contextmanager

import pytest

from dbdn_cli.utils.progress import Reporter
from dbdn_cli.utils.workers import WorkerPool, map_with_progress


@pytest.mark.parametrize(
    ("thread_count", "max_concurrency", "expected_count"),
    [(1, None, 1), (2, None, 4), (2, 1, 1), (2, 3, 3)],
)
def test_worker_pool_map_bounds_items_in_flight(thread_count, max_concurrency, expected_count):
    consumed = []
    items = (consumed.append(item) or item for item in range(20))
    results = WorkerPool(thread_count).map(str, items, max_concurrency)
    assert not consumed
    assert next(results) == "0" and len(consumed) == expected_count
    assert list(results) == [str(item) for item in range(1, 20)]


class RecordingReporter(Reporter):
    @contextmanager
    def track_progress(self, label, total, unit):
        self.task, self.updates = (label, total, unit), []
        yield lambda done, detail: self.updates.append(done)


@pytest.mark.parametrize(
    ("byte_counts", "unit", "expected_updates"),
    [(None, "files", [1, 2, 3]), ([5, 0, 7], "bytes", [5, 5, 12])],
)
def test_map_with_progress_returns_results_in_order(byte_counts, unit, expected_updates):
    reporter = RecordingReporter()
    assert map_with_progress(str, [3, 1, 2], 2, reporter, "Label", byte_counts) == ["3", "1", "2"]
    assert reporter.task == ("Label", expected_updates[-1], unit)
    assert reporter.updates == expected_updates


def test_map_with_progress_on_interrupt_cancels_pending_items():
    interrupted, started = threading.Event(), []

    def interrupt(done, detail):
        raise KeyboardInterrupt

    class InterruptingReporter(Reporter):
        @contextmanager
        def track_progress(self, label, total, unit):
            try:
                yield interrupt
            finally:
                interrupted.set()

    def run_task(item):
        started.append(item)
        assert item == 0 or interrupted.wait(10)

    with pytest.raises(KeyboardInterrupt):
        map_with_progress(run_task, range(50), 1, InterruptingReporter(), "Label")
    assert started in ([0], [0, 1])
