"""The interface through which library code reports status and progress, without printing."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Literal

type ProgressUnit = Literal["bytes", "files", "fraction"]
# Takes the amount done so far, and a short status text.
type ProgressCallback = Callable[[float, str], None]


class Reporter:
    """Discards all reports. The command line uses a subclass that prints them."""

    def info(self, message: str) -> None:
        """Report a status line."""

    def warning(self, message: str) -> None:
        """Report that something was skipped, lost or approximated."""
        self.info(message)

    def track_progress(
        self, label: str, total: float | None, unit: ProgressUnit
    ) -> AbstractContextManager[ProgressCallback]:
        return nullcontext(lambda done, detail: None)

    def track_step(self, label: str) -> AbstractContextManager[object]:
        """Report a step that may be long, but has no measurable progress."""
        return self.track_progress(label, None, "fraction")


SILENT_REPORTER = Reporter()
