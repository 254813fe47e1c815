from pathlib import Path

import numpy as np
import pytest
from helpers import (
    compute_reference_scores,
    load_image,
    make_noise,
    make_photo,
    save_image,
)
from skimage import color, metrics
from train_helpers import TRAIN, compute_distance, load_weights, read_log

from dbdn_cli.utils.progress import SILENT_REPORTER
from dbdn_train.config import create_config
from dbdn_train.patches import PatchDataset
from dbdn_train.request import TrainingRequest
from dbdn_train.sources import load_images

PAIRED = [*TRAIN, "--lr-data", "lr"]


@pytest.fixture(autouse=True)
def lr_images(tiny_recipe):
    for path in Path("images").iterdir():
        save_image(f"lr/{path.stem}x4.png", load_image(path)[1::4, 1::4] // 2)


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_patches_of_pairs_are_aligned_and_not_degraded(scale):
    lr = make_noise(45, 50, 3)
    hr = np.pad(255 - lr.repeat(scale, 0).repeat(scale, 1), ((0, 1), (0, scale - 1), (0, 0)))
    save_image("sharp/a.png", hr), save_image("blurry/a.png", lr)
    request = TrainingRequest(
        recipe_name="restore",
        training_sources=["sharp"],
        lr_training_sources=["blurry"],
        validation_sources=[],
    )
    config = create_config(request, SILENT_REPORTER, True)
    images, _ = load_images(config, SILENT_REPORTER)
    batch = PatchDataset(images, config.recipe, config.scale, 0, range(50))[0]
    assert np.array_equal(255 - batch.lr.repeat(scale, 1).repeat(scale, 2), batch.hr)
    assert len(np.unique(batch.lr, axis=0)) > 40


def test_restore_recipe_with_pairs_needs_no_teacher_and_names_skipped_files(dbdn):
    Path("tiny.toml").write_text("base = 'restore'\ninput_patch_size = 12\nint8 = false")
    save_image("images/unpaired.png"), save_image("lr/orphan.png")
    save_image("images/wrong.png", make_photo(80, 80)), save_image("lr/wrong.png")
    summary = dbdn(*PAIRED, "--steps", 2, "--json").json
    assert (summary["scale"], summary["teacher.model"], summary["download_bytes"]) == (4, None, 0)
    skipped = [notice for notice in summary["notices"] if notice.startswith("Skipped")]
    for name in ("unpaired.png", "orphan.png", "wrong.png: 64×48"):
        assert sum(name in notice for notice in skipped) == 1, skipped


def test_fine_tuning_on_pairs_reports_scores_of_both_models(dbdn):
    hr = make_photo(96, 96, 50, 200)
    save_image("val/a.png", hr), save_image("val_lr/a.png", hr[1::4, 1::4] // 2)
    command = [*PAIRED, "--val", "val", "--lr-val", "val_lr", "--init", "fast", "--steps", 20]
    summary = dbdn(*command, "--out", "run", "--json").json
    for prefix, model in (
        ("initial_validation", "fast"),
        ("validation", "run/checkpoint.safetensors"),
    ):
        dbdn(
            "upscale",
            "val_lr/a.png",
            "-s",
            4,
            "-m",
            model,
            "--full-precision",
            "-o",
            f"{prefix}.png",
        )
        sr = load_image(f"{prefix}.png")
        chroma = [color.rgb2ycbcr(image)[4:-4, 4:-4, 1:] for image in (hr, sr)]
        expected = {
            "psnr": compute_reference_scores(hr, sr, 4)[0],
            "chroma_psnr": metrics.peak_signal_noise_ratio(*chroma, data_range=255),
            "loss": np.sqrt(metrics.mean_squared_error(hr, sr)),
        }
        assert {key: summary[f"{prefix}_{key}"] for key in expected} == pytest.approx(
            expected, abs=0.01
        )
    gain, report = (
        summary["validation_psnr"] - summary["initial_validation_psnr"],
        summary["notices"][-1],
    )
    assert f"{gain:+.3f} over the initial weights" in report and "bicubic" not in report
    assert ",".join(read_log("run")[0]).startswith(
        "step,seconds,learning_rate,loss,psnr,bicubic_psnr,"
    )


def test_fine_tuning_that_raises_validation_loss_warns(dbdn):
    (
        save_image("val/a.png", make_photo(96, 96)),
        save_image("val_lr/a.png", make_photo(96, 96)[1::4, 1::4]),
    )
    recipe = Path("tiny.toml")
    recipe.write_text("learning_rate = 0.05\n" + recipe.read_text())
    result = dbdn(*PAIRED, "--val", "val", "--lr-val", "val_lr", "--init", "fast", "--steps", 10)
    assert "validation loss is higher" in result.stderr


def test_resume_on_pairs_gives_same_weights_and_detects_changed_lr_image(dbdn, run_one_step):
    command = [*PAIRED, "--steps", 6, "--out"]
    dbdn(*command, "uninterrupted")
    run_one_step(*command, "run")
    assert "from step 1" in dbdn(*command, "run").stderr
    assert compute_distance(load_weights("run"), load_weights("uninterrupted")) == 0
    save_image("lr/0x4.png", make_noise(25, 25, 3))
    dbdn(*command, "run", check=False).assert_error("other settings", "pictures", exit_code=2)


@pytest.mark.parametrize(
    ("flags", "words", "exit_code"),
    [
        (["--val", "images"], ["--lr-val", "0 for 1"], 2),
        (["--data", "images"], ["--lr-data", "1 for 2"], 2),
        (["--teacher", "fast"], ["--teacher", "--lr-data"], 2),
        (["-s", 2], ["--lr-data lr", "1/2"], 1),
    ],
)
def test_invalid_flags_with_pairs_are_named(dbdn, flags, words, exit_code):
    dbdn(*PAIRED, *flags, check=False).assert_error(*words, exit_code=exit_code)


def test_pairs_of_equal_size_fail(dbdn):
    save_image("same/0.png", make_noise(100, 100, 3))
    dbdn(*TRAIN, "--lr-data", "same", check=False).assert_error(
        "--lr-data same", "is 1", exit_code=2
    )
