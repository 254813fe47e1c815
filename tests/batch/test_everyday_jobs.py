import os
from pathlib import Path

import av
import numpy as np
import pytest
from helpers import list_files, load_image, make_noise, make_photo, save_image
from PIL import Image

from dbdn_cli.video import conversion

NEAREST = ("-m", "nearest")


def get_size(path):
    with Image.open(path) as image:
        return image.size


def save_video(name, frame_count=3):
    Path(name).parent.mkdir(exist_ok=True)
    with av.open(name, "w") as container:
        stream = container.add_stream("mpeg4", 10, width=32, height=24)
        for index in range(frame_count):
            frame = av.VideoFrame.from_ndarray(make_photo(24, 32, top=60 + index), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return Path(name)


def read_frame_sizes(name):
    with av.open(name) as container:
        return [(frame.width, frame.height) for frame in container.decode(video=0)]


def read_tree():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def test_shop_every_image_reaches_output(dbdn):
    (
        save_image("shop/large.webp", make_photo(90, 120)),
        save_image("shop/wide.jpg", make_photo(9, 150)),
    )
    save_image("shop/small.jpg"), save_image("shop/thumbnail.png", make_photo(4, 5))
    command = (
        "shop",
        "-o",
        "out",
        "-m",
        "fast",
        "--width",
        100,
        "--height",
        100,
        "--format",
        "webp",
    )
    result = dbdn(*command)
    assert {name: get_size(f"out/{name}") for name in list_files("out")} == {
        "large.webp": (120, 90),
        "small.webp": (100, 75),
        "thumbnail.webp": (100, 80),
        "wide.webp": (150, 9),
    }
    assert Path("out/large.webp").read_bytes() == Path("shop/large.webp").read_bytes()
    assert result.stderr.count("already large enough") == 2 and "×16" in result.stderr
    assert "0 done, 4 skipped" in dbdn(*command).stdout


@pytest.mark.parametrize(("name", "is_copied"), [("a.png", True), ("a.jpg", False)])
def test_quality_reencodes_large_image_only_if_lossy(dbdn, name, is_copied):
    save_image(f"in/{name}")
    dbdn("in", "-o", "out", "--width", 2, "--quality", 50)
    assert (Path("out", name).read_bytes() == Path("in", name).read_bytes()) == is_copied


def test_print_size_sets_pixels_dpi_name_and_settings(dbdn):
    save_image("in/a.jpg")
    command = ("in", "-m", "lanczos", "--height", "1IN", "--dpi", 100)
    dbdn(*command, "--width", "7,62 cm", "--fit", "cover")
    with Image.open("in/upscaled_w300h100/a.jpg") as image:
        assert (image.size, image.info["dpi"]) == ((300, 100), (100, 100))
    assert "1 skipped" in dbdn(*command, "--width", "3in", "--fit", "cover").stdout
    dbdn(*command, "--width", "3in", check=False).assert_error("--fit changed")


def test_interpolation_is_tracked_as_model(dbdn):
    pixels = make_noise(5, 4, 3)
    save_image("in/a.png", pixels)
    dbdn("in", "-s", 20, *NEAREST)
    assert np.array_equal(load_image("in/upscaled_x20/a.png"), pixels.repeat(20, 0).repeat(20, 1))
    dbdn("in", "-s", 20, "-m", "bicubic", check=False).assert_error("--model changed")


def test_dry_run_predicts_batch_and_writes_nothing(dbdn):
    save_image("in/done.png"), save_image("in/changed.png")
    command = ("in", "-o", "out", "-m", "fast", "--width", 128, "--update")
    before = read_tree()
    assert "done.png: 64×48 → 128×96" in dbdn(*command, "--dry-run").stdout
    assert read_tree() == before
    dbdn(*command)
    save_image("in/changed.png", make_photo(10, 32)), save_image("in/large.png", make_photo(9, 200))
    save_image("in/unrecorded.png"), save_image("out/unrecorded.png", make_photo(96, 128))
    save_video("in/clip.mp4"), Path("in/corrupt.png").write_text("text")
    before = read_tree()
    preview = dbdn(*command, "--dry-run", "--json", check=False)
    assert read_tree() == before
    actual = dbdn(*command, "--json", check=False)
    assert preview.exit_code == actual.exit_code == 1 and preview.json["estimated_seconds"] > 0
    for planned, done in zip(preview.json["files"], actual.json["files"], strict=True):
        assert planned["status"].replace("planned", "done") == done["status"]
        assert (planned["output"], planned["error"]) == (done["output"], done["error"])
        if planned["status"] == "planned":
            name = done["output"]
            sizes = read_frame_sizes(name) if name.endswith("mp4") else [get_size(name)]
            assert sizes == [tuple(planned["output_size"])] * planned["frames"]
            assert planned["copy"] == name.endswith("large.png")


@pytest.mark.parametrize("name", ["a.jpg", "a.mp4"])
def test_keep_mtime_copies_modification_time(dbdn, name):
    path = (save_video if name.endswith("mp4") else save_image)(f"in/{name}")
    os.utime(path, (0, 1_234_567_890))
    dbdn(path, *NEAREST, "--keep-mtime", "-o", name)
    command = ("in", "-o", "out", *NEAREST, "--keep-mtime")
    dbdn(*command)
    assert os.stat(name).st_mtime == os.stat(f"out/{name}").st_mtime == 1_234_567_890
    result = dbdn(*command)
    assert "1 skipped" in result.stdout and "edited" not in result.stderr


def test_keep_mtime_with_pipe_is_usage_error(dbdn):
    result = dbdn(save_image("a.png"), "-o", "-", "--keep-mtime", check=False)
    result.assert_error("--keep-mtime", exit_code=2)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", ["a.mp4", "a.png", "b.mkv"]),
        ("--format webp", ["a.mp4", "a.webp", "b.mkv"]),
        ("--format mov", ["a.mov", "a.png", "b.mov"]),
        ("--images-only", ["a.png"]),
    ],
)
def test_batch_format_applies_to_its_file_type(dbdn, flags, expected):
    save_image("in/a.png"), save_video("in/a.mp4"), save_video("in/b.avi")
    dbdn("in", "-o", "out", *NEAREST, *flags.split())
    assert list_files("out") == expected
    for name in expected:
        if not name.endswith(("png", "webp")):
            assert read_frame_sizes(f"out/{name}") == [(64, 48)] * 3


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("a.mp4 -o b.gif", "a.mp4 is a video"),
        ("a.png -o b.mp4", "a.png is an image"),
        ("a.png -o b.cbz", "a.png is an image"),
        ("a.mp4 --format png", "no input is one"),
        ("a.png --format mkv", "no input is one"),
    ],
)
def test_format_of_another_file_type_is_usage_error(dbdn, command, message):
    save_image("a.png"), save_video("a.mp4")
    dbdn(*command.split(), check=False).assert_error(message, exit_code=2)


