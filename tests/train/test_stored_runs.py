"""An unfinished run must reach the same model after an upgrade."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import FIXTURES, compute_max_difference, save_random_weights
from PIL import Image
from safetensors.numpy import load_file

from dbdn_cli import Upscaler
from dbdn_cli.models import catalog
from dbdn_cli.models.dbdn.config import NetworkConfig
from dbdn_cli.models.dbdn.weights import open_weights
from dbdn_train.recipe_files import BUILT_IN_RECIPES

pytestmark = pytest.mark.usefixtures("images")
TRAIN = ["train", "--data", "images", "--device", "cpu", "--threads", 1]
FINE_TUNING = "0.3.0/fine-tuning-"


@pytest.fixture
def simulate_upgrade(monkeypatch):
    """Replaces the bundled `fast` with another network, and changes every built-in recipe."""

    def upgrade():
        directory = Path("release").absolute()
        directory.mkdir()
        shutil.copy(catalog.BUNDLED_DIRECTORY / "index.json", directory)
        network = NetworkConfig("small", features=12, growth=4, blocks=3, layers=1)
        save_random_weights(directory / "fast_x2.safetensors", network, 2)
        monkeypatch.setattr(catalog, "BUNDLED_DIRECTORY", directory)
        assert catalog.Model("fast").get_weights(2).header.network == network
        for name in BUILT_IN_RECIPES:
            path = directory / f"{name}.toml"
            path.write_text('steps = 50\nloss = "log-mse"\nlearning_rate = 0.1\nsoftened = 1')
            monkeypatch.setitem(BUILT_IN_RECIPES, name, path)

    return upgrade


def copy_released_run(prefix):
    """Copy the checkpoint and the recipe, and return the command that resumes them."""
    Path("run").mkdir()
    shutil.copy(FIXTURES / f"{prefix}checkpoint.safetensors", "run/checkpoint.safetensors")
    shutil.copy(FIXTURES / f"{prefix}recipe.toml", "recipe.toml")
    return [*TRAIN, "--recipe", "recipe.toml", "--out", "run"]


@pytest.mark.parametrize("skipped_name", ["0_x2.png", "lq/100.png"])
def test_resume_released_checkpoint_keeps_images_that_are_now_skipped(dbdn, skipped_name):
    Path("images/lq").mkdir()
    Path("images/gt").mkdir()
    Path("images/100.png").rename(Path("images", skipped_name))
    Path("images/200.png").rename("images/gt/200.png")
    messages = dbdn(*copy_released_run("0.3.0/"), "--seed", 7).stderr
    assert "from step 32" in messages and "keeps using them" in messages
    expected = load_file(FIXTURES / "0.3.0/model.safetensors")
    for name, tensor in load_file("run/model.safetensors").items():
        if name.startswith("network."):
            assert compute_max_difference(tensor, expected[name]) < 1e-4, name


@pytest.mark.parametrize("is_upgraded", [False, True])
@pytest.mark.parametrize(
    ("prefix", "flags"),
    [("0.1.0/", []), ("0.3.0/", ["--seed", 7]), (FINE_TUNING, ["--seed", 7, "--init", "fast"])],
)
def test_resume_released_checkpoint_gives_released_model(
    dbdn, simulate_upgrade, is_upgraded, prefix, flags
):
    if is_upgraded:
        simulate_upgrade()
    assert "from step 32" in dbdn(*copy_released_run(prefix), *flags).stderr

    paths = FIXTURES / f"{prefix}model.safetensors", Path("run/model.safetensors")
    expected, actual = map(open_weights, paths)
    assert actual.get_shapes("network") == expected.get_shapes("network")
    actual_tensors = actual.load_tensors("network")
    for name, tensor in expected.load_tensors("network").items():
        assert compute_max_difference(actual_tensors[name], tensor) < 1e-4, name
    assert actual.has_int8 == expected.has_int8
    if expected.has_int8:  # its layout depends on the release, and its rounding on the CPU
        image = np.asarray(Image.open("images/100.png").convert("RGB"))
        assert compute_max_difference(*(Upscaler(path)(image) for path in paths)) <= 2
    expected, actual = (open_weights(path).header.provenance for path in paths)
    assert expected.keys() <= actual.keys()
    assert expected["settings"].items() <= actual["settings"].items()


@pytest.mark.parametrize(
    ("flags", "added_key", "message"),
    [
        (["--init", "photo"], "", "init was fast and is now photo"),
        ([], "", "init was fast and is now not set"),
        (["--init", "fast", "--steps", 39], "", "steps was 38 and is now 39"),
        (["--init", "fast"], "weight_decay = 0.1", "weight_decay was 0.0 and is now 0.1"),
    ],
)
def test_resume_released_checkpoint_with_changed_argument_fails(dbdn, flags, added_key, message):
    command = copy_released_run(FINE_TUNING)
    with Path("recipe.toml").open("a") as file:
        file.write(added_key)
    dbdn(*command, "--seed", 7, *flags, check=False).assert_error(message, exit_code=2)


def test_resume_after_upgrade_gives_same_weights(dbdn, run_one_step, simulate_upgrade):
    command = [*TRAIN, "--recipe", "quick", "--init", "fast", "--steps", 4]
    dbdn(*command, "--out", "uninterrupted")
    run_one_step(*command)
    simulate_upgrade()
    assert "from step 1" in dbdn(*command).stderr
    expected, actual = (
        load_file(f"{run}/model.safetensors") for run in ("uninterrupted", "runs/quick_x2")
    )
    assert expected.keys() == actual.keys()
    assert all(np.array_equal(actual[name], expected[name]) for name in expected)
