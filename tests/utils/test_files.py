import errno
import os
from pathlib import Path

import pytest
from helpers import list_files

from dbdn_cli.utils.files import open_atomic_file, remove_stale_temporary_files


@pytest.mark.parametrize("hard_links", [True, False])
def test_open_atomic_file_without_overwrite_keeps_concurrent_file(monkeypatch, hard_links):
    def raise_unsupported(*paths):
        raise OSError(errno.EPERM, "no links")

    if not hard_links:
        monkeypatch.setattr(os, "link", raise_unsupported)
    with pytest.raises(FileExistsError), open_atomic_file(Path("a"), overwrite=False) as file:
        file.write(b"new")
        Path("a").write_bytes(b"concurrent")
    with open_atomic_file(Path("b"), overwrite=False) as file:
        remove_stale_temporary_files(Path())
        file.write(b"new")
    assert [Path(name).read_bytes() for name in list_files()] == [b"concurrent", b"new"]
