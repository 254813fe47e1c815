import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    DBDN_COMMAND,
    compute_mean_difference,
    list_files,
    load_image,
    make_photo,
    save_image,
)
from PIL import Image, ImageSequence
from PIL.ExifTags import Base

from dbdn_cli import Upscaler, __version__
from dbdn_cli.models import catalog


def test_upscale_default_output_equals_api_result(dbdn):
    result = dbdn("upscale", save_image("sub/photo.png"), "-s", 3)
    assert Path(result.stdout.strip()) == Path("sub/photo_x3.png")
    assert (load_image("sub/photo_x3.png") == Upscaler(model="photo", scale=3)(make_photo())).all()


@pytest.mark.parametrize(
    ("flags", "name", "size"),
    [
        (["-s", "1"], "a_x1.png", (48, 64)),
        (["--width", "64"], "a_w64.png", (48, 64)),
        (["--width", "999", "--height", "48"], "a_w999h48.png", (48, 64)),
        (["-s", "1.5"], "a_x1.5.png", (72, 96)),
        (["-s", "16", "-m", "fast"], "a_x16.png", (768, 1024)),
        (["--width", "100"], "a_w100.png", (75, 100)),
        (["--height", "101"], "a_h101.png", (101, 135)),
        (["--width", "999", "--height", "96"], "a_w999h96.png", (96, 128)),
        (["-o", "new/"], "new/a_x2.png", (96, 128)),
        (["-o", "new/b.JPG"], "new/b.JPG", (96, 128)),
        (["--format", "jpeg"], "a_x2.jpeg", (96, 128)),
    ],
)
def test_upscale_flags_set_output_name_and_size(dbdn, flags, name, size):
    dbdn("upscale", save_image("a.png"), *flags)
    assert list_files() == ["a.png", name] and load_image(name).shape[:2] == size


@pytest.mark.parametrize(
    "flags",
    [
        *(["-s", value] for value in ("0.99", "0", "17", "nan", "two")),
        ["-s", "2", "--width", "100"],
        ["--format", "pdf"],
        ["-o", "a.pdf"],
        ["-o", "b.png", "--format", "jpg"],
        ["b.png", "-o", "c.png"],
        ["--strength", "half"],
        ["--tile", "-1"],
        ["--threads", "0"],
        ["--device", "tpu"],
        ["-m", "fotos"],
        ["-o", "-", "--json"],
        ["b.png", "-o", "-"],
        ["-"],
        ["--sharpen"],
    ],
)
def test_upscale_invalid_flags_exit_with_usage_error(dbdn, flags):
    dbdn("upscale", save_image("a.png"), *flags, check=False).assert_error(exit_code=2)
    assert list_files() == ["a.png"]


def test_upscale_unsatisfiable_request_reports_cause(dbdn):
    dbdn("upscale", save_image("a.png"), "--device", "cuda:99", check=False).assert_error("cuda:99")
    dbdn("upscale", ".", check=False).assert_error("dbdn batch")


def test_upscale_existing_output_requires_overwrite(dbdn):
    Path("a_x2.png").write_text("existing")
    dbdn("upscale", save_image("a.png"), check=False).assert_error("a_x2.png", "--overwrite")
    assert Path("a_x2.png").read_text() == "existing"
    dbdn("upscale", "a.png", "--overwrite")
    assert load_image("a_x2.png").shape == (96, 128, 3)


def test_upscale_output_that_is_an_input_is_rejected(dbdn):
    before = save_image("a.png").read_bytes()
    Path("soft.png").symlink_to("a.png")
    Path("hard.png").hardlink_to("a.png")
    for output in ("a.png", "./a.png", "soft.png", "hard.png"):
        dbdn("upscale", "a.png", "-o", output, "--overwrite", check=False).assert_error(
            "is an input"
        )
    dbdn("upscale", "a.png", save_image("a_x2.png"), "--overwrite", check=False).assert_error(
        "is an input"
    )
    assert Path("a.png").read_bytes() == Path("a_x2.png").read_bytes() == before


def test_upscale_duplicate_names_and_missing_input_writes_other_outputs(dbdn):
    input_paths = [save_image("x/a.png"), "missing.png", save_image("y/a.png", make_photo(9, 9))]
    result = dbdn("upscale", *input_paths, "-o", "out", "--json", check=False)
    files = result.json["files"]
    assert (result.exit_code, result.stderr) == (1, "")
    assert [file["status"] for file in files] == ["done", "failed", "done"]
    assert [load_image(file["output"]).shape[0] for file in files[::2]] == [96, 18]
    assert "missing.png" in files[1]["error"] and files[0]["error"] is None
    assert files[0]["input"] == str(input_paths[0]) and files[0]["seconds"] > 0


