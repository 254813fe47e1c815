import hashlib
import os
import pickle
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import list_files, make_photo
from scipy import ndimage
from train_helpers import TINY, TRAIN, compute_distance, load_weights, save_teacher

from dbdn_cli.models.dbdn.weights import open_weights
from dbdn_cli.models.external import EXTERNAL_MODELS
from dbdn_train.teacher import Teacher

pytestmark = pytest.mark.usefixtures("tiny_recipe")


def write_recipe(keys=""):
    Path("tiny.toml").write_text(TINY.format(f"loss = 'teacher'\n{keys}"))


def compute_sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def test_target_has_teacher_detail_and_ground_truth_low_frequencies():
    hr = torch.tensor(make_photo(64, 64) / 510 + 0.2).float().permute(2, 0, 1).expand(3, -1, -1, -1)
    lr = torch.nn.functional.avg_pool2d(hr, 4)
    teacher = Teacher(save_teacher("t.pth", 4, offset=0.1), 4, torch.device("cpu"))
    target = teacher.compute_target(lr, hr, torch.tensor([1, 0.25, 0]))
    nearest = lr[0].repeat_interleave(4, 1).repeat_interleave(4, 2)
    for actual, fraction in zip(target, (1, 0.25, 0), strict=True):
        assert torch.allclose(actual, fraction * nearest + (1 - fraction) * hr[0], atol=1e-5)


def test_target_correction_is_gaussian_of_lr_difference():
    hr = torch.tensor(make_photo(60, 60) / 510 + 0.2).float().permute(2, 0, 1)[None]
    teacher = Teacher(save_teacher("t.pth", 3, offset=0), 3, torch.device("cpu"))
    target = teacher.compute_target(torch.full((1, 3, 20, 20), 0.5), hr, torch.ones(1))
    lr = hr.numpy().reshape(3, 20, 3, 20, 3).mean((2, 4))
    expected = ndimage.gaussian_filter(lr, 2.5, mode="nearest", radius=6, axes=(1, 2))
    assert np.abs(target[0, :, 1::3, 1::3].numpy() - expected).max() < 1e-4


@pytest.mark.parametrize("teacher", ["fast", "x4.pth"])
def test_teacher_changes_result(dbdn, teacher):
    save_teacher("x4.pth", 4)
    Path("tiny.toml").write_text(TINY.format("loss = 'l1'"))
    dbdn(*TRAIN, "--steps", 5, "--out", "plain")
    write_recipe()
    summary = dbdn(*TRAIN, "--steps", 5, "--out", "run", "--teacher", teacher, "--json").json
    assert summary["teacher.model"] == teacher.replace("fast", "fast_x2.safetensors")
    assert compute_distance(load_weights("run"), load_weights("plain")) > 0


def test_teacher_is_recorded_and_identified_by_content(dbdn, run_one_step):
    write_recipe()
    command = (*TRAIN, "--steps", 3, "--out", "run")
    sha256 = compute_sha256(save_teacher("teachers/t.pth"))
    run_one_step(*command, "--teacher", "teachers/t.pth")
    other = save_teacher("other.pth", seed=1)
    result = dbdn(*command, "--teacher", other, check=False)
    result.assert_error(f"teacher.sha256 was {sha256}", exit_code=2)
    moved = Path("teachers/t.pth").rename("moved.pth")
    assert "from step 1" in dbdn(*command, "--teacher", moved).stderr
    settings = open_weights(Path("run/model.safetensors")).header.provenance["settings"]
    assert (settings["teacher.model"], settings["teacher.sha256"]) == ("t.pth", sha256)


