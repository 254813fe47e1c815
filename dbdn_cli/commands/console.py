"""Console output. Rich is imported lazily, because it is slow to load."""

import json
import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager

from dbdn_cli.commands.progress_display import display_progress
from dbdn_cli.utils.errors import Parameter
from dbdn_cli.utils.formatting import escape_unprintable
from dbdn_cli.utils.progress import ProgressCallback, ProgressUnit, Reporter


def _print_message(text: str) -> None:
    # One write, so that the lines of two threads do not interleave.
    sys.stderr.write("".join(f"{escape_unprintable(line)}\n" for line in text.split("\n")))
    sys.stderr.flush()


def format_flag(parameter: Parameter) -> str:
    flag = f"--{parameter.name.replace('_', '-')}"
    return flag if parameter.value is None else f"{flag} {parameter.value}"


def print_error(message: str) -> None:
    _print_message(f"Error: {message}")


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2, allow_nan=False), flush=True)


def print_table(
    title: str,
    columns: Sequence[str],
    sections: Iterable[Iterable[Sequence[str]]],
    text_column_count: int,
) -> None:
    """The first `text_column_count` columns are left-aligned, and the others right-aligned."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(
        title=Text(escape_unprintable(title), "bold"), title_justify="left", box=box.SIMPLE_HEAD
    )
    for index, name in enumerate(columns):
        is_text = index < text_column_count
        table.add_column(name, justify="left" if is_text else "right", overflow="fold")
    for section in sections:
        for row in section:
            table.add_row(*(Text(escape_unprintable(cell)) for cell in row))
        table.add_section()
    Console(width=None if sys.stdout.isatty() else 200).print(table)


class ConsoleReporter(Reporter):
    """Reports on standard error unless `silent`. Collects `messages` for the JSON key `notices`."""

    def __init__(self, silent: bool) -> None:
        self.silent = silent
        self.messages: list[str] = []

    def info(self, message: str) -> None:
        self.messages.append(message)
        if not self.silent:
            _print_message(message)

    def track_progress(
        self, label: str, total: float | None, unit: ProgressUnit
    ) -> AbstractContextManager[ProgressCallback]:
        if self.silent:
            return super().track_progress(label, total, unit)
        return display_progress(label, total, unit, _print_message)
