"""Downloads files atomically, with retries, resumption and checksum verification."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import requests
from filelock import FileLock
from requests.exceptions import ChunkedEncodingError, ProxyError, SSLError
from urllib3 import Retry
from urllib3.exceptions import HTTPError, InvalidHeader

from dbdn_cli.utils.cache import compute_sha256, is_entry_valid
from dbdn_cli.utils.errors import DbdnError
from dbdn_cli.utils.formatting import format_duration
from dbdn_cli.utils.progress import SILENT_REPORTER, Reporter

TIMEOUT_SECONDS = 30
RETRIES = 3
BACKOFF_SECONDS = 0.5
_MAX_ERRORS = 100
_MAX_RETRY_AFTER_SECONDS = 120
_MIN_BYTES_PER_SECOND = 100
_CONTENT_RANGE = re.compile(r"bytes (?:(?P<start>\d+)-\d+|\*)/(?:(?P<total>\d+)|\*)", re.I)
_TRANSIENT_STATUS_CODES = (408, 429, 500, 502, 503, 504)


@dataclass(frozen=True)
class RemoteFile:
    url: str
    size: int | None = None
    sha256: str | None = None


class DownloadError(DbdnError):
    def __init__(self, url: str, cause: str) -> None:
        # Keep credentials and signed queries out of logs.
        parts = urlsplit(url)
        redacted_url = parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl()
        super().__init__(f"Could not download {redacted_url}: {cause}.")


class _SlowTransferError(requests.RequestException):
    pass


def _get_retry_after(error: requests.RequestException) -> float:
    """Return the delay in seconds that the server requested, or 0."""
    if error.response is not None:
        with suppress(KeyError, InvalidHeader):
            return Retry().parse_retry_after(error.response.headers["Retry-After"])
    return 0


def _parse_content_range(response: requests.Response) -> tuple[int | None, int | None]:
    """Return the offset of the first byte and the size of the file, if they are stated."""
    match = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
    start, total = match.groups() if match else (None, None)
    return int(start) if start else None, int(total) if total else None


def _iter_chunks(response: requests.Response) -> Iterator[bytes]:
    """Yield data as it arrives. `iter_content` would wait for a full chunk, however long."""
    start_time, byte_count = time.monotonic(), 0
    try:
        while chunk := response.raw.read1(1 << 16, decode_content=True):
            yield chunk
            byte_count += len(chunk)
            if (seconds := time.monotonic() - start_time) > TIMEOUT_SECONDS:
                if byte_count < _MIN_BYTES_PER_SECOND * seconds:
                    raise _SlowTransferError
                start_time, byte_count = time.monotonic(), 0
    except HTTPError as error:
        raise ChunkedEncodingError from error


def _is_transient(error: requests.RequestException) -> bool:
    if error.response is not None:
        is_soon = _get_retry_after(error) <= _MAX_RETRY_AFTER_SECONDS
        return is_soon and error.response.status_code in _TRANSIENT_STATUS_CODES
    return isinstance(error, requests.ConnectionError | requests.Timeout | ChunkedEncodingError)


class _Transfer:
    """Downloads `remote` into `partial_path`. Raises DbdnError if its content is invalid."""

    def __init__(
        self, remote: RemoteFile, partial_path: Path, max_bytes: int, reporter: Reporter
    ) -> None:
        self.remote, self.partial_path, self.reporter = remote, partial_path, reporter
        self.max_bytes = remote.size or max_bytes
        # Stores the ETag or Last-Modified value of the response that the file came from.
        self.validator_path = partial_path.with_suffix(".version")

    @property
    def received_bytes(self) -> int:
        return self.partial_path.stat().st_size if self.partial_path.exists() else 0

    def discard(self) -> None:
        self.partial_path.unlink(missing_ok=True)
        self.validator_path.unlink(missing_ok=True)

    def _load_validator(self) -> str:
        """Return the stored validator if it is strong, as If-Range requires (RFC 9110, 13.1.5)."""
        validator = self.validator_path.read_text("utf-8") if self.validator_path.exists() else ""
        return "" if validator.startswith("W/") else validator

    def _request_remainder(self) -> bool:
        """Send one request, and return whether the file is complete."""
        headers, validator = {"Accept-Encoding": "identity"}, self._load_validator()
        # Without a checksum or a validator, two different files could be spliced unnoticed.
        offset = self.received_bytes if self.remote.sha256 or validator else 0
        if offset:
            headers["Range"] = f"bytes={offset}-"
            if validator:
                headers["If-Range"] = validator
        with requests.get(
            self.remote.url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS
        ) as response:
            status, (start, total) = response.status_code, _parse_content_range(response)
            if status == 200:
                return self._receive(response, 0, None)
            if status == 206 and start == offset:
                return self._receive(response, offset, total)
            if not offset or status not in (206, 416):
                raise requests.HTTPError(response=response)
            if status == 416 and total == offset:
                return True
        self.discard()
        return False

    def _receive(self, response: requests.Response, offset: int, total: int | None) -> bool:
        headers, done = response.headers, offset
        if headers.get("Content-Type", "").startswith("text/html"):
            raise DbdnError("the server sent a web page instead of the file")
        length = headers.get("Content-Length", "")
        if response.status_code == 200 and length.isdecimal():
            total = int(length)
        total = self.remote.size if total is None else total
        too_large = DbdnError(f"it is larger than the {self.max_bytes:,} bytes expected")
        if (total or 0) > self.max_bytes:
            raise too_large
        with (
            self.partial_path.open("ab" if offset else "wb") as file,
            self.reporter.track_progress("Downloading", total, "bytes") as update,
        ):
            if not offset:
                validator = headers.get("ETag", headers.get("Last-Modified", ""))
                self.validator_path.write_text(validator, "utf-8")
            for chunk in _iter_chunks(response):
                done += file.write(chunk)
                if done > self.max_bytes:
                    raise too_large
                update(done, "")
        # A 206 response may contain less than the remainder.
        return response.status_code == 200 if total is None else done >= total

    def _receive_remainder(self) -> None:
        """Reconnect until the file is complete, or more than RETRIES attempts make no progress."""
        max_received, failure_count, error_count = self.received_bytes, 0, 0
        while True:
            error: requests.RequestException = ChunkedEncodingError()
            try:
                if self._request_remainder():
                    return
            except requests.RequestException as request_error:
                error, error_count = request_error, error_count + 1
            failure_count = 0 if self.received_bytes > max_received else failure_count + 1
            if failure_count > RETRIES or error_count == _MAX_ERRORS or not _is_transient(error):
                raise error
            max_received = max(max_received, self.received_bytes)
            if retry_after := _get_retry_after(error):
                self.reporter.info(f"The server is busy. Retrying in {retry_after:.0f} s.")
            time.sleep(max(retry_after, BACKOFF_SECONDS * failure_count))

    def run(self) -> None:
        sha256, is_resumed = self.remote.sha256, self.received_bytes > 0
        if sha256 and is_entry_valid(self.partial_path, sha256):
            return
        self._receive_remainder()
        if sha256 and compute_sha256(self.partial_path) != sha256:
            if not is_resumed:
                raise DbdnError("SHA-256 checksum mismatch")
            self.discard()  # the part from an earlier call may have been corrupt
            self.run()


def _format_request_error(error: requests.RequestException) -> str:
    for error_type, cause in (
        (requests.TooManyRedirects, "the server redirects in a loop"),
        (_SlowTransferError, f"timed out at under {_MIN_BYTES_PER_SECOND} bytes per second"),
        (ChunkedEncodingError, "the connection was reset repeatedly"),
        (SSLError, "the TLS connection failed"),
        (ProxyError, "the proxy is unreachable, or rejected the request"),
        (ValueError, "the URL or the proxy's URL is invalid"),
    ):
        if isinstance(error, error_type):
            return cause
    if error.response is None:
        return "the server is unreachable"
    cause = f"the server returned HTTP {error.response.status_code}"
    if retry_after := _get_retry_after(error):
        cause += f". Retry in {format_duration(retry_after)}"
    return cause


def download_file(
    remote: RemoteFile,
    destination: Path,
    reporter: Reporter = SILENT_REPORTER,
    *,
    max_bytes: int = 10**11,
    validate: Callable[[Path], object] = lambda path: None,
    keep_partial: bool = True,
    is_cached: Callable[[Path], bool] | None = None,
) -> Path:
    """Fetch `remote` unless `destination` is cached. `validate` rejects it by raising DbdnError.

    By default, an existing file is cached unless it differs from `remote.sha256`.
    """
    if is_cached is None:
        is_cached = partial(is_entry_valid, sha256=remote.sha256) if remote.sha256 else Path.exists
    if is_cached(destination):
        return destination
    transfer = _Transfer(remote, Path(f"{destination}.part"), max_bytes, reporter)
    with FileLock(lock_path := Path(f"{destination}.lock")):  # creates the parent directories
        try:
            if not is_cached(destination):  # another process may have held the lock
                if destination.exists():
                    reporter.warning(f"{destination} is corrupt. Downloading it again.")
                transfer.run()
                validate(transfer.partial_path)
                transfer.partial_path.replace(destination)
            keep_partial = False
        except DbdnError as error:
            keep_partial = False
            cause = str(error).removeprefix(f"{transfer.partial_path}: ").rstrip(".")
            raise DownloadError(remote.url, cause) from error
        except requests.RequestException as error:
            raise DownloadError(remote.url, _format_request_error(error)) from error
        finally:
            if not keep_partial:
                transfer.discard()
            # A waiting process detects this and locks a new file. On Windows, release unlinks.
            with suppress(OSError):
                lock_path.unlink()
    return destination
