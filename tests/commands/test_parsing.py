import os
from pathlib import Path

import pytest
from helpers import list_files, save_image

from dbdn_cli import cli


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("upscale a.png --strength half", "--strength half: must be a number."),
        ("upscale a.png -s two", "--scale two: must be a number."),
        ("upscale a.png --quality=200", "--quality 200: must be an integer from 1 to 100."),
        ("batch . --threads 1.5", "--threads 1.5: must be an integer from 1 to 1024."),
        ("batch . --width 1.5", "--width 1.5: give a whole number of pixels"),
        ("batch . --width 18x13cm", "as --width 18cm and --height 13cm."),
        ("batch . --dpi 1,200", "--dpi 1,200: must be a number."),
        ("benchmark -s 2 -s 9", "--scale 2 --scale 9: must be an integer from 2 to 4."),
        ("train --minutes five", "--minutes five: must be a number."),
        ("upscale a.png -s 2 --scale 3", "--scale is given 2 times"),
        ("upscale a.png -m photo -m fast", "--model is given 2 times"),
        ("batch . -o a -o b", "--output is given 2 times"),
        ("train --seed 1 --seed=1", "--seed is given 2 times"),
        ("upscale a.png --scal 3", "--scal: unknown option. Did you mean --scale?"),
        ("upscale a.png -z", "-z: unknown option. See `dbdn upscale --help`."),
        ("--verbose", "--verbose: unknown option."),
        ("models --all", "--all: unknown option."),
        ("upscale a.png -s", "-s: needs a value."),
        ("upscale a.png --strip=1", "--strip: takes no value."),
        ("batch", "DIR is missing. See `dbdn batch --help`."),
        ("batch my photos", "photos: unexpected, since `dbdn batch` takes one DIR. Put quotes"),
        ("upscal a.png", "upscal: no such file, directory or command. Did you mean upscale?"),
        ("missing.jpg", "missing.jpg: no such file, directory or command. The commands are"),
        ("models xyz", "xyz: no such command. The commands are download"),
        ("-q batch .", "Put the command first"),
    ],
)
def test_invalid_option_is_named(dbdn, command, message):
    dbdn(*command.split(), check=False).assert_error(message, exit_code=2)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("a.png", "a_x2.png"),
        ("a.png -s 3 -o out/", "out/a_x3.png"),
        ("-s 3 a.png", "a_x3.png"),
        ("a.png -s 3X", "a_x3.png"),
        ("a.png -s 1,5", "a_x1.5.png"),
        ("a.png --width 1 in --dpi 70", "a_w70.png"),
        ("a.png --width=1 in --dpi 70DPI", "a_w70.png"),
        ("a.png --height 90p", "a_h90.png"),
        ("--height 1 CM photos", "photos/upscaled_h118/b.png"),
        ("photos", "photos/upscaled_x2/b.png"),
        ("-o a photos -r", "a/b.png"),
        ("batch batch", "batch/upscaled_x2/c.png"),
        ("./batch", "batch/upscaled_x2/c.png"),
    ],
)
def test_command_is_inferred_from_existing_path(dbdn, command, expected):
    inputs = [save_image(name).as_posix() for name in ("a.png", "photos/b.png", "batch/c.png")]
    dbdn(*command.split(), "-m", "fast")
    assert list_files() == sorted([*inputs, expected])


def test_switch_can_be_repeated(dbdn):
    assert dbdn("upscale", save_image("a.png"), "-q", "-q").stdout == ""


@pytest.mark.parametrize(
    "command",
    [
        *("batch", "batch . -o", "upscale a.png", "upscale a.png -o", "upscale a.png -m"),
        *("benchmark --data", "train --out", "models download"),
    ],
)
def test_empty_argument_is_usage_error(dbdn, command):
    save_image("a.png")
    dbdn(*command.split(), "", check=False).assert_error("must not be empty", exit_code=2)
    assert os.listdir() == ["a.png"]


@pytest.mark.parametrize(
    ("command", "exit_code", "cause"),
    [
        ("upscale a.png -m missing.safetensors", 1, "missing.safetensors"),
        ("upscale a.png --sharpen", 2, "--sharpen"),
        ("batch nowhere", 1, "nowhere"),
        ("batch . -s 99", 2, "--scale 99"),
        ("benchmark --metric age", 2, "--metric age"),
        ("train --steps 0", 2, "--steps 0"),
        ("models download fotos", 2, "fotos"),
    ],
)
def test_json_after_error_is_one_document(dbdn, command, exit_code, cause):
    save_image("a.png")
    result = dbdn(*command.split(), "--json", check=False)
    assert result.exit_code == exit_code and cause in result.json["error"]


def test_json_as_file_name_is_not_flag(dbdn):
    assert dbdn("upscale", "-s", 0, "--", "--json", check=False).stdout == ""


def test_windows_brackets_are_literal_and_wildcards_expand(dbdn, monkeypatch):
    monkeypatch.setattr(cli, "_IS_WINDOWS", True)
    for name in ("IMG[1].png", "IMG1.png", "out1.png", "[a]/x.png", "[a]/y.png", "a/z.png"):
        save_image(name)
    result = dbdn("upscale", "IMG[1].png", "-o", "out[1].png", "--json")
    assert [(f["input"], f["output"]) for f in result.json["files"]] == [
        ("IMG[1].png", "out[1].png")
    ]
    monkeypatch.setenv("HOME", os.getcwd())
    dbdn("upscale", "[a]/*.png", "-o", "~/out/")
    assert list_files("out") == ["x_x2.png", "y_x2.png"]
    dbdn("upscale", "*.gif", check=False).assert_error("*.gif")


@pytest.mark.parametrize("command", ["upscale", "compare"])
def test_numbers_take_unit_and_decimal_comma(dbdn, command):
    source = save_image("a.png")
    dbdn(command, source, "-m", "fast", "-s", "3", "--strength", "0.5", "-o", "expected.png")
    dbdn(command, source, "-m", "fast", "-s", "×3", "--strength", "0,5", "-o", "actual.png")
    assert Path("actual.png").read_bytes() == Path("expected.png").read_bytes()
