"""Shows progress as bars on a terminal, and as periodic plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event, Lock, Thread
from typing import TYPE_CHECKING

from dbdn_cli.utils.formatting import escape_unprintable, format_bytes, format_duration
from dbdn_cli.utils.progress import ProgressCallback, ProgressUnit

if TYPE_CHECKING:
    from rich.progress import Progress

# Seconds. A task that is shorter than its delay shows nothing.
_BAR_DELAY, _BAR_INTERVAL = 0.4, 0.25
_FIRST_LINE_DELAY, _LINE_INTERVAL = 2, 10


class _Task:
    def __init__(self, label: str, total: float | None, unit: ProgressUnit) -> None:
        self.label, self.total, self._unit = escape_unprintable(label), total, unit
        self.done, self._detail = 0.0, ""
        self._start_time = self._update_time = time.monotonic()
        self._first_update: tuple[float, float] | None = None

    def update(self, done: float, detail: str) -> None:
        self._update_time = time.monotonic()
        # Work done before a resume must not count toward the rate.
        self._first_update = self._first_update or (self._update_time, done)
        self.done, self._detail = done, detail

    def _format_amount(self) -> str:
        if self._unit == "bytes":
            return format_bytes(self.done) + (
                f" of {format_bytes(self.total)}" if self.total else ""
            )
        return f"{self.done:,.0f}/{self.total:,.0f}" if self._unit == "files" else ""

    def _format_time(self) -> str:
        first_time, first_done = self._first_update or (0, self.done)
        if self.total and first_done < self.done < self.total:
            seconds_per_unit = (self._update_time - first_time) / (self.done - first_done)
            return f"{format_duration((self.total - self.done) * seconds_per_unit)} left"
        return f"{format_duration(time.monotonic() - self._start_time)} elapsed"

    def format_status(self) -> str:
        parts = self._format_amount(), escape_unprintable(self._detail), self._format_time()
        return ", ".join(filter(None, parts))


def _create_bars() -> Progress:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
    from rich.table import Column

    console = Console(stderr=True)
    console.width -= 3  # the echo of Ctrl-C would wrap, and leave the bar on the screen
    return Progress(
        TextColumn(
            "{task.description}", markup=False, table_column=Column(max_width=30, no_wrap=True)
        ),
        BarColumn(bar_width=None, table_column=Column(ratio=1)),
        TaskProgressColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        console=console,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        auto_refresh=False,
        expand=True,
    )


class _Bars:
    """Nested and concurrent tasks share one display, since two would overwrite each other."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._display: Progress | None = None

    def show_until_finished(self, task: _Task, finished: Event) -> None:
        with self._lock:
            display = self._display = self._display or _create_bars()
            task_id = display.add_task(task.label, total=task.total, status=task.format_status())
            display.start()
        while not finished.is_set():
            display.update(task_id, completed=task.done, status=task.format_status(), refresh=True)
            finished.wait(_BAR_INTERVAL)
        with self._lock:
            if len(display.tasks) > 1:
                display.remove_task(task_id)
            else:
                display.stop()
                self._display = None


_BARS = _Bars()


@contextmanager
def display_progress(
    label: str, total: float | None, unit: ProgressUnit, print_line: Callable[[str], None]
) -> Iterator[ProgressCallback]:
    """A thread does the drawing, so that a step is visible before and between its updates."""
    task, finished, is_terminal = _Task(label, total, unit), Event(), sys.stderr.isatty()

    def show_task() -> None:
        if finished.wait(_BAR_DELAY if is_terminal else _FIRST_LINE_DELAY):
            return
        if is_terminal:
            _BARS.show_until_finished(task, finished)
        while not finished.is_set():
            percentage = f"{task.done / total:.0%} " if total else ""
            print_line(f"{task.label}: {percentage}{task.format_status()}")
            finished.wait(_LINE_INTERVAL)

    thread = Thread(target=show_task, name="progress", daemon=True)
    thread.start()
    try:
        yield task.update
    finally:
        finished.set()
        thread.join()
