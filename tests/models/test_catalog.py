import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from helpers import list_files, load_image, make_photo, save_image
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from dbdn_cli import Upscaler
from dbdn_cli.models import catalog
from dbdn_cli.models.dbdn import export, graphs
from dbdn_cli.utils.files import get_cache_directory
from dbdn_cli.utils.progress import SILENT_REPORTER


def compute_sha256(data):
    return hashlib.sha256(data).hexdigest()


def get_status(dbdn, name):
    return {m["name"]: m["status"] for m in dbdn("models", "--json").json["models"]}[name]


def save_with_header(source, **changes):
    with safe_open(source, "np") as file:
        header = json.loads(file.metadata()["dbdn"])
    save_file(load_file(source), "modified.safetensors", {"dbdn": json.dumps(header | changes)})
    return "modified.safetensors"


def test_catalog_entries_match_bundled_files(dbdn):
    listed = [m for m in dbdn("models", "--json").json["models"] if m["author"] == "dbdn"]
    assert {model["name"] for model in listed} == {"photo", "classic", "fast", "restore"}
    for model in listed:
        assert model["status"] == "bundled"
        assert model["scales"] == ([4] if model["name"] == "restore" else [2, 3, 4])
    for name, model in catalog.load_catalog().items():
        for scale, entry in model.scales.items():
            data = (catalog.BUNDLED_DIRECTORY / f"{name}_x{scale}.safetensors").read_bytes()
            assert (len(data), compute_sha256(data)) == (entry.size, entry.sha256)
    assert sum(path.stat().st_size for path in catalog.BUNDLED_DIRECTORY.rglob("*.*")) < 25e6


def test_models_table_shows_purposes_and_only_json_has_scores(dbdn):
    table = dbdn("models").stdout
    assert "Set5" not in table
    for model in dbdn("models", "--json").json["models"]:
        assert model["name"] in table and model["purpose"] in table
        expected = model["scales"] if model["status"] == "bundled" else []
        assert list(map(int, model["set5_psnr"])) == expected


def test_downloaded_model_works_offline_until_cleared(dbdn, server, custom_model):
    data = custom_model.read_bytes()
    url = f"{server.add_file('m.safetensors', data)}#sha256={compute_sha256(data)}"
    dbdn("models", "download", url)
    server.files.clear()
    dbdn("upscale", save_image("a.png"), "-m", url)
    assert (load_image("a_x2.png") == Upscaler(custom_model)(make_photo())).all()
    assert dbdn("models", "clear", "--json").json == {"removed": 1, "bytes": len(data)}
    assert not list_files(get_cache_directory())
    dbdn("upscale", "a.png", "-m", url, "--overwrite", check=False).assert_error(server.url, "404")


@pytest.mark.parametrize("has_checksum", [False, True])
@pytest.mark.parametrize("suffix", [b"", bytes(8000)], ids=["truncated", "zeroed"])
def test_corrupt_cached_model_is_downloaded_again(dbdn, server, custom_model, has_checksum, suffix):
    data = custom_model.read_bytes()
    url = server.add_file("m.safetensors", data)
    if has_checksum:
        url += f"#sha256={compute_sha256(data)}"
    [path] = map(Path, dbdn("models", "download", url, "--json").json["files"])
    path.write_bytes(data[:-8000] + suffix)
    assert "corrupt" in dbdn("upscale", save_image("a.png"), "-m", url).stderr
    assert (load_image("a_x2.png") == Upscaler(custom_model)(make_photo())).all()
    assert dbdn("models", "clear", "--json").json["removed"] == 1
    assert len(server.requests) == 2 and not list_files(get_cache_directory())


def test_cached_model_without_recorded_checksum_works_offline(dbdn, server, custom_model):
    url = server.add_file("m.safetensors", custom_model.read_bytes())
    [path] = dbdn("models", "download", url, "--json").json["files"]
    Path(f"{path}.sha256").unlink()
    dbdn("upscale", save_image("a.png"), "-m", url)
    assert len(server.requests) == 1


@pytest.mark.parametrize("corrupt_content", [b"", b"grapH"])
def test_corrupt_cached_graph_is_exported_again(custom_model, monkeypatch, corrupt_content):
    exports, weights = [], catalog.Model(str(custom_model)).get_weights(2)
    monkeypatch.setattr(graphs, "BUNDLED_GRAPHS_DIRECTORY", Path("missing"))
    monkeypatch.setattr(export, "export_graph", lambda *args: exports.append(1) or b"graph")
    graphs.load_graph(weights, False, SILENT_REPORTER)
    [path] = get_cache_directory().glob("graphs/*.onnx")
    path.write_bytes(corrupt_content)
    assert [graphs.load_graph(weights, False, SILENT_REPORTER) for _ in range(2)] == [b"graph"] * 2
    assert len(exports) == 2


