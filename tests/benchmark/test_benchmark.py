import hashlib
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from helpers import compute_reference_scores, load_image, make_photo, save_image
from perceptual_weights import PerceptualWeights

from dbdn_cli.datasets import testsets
from dbdn_cli.images import resample
from dbdn_cli.utils.download import RemoteFile
from dbdn_cli.utils.progress import SILENT_REPORTER

BICUBIC = ("benchmark", "-s", 2, "-m", "bicubic")


@pytest.fixture(autouse=True)
def serve_set5(server, monkeypatch):
    """Serve a two-image Set5 from the loopback server."""
    remotes = []
    for name, top in (("baby", 60), ("bird", 200)):
        data = save_image(f"hr_images/{name}.png", make_photo(49, 62, top)).read_bytes()
        url = server.add_file(f"{name}.png", data)
        remotes.append(RemoteFile(url, len(data), hashlib.sha256(data).hexdigest()))
    monkeypatch.setattr(testsets, "list_remote_files", lambda name, scale: remotes)


def test_benchmark_standard_dataset_downloads_once_and_shows_published_results(dbdn, server):
    results = dbdn("benchmark", "--json").json["results"]
    assert [(result["dataset"], result["scale"], result["model"]) for result in results] == [
        ("Set5", scale, model) for scale in (2, 3, 4) for model in ("classic", "bicubic")
    ]
    rows = [
        line.split() for line in dbdn("benchmark", "--dataset", "sET5", "-s", 4).stdout.split("\n")
    ]
    assert len(server.requests) == 2
    published = {row[0]: row[2] for row in rows if "published" in row}
    assert published["DRRN"] == "31.68" and len(published) == 7
    gain = results[4]["psnr"] - results[5]["psnr"]
    assert next(row for row in rows if "classic" in row)[-1] == f"{gain:+.2f}"


def test_benchmark_nonstandard_task_omits_published_results(dbdn):
    assert not dbdn(*BICUBIC, "--degradation", "box", "--json").json["published"]
    local_run = dbdn(*BICUBIC, "--dataset", "Set5", "--data", "hr_images", "--json").json
    assert local_run["results"][0]["dataset"] != "Set5" and not local_run["published"]
    assert testsets.get_cached_path("Set5") is None


def test_benchmark_failed_download_suggests_data_flag(dbdn, server):
    server.files.clear()
    dbdn(*BICUBIC, check=False).assert_error(server.url, "--data")


@pytest.mark.parametrize("flags", [(), ("--ensemble",)])
def test_benchmark_model_score_matches_upscale_output(dbdn, flags):
    hr = load_image("hr_images/baby.png")[:48, :60]
    dbdn("upscale", save_image("lr.png", resample.downscale(hr, 3)), "-s", 3, *flags)
    run = dbdn("benchmark", "--data", "hr_images", "-s", 3, "-m", "photo", "--json", *flags)
    (result,) = run.json["results"]
    baby, bird = result["images"]
    expected = compute_reference_scores(hr, load_image("lr_x3.png"), 3)
    assert (baby["psnr"], baby["ssim"]) == pytest.approx(expected, abs=1e-4)
    assert result["psnr"] == pytest.approx((baby["psnr"] + bird["psnr"]) / 2)


def test_benchmark_directory_hr_layout_and_archive_score_equally(dbdn):
    shutil.copytree("hr_images", "set/HR")
    save_image("set/LR_bicubic/X2/babyx2.png")
    sources = ("hr_images", "set", shutil.make_archive("set", "zip", ".", "set"))
    runs = [dbdn(*BICUBIC, "--data", source, "--json").json["results"][0] for source in sources]
    assert runs[0]["images"] == runs[1]["images"] == runs[2]["images"]


