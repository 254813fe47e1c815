import hashlib
import multiprocessing
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from filelock import FileLock
from helpers import (
    compute_max_difference,
    compute_mean_difference,
    compute_reference_scores,
    load_image,
    make_noise,
    make_photo,
    save_image,
)
from PIL import Image
from train_helpers import TINY, TRAIN, compute_distance, load_weights, read_log, run_two_processes

from dbdn_cli import Upscaler
from dbdn_cli.datasets import training
from dbdn_cli.images import resample
from dbdn_cli.models.catalog import Model
from dbdn_cli.models.dbdn.serialization import load_network
from dbdn_cli.models.dbdn.weights import open_weights
from dbdn_cli.utils.download import RemoteFile
from dbdn_cli.utils.progress import SILENT_REPORTER
from dbdn_train import distributed, loop
from dbdn_train.image_cache import cache_images
from dbdn_train.patches import PatchDataset
from dbdn_train.recipe_files import load_recipe
from dbdn_train.run import TrainingRun
from dbdn_train.trainer import convert_to_batch

pytestmark = pytest.mark.usefixtures("tiny_recipe")
# Sends itself a signal in step 30. A mock clock gives a checkpoint after every 20th step.
SIGNALING_SCRIPT = """
import itertools, os, signal, sys, types
from dbdn_cli import cli
from dbdn_train import loop
from dbdn_train.recipe import Recipe
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
number, original = int(sys.argv.pop(1)), Recipe.get_learning_rate
def get_learning_rate(recipe, step, progress):
    if step == 30:
        os.kill(os.getpid(), number)
    return original(recipe, step, progress)
Recipe.get_learning_rate = get_learning_rate
loop.time = types.SimpleNamespace(monotonic=itertools.count().__next__)
cli.main()
"""


def test_train_beats_bicubic_and_model_works_in_every_command(dbdn):
    summary = dbdn(*TRAIN, "--steps", 300, "--out", "run", "--json").json
    assert summary["validation_psnr"] > summary["validation_bicubic_psnr"]
    assert [row["step"] for row in read_log("run")][-1] == "300" and load_image(
        "run/curves.png"
    ).std()
    model = ("-m", "run/model.safetensors")
    dbdn("batch", "images", *model)
    dbdn("upscale", "images/0.png", *model, "-o", "sr.png")
    assert (load_image("sr.png") == load_image("images/upscaled_x2/0.png")).all()
    scores = dbdn("benchmark", "--data", "images/0.png", *model, "-m", "bicubic", "--json").json
    assert scores["results"][0]["psnr"] > scores["results"][1]["psnr"]


@pytest.mark.parametrize(
    "stop_signal", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL]
)
def test_resume_after_signal_gives_same_weights(dbdn, stop_signal):
    command = [*TRAIN, "--steps", "90", "--seed", "7", "--out"]
    stopped = subprocess.run(
        [sys.executable, "-c", SIGNALING_SCRIPT, str(int(stop_signal)), *command, "interrupted"]
    )
    assert stopped.returncode == (-9 if stop_signal == signal.SIGKILL else 130)
    step = 20 if stop_signal == signal.SIGKILL else 32
    assert f"Resuming from step {step}" in dbdn(*command, "interrupted").stderr
    dbdn(*command, "uninterrupted")
    assert compute_distance(load_weights("interrupted"), load_weights("uninterrupted")) == 0


@pytest.mark.parametrize("change", ["delete", "overwrite", "rename"])
def test_resume_after_init_file_changed_gives_same_weights(dbdn, run_one_step, change):
    dbdn(*TRAIN, "--steps", 2, "--out", "initial")
    command, init = (*TRAIN, "--steps", 9, "--out"), "initial"
    dbdn(*command, "uninterrupted", "--init", init)
    run_one_step(*command, "run", "--init", init)
    if change == "delete":
        shutil.rmtree(init)
    elif change == "overwrite":
        shutil.copy(Model("fast").get_weights(2).path, "initial/model.safetensors")
    else:
        init = Path(init).rename("renamed")
    assert "Resuming from step 1" in dbdn(*command, "run", "--init", init).stderr
    assert compute_distance(load_weights("uninterrupted"), load_weights("run")) == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--init", "photo", "--steps", 2], "init was fast and is now photo"),
        (["--steps", 2], "init was fast and is now not set"),
        (["--init", "fast"], "steps was 2 and is now not set"),
        (["--init", "fast", "--minutes", 2], "minutes was not set and is now 2"),
        (["--init", "fast", "--steps", 2, "--seed", 1], "seed was 0 and is now 1"),
        (["--init", "fast", "--steps", 2, "-s", 3], "scale was 2 and is now 3"),
    ],
)
def test_resume_with_changed_flag_names_it(dbdn, run_one_step, flags, message):
    run_one_step(*TRAIN, "--out", "run", "--init", "fast", "--steps", 2)
    dbdn(*TRAIN, "--out", "run", *flags, check=False).assert_error(message, "--out", exit_code=2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"quick"', '"classic"', "recipe was quick and is now classic"),
        ("growth = 8", "growth = 4", "network.growth was 8 and is now 4"),
        ("batch_size = 4", "", "batch_size was 4 and is now not set"),
        ("batch_size = 4", "batch_size = 4\nsoftened = 0.5", "softened was 0.0 and is now 0.5"),
    ],
)
def test_resume_with_edited_recipe_names_key(dbdn, run_one_step, old, new, message):
    run_one_step(*TRAIN)
    Path("tiny.toml").write_text(TINY.format("").replace(old, new))
    dbdn(*TRAIN, check=False).assert_error(message, exit_code=2)