@pytest.mark.parametrize("cause", ["checksum", "reset", "safetensors", "no DBDN"])
def test_download_failure_leaves_cache_empty(dbdn, server, custom_model, cause):
    url = server.add_file("m.safetensors", custom_model.read_bytes())
    if cause == "checksum":
        url += f"#sha256={'0' * 64}"
    elif cause == "reset":
        server.truncations = [100_000] * 10
    elif cause == "safetensors":
        server.add_file("m.safetensors", b"some text")
    else:
        save_file({"weight": np.zeros(3)}, "other.safetensors")
        server.add_file("m.safetensors", Path("other.safetensors").read_bytes())
    dbdn("models", "download", url, check=False).assert_error(server.url, cause)
    assert not any(
        (get_cache_directory() / name).stat().st_size for name in list_files(get_cache_directory())
    )
    assert list_files(get_cache_directory()) == []


@pytest.mark.parametrize("mirrored", [False, True])
def test_catalog_remote_entry_is_downloaded_once(dbdn, server, custom_model, monkeypatch, mirrored):
    data, name = custom_model.read_bytes(), "mirror/large_x2.safetensors"
    entry = catalog.ModelFile(len(data), compute_sha256(data), 0, f"{server.url}/home")
    monkeypatch.setitem(catalog.load_catalog(), "large", catalog.NamedModel("A test", {2: entry}))
    server.add_file(name if mirrored else "home", data)
    if mirrored:
        monkeypatch.setenv("DBDN_WEIGHTS_URL", f"{server.url}/mirror/")
    assert get_status(dbdn, "large") == "remote"
    dbdn("models", "download", "large")
    assert get_status(dbdn, "large") == "cached"
    dbdn("upscale", save_image("a.png"), "-m", "large")
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"network": {"features": 10**6}}, "features"),
        ({"network": {"features": 256, "growth": 256, "blocks": 32, "layers": 16}}, "do not match"),
        ({"scale": 3}, "do not match"),
        ({"scale": 99}, "scale"),
        ({"format": 99}, "newer dbdn"),
    ],
)
def test_weights_with_invalid_header_are_rejected(dbdn, custom_model, changes, cause):
    model = save_with_header(custom_model, **changes)
    dbdn("upscale", save_image("a.png"), "-m", model, check=False).assert_error(model, cause)
    assert not Path("a_x2.png").exists()


@pytest.mark.parametrize("extension", ["jpg", "tif", "webp", "gif", "avif", "bmp"])
def test_batch_corrupt_weights_fail_once_in_any_output_format(dbdn, custom_model, extension):
    save_image("in/a.png"), save_image("in/b.png")
    model = save_with_header(custom_model, scale=3)
    result = dbdn("batch", "in", "-m", model, "-s", 3, "--format", extension, check=False)
    assert result.exit_code == 1 and result.stderr.count("corrupt DBDN weights") == 1
    assert list_files("in") == ["a.png", "b.png"]


def test_weights_truncated_are_rejected(dbdn, custom_model):
    Path("truncated.safetensors").write_bytes(custom_model.read_bytes()[:-9])
    dbdn("upscale", save_image("a.png"), "-m", "truncated.safetensors", check=False).assert_error(
        "truncated.safetensors"
    )


def test_weights_are_read_once(custom_model, monkeypatch):
    Path("m.safetensors").write_bytes(custom_model.read_bytes())
    upscaler, reference = Upscaler("m.safetensors"), Upscaler(custom_model)
    Path("m.safetensors").write_bytes(catalog.Model("fast").get_path(2).read_bytes())
    Path("other").mkdir()
    monkeypatch.chdir("other")
    for pixels in (make_photo(), make_photo() * np.uint16(257)):
        assert np.array_equal(upscaler(pixels), reference(pixels))
    assert upscaler.model.get_sha256(2) == compute_sha256(custom_model.read_bytes())


def test_default_scale_is_2_only_for_dbdns():
    assert [catalog.Model(name).default_scale for name in ("restore", "realesr-anime")] == [2, 4]
