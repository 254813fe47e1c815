import base64
import io
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    compute_max_difference,
    compute_reference_scores,
    load_image,
    make_noise,
    make_photo,
    save_image,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dbdn_cli.comparison.methods import parse_sources
from dbdn_cli.comparison.regions import select_region, upscale_region
from dbdn_cli.comparison.text import LINE_HEIGHT, render_lines
from dbdn_cli.images import resample
from dbdn_cli.upscaling import estimation


@pytest.fixture(autouse=True)
def shorten_time_estimates(monkeypatch):
    monkeypatch.setattr(estimation, "_MIN_SAMPLE_SECONDS", 0)


def load_page_crops(path):
    payloads = re.findall(r'src="data:image/png;base64,([^"]+)"', Path(path).read_text("utf-8"))
    return [load_image(io.BytesIO(base64.b64decode(payload))) for payload in payloads]


def get_crop_slices(document, scale=1):
    left, top, width, height = (value * scale for value in document["crop"].values())
    return np.s_[top : top + height, left : left + width]


def test_compare_default_runs_lanczos_and_bundled_models(dbdn):
    document = dbdn("compare", save_image("in/a.png", make_photo(16, 16)), "--json").json
    bundled = ["photo", "classic", "fast", "restore"]
    assert sorted(result["model"] for result in document["results"][1:]) == sorted(bundled)
    assert document["results"][0]["model"] == "lanczos"
    assert all(result["estimated_seconds"] > 0 for result in document["results"])
    assert Path(document["output"]) == Path("in/a_x2_compare.html")
    dbdn("compare", "in/a.png", "-s", 2, check=False).assert_error("a_x2_compare", "--overwrite")


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX quoting")
def test_compare_crops_equal_output_of_shown_commands(dbdn):
    path = save_image("-it's $HOME; 写真.png", make_photo(150, 170))
    flags = ("-s", 3, "-m", "fast", "--strength", 0.5, "--center", "90,70", "--size", 20)
    document = dbdn("compare", *flags, "--json", "--", path).json
    assert document["crop"] == {"left": 80, "top": 60, "width": 20, "height": 20}
    crops = load_page_crops(document["output"])
    for result, crop in zip(document["results"], crops, strict=True):
        output = dbdn(*shlex.split(result["command"])[1:], "--overwrite").stdout.strip()
        assert compute_max_difference(load_image(output)[get_crop_slices(document, 3)], crop) == 0


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_compare_reference_scores_match_scikit_image(dbdn, mode):
    hr = load_image(save_image("source.png", make_photo(98, 129)), mode)
    lr = resample.downscale(np.atleast_3d(hr)[:96, :128], 4).squeeze()
    command = ("compare", save_image("lr.png", lr), "--reference", save_image("hr.png", hr))
    dbdn("upscale", "lr.png", "-s", 4, "-m", "fast")
    sr = load_image("lr_x4.png")
    flags = ("-m", "fast", "--results", "other=lr_x4.png", "--size", 10, "--json", "--overwrite")
    document = dbdn(*command, *flags).json
    assert [result["model"] for result in document["results"]] == ["bicubic", "fast", "other"]
    crop = get_crop_slices(document, 4)
    np.testing.assert_array_equal(
        load_page_crops(document["output"])[0], load_image("hr.png", "RGB")[crop]
    )
    whole_image_document = dbdn(*command, *flags, "--score-image").json
    for actual, region in ((document, crop), (whole_image_document, np.s_[:96, :128])):
        expected = compute_reference_scores(hr[region], sr[region], 4)
        for result in actual["results"][1:]:
            assert (result["psnr"], result["ssim"]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("image", [(), ("hr.png",)])
def test_compare_reference_alone_matches_benchmark(dbdn, custom_model, image):
    flags = ("-s", 3, "-m", "bicubic", "-m", f"ours={custom_model}", "--json")
    expected = dbdn("benchmark", "--data", save_image("hr.png"), *flags).json["results"]
    document = dbdn("compare", *image, "--reference", "hr.png", "--score-image", *flags).json
    keys = ("model", "psnr", "ssim", "resized")
    assert [[r[key] for key in keys] for r in document["results"]] == [
        [r[key] for key in keys] for r in expected
    ]
    assert "ours (resized)" in Path(document["output"]).read_text("utf-8")


def test_compare_figure_boxes_detailed_region_beside_exact_crops(dbdn):
    pixels = np.full((128, 192, 3), 128, np.uint8)
    pixels[64:96, 128:160] = detail = make_noise(32, 32, 1)
    flags = ("-s", 8, "--size", 32, "-m", "nearest", "-o", "figure.png")
    dbdn("compare", save_image("a.png", pixels), *flags)
    figure = load_image("figure.png")
    rows, columns = np.nonzero((figure == (255, 0, 0)).all(2))
    # The overview is twice the image, at a margin of 8.
    assert (columns.min() + columns.max()) / 2 == pytest.approx(8 + 2 * 144, abs=1)
    assert (rows.min() + rows.max()) / 2 == pytest.approx(8 + 2 * 80, abs=1)
    assert (figure[8:264, -264:-8] == detail.repeat(8, 0).repeat(8, 1)).all()
    assert figure[264:, -264:-8].min() < 64  # its label


@pytest.mark.parametrize(
    ("pixels", "scale"),
    [
        (make_noise(1, 1, 3), 1),
        (make_noise(2, 300, 4), 2.5),
        (make_noise(300, 3, 2), 4),
        (make_noise(9, 7, dtype=np.uint16), 16),
    ],
)
def test_compare_unusual_images_give_figures(dbdn, pixels, scale):
    dbdn("compare", save_image("a.png", pixels), "-s", scale, "-m", "fast", "-o", "figure.png")
    assert Image.open("figure.png").width < 2000


@pytest.mark.parametrize(
    ("arguments", "expected", "exit_code"),
    [
        ((), "--reference", 2),
        (("a.png", "--center", "64,0"), "64×48", 2),
        (("a.png", "--center", "-1;2"), "X,Y", 2),
        (("a.png", "-s", "nan"), "1 to 16", 2),
        (("a.png", "-s", 16, "--size", 129), "at most 128", 2),
        (("a.png", "-o", "a.pdf"), ".png", 2),
        (("a.png", "--score-image"), "--reference", 2),
        (("a.png", "-m", "bicubic=fast"), "interpolation", 2),
        (("a.png", "-m", "a=fast", "-m", "a=photo"), "label a", 2),
        (("a.png", "-m", "a=fast,photo"), "both ×2", 2),
        (("a.png", "-m", "a=fast,"), "empty", 2),
        (("--reference", "a.png", "-s", 2.5), "integer", 2),
        (("--reference", "a.png", "--size", 8), "too small", 1),
        (("a.png", "-o", "a.png", "--overwrite"), "is an input", 1),
        (("a.png", "--results", "x=b.png", "-o", "b.png", "--overwrite"), "is an input", 1),
        (("a.png", "-o", "b.png/c.png"), "writable directory", 1),
        (("a.png", "--reference", "b.png"), "integer multiple", 1),
        (("a.png", "--results", "b.png"), "128×96", 1),
        ((".",), "one image", 1),
        (("missing.png",), "missing.png", 1),
    ],
)
def test_compare_invalid_arguments_write_nothing(dbdn, arguments, expected, exit_code):
    paths = save_image("a.png"), save_image("b.png", make_photo(70, 90))
    before = {path: path.read_bytes() for path in paths}
    dbdn("compare", *arguments, check=False).assert_error(expected, exit_code=exit_code)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_compare_does_not_import_torch():
    arguments = ["compare", str(save_image("a.png")), "-m", "fast", "-o", "figure.png"]
    code = f"import sys, dbdn_cli.cli as c; print(c.run({arguments}), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code]).split()[-2:] == [b"0", b"False"]


@given(st.data(), st.integers(1, 150), st.integers(1, 150), st.integers(1, 60), st.integers(1, 4))
def test_upscale_region_equals_crop_of_whole_output(data, width, height, size, scale):
    pixels = make_noise(height, width, 3)
    center = st.tuples(st.integers(0, width - 1), st.integers(0, height - 1))
    center = data.draw(st.none() | center)
    left, top, crop_width, crop_height = region = select_region(pixels, size, center)
    assert (crop_width, crop_height) == (min(size, width), min(size, height))
    if center:
        assert left <= center[0] < left + crop_width and top <= center[1] < top + crop_height
    crop = upscale_region(pixels, region, scale, lambda window: resample.upscale(window, scale))
    expected = resample.upscale(pixels, scale)[top * scale :, left * scale :]
    np.testing.assert_array_equal(crop, expected[: crop_height * scale, : crop_width * scale])


@given(st.text(max_size=60))
def test_render_lines_any_text_stays_in_bounds(text):
    masks = render_lines(f"a{text}", 100)
    assert masks and all(mask.width <= 100 and mask.height <= LINE_HEIGHT for mask in masks)


def test_render_lines_draws_markup_and_distinguishes_scripts():
    texts = ["صورة", "<b>صورة</b>", "<i>صورة</i>", "写真", "画像", "фото", "φωτο"]
    masks = [render_lines(text, 400)[0] for text in texts]
    assert len({mask.tobytes() for mask in masks}) == len(texts)
    assert masks[1].width > masks[0].width + 50


def test_parse_sources_prefers_existing_paths_and_urls():
    Path("lr=1,b").mkdir()
    assert parse_sources("model", "lr=1,b") == (None, ["lr=1,b"])
    assert parse_sources("model", "ours=lr=1,b") == ("ours", ["lr=1,b"])
    assert parse_sources("model", "rate=0.1=fast,x") == ("rate=0.1", ["fast", "x"])
    url = "http://127.0.0.1/a,b.onnx#sha256=00"
    assert parse_sources("model", url) == (None, [url])
    assert parse_sources("model", f"ours={url},{url}") == ("ours", [url, url])
    assert parse_sources("model", "ours=~/missing") == ("ours", [str(Path.home() / "missing")])


def test_upscale_compare_with_cover_shows_only_visible_region(dbdn):
    pixels = np.full((40, 200, 3), 128, np.uint8)
    pixels[:, :20] = make_noise(40, 20, 3)
    flags = ("--width", 80, "--height", 80, "--fit", "cover", "-m", "nearest", "--compare")
    output = dbdn("upscale", save_image("a.png", pixels), *flags).stdout.splitlines()[1]
    assert (load_image(output)[-80:, :80] == 128).all()
