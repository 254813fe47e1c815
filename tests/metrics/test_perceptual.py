import pickle
from pathlib import Path

import pytest
import torch
from helpers import list_files, make_noise, make_photo
from perceptual_weights import PerceptualWeights

from dbdn_cli.metrics import vgg
from dbdn_cli.metrics.dists import DISTS
from dbdn_cli.metrics.lpips import LPIPS
from dbdn_cli.metrics.perceptual import PerceptualMetrics
from dbdn_cli.utils.errors import DbdnError
from dbdn_cli.utils.files import get_cache_directory
from dbdn_cli.utils.progress import SILENT_REPORTER


@pytest.fixture(autouse=True)
def weights(server, monkeypatch):
    return PerceptualWeights().serve(server, monkeypatch)


@pytest.mark.parametrize(
    ("height", "width", "channels", "tile_size"),
    [(16, 16, 3, 768), (37, 50, 3, 768), (40, 33, 1, 768), (385, 41, 3, 64), (20, 330, 3, 160)],
)
def test_lpips_and_dists_match_reference(weights, monkeypatch, height, width, channels, tile_size):
    monkeypatch.setattr(vgg, "TILE_SIZE", tile_size)
    hr = make_photo(height, width)[..., :channels]
    sr = hr ^ (make_noise(*hr.shape) % 32)
    metrics = PerceptualMetrics(["lpips", "dists"], "cpu", torch.get_num_threads(), SILENT_REPORTER)
    expected = {"lpips": weights.compute_lpips(sr, hr), "dists": weights.compute_dists(sr, hr)}
    assert metrics(hr, sr) == pytest.approx(expected, rel=1e-4)
    assert metrics(hr, hr) == {"lpips": 0, "dists": 0}


@pytest.mark.parametrize("metric_class", [LPIPS, DISTS])
def test_metric_as_loss_has_finite_gradient_that_reduces_it(metric_class):
    rng_state = torch.get_rng_state()
    metric = metric_class()
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert not any(parameter.requires_grad for parameter in metric.parameters())
    hr = torch.tensor(make_photo()).permute(2, 0, 1).expand(2, -1, -1, -1) / 255
    sr = torch.stack([hr[0].flip(2), torch.zeros_like(hr[0])]).requires_grad_()
    loss = metric(sr, hr)
    loss.sum().backward()
    assert loss.shape == (2,) and sr.grad.isfinite().all()
    assert (metric(sr - 1e-4 * sr.grad.sign(), hr) < loss).all()


def test_weights_are_downloaded_once(server):
    for metric_class in (LPIPS, DISTS, LPIPS):
        metric_class()
    assert sorted(path for path, _ in server.requests) == sorted(server.files)


class FileCreator:
    def __reduce__(self):
        return Path("created").touch, ()


def test_unpinned_pickle_is_not_executed(server):
    server.add_file("lpips.pth", content := pickle.dumps(FileCreator()))
    with pytest.raises(DbdnError, match="SHA-256"):
        LPIPS()
    (get_cache_directory() / "weights" / "lpips.pth").write_bytes(content)
    with pytest.raises(DbdnError, match="SHA-256"):
        LPIPS()
    assert not Path("created").exists()


@pytest.mark.parametrize("name", ["vgg16.safetensors", "dists.pth"])
def test_corrupt_weights_are_downloaded_again(name):
    DISTS()
    path = get_cache_directory() / "weights" / name
    content = path.read_bytes()
    path.write_bytes(content[:-9] + b"corrupted")
    DISTS()
    assert path.read_bytes() == content


def test_models_clear_deletes_all_metric_weights(dbdn):
    LPIPS(), DISTS()
    assert dbdn("models", "clear", "--json").json["removed"] == 3
    assert not list_files(get_cache_directory())