def test_remote_teacher_is_verified_and_downloaded_once(dbdn, server):
    content = save_teacher("t.pth").read_bytes()
    url = server.add_file("t.pth", content[::-1])
    keys = f"model = '{url}', size = {len(content)}, sha256 = '{compute_sha256('t.pth')}'"
    write_recipe(f"teacher = {{ {keys} }}")
    assert dbdn(*TRAIN, "--dry-run", "--json").json["download_bytes"] == len(content)
    dbdn(*TRAIN, "--steps", 1, "--out", "local", "--teacher", "t.pth")
    assert not server.requests
    dbdn(*TRAIN, "--steps", 1, check=False).assert_error(url, "checksum", "--teacher")
    server.add_file("t.pth", content)
    dbdn(*TRAIN, "--steps", 1)
    server.files.clear()
    assert "Download  nothing" in dbdn(*TRAIN, "--steps", 1, "--out", "again").stderr


@pytest.mark.parametrize("is_stored_as_url", [False, True])
def test_named_teacher_is_downloaded_from_mirror_and_resumes(
    dbdn, server, monkeypatch, run_one_step, is_stored_as_url
):
    content, sha256 = save_teacher("t.pth", 4).read_bytes(), compute_sha256("t.pth")
    url = f"{server.url}/authors/t.pth"
    entry = replace(EXTERNAL_MODELS["realesr-general"], url=url, size=len(content), sha256=sha256)
    monkeypatch.setitem(EXTERNAL_MODELS, "realesr-general", entry)
    monkeypatch.setenv("DBDN_WEIGHTS_URL", server.url)
    server.add_file("t.pth", content)
    url_keys = f"model = '{url}', size = {len(content)}, sha256 = '{sha256}'"
    name_keys = "model = 'realesr-general'"
    write_recipe(f"teacher = {{ {url_keys if is_stored_as_url else name_keys} }}")
    assert dbdn(*TRAIN, "--dry-run", "--json").json["download_bytes"] == len(content)
    run_one_step(*TRAIN, "--steps", 2)
    dbdn("models", "clear")
    write_recipe(f"teacher = {{ {name_keys} }}")
    assert "from step 1" in dbdn(*TRAIN, "--steps", 2).stderr
    dbdn("models", "download", "realesr-general")
    assert [path for path, _ in server.requests] == ["/t.pth"] * 2


class DirectoryCreator:
    def __reduce__(self):
        return os.mkdir, ("created",)


@pytest.mark.parametrize(
    ("teacher", "words", "exit_code"),
    [
        ("missing.pth", ["no such file"], 1),
        ("t.onnx", [".pth or .safetensors"], 1),
        ("corrupt.safetensors", ["corrupt"], 1),
        ("code.pth", ["corrupt"], 1),
        ("gray.pth", ["RGB"], 1),
        ("x1.pth", ["scale is 1, less than 2"], 1),
        ("http://127.0.0.1:1/t.pth", ["teacher.sha256"], 2),
    ],
)
def test_invalid_teacher_is_named(dbdn, teacher, words, exit_code):
    write_recipe()
    Path("t.onnx").write_bytes(b"\x08\x09")
    save_teacher("gray.pth", channels=1), save_teacher("x1.pth", 1)
    Path("corrupt.safetensors").write_text("text")
    Path("code.pth").write_bytes(pickle.dumps(DirectoryCreator(), 2))
    result = dbdn(*TRAIN, "--teacher", teacher, check=False)
    result.assert_error(teacher, *words, exit_code=exit_code)
    assert not Path("created").exists() and not list_files("runs")


def test_teacher_and_its_loss_term_require_each_other(dbdn):
    dbdn(*TRAIN, "--teacher", "fast", check=False).assert_error("fast", "`loss`", exit_code=2)
    write_recipe()
    dbdn(*TRAIN, check=False).assert_error("--teacher", exit_code=2)
    Path("tiny.toml").write_text("base = 'restore'\nloss = 'l1'")
    assert dbdn(*TRAIN, "--dry-run", "--minutes", 1, "--json").json["download_bytes"] == 0


def test_other_architecture_without_spandrel_names_extra(dbdn, monkeypatch):
    write_recipe()
    monkeypatch.setitem(sys.modules, "spandrel", None)
    dbdn(*TRAIN, "--teacher", save_teacher("t.pth"), check=False).assert_error("[spandrel]")