def test_batch_of_photos_does_not_fail_for_videos(dbdn, monkeypatch):
    save_image("in/a.png"), save_video("in/copied.mp4"), save_video("out/copied.mp4")
    Path("in/corrupt.avi").write_text("text"), Path("in/link.mov").symlink_to("missing")
    result = dbdn("in", "-o", "out", *NEAREST)
    assert "1 done, 0 skipped, 0 failed" in result.stdout and result.stderr.count("ignored") == 3
    monkeypatch.setattr(conversion, "find_spec", lambda name: None)
    assert "[video]" in dbdn("in", *NEAREST).stderr
    dbdn("in/copied.mp4", check=False).assert_error("[video]")


def test_upscale_dry_run_reports_existing_output(dbdn):
    save_image("a.png"), save_image("b.png"), save_image("b_x2.png"), save_video("c.mp4")
    before = read_tree()
    result = dbdn("a.png", "b.png", "c.mp4", *NEAREST, "--dry-run", check=False)
    result.assert_error("b_x2.png exists")
    assert "c.mp4: 32×24 → 64×48, 3 frames, as c_x2.mp4" in result.stdout
    assert "2 to do, 0 skipped, 1 would fail" in result.stdout and read_tree() == before


def test_directory_named_like_unit_is_path(dbdn):
    save_image("in/a.png")
    dbdn("batch", *NEAREST, "--width", 128, "in")
    assert get_size("in/upscaled_w128/a.png") == (128, 96)


def test_batch_of_only_pdfs_says_how_to_extract_images(dbdn):
    Path("in").mkdir(), Path("in/a.pdf").write_text("%PDF-1.4\n")
    dbdn("in", check=False).assert_error("no images", "a.pdf: is a PDF", "pdfimages")


@pytest.mark.parametrize("path", ["in", "in/a.png"])
@pytest.mark.parametrize(("extension", "warns"), [("png", True), ("tif", True), ("jpg", False)])
def test_quality_without_lossy_output_warns(dbdn, path, extension, warns):
    save_image("in/a.png")
    document = dbdn(path, *NEAREST, "--quality", 50, "--format", extension, "--json").json
    assert any("--quality 50 has no effect" in text for text in document["notices"]) == warns
