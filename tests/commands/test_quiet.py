"""Runs real processes, because native libraries write to stderr directly, and at exit."""

import subprocess
from pathlib import Path

import pytest
from helpers import DBDN_COMMAND, FIXTURES, list_files, make_photo, save_image, save_random_weights

from dbdn_cli.models.dbdn.config import NetworkConfig
from dbdn_cli.utils.files import get_cache_directory


def assert_quiet_success(*arguments):
    process = subprocess.run([*DBDN_COMMAND, *arguments, "-q"], capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")


@pytest.mark.parametrize(
    "command",
    ["upscale in/a.png --compare", "batch in", "benchmark --data in --report r.html", "models"],
)
def test_quiet_command_prints_nothing(command):
    save_image("in/a.png")
    assert_quiet_success(*command.split())


def test_quiet_first_export_prints_nothing():
    save_random_weights("model.safetensors", NetworkConfig("small", 8, 8, 1, 1), 2)
    assert_quiet_success(
        "upscale", save_image("a.png"), "-m", "model.safetensors", "--device", "cpu"
    )
    assert list_files(get_cache_directory() / "graphs")


def test_quiet_train_prints_nothing():
    save_image("in/a.png", make_photo(100, 100))
    options = ["--recipe", FIXTURES / "0.3.0/recipe.toml", "--steps", "2", "--threads", "1"]
    assert_quiet_success("train", *options, "--data", "in", "--out", "run")
    assert Path("run/model.safetensors").exists()