def test_benchmark_precomputed_results_are_scored_and_validated(dbdn):
    for name in ("baby", "bird"):
        save_image(f"sr_images/{name}x2_out.png", load_image(f"hr_images/{name}.png")[:48] // 4 * 4)
    command = ("benchmark", "-s", 2, "--results", "sr_images", "--json")
    baby = dbdn(*command).json["results"][-1]["images"][0]
    expected = compute_reference_scores(
        load_image("hr_images/baby.png")[:48], load_image("sr_images/babyx2_out.png"), 2
    )
    assert (baby["psnr"], baby["ssim"]) == pytest.approx(expected, abs=1e-4)
    save_image("sr_images/birdx2_out.png", make_photo(40, 40))
    dbdn(*command, check=False).assert_error("birdx2_out.png", "40×40", "62×48")
    Path("sr_images/birdx2_out.png").unlink()
    dbdn(*command, check=False).assert_error("no result for bird.png")


def test_benchmark_manga109_requires_data_once_and_caches_path(dbdn):
    command = (*BICUBIC, "--dataset", "Manga109", "--json")
    missing = dbdn(*command, check=False)
    assert missing.exit_code == 1 and all(
        word in missing.stderr for word in ("license", "hal-utokyo", "--data")
    )
    partial = dbdn(*command, "--data", "hr_images").json
    assert partial["results"][0]["dataset"] != "Manga109" and not partial["published"]
    assert dbdn(*command).json["results"] == partial["results"]


def test_load_local_dataset_manga109_is_standard_only_when_complete():
    cover = save_image("covers/0.png", np.zeros((1170, 827), np.uint8))
    for index in range(1, 109):
        shutil.copy(cover, f"covers/{index}.png")
    assert testsets.load_local_dataset("Manga109", Path("covers"), SILENT_REPORTER).is_standard
    cover.unlink()
    assert not testsets.load_local_dataset("Manga109", Path("covers"), SILENT_REPORTER).is_standard


def test_benchmark_invalid_dataset_is_named_in_error(dbdn):
    dbdn("benchmark", "--dataset", "Set6", check=False).assert_error(
        "Set14", "Urban100", exit_code=2
    )
    Path("empty").mkdir()
    dbdn(*BICUBIC, "--data", "empty", check=False).assert_error("empty", "no images")
    Path("hr_images/invalid.png").write_bytes(Path("hr_images/baby.png").read_bytes()[:-99])
    dbdn(*BICUBIC, "--data", "hr_images", check=False).assert_error("invalid.png")
    save_image("hr_images/invalid.png", make_photo(9, 9))
    dbdn(*BICUBIC, "--data", "hr_images", check=False).assert_error("invalid.png", "too small")


def test_report_with_markup_in_name_is_escaped_and_self_contained(dbdn):
    Path("hr_images/bird.png").rename("hr_images/<script>bird.png")
    command = ("benchmark", "--data", "hr_images", "-s", 2, "-m", "fast", "--report", "page.html")
    dbdn(*command)
    parser, tags, text = HTMLParser(), [], []
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = text.append
    parser.feed(Path("page.html").read_text("utf-8"))
    assert "<script>bird" in text and [tag for tag, _ in tags].count("script") == 1
    sources = [attributes["src"] for _, attributes in tags if "src" in attributes]
    assert len(sources) == 2 * 3 and all(source.startswith("data:") for source in sources)
    dbdn(*command, check=False).assert_error("page.html", "--overwrite")


def test_benchmark_after_batch_ignores_output_directory(dbdn):
    before = dbdn(*BICUBIC, "--data", "hr_images", "--json").json["results"]
    dbdn("batch", "hr_images")
    assert dbdn(*BICUBIC, "--data", "hr_images", "--json").json["results"] == before


def test_report_with_image_extension_is_rejected(dbdn):
    run = dbdn(*BICUBIC, "--report", "hr_images/baby.png", "--overwrite", check=False)
    run.assert_error(".html", exit_code=2)


def test_benchmark_json_includes_info_messages(dbdn):
    assert "r.html" in dbdn(*BICUBIC, "--report", "r.html", "--json").json["notices"][0]


def test_benchmark_results_in_output_subdirectory_are_found(dbdn):
    for name in ("baby", "bird"):
        save_image(f"sr_images/upscaled_x2/{name}.png", make_photo(48, 62))
    assert "sr_images" in dbdn(*BICUBIC, "--data", "hr_images", "--results", "sr_images").stdout


def test_benchmark_user_directory_includes_photo_by_default(dbdn):
    results = dbdn("benchmark", "--data", "hr_images", "-s", 2, "--json").json["results"]
    assert [result["model"] for result in results] == ["photo", "classic", "bicubic"]


def test_benchmark_ensemble_labels_only_networks(dbdn):
    command = (*BICUBIC, "-m", "fast", "--ensemble")
    assert [result["ensemble"] for result in dbdn(*command, "--json").json["results"]] == [
        False,
        True,
    ]
    (line,) = (line for line in dbdn(*command).stdout.splitlines() if "ensemble" in line)
    assert "fast" in line
    assert "--ensemble has no effect" in dbdn(*BICUBIC, "--ensemble").stderr


def test_benchmark_random_degradations_do_not_depend_on_other_images(dbdn):
    def score_bird(source):
        results = dbdn(*BICUBIC, "--data", source, "--degradation", "all", "--json").json["results"]
        return {result["degradation"]: result["images"][-1]["psnr"] for result in results}

    psnr = score_bird("hr_images")
    assert psnr == score_bird("hr_images/bird.png")
    assert max(psnr["blur"], psnr["noise15"], psnr["realworld"]) < psnr["bicubic"] - 1


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_benchmark_lr_data_scores_given_inputs_at_inferred_scale(dbdn, mode):
    lr = load_image(save_image("lr.png", make_photo(16, 20)), mode)
    save_image("lr_images/babyx3.png", lr)
    run = dbdn(
        "benchmark", "--data", "hr_images", "--lr-data", "lr_images", "-m", "bicubic", "--json"
    )
    (result,) = run.json["results"]
    assert (result["scale"], result["degradation"]) == (3, "paired")
    sr = np.broadcast_to(resample.upscale(np.atleast_3d(lr), 3), (48, 60, 3))
    expected = compute_reference_scores(load_image("hr_images/baby.png")[:48, :60], sr, 3)
    assert (result["psnr"], result["ssim"]) == pytest.approx(expected, abs=1e-4)
    assert "bird.png" in run.json["notices"][0]
    run = dbdn(*BICUBIC, "--data", "hr_images", "--lr-data", "lr_images", check=False)
    run.assert_error("--lr-data lr_images", "1/2")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (("--lr-data", "."), "--data"),
        (("--lr-data", ".", "--data", ".", "--degradation", "box"), "--degradation"),
        (("--lr-data", ".", "--data", ".", "--dataset", "Set5"), "--dataset"),
        (("--lr-data", ".", "--data", ".", "-s", 3), "--scale"),
        (("--metric", "fid"), "lpips or dists"),
    ],
)
def test_benchmark_invalid_flags_are_usage_errors(dbdn, flags, expected):
    dbdn(*BICUBIC, *flags, check=False).assert_error(expected, exit_code=2)


