"""Verifies cache entries, and locates downloaded weights."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from dbdn_cli.utils.files import get_cache_directory, open_atomic_file


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_checksum_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.sha256")


def save_checksum(path: Path, sha256: str) -> None:
    """Record the checksum of an entry that has no published one."""
    with open_atomic_file(get_checksum_path(path)) as file:
        file.write(sha256.encode())


def is_entry_valid(path: Path, sha256: str | None = None) -> bool:
    """Whether `path` exists and matches `sha256`, which defaults to its recorded checksum."""
    try:
        expected = sha256.encode() if sha256 else get_checksum_path(path).read_bytes()
        return compute_sha256(path).encode() == expected
    except FileNotFoundError, NotADirectoryError:
        return False


def load_entry(path: Path) -> bytes | None:
    """Return the content of an entry from `save_entry`, or None if it is missing or corrupt."""
    with suppress(OSError):
        content = path.read_bytes()
        if hashlib.sha256(content).hexdigest().encode() == get_checksum_path(path).read_bytes():
            return content
    return None


def save_entry(path: Path, content: bytes) -> None:
    """Store `content` with its checksum, unless the cache is read-only."""
    with suppress(OSError):
        save_checksum(path, hashlib.sha256(content).hexdigest())
        with open_atomic_file(path) as file:
            file.write(content)


def get_converted_directory() -> Path:
    """The directory of the ONNX graphs that contain the weights of other architectures."""
    return get_cache_directory() / "converted"


def get_weights_directory() -> Path:
    """The directory of all downloaded weights: models, teachers and metrics."""
    return get_cache_directory() / "weights"


def get_mirror_url(file_name: str) -> str | None:
    mirror = os.environ.get("DBDN_WEIGHTS_URL", "").rstrip("/")
    return f"{mirror}/{file_name}" if mirror else None
