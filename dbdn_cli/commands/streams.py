"""Prepares the standard streams, so that printing text never ends a job."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from dbdn_cli.utils.errors import DbdnError

# A pipe without a reader (EINVAL on Windows), a closed descriptor, or a disconnected terminal.
_NO_READER_ERRORS = {errno.EPIPE, errno.EINVAL, errno.EBADF, errno.EIO}
_STDOUT_LABEL = "Standard output"


def _discard_output(stream: TextIO) -> None:
    """Redirect a failed `stream` to the null device. Its buffer would fail again at exit."""
    with open(os.devnull, "wb") as null_file:
        os.dup2(null_file.fileno(), stream.fileno())


class _TolerantStream:
    """Discards text once `stream` has failed. Writes to `buffer` still raise."""

    def __init__(self, stream: TextIO, carries_results: bool) -> None:
        self._stream, self._carries_results = stream, carries_results

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def _handle_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            _discard_output(self._stream)
            if self._carries_results and error.errno not in _NO_READER_ERRORS:
                raise DbdnError(f"{_STDOUT_LABEL}: {error.strerror}.") from error

    def write(self, text: str) -> int:
        with self._handle_errors():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._handle_errors():
            self._stream.flush()


def copy_file_to_stdout(path: Path) -> None:
    """Unlike text, an image that cannot be delivered is an error."""
    from shutil import copyfileobj

    try:
        with path.open("rb") as file:
            copyfileobj(file, sys.stdout.buffer)
        sys.stdout.buffer.flush()
    except OSError as error:
        _discard_output(sys.stdout)
        raise DbdnError(f"{_STDOUT_LABEL}: {error.strerror}.") from error


def configure_standard_streams(is_windows: bool) -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            # This takes the closed descriptor, which an output file would otherwise get. It is
            # read-only, so that writing an image to it fails.
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDONLY), mode))
    # Windows gives pipes the ANSI code page, which lacks the characters of many file names.
    encoding = "utf-8" if is_windows and not os.environ.get("PYTHONIOENCODING") else None
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        stream.reconfigure(encoding=encoding, errors="backslashreplace")
        setattr(sys, name, _TolerantStream(stream, carries_results=name == "stdout"))
