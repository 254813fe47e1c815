from pathlib import Path

import pytest
from helpers import list_files, make_photo, save_image

from dbdn_cli.utils.progress import SILENT_REPORTER
from dbdn_train.image_cache import cache_images
from dbdn_train.patches import PatchDataset
from dbdn_train.recipe_files import BUILT_IN_RECIPES, load_recipe
from dbdn_train.synthetic.fonts import find_fonts


def test_default_recipe_matches_paper(dbdn):
    plan = dbdn("train", "--dry-run", "--json", "--device", "cpu").json
    paper = {
        "parameters": 27_141_827,
        "steps": 1_000_000,
        "batch_size": 16,
        "patch_size": 96,
        "learning_rate": 1e-4,
        "optimizer": "adam",
        "betas": [0.9, 0.999],
        "epsilon": 1e-8,
        "loss": "l1",
        "data": ["DIV2K"],
        "download_bytes": 3_530_603_713 + 448_993_893,
    }
    assert {key: plan[key] for key in paper} == paper and not list_files()


def test_paper_learning_rate_halves_every_200_000_steps():
    recipe, _ = load_recipe("paper-plus")
    steps = (0, 199_999, 200_000, 600_000, 999_999)
    learning_rates = [recipe.get_learning_rate(step, step / recipe.steps) for step in steps]
    assert learning_rates == [1e-4, 1e-4, 1e-4 / 2, 1e-4 / 8, 1e-4 / 16]
    assert recipe.network.variant == "dbdn+"


def test_dry_run_too_long_for_cpu_suggests_recipes(dbdn):
    Path("long.toml").write_text('base = "quick"\nsteps = 1_000_000_000')
    text = dbdn("train", "--recipe", "long.toml", "--dry-run", "--device", "cpu").stdout
    assert all(word in text for word in ("4.0 GB", "Disk", "needs a GPU", "quick, fast"))


@pytest.mark.parametrize("name", BUILT_IN_RECIPES)
def test_built_in_recipe_samples_patches_at_every_scale(name):
    recipe, _ = load_recipe(name)
    images = cache_images([save_image("a.png", make_photo(200, 200))], 1, 1, SILENT_REPORTER)
    for scale in (2, 3, 4):
        batch = PatchDataset(images, recipe, scale, 0, range(4), find_fonts([]))[0]
        lr_size = 96 // scale if name.startswith("paper") else recipe.input_patch_size
        assert batch.lr.shape == (4, lr_size, lr_size, 3)
        assert batch.hr.shape == (4, lr_size * scale, lr_size * scale, 3)


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("learning_rat = 1e-3", "learning_rat"),
        ('steps = "many"', "steps"),
        ("steps = 0", "steps"),
        ("learning_rate = nan", "learning_rate"),
        ("patch_size = 50", "patch_size"),
        ("[network]\nblocks = 2.5", "network.blocks"),
        ("[inputs]\nkernels = { bicubic = 0.5 }", "kernels"),
        ('base = "mine"', "base"),
        ("base = 3", "base"),
        ("base = 'r.toml'", "cycle"),
        ("network = 3", "network"),
        ("format = 3", "format"),
        ("format = [1]", "format"),
        ("loss = {}", "loss"),
        ("loss = { luma = -1 }", "loss"),
        ("loss = { sharpness = 1 }", "sharpness"),
        ("[synthetic]\ntext = 0.6\nweave = 0.6", "synthetic"),
        ("[synthetic]\nfonts = 3", "synthetic.fonts"),
        ("[teacher]\nsha256 = 'abc'", "teacher.sha256"),
        ("[[degradations]]\nstages = [{ type = 'smudge' }]", "degradations[0].stages[0].type"),
        ("degradations = [{ stages = [] }, { stages = [] }]", "degradations"),
        ("steps = ", "line 1"),
        ("", "empty"),
    ],
)
def test_invalid_recipe_fails_before_writing_files(dbdn, text, key):
    Path("r.toml").write_text(text + "\n")
    run = dbdn("train", "--recipe", "r.toml", "-s", 3, "--data", ".", check=False)
    run.assert_error("r.toml", key, exit_code=2)
    assert list_files() == ["r.toml"]


def test_recipe_with_bom_and_crlf_loads():
    Path("r.toml").write_bytes(
        b"\xef\xbb\xbf" + BUILT_IN_RECIPES["photo"].read_bytes().replace(b"\n", b"\r\n")
    )
    assert load_recipe("r.toml")[0] == load_recipe("photo")[0]


def test_base_file_is_relative_to_recipe_and_merges_tables():
    Path("recipes/shared").mkdir(parents=True)
    Path("recipes/top.toml").write_text('base = "shared/middle.toml"\n[network]\nblocks = 5')
    Path("recipes/shared/middle.toml").write_text('base = "../bottom.toml"\nsteps = 7')
    Path("recipes/bottom.toml").write_text('base = "quick"\nsteps = 3\n[network]\nlayers = 6')
    Path("merged.toml").write_text('base = "quick"\nsteps = 7\n[network]\nblocks = 5\nlayers = 6')
    assert load_recipe("recipes/top.toml") == load_recipe("merged.toml")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('base = "./a.toml"', ["a.toml forms a cycle"]),
        ('base = "missing.toml"', ["missing.toml: no such file", "quick"]),
        ("steps = 0", ["steps"]),
    ],
)
def test_invalid_base_file_is_named(dbdn, text, words):
    Path("a.toml").write_text('base = "b.toml"\nsteps = 1')
    Path("b.toml").write_text(text)
    result = dbdn("train", "--recipe", "a.toml", "--dry-run", check=False)
    result.assert_error("Recipe b.toml", *words, exit_code=2)
