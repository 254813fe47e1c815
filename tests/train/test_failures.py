"""A run survives, or saves before, failures of its environment."""

import shutil
import signal
from pathlib import Path

import pytest
from helpers import make_photo, save_image
from train_helpers import TRAIN, compute_distance, load_weights, read_log

from dbdn_cli.utils.files import get_cache_directory
from dbdn_cli.utils.progress import SILENT_REPORTER
from dbdn_train.image_cache import cache_images
from dbdn_train.recipe import Recipe

pytestmark = pytest.mark.usefixtures("tiny_recipe")
COMMAND = (*TRAIN, "--steps", 6, "--out")


def call_in_step_2(monkeypatch, callback):
    original = Recipe.get_learning_rate

    def get_learning_rate(recipe, step, progress):
        if step == 2:
            callback()
        return original(recipe, step, progress)

    monkeypatch.setattr(Recipe, "get_learning_rate", get_learning_rate)


@pytest.mark.parametrize("pattern", ["*.rgb", "*.json"])
@pytest.mark.parametrize("fraction", [0, 0.5, 1])
def test_cache_images_rebuilds_corrupt_entry(pattern, fraction):
    paths = [save_image("a.png")]
    cache_images(paths, 1, 1, SILENT_REPORTER)
    [path] = get_cache_directory().rglob(pattern)
    path.write_bytes(bytes(int(path.stat().st_size * fraction)))
    [image] = cache_images(paths, 1, 1, SILENT_REPORTER)
    assert (image.load_pixels() == make_photo()).all()


def test_train_with_cache_deleted_saves_and_resumes(dbdn, monkeypatch):
    with monkeypatch.context() as patch:
        call_in_step_2(patch, lambda: shutil.rmtree(get_cache_directory() / "decoded"))
        dbdn(*COMMAND, "run", check=False).assert_error("decoded", "Repeat the command")
    assert "Resuming from step 3" in dbdn(*COMMAND, "run").stderr
    dbdn(*COMMAND, "uninterrupted")
    assert compute_distance(load_weights("run"), load_weights("uninterrupted")) == 0


def test_train_under_nohup_ignores_sighup(dbdn, monkeypatch):
    call_in_step_2(monkeypatch, lambda: signal.raise_signal(signal.SIGHUP))
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert dbdn(*COMMAND, "run", "--json").json["steps"] == 6
    finally:
        signal.signal(signal.SIGHUP, previous)


def test_train_with_log_open_on_windows_continues(dbdn, monkeypatch):
    replace = Path.replace

    def replace_unless_open(source, destination):
        if destination.name == "log.csv":
            raise PermissionError(13, "Access is denied", str(source), None, str(destination))
        return replace(source, destination)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_unless_open)
        assert dbdn(*COMMAND, "run").stderr.count("log.csv. Close it") == 1
    assert Path("run/model.safetensors").exists()
    dbdn(*COMMAND, "run")
    assert read_log("run")[-1]["step"] == "6"


def test_resume_after_outputs_appear_in_data_skips_them(dbdn, run_one_step):
    run_one_step(*COMMAND, "images/first")
    dbdn(*COMMAND, "images/second")
    dbdn("upscale", "images/0.png", "-m", "fast", "--compare")
    messages = dbdn(*COMMAND, "images/first").stderr
    assert "Resuming from step 1" in messages and "and 3 others: written by dbdn" in messages
