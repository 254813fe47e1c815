"""The file in each output directory that records what its outputs were made from.

It is JSON Lines: a header, then one `Record` per line. Writers append under a lock, so shards and
concurrent batches share it. Readers take no lock, and ignore an incomplete last line.
"""

import json
import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from threading import Lock

import msgspec
from filelock import FileLock

from dbdn_cli.utils.errors import DbdnError
from dbdn_cli.utils.files import open_atomic_file
from dbdn_cli.utils.progress import Reporter

MANIFEST_NAME, FORMAT_VERSION = ".dbdn-manifest", 1
# A record is appended before its output is published, so the last one may describe a file that
# never appeared: its process was killed, or a concurrent batch was faster.
_MAX_RECORDS_PER_OUTPUT = 4

# The parameters that affect an output. Defaults are omitted, so that a new parameter does not
# make existing outputs outdated.
type Settings = dict[str, str | float | bool]


class Fingerprint(msgspec.Struct, frozen=True):
    name: str
    size: int
    # None for an output that dbdn found, but has no record of writing.
    sha256: str | None
    # While these fields of `os.stat` are unchanged, the file is not hashed again.
    stat_key: tuple[int, ...] | None


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    input: Fingerprint
    output: Fingerprint
    settings: Settings
    is_comparison: bool = False


class _Header(msgspec.Struct):
    format: int
    # Changes when the file is rewritten, which invalidates the offsets of its readers.
    generation: str = ""


def _encode_line(value: _Header | Record) -> bytes:
    # Unlike msgspec, json round-trips the surrogates in an undecodable file name.
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":")).encode() + b"\n"


def _decode_line[Value](line: bytes, value_type: type[Value]) -> Value | None:
    with suppress(ValueError, msgspec.ValidationError):
        return msgspec.convert(json.loads(line), value_type)
    return None


class Manifest:
    """The records of one directory. Thread-safe."""

    def __init__(self, directory: Path, reporter: Reporter, read_only: bool = False) -> None:
        self._read_only = read_only
        self._path, self._lock = directory / MANIFEST_NAME, Lock()
        self._file_lock = FileLock(f"{self._path}.lock", thread_local=False)
        # Threads wait on this instead of the file lock, which polls.
        self._append_lock = Lock()
        self._records: dict[str, list[Record]] = {}
        self._header_line, self._offset = b"", 0
        self._line_count = self._corrupt_line_count = 0
        self.read_new_records()
        if self._corrupt_line_count:
            reporter.warning(
                f"{self._path} is corrupt. Outputs whose records are lost are checked by size only."
            )
        needs_rewrite = self._corrupt_line_count or self._line_count > 2 * len(self._list_records())
        if needs_rewrite and not read_only:
            with suppress(OSError), self._file_lock:  # the directory may be read-only
                self._rewrite_file()

    def _list_records(self) -> list[Record]:
        return [record for records in self._records.values() for record in records]

    def _check_header(self, line: bytes) -> None:
        header = _decode_line(line, _Header)
        if header is None:
            self._corrupt_line_count += 1
        elif header.format > FORMAT_VERSION:
            raise DbdnError(f"{self._path}: format {header.format} needs a newer dbdn. Upgrade it.")

    def _index_record(self, record: Record) -> None:
        previous = self._records.get(record.output.name, [])
        records = [other for other in previous if other.output.sha256 != record.output.sha256]
        self._records[record.output.name] = [*records, record][-_MAX_RECORDS_PER_OUTPUT:]

    def read_new_records(self) -> None:
        """Read what any process has appended since the last call."""
        missing_file_errors = FileNotFoundError, NotADirectoryError
        with self._lock, suppress(*missing_file_errors), self._path.open("rb") as file:
            if (header_line := file.readline()) != self._header_line:
                self._check_header(header_line)
                self._header_line, self._offset = header_line, len(header_line)
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset += len(line)
                self._line_count += 1
                if record := _decode_line(line, Record):
                    self._index_record(record)
                else:
                    self._corrupt_line_count += 1

    def _rewrite_file(self) -> None:
        """Drop superseded and corrupt lines. The caller holds the file lock."""
        self.read_new_records()
        with self._lock, open_atomic_file(self._path) as file:
            file.write(_encode_line(_Header(FORMAT_VERSION, os.urandom(8).hex())))
            file.writelines(map(_encode_line, self._list_records()))

    def append_record(self, record: Record) -> None:
        if self._read_only:
            return
        with self._append_lock, self._file_lock:
            if not (self._path.exists() and self._path.stat().st_size):
                self._rewrite_file()
            with self._path.open("a+b") as file:
                file.seek(-1, os.SEEK_END)
                is_terminated = file.read(1) == b"\n"  # a full disk leaves a partial line
                file.write((b"" if is_terminated else b"\n") + _encode_line(record))

    def get_records(self, output_name: str) -> list[Record]:
        """Return the records of the latest versions of an output, oldest first."""
        return self._records.get(output_name, [])

    def group_records_by_input(self) -> dict[str, list[Record]]:
        """Map each input's name to the last record of each of its outputs."""
        groups = defaultdict(list)
        for *_, record in self._records.values():
            groups[record.input.name].append(record)
        return groups
