import csv
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    compute_reference_scores,
    list_files,
    load_image,
    make_photo,
    save_image,
    save_random_weights,
)
from markdown_it import MarkdownIt

import dbdn_cli
from dbdn_cli.benchmark.costs import count_cost
from dbdn_cli.datasets import testsets
from dbdn_cli.models.catalog import Model
from dbdn_cli.models.dbdn.config import NetworkConfig

HOSTILE_LABELS = [
    r"\input{missing} 100% & $x_1^2 #1 ~ }{",
    '[2em] <b>|"a"|</b> --- !` **c** [d](e)',
    "*",
    "+SUM(A1)",
    "naïve ß Łódź ð « 写真 модель 😀",
    "two\nlines ^^M",
]


@pytest.fixture(autouse=True)
def create_datasets(monkeypatch):
    """Two sets whose images have the same name. The first counts as Set5."""
    save_image("Set5/img.png", make_photo(36, 48))
    save_image("mine/img.png", make_photo(36, 48, 200))
    monkeypatch.setattr(testsets, "matches_fingerprint", lambda name, paths: True)


@pytest.fixture
def runs():
    """Three single-scale models, whose scores differ."""
    for scale, name in ((2, "fast"), (3, "photo"), (4, "fast")):
        Path(f"x{scale}").mkdir()
        shutil.copy(Model(name).get_path(scale), f"x{scale}/model.safetensors")


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_markdown_rows(path):
    """Return each cell's text, with emphasis as the parser's tag names."""
    rows = []
    for token in MarkdownIt().enable("table").parse(Path(path).read_text("utf-8")):
        if token.type == "tr_open":
            rows.append([])
        elif token.type == "inline":
            parts = (t.content if t.type == "text" else f"({t.type})" for t in token.children)
            rows[-1].append("".join(parts))
        elif token.type == "table_close":
            return rows


def test_table_has_each_run_under_its_scale_with_ranks(dbdn, runs):
    flags = ("--data", "Set5", "--data", "mine", "--json")
    methods = ("-m", "ours=x4,x2,x3", "-m", "bicubic", "-m", "copy=bicubic")
    document = dbdn("benchmark", *flags, *methods, "--table", "t.csv", "--table", "t.md").json
    rows = read_csv("t.csv")
    for scale in (2, 3, 4):
        section = {row["Method"]: row for row in rows if row["Scale"] == str(scale)}
        for result in dbdn("benchmark", *flags, "-m", f"x{scale}").json["results"]:
            assert section["ours"][f"{result['dataset']} PSNR"] == f"{result['psnr']:.2f}"
            assert section["ours"][f"{result['dataset']} SSIM"] == f"{result['ssim']:.4f}"
        assert (section["ours"]["Source"], section["RDN"]["Source"]) == ("measured", "published")
        assert section["RDN"]["mine PSNR"] == section["bicubic"]["Parameters"] == ""
        for column in ("Set5 PSNR", "Set5 SSIM", "mine PSNR", "mine SSIM"):
            scored = [row for row in section.values() if row[column]]
            best, second, *_ = sorted({float(row[column]) for row in scored}, reverse=True)
            for row in scored:
                expected = {best: "best", second: "second best"}.get(float(row[column]), "")
                assert row[f"{column} rank"] == expected
    header, *markdown_rows = read_markdown_rows("t.md")
    assert header == ["Method", "Source", "Scale", "Parameters", "Multiply-adds", "Set5", "mine"]
    assert markdown_rows[0][:5] == ["VDSR", "published", "×2", "665K", "612.6G"]
    templates = {"best": "(strong_open){}(strong_close)", "second best": "(em_open){}(em_close)"}
    for markdown_row, row in zip(markdown_rows, rows, strict=True):
        expected = [
            templates.get(row[f"{column} rank"], "{}").format(row[column])
            for column in ("Set5 PSNR", "Set5 SSIM")
        ]
        assert markdown_row[5] == "/".join(expected)
    assert document["version"] == dbdn_cli.__version__


def test_table_marks_scale_that_method_lacks(dbdn, runs):
    dbdn("benchmark", "--data", "mine", "-m", "ours=x2,x4", "-s", 3, "-s", 4, "--table", "t.csv")
    rows = [(row["Scale"], row["Source"]) for row in read_csv("t.csv")]
    assert rows == [("3", "resized"), ("4", "measured")]