@pytest.mark.parametrize(
    "stem", ["my photo", "写真 é", "a[0]", "[red]a", "v1.2.final", "-dash", "100%s{0}", "n" * 245]
)
def test_upscale_unusual_file_name_succeeds(dbdn, stem):
    assert dbdn("upscale", "--", save_image(f"{stem}.png")).stdout == f"{stem}_x2.png\n"
    assert Path(f"{stem}_x2.png").exists()


@pytest.mark.parametrize("stem", ["n" * 250, "写" * 83])
def test_upscale_long_names_are_shortened_and_unique_with_warning(dbdn, stem):
    input_paths = [
        save_image(f"{stem[:-41]}{size}{stem[-41:]}.png", make_photo(size, size)) for size in (7, 9)
    ]
    for input_path in input_paths:
        result = dbdn("upscale", input_path, "--compare")
        output, comparison = result.stdout.splitlines()
        assert result.stderr.count("name is too long") == 1
        assert output.startswith(input_path.name[:20]) and output.endswith("_x2.png")
        assert len(load_image(output)) == 2 * len(load_image(input_path))
        assert comparison.endswith("_x2_compare.png") and Path(comparison).exists()


def test_upscale_process_substitution_writes_to_working_directory(dbdn):
    read_descriptor, write_descriptor = os.pipe()
    with open(write_descriptor, "wb") as pipe:
        pipe.write(save_image("a.png").read_bytes())
    with open(read_descriptor):
        (file,) = dbdn("upscale", f"/dev/fd/{read_descriptor}", "--json").json["files"]
    assert file["input"] == f"/dev/fd/{read_descriptor}"
    assert file["output"] == f"{read_descriptor}_x2.png"
    assert (load_image(file["output"]) == Upscaler()(make_photo())).all()


def test_upscale_control_characters_are_escaped(dbdn):
    result = dbdn("upscale", save_image("a\x1b[2J\n.png"), "b\x1b]0;\x07\n.png", check=False)
    assert result.stdout == "a\\x1b[2J\\n_x2.png\n" and result.stderr.count("\n") == 1
    assert "\x1b" not in result.stderr


def test_upscale_quiet_prints_nothing(dbdn):
    result = dbdn("upscale", save_image("a.png"), "--quiet")
    assert (result.stdout, result.stderr) == ("", "")


@pytest.mark.parametrize("extension", ["png", "tif"])
def test_upscale_pipe_writes_complete_image_or_nothing(extension):
    data = save_image(f"a.{extension}").read_bytes()
    command = [*DBDN_COMMAND, "upscale", "-", "-o", "-"]
    Path("out").write_bytes(subprocess.run(command, input=data, capture_output=True).stdout)
    assert (load_image("out") == Upscaler()(make_photo())).all()
    truncated = subprocess.run(command, input=data[:-900], capture_output=True)
    assert (truncated.returncode, truncated.stdout) == (1, b"") and truncated.stderr.startswith(
        b"Error: -: corrupt"
    )


def test_upscale_compare_shows_most_detailed_crop(dbdn):
    pixels = np.full((400, 300, 3), 128, np.uint8)
    pixels[300:, 200:] = make_photo(100, 100)
    dbdn("upscale", save_image("a.png", pixels), "-s", 4, "-m", "fast", "--compare")
    comparison = load_image("a_x4_compare.png")
    assert comparison.shape == (512, 968, 3) and comparison[32:, :480].std() > 30
    assert 0 < abs(comparison[32:, :480].astype(int) - comparison[32:, 488:]).mean() < 8


@pytest.mark.parametrize("strength", ["-0.1", "1.5", "nan", "inf"])
@pytest.mark.parametrize("arguments", [("upscale", "in/a.png"), ("batch", "in")])
def test_invalid_strength_is_usage_error_and_creates_nothing(dbdn, arguments, strength):
    save_image("in/a.png")
    result = dbdn(*arguments, "--strength", strength, check=False)
    result.assert_error("--strength", strength, exit_code=2)
    assert os.listdir("in") == ["a.png"]


