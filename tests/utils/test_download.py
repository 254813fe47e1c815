import hashlib
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import nullcontext
from email.utils import formatdate
from pathlib import Path

import pytest
from helpers import list_files, make_noise
from hypothesis import given
from hypothesis import strategies as st

from dbdn_cli.utils import download as downloader
from dbdn_cli.utils.download import DownloadError, RemoteFile, download_file
from dbdn_cli.utils.progress import Reporter

BODY = make_noise(400_000).tobytes()
DESTINATION = Path("file")


@pytest.fixture
def remote(server):
    return RemoteFile(server.add_file("file", BODY), len(BODY), hashlib.sha256(BODY).hexdigest())


def test_download_file_existing_destination_sends_no_request(server, remote):
    for _ in range(2):
        assert download_file(remote, DESTINATION).read_bytes() == BODY
    assert len(server.requests) == 1 and list_files() == ["file"]


def test_download_file_after_connection_reset_resumes(server, remote):
    server.truncations = [150_000, 150_000]
    assert download_file(remote, DESTINATION).read_bytes() == BODY
    starts = [int(range_header[6:-1]) for _, range_header in server.requests[1:]]
    assert 0 < starts[0] < starts[1]


@given(truncations=st.lists(st.integers(0, len(BODY)), max_size=3), supports_ranges=st.booleans())
def test_download_file_with_any_truncations_completes(server, remote, truncations, supports_ranges):
    DESTINATION.unlink(missing_ok=True)
    server.truncations, server.supports_ranges = truncations, supports_ranges
    assert download_file(remote, DESTINATION).read_bytes() == BODY


def test_download_file_after_failed_call_resumes(server, remote):
    server.truncations = [200_000] + [0] * 4
    with pytest.raises(DownloadError, match="was reset repeatedly"):
        download_file(remote, DESTINATION)
    assert not DESTINATION.exists()
    assert download_file(remote, DESTINATION).read_bytes() == BODY
    assert server.requests[-1][1] is not None


def test_download_file_with_changed_etag_restarts(server):
    remote = RemoteFile(server.add_file("file", BODY))
    server.etag, server.truncations = '"1"', [200_000] + [0] * 4
    with pytest.raises(DownloadError):
        download_file(remote, DESTINATION)
    server.add_file("file", BODY[::-1])
    server.etag = '"2"'
    assert download_file(remote, DESTINATION).read_bytes() == BODY[::-1]


@pytest.mark.parametrize("has_checksum", [False, True])
@pytest.mark.parametrize("max_range_length", [2500, 200_000])
def test_download_file_with_short_206_responses_completes(
    server, remote, has_checksum, max_range_length
):
    server.etag, server.truncations, server.max_range_length = '"1"', [100_000], max_range_length
    remote = remote if has_checksum else RemoteFile(remote.url)
    assert download_file(remote, DESTINATION).read_bytes() == BODY


def test_download_file_with_weak_etag_resumes_by_checksum(server, remote):
    server.etag, server.truncations = 'W/"1"', [70_000] * 20
    assert download_file(remote, DESTINATION).read_bytes() == BODY
    assert len(server.requests) == 6


def test_download_file_with_weak_etag_and_no_checksum_restarts(server, remote):
    server.etag, server.truncations = 'W/"1"', [70_000]
    assert download_file(RemoteFile(remote.url), DESTINATION).read_bytes() == BODY
    assert server.requests == [("/file", None)] * 2


@pytest.mark.parametrize("has_checksum", [False, True])
def test_download_file_complete_part_is_not_downloaded_again(server, remote, has_checksum):
    Path("file.part").write_bytes(BODY)
    Path("file.version").write_text(etag := '"1"')
    server.etag, remote = etag, remote if has_checksum else RemoteFile(remote.url)
    assert download_file(remote, DESTINATION).read_bytes() == BODY
    assert server.requests == ([] if has_checksum else [("/file", f"bytes={len(BODY)}-")])


@pytest.mark.parametrize("name", ["file", "file.part"])
@pytest.mark.parametrize("size", [0, 1000, len(BODY), len(BODY) + 1])
def test_download_file_replaces_corrupt_local_file(remote, name, size):
    Path(name).write_bytes(bytes(size))
    assert download_file(remote, DESTINATION).read_bytes() == BODY and list_files() == ["file"]