def test_train_into_directory_without_checkpoint_keeps_its_files(dbdn):
    Path("log.csv").write_text("mine")
    dbdn(*TRAIN, "--out", ".", check=False).assert_error("log.csv", "--out")
    assert Path("log.csv").read_text() == "mine"


def test_train_into_locked_directory_fails(dbdn):
    with FileLock("run/.lock"):
        dbdn(*TRAIN, "--out", "run", check=False).assert_error("another run")


def test_resume_with_other_steps_or_images_keeps_checkpoint(dbdn):
    command = (*TRAIN, "--out", "run", "--steps")
    dbdn(*command, 2)
    before = Path("run/checkpoint.safetensors").read_bytes()
    dbdn(*command, 3, check=False).assert_error("steps was 2 and is now 3", exit_code=2)
    save_image("images/new.png")
    dbdn(*command, 2, check=False).assert_error("data was 3 pictures", exit_code=2)
    assert Path("run/checkpoint.safetensors").read_bytes() == before


def test_train_on_divergence_keeps_last_valid_checkpoint(dbdn):
    Path("tiny.toml").write_text(TINY.format('optimizer = "adam"\nlearning_rate = 1e6'))
    dbdn(*TRAIN, "--steps", 50, "--out", "run", check=False).assert_error("not finite")
    saved = open_weights(Path("run/checkpoint.safetensors")).load_tensors("network")
    assert all(np.abs(tensor).max() < 2 for tensor in saved.values())
    assert not Path("run/model.safetensors").exists()


def test_train_with_two_processes_matches_one(dbdn):
    Path("tiny.toml").write_text(TINY.format('optimizer = "adam"'))
    command = [*TRAIN, "--steps", "20", "--out"]
    run_two_processes("-m", "dbdn_cli", *command, "two")
    dbdn(*command, "one")
    assert compute_distance(load_weights("one"), load_weights("two")) < 1e-3
    assert float(read_log("one")[-1]["loss"]) == pytest.approx(
        float(read_log("two")[-1]["loss"]), rel=1e-4
    )


def test_init_from_other_scale_keeps_all_but_tail(dbdn):
    dbdn(*TRAIN, "--steps", 20, "--out", "x2")
    Path("tiny.toml").write_text(TINY.format("learning_rate = 1e-9"))
    dbdn(*TRAIN, "--steps", 1, "--init", "x2/model.safetensors", "-s", 3, "--out", "x3")
    body = {name: tensor for name, tensor in load_weights("x2").items() if "tail" not in name}
    assert (
        compute_distance(body, load_weights("x3")) < 1e-6
        and len(load_weights("x3")["tail.bias"]) == 27
    )


def test_added_blocks_preserve_output_and_receive_updates(dbdn):
    dbdn(*TRAIN, "--steps", 20, "--out", "shallow")
    Path("tiny.toml").write_text(TINY.format("added_blocks = 2"))
    for steps in (1, 10):  # SOAP's first step moves nothing
        dbdn(*TRAIN, "--steps", steps, "--init", "shallow", "--out", steps)
    shallow, deep = (load_network(Model(run).get_weights(2)) for run in ("shallow", "1"))
    image = torch.rand(1, 3, 20, 20, generator=torch.Generator().manual_seed(0))
    assert len(deep.blocks) == 4 and torch.allclose(deep(image), shallow(image), atol=1e-6)
    new_layer = "blocks.3.layers.0.weight"
    assert np.abs(load_weights("10")[new_layer] - load_weights("1")[new_layer]).max() > 1e-3


def test_added_blocks_when_dropped_restore_model(dbdn):
    dbdn(*TRAIN, "--steps", 5, "--out", "0")
    for init, added in ((0, 2), (2, -2)):
        Path("tiny.toml").write_text(TINY.format(f"added_blocks = {added}"))
        dbdn(*TRAIN, "--steps", 1, "--init", init, "--out", f"./{added}")
    assert load_weights("-2").keys() == load_weights("0").keys()
    assert compute_distance(load_weights("0"), load_weights("-2")) < 1e-6


