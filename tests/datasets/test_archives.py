import io
import tarfile
import zipfile
from pathlib import Path

import pytest
from helpers import list_files

from dbdn_cli.datasets.archives import unpack_archive
from dbdn_cli.utils.errors import DbdnError
from dbdn_cli.utils.progress import SILENT_REPORTER


def make_zip(*names):
    with zipfile.ZipFile("set.zip", "w") as archive:
        for name in names:
            archive.writestr(name, b"pixels")
    return Path("set.zip")


def make_tar(*names):
    with tarfile.open("set.tar.gz", "w:gz") as archive:
        for name in names:
            member = tarfile.TarInfo(name)
            if name == "link":
                member.type, member.linkname = tarfile.SYMTYPE, str(Path.cwd())
            else:
                member.size = 6
            archive.addfile(member, io.BytesIO(b"pixels"))
    return Path("set.tar.gz")


@pytest.mark.parametrize("make_archive", [make_zip, make_tar])
def test_unpack_archive_mixed_members_extracts_only_images(make_archive):
    directory = unpack_archive(
        lambda: make_archive("a/b.PNG", "a/._b.PNG", "run.sh"), Path("cache/set"), SILENT_REPORTER
    )
    assert list_files(directory) == ["a/b.PNG"]


@pytest.mark.parametrize("make_archive", [make_zip, make_tar])
@pytest.mark.parametrize("name", ["../out.png", "a/../../out.png", "..\\out.png", "{}/out.png"])
def test_unpack_archive_path_traversal_is_rejected(make_archive, name):
    with pytest.raises(DbdnError, match="outside"):
        unpack_archive(
            lambda: make_archive("a.png", name.format(Path.cwd())),
            Path("cache/set"),
            SILENT_REPORTER,
        )
    assert not list(Path().rglob("*.png"))


def test_unpack_archive_symlink_is_not_followed():
    unpack_archive(lambda: make_tar("link", "link/out.png"), Path("cache/set"), SILENT_REPORTER)
    assert Path("cache/set/link/out.png").exists() and not Path("out.png").exists()


@pytest.mark.parametrize("make_archive", [make_zip, make_tar])
def test_unpack_archive_truncated_file_leaves_no_directory(make_archive):
    archive = make_archive("a.png", "b.png")
    archive.write_bytes(archive.read_bytes()[:-40])
    with pytest.raises(DbdnError, match="truncated"):
        unpack_archive(lambda: archive, Path("cache/set"), SILENT_REPORTER)
    assert not Path("cache/set").exists()