@pytest.mark.parametrize(
    ("header", "delay"), [("7", 7), (formatdate(1009, usegmt=True), 9), ("?", 0)]
)
def test_download_file_waits_for_retry_after(server, remote, monkeypatch, header, delay):
    delays, server.errors, server.error_headers = [], [503], {"Retry-After": header}
    monkeypatch.setattr(downloader.time, "sleep", delays.append)
    monkeypatch.setattr(downloader.time, "time", lambda: 1000)
    assert download_file(remote, DESTINATION).read_bytes() == BODY and delays == [delay]


def test_download_file_from_slow_server_reports_progress_and_times_out(server, remote, monkeypatch):
    updates, reporter, server.byte_interval = [], Reporter(), 0.02
    reporter.track_progress = lambda *args: nullcontext(lambda done, detail: updates.append(done))
    monkeypatch.setattr(downloader, "TIMEOUT_SECONDS", 1)
    with pytest.raises(DownloadError, match="timed out"):
        download_file(remote, DESTINATION, reporter)
    assert len(updates) > 1


def serve_socks_connection(listener, server, requested_addresses):
    """Relay one SOCKS5 connection (RFC 1928) to `server`."""
    client, _ = listener.accept()
    with client, socket.create_connection(server.server_address) as upstream:
        client.recv(100)
        client.sendall(b"\5\0")
        request = client.recv(10, socket.MSG_WAITALL)
        requested_addresses.append((socket.inet_ntoa(request[4:8]), int.from_bytes(request[8:])))
        client.sendall(b"\5\0\0\1" + bytes(6))
        upstream.sendall(client.recv(10_000))
        with upstream.makefile("rb") as response, client.makefile("wb") as output:
            shutil.copyfileobj(response, output)


def test_download_file_uses_socks_proxy(server, remote, monkeypatch):
    addresses = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for name in ("no_proxy", "http_proxy", "all_proxy"):
            monkeypatch.delenv(name, raising=False)
            monkeypatch.delenv(name.upper(), raising=False)
        monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{listener.getsockname()[1]}")
        arguments = (listener, server, addresses)
        threading.Thread(target=serve_socks_connection, args=arguments, daemon=True).start()
        assert download_file(remote, DESTINATION).read_bytes() == BODY
    assert addresses == [server.server_address]


def test_download_file_after_server_error_retries(server, remote):
    server.errors = [503, 500]
    assert download_file(remote, DESTINATION).read_bytes() == BODY


@pytest.mark.parametrize(
    ("server_state", "cause"),
    [
        ({"files": {"/file": BODY[::-1]}}, "checksum"),
        ({"files": {"/file": BODY + b"more"}}, "larger"),
        ({"files": {"/file": b"<html>Sign in"}, "content_type": "text/html"}, "web page"),
        ({"files": {}}, "404"),
        ({"stall": True}, "unreachable"),
        ({"errors": [302] * 50, "error_headers": {"Location": "/file"}}, "redirects in a loop"),
        ({"errors": [304]}, "304"),
        ({"errors": [429], "error_headers": {"Retry-After": "3600"}}, "429. Retry in"),
    ],
)
def test_download_file_failure_names_url_and_cause(
    server, remote, monkeypatch, server_state, cause
):
    vars(server).update(server_state)
    if server.stall:
        monkeypatch.setattr(downloader, "TIMEOUT_SECONDS", 0.05)
    with pytest.raises(DownloadError, match=cause) as caught:
        download_file(remote, DESTINATION)
    assert remote.url in str(caught.value) and not list_files()


def test_download_file_failure_hides_credentials(server):
    url = server.url.replace("//", "//me:secret@") + "/missing?token=secret"
    with pytest.raises(DownloadError) as caught:
        download_file(RemoteFile(url), DESTINATION)
    assert "secret" not in str(caught.value)


def test_download_file_in_two_processes_downloads_once(server, remote):
    server.truncations = [100_000, 0]  # the retry backoff keeps the first process busy
    code = f"from dbdn_cli.utils.download import *; download_file({remote!r}, Path('file'))"
    processes = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(2)]
    assert [process.wait(60) for process in processes] == [0, 0]
    assert DESTINATION.read_bytes() == BODY and len(server.requests) == 3
