from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import make_noise, make_photo
from perceptual_weights import PerceptualWeights
from skimage import color
from train_helpers import TINY, TRAIN

from dbdn_cli.metrics.lpips import LPIPS
from dbdn_cli.utils.progress import SILENT_REPORTER
from dbdn_train.config import create_config
from dbdn_train.losses import Loss
from dbdn_train.request import TrainingRequest

HR = make_photo(48, 56) / 255
SR = HR + (make_noise(48, 56, 3) - 127.5) / 2550


def convert_to_batch(image):
    return torch.tensor(image).float().permute(2, 0, 1)[None]


def compute_loss(keys, sr=SR, hr=HR, target=None, seed=0):
    Path("r.toml").write_text(f"{keys}\nteacher.model = 'fast'" if "teacher" in keys else keys)
    request = TrainingRequest(recipe_name="r.toml", training_sources=[], validation_sources=[])
    loss = Loss(create_config(request, SILENT_REPORTER, True), torch.device("cpu"), SILENT_REPORTER)
    batches = map(convert_to_batch, (sr, hr, hr if target is None else target))
    return loss(*batches, np.random.default_rng(seed)).item()


def test_loss_table_is_weighted_sum_of_terms():
    squared = (color.rgb2ypbpr(SR) - color.rgb2ypbpr(HR)) ** 2
    luma, chroma = np.log1p(squared[..., 0].mean() / 1e-4), np.log1p(squared[..., 1:].mean() / 3e-5)
    target = HR[::-1].copy()
    l1, teacher = (255 * np.abs(SR - reference).mean() for reference in (HR, target))
    keys = "loss = { luma = 2, chroma = 3, l1 = 0.1, teacher = 0.02 }"
    expected = 2 * luma + 3 * chroma + 0.1 * l1 + 0.02 * teacher
    assert compute_loss(keys, target=target) == pytest.approx(expected, rel=1e-3)


def test_loss_border_excludes_lr_pixels():
    expected = 255 * np.abs(SR - HR)[6:-6, 6:-6].mean()
    assert compute_loss("loss_border = 3") == pytest.approx(expected, rel=1e-5)


def test_edge_loss_compares_gradient_magnitudes():
    ramp = np.broadcast_to((3 * np.arange(24)[:, None] + 4 * np.arange(24))[..., None], (24, 24, 3))
    hr, floor = ramp / 255, 1e-5 * 255**2
    expected = np.sqrt(5**2 + floor) - np.sqrt(2.5**2 + floor)
    assert compute_loss("loss = 'edge'", hr / 2, hr) == pytest.approx(expected, rel=1e-3)
    assert compute_loss("loss = 'edge'", 1 - hr, hr) == pytest.approx(0, abs=1e-3)


def test_checkerboard_loss_measures_only_periodic_error():
    pattern = (-1) ** np.indices(HR.shape[:2]).sum(0)[..., None] * 6 / 255
    assert compute_loss("loss = 'checkerboard'", HR + pattern) == pytest.approx(6, abs=0.01)
    assert compute_loss("loss = 'checkerboard'", HR + 0.1) < 0.05
    assert compute_loss("loss = 'checkerboard'") < 255 * (SR - HR).std() / 8


def test_lpips_loss_compares_crops_at_random_offset(server, monkeypatch):
    PerceptualWeights().serve(server, monkeypatch)
    crops = [(slice(y, y + 32), slice(x, x + 40)) for y in range(16) for x in range(16)]
    sr, hr = (torch.cat([convert_to_batch(image[crop]) for crop in crops]) for image in (SR, HR))
    distances = LPIPS()(sr, hr).numpy()
    errors = [np.abs(distances / compute_loss("loss = 'lpips'", seed=s) - 1) for s in range(4)]
    assert max(map(np.min, errors)) < 1e-5 and len(set(map(np.argmin, errors))) > 2


def test_dry_run_counts_perceptual_weights_without_downloading(
    dbdn, tiny_recipe, server, monkeypatch
):
    PerceptualWeights().serve(server, monkeypatch)
    Path("tiny.toml").write_text(TINY.format("loss = 'dists'").replace("= 12", "= 16"))
    plan = dbdn(*TRAIN, "--dry-run", "--json").json
    assert not server.requests and plan["expected_seconds_is_minimum"]
    dbdn(*TRAIN, "--steps", 2)
    assert plan["download_bytes"] == sum(len(server.files[path]) for path, _ in server.requests)


@pytest.mark.parametrize("keys", ["loss_border = 6", "loss = { l1 = 1, lpips = 1 }"])
def test_patch_too_small_for_loss_fails(dbdn, tiny_recipe, keys):
    Path("tiny.toml").write_text(TINY.format(keys))
    dbdn(*TRAIN, check=False).assert_error("loss_border", "patch size", exit_code=2)
