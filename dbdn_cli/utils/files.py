"""The cache directory, and atomic file writes."""

import hashlib
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl


def get_cache_directory() -> Path:
    import platformdirs

    return Path(os.environ.get("DBDN_CACHE_DIR") or platformdirs.user_cache_dir("dbdn"))


def get_file_fingerprint(path: Path) -> str:
    """A hash of the file's path, size and timestamps."""
    status = path.stat()
    identity = ascii((path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return hashlib.sha256(identity.encode()).hexdigest()[:32]


def _lock_file(file: BinaryIO) -> None:
    """Mark a temporary file as in use. Windows already prevents deleting an open file."""
    if sys.platform != "win32":
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def remove_stale_temporary_files(directory: Path) -> None:
    """Delete the temporary files that killed processes left in `directory`."""
    for temporary_path in directory.glob(".dbdn-*.part"):
        with suppress(OSError):
            with temporary_path.open("r+b") as file:
                _lock_file(file)
            temporary_path.unlink()


def _restrict_permissions(path: Path, source_path: Path) -> None:
    """Deny access to the group and to others, if they cannot read `source_path`."""
    status, source_status = path.stat(), source_path.stat()
    mode = stat.S_IMODE(status.st_mode)
    if not source_status.st_mode & stat.S_IROTH:
        mode &= ~stat.S_IRWXO
    # Another group counts as others.
    group_bit = stat.S_IRGRP if status.st_gid == source_status.st_gid else stat.S_IROTH
    if not source_status.st_mode & group_bit:
        mode &= ~stat.S_IRWXG
    if mode != stat.S_IMODE(status.st_mode):
        path.chmod(mode)


def _rename_file(temporary_path: Path, path: Path, overwrite: bool) -> None:
    if not overwrite:
        try:
            os.link(temporary_path, path)  # unlike a rename, fails if `path` exists
            return
        except OSError:
            # FAT and some network drives have no hard links.
            if os.path.lexists(path):
                raise FileExistsError(path) from None
    temporary_path.replace(path)


@contextmanager
def open_atomic_file(
    path: Path, overwrite: bool = True, source_path: Path | None = None
) -> Iterator[BinaryIO]:
    """Open a temporary file that is synced and renamed to `path` on success.

    Without `overwrite`, raises FileExistsError if `path` exists by then. A replaced file keeps
    its permissions, but the file is never more readable than `source_path`.
    """
    temporary_path = path.with_name(f".dbdn-{os.urandom(8).hex()}.part")
    try:
        if not path.parent.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
        with temporary_path.open("x+b") as file:
            with suppress(OSError):
                _lock_file(file)
            with suppress(OSError):
                shutil.copymode(path, temporary_path)
            if source_path:
                with suppress(OSError):  # FAT has no permissions
                    _restrict_permissions(temporary_path, source_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":
                file.close()
            _rename_file(temporary_path, path, overwrite)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary_path)):
            error.filename = str(path)
        raise
    finally:
        with suppress(OSError):
            temporary_path.unlink()