@pytest.mark.parametrize(("flags", "precision"), [((), "int8"), (("--full-precision",), "float32")])
def test_benchmark_json_records_device_and_precision(dbdn, flags, precision):
    command = ("benchmark", "--data", "mine", "-s", 2, "--device", "cpu", "--json")
    network, bicubic = dbdn(*command, "-m", "fast", "-m", "bicubic", *flags).json["results"]
    assert (network["device"], network["precision"]) == ("cpu", precision)
    assert bicubic["precision"] is bicubic["parameters"] is bicubic["multiply_adds"] is None


@pytest.mark.parametrize("scale", [2, 3, 4])
@pytest.mark.parametrize("variant", ["dbdn", "dbdn+", "small"])
def test_count_cost_matches_torch_flop_counter(variant, scale):
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from dbdn_cli.models.dbdn.network import DBDN

    config = NetworkConfig(variant, features=8, growth=4, blocks=3, layers=2)
    network = DBDN(config, scale)
    with FlopCounterMode(display=False) as counter:
        output = network(torch.zeros(1, 3, 6, 8))
    macs = counter.get_total_flops() / 2 / output[0, 0].numel() * 1280 * 720
    model = Model(str(save_random_weights("model.safetensors", config, scale)))
    parameter_count = sum(parameter.numel() for parameter in network.parameters())
    assert count_cost(model, scale, ensemble=False) == (parameter_count, round(macs))
    assert count_cost(model, scale, ensemble=True).multiply_adds == round(8 * macs)
    if scale == 2:  # ×4 takes a second pass, after one on a quarter of the pixels
        assert count_cost(model, 4, ensemble=False) == (parameter_count, round(1.25 * macs))


@pytest.fixture
def write_hostile_tables(dbdn):
    methods = [f"--model={label}=lanczos" for label in HOSTILE_LABELS]
    shutil.copytree("mine", "=1+1_%")
    tables = [f"--table=t{extension}" for extension in (".md", ".csv", ".tex")]
    return dbdn("benchmark", "--data", "Set5", "--data", "=1+1_%", "-s", 2, *methods, *tables)


def test_table_labels_stay_text_in_markdown_and_csv(write_hostile_tables):
    expected = [label.replace("\n", r"\n") for label in HOSTILE_LABELS]
    assert [row[0] for row in read_markdown_rows("t.md")[-len(expected) :]] == expected
    rows = read_csv("t.csv")[-len(expected) :]
    expected[3] = "'+SUM(A1)"
    assert [row["Method"] for row in rows] == expected and "'=1+1_% PSNR" in rows[0]
    assert "code points" in write_hostile_tables.stderr


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on PATH")
def test_table_latex_compiles_alone_and_inside_paper(write_hostile_tables):
    body = r"\begin{table}\input{t}\end{table}\begin{table}\input{t}\end{table}\typeout{AFTER}"
    Path("paper.tex").write_text(
        rf"\documentclass{{article}}\begin{{document}}{body}\end{{document}}"
    )
    for name in ("t", "paper"):
        command = ["pdflatex", "-halt-on-error", "-interaction=batchmode", "-no-shell-escape", name]
        exit_code = subprocess.run(command, capture_output=True).returncode
        log = Path(f"{name}.log").read_text("latin-1")
        assert exit_code == 0 and "Missing character" not in log, log
        assert "AFTER" in log if name == "paper" else "(1 page" in log and "Overfull" not in log


def test_save_writes_scored_images_that_results_reads_back(dbdn):
    command = ("benchmark", "--data", "Set5", "--data", "mine", "-s", 2, "-s", 4, "--json")
    saving = ("-m", "../a=fast", "-m", "A=lanczos", "--save", "out")
    results = dbdn(*command, *saving).json["results"]
    assert len(list_files("out")) == 8 and all(Path("out", name).is_dir() for name in ("a", "A-2"))
    expected = [result for result in results if result["model"] == "../a"]
    for result in expected:
        dataset, scale = result["dataset"], result["scale"]
        sr = load_image(f"out/a/{dataset}/x{scale}/img.png")
        scores = compute_reference_scores(load_image(f"{dataset}/img.png"), sr, scale)
        assert (result["psnr"], result["ssim"]) == pytest.approx(scores, abs=1e-4)
    actual = dbdn(*command, "--results", "a=out/a").json["results"][1::2]
    assert [result["images"] for result in actual] == [result["images"] for result in expected]
    dbdn(*command, *saving, check=False).assert_error("img.png", "--overwrite")
    run = dbdn(*command, *saving, "--overwrite", "--results", "out/a", check=False)
    run.assert_error("--save out", "input")