def test_added_blocks_in_paper_variant_at_other_scale_preserve_features(dbdn):
    recipe = TINY + 'variant = "dbdn"'
    Path("tiny.toml").write_text(recipe.format(""))
    dbdn(*TRAIN, "--steps", 3, "--out", "x2")
    Path("tiny.toml").write_text(recipe.format("added_blocks = 1"))
    dbdn(*TRAIN, "--steps", 1, "--init", "x2", "-s", 3, "--out", "x3")
    shallow, deep = (load_network(Model(f"x{scale}").get_weights(scale)) for scale in (2, 3))
    features = torch.rand(1, 8, 9, 9, generator=torch.Generator().manual_seed(0))
    assert len(deep.blocks) == 3
    assert torch.allclose(
        deep.forward_bi_dense(features), shallow.forward_bi_dense(features), atol=1e-6
    )


def test_added_blocks_without_init_or_out_of_range_fail(dbdn):
    Path("tiny.toml").write_text(TINY.format("added_blocks = 31"))
    dbdn(*TRAIN, check=False).assert_error("--init", exit_code=2)
    dbdn(*TRAIN, "--init", "fast", check=False).assert_error("33 blocks", exit_code=2)
    Path("tiny.toml").write_text(TINY.format("added_blocks = -2"))
    dbdn(*TRAIN, "--init", "fast", check=False).assert_error("0 blocks", exit_code=2)


def test_weight_decay_scales_weights_but_not_biases(dbdn):
    for decay in (0, 0.5):
        Path("tiny.toml").write_text(TINY.format(f"learning_rate = 1\nweight_decay = {decay}"))
        dbdn(*TRAIN, "--steps", 1, "--out", decay)  # SOAP's first step moves nothing
    plain, decayed, learning_rate = load_weights("0"), load_weights("0.5"), 1 / 5
    for name in plain.keys() - {"tail.bias"}:
        factor = 1 - 0.5 * learning_rate if name.endswith("weight") else 1
        assert decayed[name] == pytest.approx(plain[name] * factor)


