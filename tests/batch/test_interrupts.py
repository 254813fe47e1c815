import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import save_image

# An encoder that never returns, and Ctrl-C while it runs.
PROGRAM = """
import signal, threading
from dbdn_cli import cli
from dbdn_cli.upscaling.file_conversion import Conversion

def write_forever(self, file, on_pixels):
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    threading.Event().wait()

Conversion.write = write_forever
signal.signal(signal.SIGINT, signal.default_int_handler)
cli.main()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows waits for the encoder")
@pytest.mark.parametrize("name", ["a.png", "a.cbz"])
def test_interrupt_does_not_wait_for_encoder_or_leave_files(name):
    with zipfile.ZipFile("a.cbz", "w") as archive:
        archive.write(save_image("a.png"))
    Path("temporary").mkdir()
    process = subprocess.run(
        [sys.executable, "-c", PROGRAM, name, "-m", "nearest", "--json"],
        env=os.environ | {"TMPDIR": os.path.abspath("temporary")},
        capture_output=True,
        timeout=60,
    )
    assert process.returncode == 130 and b'"error": "Interrupted."' in process.stdout
    assert sorted(map(str, Path().rglob("*"))) == ["a.cbz", "a.png", "temporary"]
