import io
import os
import struct
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import list_files, load_image, make_noise, make_photo, save_image
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from dbdn_cli.batch import archives

NEAREST = ("-m", "nearest")


def encode_image(format="PNG", pixels=None):
    buffer = io.BytesIO()
    Image.fromarray(make_photo(12, 16) if pixels is None else pixels).save(buffer, format)
    return buffer.getvalue()


def save_archive(name, members, compression=zipfile.ZIP_DEFLATED):
    Path(name).parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(name, "w", compression) as archive:
        archive.comment = b"a comment"
        for member_name, data in members.items():
            archive.writestr(zipfile.ZipInfo(member_name, (2001, 2, 3, 4, 5, 6)), data, compression)
    return Path(name)


def load_archive(name):
    with zipfile.ZipFile(name) as archive:
        return {member.filename: archive.read(member) for member in archive.infolist()}


def test_archive_keeps_names_order_dates_and_other_members(dbdn):
    members = {
        "z/10.jpg": encode_image("JPEG"),
        "ComicInfo.xml": b"<ComicInfo/>",
        "empty/": b"",
        "z/2.tif": encode_image("TIFF"),
        "__MACOSX/._1.png": b"a resource fork",
        "ページ.png": encode_image(),
        "misnamed.jpg": encode_image(),
    }
    dbdn(save_archive("book.cbz", members), "-m", "fast")
    output = load_archive("book_x2.cbz")
    assert list(output) == list(members)
    for name in ("ComicInfo.xml", "empty/", "__MACOSX/._1.png"):
        assert output.pop(name) == members[name]
    for name, data in output.items():
        Path("page").write_bytes(members[name])
        dbdn("upscale", "page", "-m", "fast", "-o", "out/", "--overwrite")
        (expected_path,) = Path("out").glob("page*")
        assert (
            np.abs(load_image(io.BytesIO(data)) - load_image(expected_path).astype(int)).max() <= 1
        )
        expected_path.unlink()
    with zipfile.ZipFile("book_x2.cbz") as archive:
        assert archive.comment == b"a comment"
        assert {member.date_time for member in archive.infolist()} == {(2001, 2, 3, 4, 5, 6)}


@settings(max_examples=12)
@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40)), min_size=1, max_size=14))
def test_archive_pages_stay_with_their_names(dbdn, sizes):
    pages = {f"{-i}.png": make_noise(*size, 3, seed=i) for i, size in enumerate(sizes)}
    save_archive("a.zip", {name: encode_image(pixels=pixels) for name, pixels in pages.items()})
    dbdn("a.zip", *NEAREST, "-s", 3, "--threads", 3, "--overwrite")
    output = load_archive("a_x3.zip")
    assert list(output) == list(pages)
    for name, pixels in pages.items():
        assert np.array_equal(
            load_image(io.BytesIO(output[name])), pixels.repeat(3, 0).repeat(3, 1)
        )


def test_archive_format_applies_to_pages_without_collisions(dbdn):
    save_archive(
        "a.cbz",
        {"1.jpg": encode_image("JPEG"), "1.png": encode_image(), "1.WEBP": encode_image("WEBP")},
    )
    dbdn("a.cbz", *NEAREST, "--format", "webp", "-o", "b.zip")
    output = load_archive("b.zip")
    assert list(output) == ["1_jpg.webp", "1_png.webp", "1.WEBP"]
    assert {Image.open(io.BytesIO(data)).format for data in output.values()} == {"WEBP"}


def test_archive_keeps_bytes_of_shift_jis_name(dbdn):
    name = "漫画.png".encode("shift_jis")
    path = save_archive("a.cbz", {"XXXX.png": encode_image()})
    path.write_bytes(path.read_bytes().replace(b"XXXX.png", name))
    dbdn(path, *NEAREST)
    with zipfile.ZipFile("a_x2.cbz", metadata_encoding="shift_jis") as archive:
        assert archive.namelist() == ["漫画.png"] and archive.testzip() is None


def test_archive_member_names_are_never_paths(dbdn, tmp_path, monkeypatch):
    Path("temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    members = {
        "../up.png": encode_image(),
        f"{tmp_path}/absolute.png": encode_image(),
        "../a": b"a",
    }
    dbdn(save_archive("in/a.zip", members), *NEAREST)
    assert list(load_archive("in/a_x2.zip")) == list(members)
    assert list_files() == ["in/a.zip", "in/a_x2.zip"]


@pytest.mark.parametrize("length", [0, 20, 400], ids=["empty", "header", "pixels"])
def test_archive_bad_page_fails_and_is_named(dbdn, length):
    pages = {f"{index}.png": encode_image() for index in range(12)}
    pages["7.png"] = pages["7.png"][:length]
    save_archive("in/a.cbz", pages), save_archive("in/b.cbz", {"1.png": encode_image()})
    save_image("in/cover.png")
    dbdn("in", *NEAREST, "-o", "out", check=False).assert_error("a.cbz: 7.png: ")
    assert list_files("out") == ["b.cbz", "cover.png"]


