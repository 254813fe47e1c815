"""Downloads the files of models into the cache, and deletes them."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from dbdn_cli.models.network_file import read_network_file
from dbdn_cli.utils.cache import (
    compute_sha256,
    get_checksum_path,
    get_converted_directory,
    get_weights_directory,
    is_entry_valid,
    save_checksum,
)
from dbdn_cli.utils.errors import DbdnError, ModelError, UsageError
from dbdn_cli.utils.progress import Reporter

_MAX_DOWNLOAD_BYTES = 2 * 10**9
_EXTENSIONS = (".safetensors", ".pth", ".onnx")


def _is_cached(path: Path, sha256: str | None) -> bool:
    if sha256 or get_checksum_path(path).exists():
        return is_entry_valid(path, sha256)
    try:  # versions up to 0.3.0 recorded no checksum
        return read_network_file(path).format == "dbdn"
    except ModelError:
        return False


@dataclass(frozen=True)
class RemoteModel:
    url: str
    size: int | None = None
    sha256: str | None = None
    # Replaces `url` for the transfer, but not as the cache key.
    mirror_url: str | None = None

    @property
    def file_name(self) -> str:
        return self.url.partition("?")[0].rpartition("/")[2]

    @property
    def cache_path(self) -> Path:
        key = self.sha256 or f"url-{hashlib.sha256(ascii(self.url).encode()).hexdigest()}"
        extension = PurePosixPath(self.file_name).suffix.lower()
        extension = extension if extension in _EXTENSIONS else ".safetensors"
        return get_weights_directory() / f"{key}{extension}"

    def is_cached(self) -> bool:
        return _is_cached(self.cache_path, self.sha256)

    def download(self, reporter: Reporter, validate: Callable[[Path], None] | None = None) -> None:
        """Fill `cache_path`, unless it is valid. `validate` rejects a file by raising DbdnError."""
        from dbdn_cli.utils.download import RemoteFile, download_file

        def validate_and_record(partial_path: Path) -> None:
            if validate:
                validate(partial_path)
            if not self.sha256:
                save_checksum(self.cache_path, compute_sha256(partial_path))

        try:
            download_file(
                RemoteFile(self.mirror_url or self.url, self.size, self.sha256),
                self.cache_path,
                reporter,
                max_bytes=_MAX_DOWNLOAD_BYTES,
                validate=validate_and_record,
                keep_partial=False,
                is_cached=partial(_is_cached, sha256=self.sha256),
            )
        except DbdnError as error:
            raise ModelError(str(error)) from error


def is_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def parse_model_url(url: str) -> RemoteModel:
    url, _, fragment = url.partition("#")
    if fragment and not re.fullmatch(r"sha256=[0-9a-fA-F]{64}", fragment):
        raise UsageError("The fragment of a model's URL must be #sha256= and 64 hex digits.")
    return RemoteModel(url, sha256=fragment.removeprefix("sha256=").lower() or None)


def clear_downloads() -> tuple[int, int]:
    """Delete downloaded and converted weights; return the count of files and their bytes."""
    sizes = []
    for directory in (get_weights_directory(), get_converted_directory()):
        # The patterns include partial downloads and checksums.
        for path in {path for suffix in _EXTENSIONS for path in directory.glob(f"*{suffix}*")}:
            if path.suffix in _EXTENSIONS:
                sizes.append(path.stat().st_size)
            path.unlink()
    return len(sizes), sum(sizes)
