"""Runs real processes, because the standard streams are set up at start and flushed at exit."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import DBDN_COMMAND, list_files, save_image


def run_with_redirection(redirection, *arguments, **options):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", *DBDN_COMMAND, *arguments]
    return subprocess.run(command, **{"stderr": subprocess.PIPE, "text": True} | options)


@pytest.fixture
def noisy_batch():
    """The arguments of a batch that prints a warning for each of its three files."""
    for name in "abc":
        save_image(f"in/{name}.png")
    return "batch", "in", "-o", "out", "--format", "gif", "--threads", "1"


@pytest.mark.parametrize("redirection", ["<&- >&- 2>&-", "2>/dev/full"])
def test_batch_with_unusable_streams_finishes(noisy_batch, redirection):
    assert run_with_redirection(redirection, *noisy_batch).returncode == 0
    assert list_files("out") == ["a.gif", "b.gif", "c.gif"]


def test_batch_with_broken_pipe_finishes(noisy_batch):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with open(write_descriptor, "wb") as pipe:
        assert run_with_redirection("2>&1", *noisy_batch, stdout=pipe).returncode == 0
    assert list_files("out") == ["a.gif", "b.gif", "c.gif"]


@pytest.mark.parametrize(
    ("redirection", "arguments", "message"),
    [
        (">&-", "a.png -o -", "Error: Standard output: Bad file descriptor.\n"),
        (">/dev/full", "a.png --json", "Error: Standard output: No space left on device.\n"),
        ("<&-", "- -o b.png", "Error: -: the file is empty.\n"),
    ],
)
def test_upscale_lost_data_is_error(redirection, arguments, message):
    save_image("a.png")
    process = run_with_redirection(redirection, "upscale", *arguments.split())
    assert (process.returncode, process.stderr) == (1, message)


def test_windows_code_page_is_replaced_by_utf_8():
    script = (
        "import sys; from dbdn_cli import cli; cli._IS_WINDOWS = True; "
        "sys.stdout.reconfigure(encoding='cp1251'); cli.main()"
    )
    command = [sys.executable, "-c", script, "upscale", save_image("写真.png")]
    assert Path(subprocess.check_output(command, encoding="utf-8").strip()) == Path("写真_x2.png")


def test_explicit_code_page_escapes_missing_characters():
    environment = os.environ | {"PYTHONIOENCODING": "cp1251"}
    assert rb"\xd72" in subprocess.check_output([*DBDN_COMMAND, "models"], env=environment)