def test_archive_member_with_wrong_checksum_is_named(dbdn):
    path = save_archive(
        "a.zip", {"1.png": encode_image(), "b.txt": b"original"}, zipfile.ZIP_STORED
    )
    path.write_bytes(path.read_bytes().replace(b"original", b"modified"))
    dbdn(path, *NEAREST, check=False).assert_error("a.zip: b.txt: ", "corrupt")
    assert list_files() == ["a.zip"]


def test_archive_past_expansion_limit_is_rejected(dbdn, monkeypatch):
    save_archive("a.zip", {"1.png": encode_image(), "zeros": bytes(2_000_000)})
    dbdn("a.zip", *NEAREST, "-o", "b.zip")
    monkeypatch.setattr(archives, "_MIN_EXPANSION_LIMIT", 1_000_000)
    dbdn("a.zip", *NEAREST, check=False).assert_error("expands to 2.0 MB", "100 times")


def save_unusable_archives():
    save_archive("in/documents.zip", {"a.txt": b"text"})
    data = bytearray(save_archive("in/encrypted.zip", {"1.png": encode_image()}).read_bytes())
    Path("in/truncated.zip").write_bytes(data[:-30])
    data[data.rindex(b"PK\1\2") + 8] |= 1
    Path("in/encrypted.zip").write_bytes(data)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("documents", "no images"), ("encrypted", "is encrypted"), ("truncated", "is corrupt")],
)
def test_upscale_unusable_archive_fails(dbdn, name, cause):
    save_unusable_archives()
    dbdn(f"in/{name}.zip", check=False).assert_error(name, cause)


def test_batch_ignores_unusable_archives_only_beside_images(dbdn):
    save_unusable_archives()
    document = dbdn("in", *NEAREST, "--json", check=False).json
    assert [file["status"] for file in document["files"]] == ["failed", "failed"]
    save_image("in/a.png")
    document = dbdn("in", *NEAREST, "--json").json
    assert [file["status"] for file in document["files"]] == ["done"]
    assert document["ignored"]["files"] == 3
    assert any("encrypted.zip: ignored: is encrypted" in text for text in document["notices"])


def test_batch_tracks_archive_and_its_page_format(dbdn):
    save_archive("in/a.cbz", {"1.png": encode_image()})
    command = ("in", "-o", "out", *NEAREST)
    dbdn(*command)
    assert "1 skipped" in dbdn(*command).stdout
    dbdn(*command, "--format", "jpg", check=False).assert_error("--format changed")
    dbdn(*command, "--format", "jpg", "--update")
    assert list(load_archive("out/a.cbz")) == ["1.jpg"]


def test_archive_page_warnings_are_grouped(dbdn):
    pages = {f"{index}.jpg": encode_image("JPEG") for index in range(3)}
    result = dbdn(save_archive("a.cbz", pages), "--width", 10, *NEAREST)
    assert result.stderr.startswith("a.cbz: 0.jpg and 2 more: at 16×12 it is already large enough")
    assert load_archive("a_w10.cbz") == pages


def test_zip_named_cbr_becomes_cbz(dbdn):
    dbdn(save_archive("a.cbr", {"1.png": encode_image()}), *NEAREST)
    assert sorted(os.listdir()) == ["a.cbr", "a_x2.cbz"]


def test_archive_strip_cleans_large_page_and_warns_of_copied_members(dbdn):
    exif, page = Image.Exif(), io.BytesIO()
    exif[0x010F] = "secret"
    Image.fromarray(make_photo(12, 16)).save(page, "JPEG", exif=exif)
    members = {"empty/": b"", "1.jpg": page.getvalue(), "1.mov": b"secret", "1.xmp": b"secret"}
    command = (save_archive("a.zip", members), *NEAREST, "--width", 10)
    assert "metadata" not in dbdn(*command, "-o", "b.zip").stderr
    assert "1.mov and 1 more: copied with any metadata" in dbdn(*command, "--strip").stderr
    assert b"secret" not in load_archive("a_w10.zip")["1.jpg"]


def test_archive_keeps_utc_timestamps_and_drops_other_extra_fields(dbdn):
    unix_field = struct.pack("<HHBi", 0x5455, 5, 1, 1_000_000_001)
    ntfs_field = struct.pack("<HH4xHH3Q", 0x000A, 32, 1, 24, *[2**57] * 3)
    with zipfile.ZipFile("a.zip", "w") as archive:
        for name, field in (("1.png", unix_field), ("a.txt", ntfs_field)):
            member = zipfile.ZipInfo(name)
            member.extra = struct.pack("<HH2x", 0xD935, 2) + field
            archive.writestr(member, encode_image())
    dbdn("a.zip", *NEAREST)
    with zipfile.ZipFile("a_x2.zip") as archive:
        assert [member.extra for member in archive.infolist()] == [unix_field, ntfs_field]
