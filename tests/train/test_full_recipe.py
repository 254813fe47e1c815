"""Runs that use degradation stages, synthetic data, a teacher and every loss term at once."""

import shutil
from pathlib import Path

import pytest
from perceptual_weights import PerceptualWeights
from train_helpers import (
    TINY,
    TRAIN,
    compute_distance,
    load_weights,
    read_log,
    run_two_processes,
    save_teacher,
)

from dbdn_cli.metrics import pretrained
from dbdn_cli.models.dbdn.weights import open_weights
from dbdn_train import finalization
from dbdn_train.synthetic.fonts import find_fonts

KEYS = """
loss = { luma = 1, chroma = 1, l1 = 1, teacher = 1, edge = 1, checkerboard = 1, lpips = 9 }
int8 = false
teacher.model = "teacher.pth"
augmentation = { channel_permutation = 0.5, saturation = 0.5, low_contrast = 0.2 }
synthetic = { text = 0.2, screentone = 0.1, dither = 0.1, weave = 0.1, fonts = ["font.ttf"] }
"""
RECIPE = TINY.format(KEYS).replace('"quick"', '"restore"').replace("= 12", "= 20")
COMMAND = [*TRAIN, "--steps", "12", "--out"]


@pytest.fixture(autouse=True)
def full_recipe(images, server, monkeypatch):
    PerceptualWeights().serve(server, monkeypatch)
    save_teacher("teacher.pth")
    shutil.copy(find_fonts([])[0], "font.ttf")
    Path("tiny.toml").write_text(RECIPE)


def test_resume_with_full_recipe_gives_same_weights(dbdn, run_one_step):
    dbdn(*COMMAND, "uninterrupted")
    for _ in range(3):
        run_one_step(*COMMAND, "run")
    assert "from step 3" in dbdn(*COMMAND, "run").stderr
    assert compute_distance(load_weights("run"), load_weights("uninterrupted")) == 0


def test_resume_with_changed_font_or_stages_names_key(dbdn, run_one_step):
    run_one_step(*COMMAND, "run")
    Path("tiny.toml").write_text("degradations = [{ stages = [] }]" + RECIPE)
    shutil.copy(find_fonts([])[1], "font.ttf")
    result = dbdn(*COMMAND, "run", check=False)
    result.assert_error("synthetic.fonts was", "degradations has changed", exit_code=2)


def test_full_recipe_with_two_processes_matches_one(dbdn):
    # The subprocesses lack the test's pinned checksum of the LPIPS weights.
    Path("pin.py").write_text(
        "from dbdn_cli import cli\n"
        "from dbdn_cli.metrics import pretrained\n"
        "from dbdn_cli.utils.download import RemoteFile\n"
        f"pretrained.REMOTE_FILES.update({pretrained.REMOTE_FILES!r})\n"
        "cli.main()\n"
    )
    Path("tiny.toml").write_text('optimizer = "adam"' + RECIPE)
    dbdn(*COMMAND, "one")
    run_two_processes("pin.py", *COMMAND, "two")
    assert compute_distance(load_weights("one"), load_weights("two")) < 1e-3
    for column in ("loss", "validation_loss"):
        expected, actual = (float(read_log(run)[-1][column]) for run in ("one", "two"))
        assert actual == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("limit", [None, "_MAX_CHROMA_DROP_DB", "_MAX_LOSS_INCREASE"])
def test_int8_check_uses_chroma_and_loss(dbdn, monkeypatch, limit):
    Path("tiny.toml").write_text(RECIPE.replace("int8 = false", ""))
    if limit:
        monkeypatch.setattr(finalization, limit, -1)
    messages = dbdn(*TRAIN, "--steps", 1, "--out", "run").stderr
    assert ("is not quantized" in messages) == bool(limit)
    assert open_weights(Path("run/model.safetensors")).has_int8 == (limit is None)