def test_patches_with_softened_are_blurred_before_downscaling():
    Path("tiny.toml").write_text(TINY.format("softened = 0.3"))
    images = cache_images(
        [save_image("dots.png", make_noise(90, 90, 3) // 128 * 255)], 24, 1, SILENT_REPORTER
    )
    lr_patches, hr_patches = PatchDataset(images, load_recipe("tiny.toml")[0], 2, 0, range(300))[0][
        :2
    ]
    assert np.mean([len(np.unique(hr)) > 2 for hr in hr_patches]) == pytest.approx(0.3, abs=0.07)
    for lr, hr in zip(lr_patches, hr_patches, strict=True):
        assert compute_max_difference(resample.downscale(hr, 2)[2:-2, 2:-2], lr[2:-2, 2:-2]) <= 1


def test_fine_tuning_other_network_warns_and_changes_weights_slightly(dbdn):
    messages = dbdn(*TRAIN, "--steps", 5, "--init", "photo", "--out", "run").stderr
    initial = Model("photo").get_weights(2)
    assert 0 < compute_distance(initial.load_tensors("network"), load_weights("run")) < 0.05
    [warning] = (line for line in messages.splitlines() if line.startswith("Recipe tiny.toml"))
    assert "small-8-8-2-1" in warning and str(initial.header.network) in warning


# A file without `format` extends the photo recipe of 0.3.0, whose loss is log-mse.
@pytest.mark.parametrize(("recipe", "init"), [("photo", "photo"), ("log-mse.toml", "fast")])
def test_fine_tuning_photo_recipe_gives_accurate_int8_model(dbdn, monkeypatch, recipe, init):
    monkeypatch.setattr("dbdn_train.finalization._CALIBRATION_PATCH_COUNT", 16)
    monkeypatch.setattr("dbdn_train.run.measure_step_seconds", lambda *arguments: 1)
    Path("log-mse.toml").write_text('base = "photo"')
    command = ("train", "--recipe", recipe, "--init", init, "--data", "images", "--steps", 3)
    summary = dbdn(*command, "--threads", 1, "--out", "run", "--json").json
    assert (summary["loss"] == "log-mse") == (recipe != "photo")
    initial = Model(init).get_weights(2).load_tensors("network")
    assert 0 < compute_distance(initial, load_weights("run")) < 0.05
    assert Model("run").get_weights(2).has_int8, summary["notices"]
    hr = make_photo(96, 96)
    lr = resample.downscale(hr, 2)
    int8, float32 = (Upscaler("run", full_precision=value)(lr) for value in (False, True))
    assert 0 < compute_mean_difference(int8, float32) < 1
    bicubic = resample.upscale(lr, 2)
    assert (
        compute_reference_scores(hr, int8, 2)[0] > compute_reference_scores(hr, bicubic, 2)[0] + 1
    )


def test_train_uses_unusual_images_and_reports_invalid_ones(dbdn):
    exif = Image.Exif()
    exif[274] = 6
    save_image("images/rotated.jpg", exif=exif)
    save_image("images/gray.tif", make_noise(40, 40, dtype=np.uint16))
    save_image("images/transparent.png", make_noise(40, 40, 4))
    save_image("images/tiny.png", make_photo(5, 90))
    Path("images/corrupt.png").write_bytes(Path("images/0.png").read_bytes()[:900])
    messages = dbdn(*TRAIN, "--steps", 3).stderr
    skipped = [line for line in messages.splitlines() if line.startswith("Skipped")]
    assert len(skipped) == 2 and "corrupt.png" in skipped[0] and "tiny.png" in skipped[1]
    assert "6 images, and 1 for validation" in messages


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_patches_of_paper_recipe_match_downscaled_image(scale):
    hr = make_noise(108, 120, 3)
    images = cache_images([save_image("noise.png", hr)], 96, 1, SILENT_REPORTER)
    lr_patches, hr_patches = PatchDataset(images, load_recipe("paper")[0], scale, 0, range(64))[0][
        :2
    ]
    views = [np.rot90(pixels, count) for pixels in (hr, hr[::-1]) for count in range(4)]
    seen = set()
    for lr, hr_patch in zip(lr_patches, hr_patches, strict=True):
        for index, view in enumerate(views):
            for top, left in np.argwhere((view == hr_patch[0, 0]).all(2)):
                if np.array_equal(view[top : top + 96, left : left + 96], hr_patch):
                    expected = resample.downscale(view.copy(), scale)[
                        top // scale :, left // scale :
                    ]
                    assert compute_max_difference(expected[: 96 // scale, : 96 // scale], lr) <= 1
                    seen.add(index)
    assert len(seen) == 8


def test_train_on_div2k_verifies_download_and_uses_its_validation_set(dbdn, server, monkeypatch):
    for key, split, numbers in (("div2k", "train", (1, 2, 3)), ("div2k-valid", "valid", (801,))):
        name = f"DIV2K_{split}_HR"
        for number in numbers:
            save_image(f"{name}/{number:04}.png", make_photo(top=number % 400 * 7 + len(numbers)))
        data = Path(shutil.make_archive(name, "zip", ".", name)).read_bytes()
        remote = RemoteFile(
            server.add_file(f"{name}.zip", data), len(data), hashlib.sha256(data).hexdigest()
        )
        training_set = replace(training.TRAINING_SETS[key], remote=remote, image_count=len(numbers))
        monkeypatch.setitem(training.TRAINING_SETS, key, training_set)
    command = ("train", "--recipe", "tiny.toml", "--steps", 2, "--out")
    valid_archive = server.files["/DIV2K_train_HR.zip"]
    server.add_file("DIV2K_train_HR.zip", valid_archive[::-1])
    dbdn(*command, "run", check=False).assert_error(server.url, "checksum", "--data")
    server.add_file("DIV2K_train_HR.zip", valid_archive)
    messages = dbdn(*command, "run").stderr
    assert "academic research only" in messages and "3 images, and 1 for validation" in messages
    server.files.clear()
    assert "Download  nothing" in dbdn(*command, "again").stderr


def test_run_with_soap_stays_on_mps(monkeypatch):
    monkeypatch.setattr(distributed, "resolve_device", lambda name: "mps")
    config = SimpleNamespace(recipe=load_recipe("quick")[0])
    assert config.recipe.optimizer == "soap"
    assert TrainingRun(config, "auto", 1).context.device.type == "mps"


@pytest.mark.parametrize(("device", "expected"), [("mps", False), ("cuda", True)])
def test_convert_to_batch_is_asynchronous_only_on_cuda(monkeypatch, device, expected):
    calls = []
    monkeypatch.setattr(torch.Tensor, "to", lambda self, _, **kwargs: calls.append(kwargs) or self)
    convert_to_batch(make_noise(1, 2, 2, 3), torch.device(device))
    assert calls == [{"non_blocking": expected}]


def test_loader_workers_exit_after_error():
    device = torch.device("meta")  # any device but the CPU gets workers
    with pytest.raises(IndexError), loop._load_batches([1, 2], 0, device) as batches:
        assert multiprocessing.active_children()
        list(batches)
    assert not multiprocessing.active_children()
