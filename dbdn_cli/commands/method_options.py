"""What `compare` and `benchmark` share: the checks of their methods and output files."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from dbdn_cli.utils.errors import DbdnError, UsageError
from dbdn_cli.utils.progress import Reporter

if TYPE_CHECKING:
    from dbdn_cli.comparison.methods import InferenceOptions, Method


def check_output_file(flag: str, path: Path, extensions: tuple[str, ...], overwrite: bool) -> None:
    """Raise before any work if `path` cannot be written."""
    if path.suffix.lower() not in extensions:
        choices = f"{', '.join(extensions[:-1])} or {extensions[-1]}"
        raise UsageError(f"{flag} {path}: the extension must be {choices}.")
    if path.is_dir():
        raise DbdnError(f"{flag} {path}: is a directory. Name a file.")
    if os.path.lexists(path) and not overwrite:
        raise DbdnError(f"{path} exists. Use --overwrite to replace it.")
    parent = next(parent for parent in path.absolute().parents if parent.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise DbdnError(f"{flag} {path}: {parent} is not a writable directory.")


def warn_about_unused_options(
    methods: list[Method], options: InferenceOptions, reporter: Reporter
) -> None:
    if all(method.interpolation for method in methods):
        for flag, is_set in (
            ("--strength", options.strength != 1),
            ("--ensemble", options.ensemble),
            ("--full-precision", options.full_precision),
        ):
            if is_set:
                reporter.warning(f"{flag} has no effect, because no --model is a network.")