@pytest.mark.parametrize("scale", [1, 2.5])
@pytest.mark.parametrize("extension", ["png", "webp", "tif"])
def test_upscale_strength_applies_to_every_frame(dbdn, extension, scale):
    frames = [np.dstack([make_photo(top=top), make_photo()[..., 0] | 1]) for top in (0, 60, 120)]
    other_images = [Image.fromarray(frame) for frame in frames[1:]]
    options = {"save_all": True, "append_images": other_images, "lossless": True}
    input_path = save_image(f"a.{extension}", frames[0], **options)
    dbdn("upscale", input_path, "-s", scale, "-m", "fast", "--strength", 0.4)
    upscaler = Upscaler("fast", scale, strength=0.4)
    with Image.open(f"a_x{scale}.{extension}") as image:
        results = [np.asarray(frame) for frame in ImageSequence.Iterator(image)]
    np.testing.assert_array_equal(results, [upscaler(frame) for frame in frames])


@pytest.mark.parametrize("strength", [0, 0.5])
@pytest.mark.parametrize("scale", [1, 2])
def test_upscale_strength_truncated_input_writes_nothing(dbdn, scale, strength):
    Path("a.png").write_bytes(save_image("a.png").read_bytes()[:-900])
    result = dbdn("upscale", "a.png", "-s", scale, "--strength", strength, check=False)
    result.assert_error("a.png", "corrupt")
    assert list_files() == ["a.png"]


@pytest.mark.parametrize("strength", [0, 1])
@pytest.mark.parametrize("extension", ["png", "jpg", "tif", "webp", "avif"])
def test_upscale_scale_1_keeps_oriented_size_and_metadata(dbdn, extension, strength):
    exif = Image.Exif()
    exif.update({Base.Orientation: 6, Base.Artist: "Ada"})
    input_path = save_image("a.jpg", exif=exif, dpi=(300, 300))
    dbdn("upscale", input_path, "-s", 1, "--strength", strength, "--format", extension)
    with Image.open(f"a_x1.{extension}") as image:
        tags = image.getexif()
        assert tags[Base.Artist] == "Ada" and tags.get(Base.Orientation, 1) == 1
        dpi = image.info["dpi"][0] if "dpi" in image.info else tags[Base.XResolution]
        assert float(dpi) == pytest.approx(300, abs=0.01) and image.size == (48, 64)
        assert compute_mean_difference(image, np.rot90(load_image(input_path), -1)) < 4


def test_upscale_compare_at_scale_1_shows_input_and_output(dbdn):
    dbdn("upscale", save_image("a.png"), "-s", 1, "--compare")
    comparison = load_image("a_x1_compare.png")
    np.testing.assert_array_equal(comparison[32:, :64], make_photo())
    np.testing.assert_array_equal(comparison[32:, 188:252], load_image("a_x1.png"))


def test_batch_scale_1_applies_strength_and_never_reads_its_output(dbdn):
    save_image("in/a.png")
    for _ in range(2):
        dbdn("batch", "in", "-r", "-s", 1, "--strength", 0.5)
    assert list_files("in") == ["a.png", "upscaled_x1/a.png"]
    expected = Upscaler(scale=1, strength=0.5)(make_photo())
    np.testing.assert_array_equal(load_image("in/upscaled_x1/a.png"), expected)


def test_upscale_default_scale_warning_is_only_for_files_and_urls(dbdn, server, monkeypatch):
    models, path = catalog.load_catalog(), catalog.BUNDLED_DIRECTORY / "fast_x4.safetensors"
    monkeypatch.setitem(models, "fast", catalog.NamedModel("", {4: models["fast"].scales[4]}))
    arguments = ("upscale", save_image("a.png"), "--overwrite", "-m")
    for model in (path, server.add_file("m.safetensors", path.read_bytes())):
        assert "Add -s 4" in dbdn(*arguments, model).stderr
        assert "Add -s 4" not in dbdn(*arguments, model, "-s", 2).stderr
    assert dbdn(*arguments, "fast").stderr == ""


@pytest.mark.parametrize("command", ["", "upscale", "batch", "benchmark", "train", "models"])
def test_help_of_each_command_has_examples(dbdn, command):
    assert f"  dbdn {command}" in dbdn(*command.split(), "--help").stdout.partition("Examples:")[2]


def test_cli_prints_version_and_completions(dbdn):
    assert dbdn("--version").stdout == f"dbdn {__version__}\n"
    environment = {
        "_DBDN_COMPLETE": "complete_bash",
        "COMP_WORDS": "dbdn upscale --sea",
        "COMP_CWORD": "2",
    }
    assert subprocess.check_output(DBDN_COMMAND, env=os.environ | environment).split() == [
        b"--seamless"
    ]
