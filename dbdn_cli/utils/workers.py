"""Thread pools."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

from dbdn_cli.utils.memory import (
    get_available_memory,
    limit_address_space_use,
    translate_opencv_errors,
)
from dbdn_cli.utils.progress import Reporter

# A stack, a small tile and its strips. With less, the threads themselves exhaust a memory limit.
_BYTES_PER_THREAD = 100_000_000


class WorkerPool:
    """The threads that tiles and encoders share, so that `thread_count` bounds them all."""

    def __init__(self, thread_count: int) -> None:
        limit_address_space_use()
        self.thread_count = min(thread_count, max(get_available_memory() // _BYTES_PER_THREAD, 1))
        self._executors: dict[int, ThreadPoolExecutor] = {}

    @property
    def _executor(self) -> ThreadPoolExecutor:
        # A forked process inherits the executor, but not its threads.
        if (pid := os.getpid()) not in self._executors:
            self._executors.setdefault(pid, ThreadPoolExecutor(self.thread_count, "dbdn"))
        return self._executors[pid]

    def map[Item, Result](
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        max_concurrency: int | None = None,
    ) -> Iterator[Result]:
        """Yield the results in order, with at most `max_concurrency` items in flight.

        `function` must not use this pool: that can deadlock.
        """
        function = translate_opencv_errors()(function)
        if max_concurrency == 1 or self.thread_count == 1:
            yield from (self._executor.submit(function, item).result() for item in items)
        else:
            # Executor.map runs `buffersize` tasks in addition to the one that it waits for.
            buffersize = (max_concurrency or 2 * self.thread_count) - 1
            yield from self._executor.map(function, items, buffersize=buffersize)

    def call[Result](self, function: Callable[[], Result]) -> Result:
        return self._executor.submit(function).result()


def map_with_progress[Item, Result](
    function: Callable[[Item], Result],
    items: Sequence[Item],
    thread_count: int,
    reporter: Reporter,
    label: str,
    byte_counts: Sequence[int] | None = None,
) -> list[Result]:
    """Return the results in order. Progress counts files, or each item's `byte_counts` entry."""
    weights, results = byte_counts or [1] * len(items), []
    with (
        ThreadPoolExecutor(thread_count) as executor,
        reporter.track_progress(label, sum(weights), "bytes" if byte_counts else "files") as update,
    ):
        # An exception closes the iterator of Executor.map, which cancels the pending tasks.
        for result, done in zip(executor.map(function, items), accumulate(weights), strict=True):
            results.append(result)
            update(done, "")
    return results