def test_save_keeps_namesakes_and_degradations_apart(dbdn):
    save_image("mine/img.jpg")
    flags = ("--degradation", "bicubic", "--degradation", "box", "--save", "mine/out")
    command = ("benchmark", "--data", "mine", "-s", 2, "-m", "bicubic", "--json")
    assert dbdn(*command, *flags).json["results"][:1] == dbdn(*command).json["results"]
    assert list_files("mine/out/bicubic/mine") == [
        f"{directory}/img.{extension}.png"
        for directory in ("x2-box", "x2")
        for extension in ("jpg", "png")
    ]


@pytest.mark.parametrize(
    "layout",
    [
        "{dataset}/x{scale}/img.png",
        "{scale}x/{dataset}/img_out.png",
        "EDSR_X{scale}/visualization/{dataset}/img_EDSR.png",
        "pix2pix/results-{dataset}/imgx{scale}SR.png",
        "{dataset}x{scale}/img_x4plus.png",
        "{dataset}/img_SRF_{scale}_Tool.png",
    ],
)
def test_results_are_matched_by_dataset_and_scale(dbdn, layout):
    expected = {}
    for error, (dataset, scale) in enumerate([("Set5", 2), ("Set5", 4), ("mine", 4)], start=1):
        hr = load_image(f"{dataset}/img.png")
        sr = hr ^ np.uint8(2**error)
        save_image(f"tool/{layout.format(dataset=dataset, scale=scale)}", sr)
        expected[dataset, scale] = compute_reference_scores(hr, sr, scale)[0]
    run = dbdn("benchmark", "--data", "Set5", "--data", "mine", "--results", "T=tool", "--json")
    results = [result for result in run.json["results"] if result["model"] == "T"]
    actual = {(result["dataset"], result["scale"]): result["psnr"] for result in results}
    assert actual == pytest.approx(expected, abs=1e-4)
    assert "no images for Set5 ×3, mine ×2, mine ×3" in run.json["notices"][0]


@pytest.mark.parametrize(
    ("path", "flags", "expected"),
    [
        ("tool/img_x2.png", ("-s", 4), "no result for img.png"),
        ("tool/x2/img.png", ("-s", 4), "no result for img.png"),
        ("tool/Set14/img.png", ("-s", 4), "no result for img.png"),
        ("tool/x4-box/img.png", ("-s", 4), "no result for img.png"),
        ("tool/img.png", ("-s", 2, "-s", 4), "does not state one scale"),
        ("tool/img.png", ("-s", 4, "--data", "mine"), "does not state its dataset"),
    ],
)
def test_results_of_other_or_unknown_setting_are_rejected(dbdn, path, flags, expected):
    save_image(path, make_photo(36, 48))
    run = dbdn("benchmark", "--data", "Set5", "--results", "tool", *flags, check=False)
    run.assert_error(expected)


def test_repeated_data_gets_distinct_labels_and_pairs_with_datasets(dbdn):
    def list_datasets(*flags):
        run = dbdn("benchmark", "-s", 2, "-m", "bicubic", "--json", *flags)
        return {result["dataset"]: result["psnr"] for result in run.json["results"]}

    shutil.copytree("Set5", "other/mine")
    psnr = list_datasets("--data", "mine", "--data", "other/mine")
    assert list(psnr) == ["mine", f"mine ({Path('other/mine')})"]
    flags = ("--dataset", "Set5", "--dataset", "Set14", "--data", "mine", "--data", "Set5")
    assert list_datasets(*flags) == dict(zip(("Set14", "Set5"), psnr.values(), strict=True))
    dbdn("benchmark", *flags[:-2], check=False).assert_error("--data mine", exit_code=2)


def test_table_invalid_path_is_rejected_before_scoring(dbdn):
    Path("t.md").write_text("notes")
    for path, expected, exit_code in (("t.md", "--overwrite", 1), ("t.xlsx", ".tex", 2)):
        run = dbdn("benchmark", "--data", "mine", "--table", path, check=False)
        run.assert_error(expected, exit_code=exit_code)
        assert not run.stdout
    assert Path("t.md").read_text() == "notes"