def test_benchmark_metrics_appear_in_json_table_and_report(dbdn, server, monkeypatch):
    weights = PerceptualWeights().serve(server, monkeypatch)
    command = (*BICUBIC, "--metric", "lpips", "--metric", "dists")
    (result,) = dbdn(*command, "--json").json["results"]
    table = dbdn(*command, "--report", "page.html").stdout
    hr = load_image("hr_images/baby.png")[:48]
    sr = resample.upscale(resample.downscale(hr, 2), 2)
    baby, bird = result["images"]
    for name, compute in (("lpips", weights.compute_lpips), ("dists", weights.compute_dists)):
        assert baby[name] == pytest.approx(compute(sr, hr), abs=1e-5)
        assert result[name] == pytest.approx((baby[name] + bird[name]) / 2)
        for text in (table, Path("page.html").read_text("utf-8")):
            assert name.upper() in text and f"{result[name]:.4f}" in text


def test_benchmark_without_metric_does_not_import_torch():
    arguments = [*map(str, BICUBIC), "--data", "hr_images", "--degradation", "realworld"]
    code = f"import sys, dbdn_cli.cli as c; print(c.run({arguments}), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code]).split()[-2:] == [b"0", b"False"]


def test_benchmark_model_without_native_scale_is_marked_resized(dbdn, custom_model):
    command = ("benchmark", "--data", save_image("a.png"), "-m", custom_model, "-m", "fast")
    table = dbdn(*command, "-s", 3, "--report", "report.html").stdout
    assert (table.count(" resized "), table.count(" measured ")) == (1, 1)
    report = Path("report.html").read_text("utf-8")
    assert (report.count("<td>resized</td>"), report.count("(resized)</bdi>")) == (1, 1)
    results = dbdn(*command, "-s", 2, "-s", 3, "--json").json["results"]
    assert [result["resized"] for result in results] == [False, False, True, False]
