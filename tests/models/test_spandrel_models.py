import hashlib
import multiprocessing
import os
import pickle
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import spandrel
import torch
from helpers import compute_max_difference, list_files, load_image, make_photo, save_image
from spandrel.architectures.Compact import Compact
from spandrel.architectures.DITN import DITN
from spandrel.architectures.DnCNN import DnCNN
from spandrel.architectures.SPAN import SPAN

from dbdn_cli import DbdnError, Upscaler
from dbdn_cli.models.catalog import Model
from dbdn_cli.models.external import EXTERNAL_MODELS
from dbdn_cli.models.spandrel import conversion
from dbdn_cli.models.spandrel.torch_loader import limit_threads
from dbdn_cli.utils.files import get_cache_directory


def save_network(name, create_network, **options):
    torch.manual_seed(0)
    torch.save(create_network().state_dict(), name, **options)
    return Path(name)


def create_compact(channel_count=3):
    return Compact(
        num_in_ch=channel_count, num_out_ch=channel_count, num_feat=8, num_conv=2, upscale=4
    )


def create_ditn():
    return DITN(dim=8, ITL_blocks=1, SAL_blocks=1, UFONE_blocks=1, upscale=3)


@limit_threads(1)
def run_spandrel(path, pixels):
    model = spandrel.ModelLoader().load_from_file(path)
    batch = torch.tensor(pixels).permute(2, 0, 1)[None].contiguous() / 255
    output = torch.cat([model(planes) for planes in batch.split(model.input_channels, 1)], 1)
    return (output[0].permute(1, 2, 0) * 255).round().numpy()


@pytest.fixture
def skip_conversion(monkeypatch):
    """Conversion takes seconds, and has its own tests."""
    monkeypatch.setattr(conversion, "is_convertible", lambda network: False)


def test_convolutional_network_is_converted_once_and_then_needs_no_torch(dbdn, monkeypatch):
    path = save_network("m.pth", create_compact)
    expected = run_spandrel(path, make_photo())
    assert compute_max_difference(Upscaler(path, tile=16)(make_photo()), expected) <= 1
    descriptor = Model("m.pth").get_descriptor(4)
    assert descriptor.receptive_radius == 4
    assert descriptor.counted_macs_per_pixel == 9 * (3 * 8 + 2 * 8 * 8 + 8 * 48)
    # The three PReLUs have identical slopes.
    assert descriptor.parameter_count == sum(map(torch.numel, torch.load(path).values()))
    save_image("a.png")
    code = "import sys; from dbdn_cli import cli; cli.run(['upscale', 'a.png', '-m', 'm.pth']); "
    subprocess.run([sys.executable, "-c", code + "sys.exit('torch' in sys.modules)"], check=True)
    assert compute_max_difference(load_image("a_x4.png"), expected) <= 1

    [graph_path] = get_cache_directory().rglob("*.onnx")
    graph = graph_path.read_bytes()
    graph_path.write_bytes(graph[:-2000] + bytes(2000))
    monkeypatch.setattr(conversion, "convert_network", lambda network: graph)
    assert compute_max_difference(Upscaler(path)(make_photo()), expected) <= 1
    assert graph_path.read_bytes() == graph
    dbdn("models", "clear")
    assert not list_files(get_cache_directory())


@pytest.mark.parametrize(
    "create_network",
    [create_ditn, lambda: SPAN(num_in_ch=3, num_out_ch=3, feature_channels=8, upscale=2)],
)
@pytest.mark.parametrize(("size", "thread_count"), [((21, 35), 1), ((21, 35), 3), ((1, 3), 2)])
def test_torch_network_matches_spandrel(create_network, size, thread_count):
    path, pixels = save_network("m.pth", create_network), make_photo(*size)
    previous_count = torch.get_num_threads()
    actual = Upscaler(path, threads=thread_count)(pixels)
    assert compute_max_difference(actual, run_spandrel(path, pixels)) <= 1
    assert torch.get_num_threads() == previous_count


@pytest.mark.usefixtures("skip_conversion")
def test_gray_network_in_legacy_format_runs_on_each_plane():
    options = {"_use_new_zipfile_serialization": False}
    path = save_network("m.pth", lambda: DnCNN(nc=8, nb=17, act_mode="R"), **options)
    assert (
        compute_max_difference(Upscaler(path)(make_photo()), run_spandrel(path, make_photo())) <= 1
    )


def test_network_with_extra_input_channel_is_not_exported(monkeypatch):
    monkeypatch.delattr(conversion, "export_module")
    options = {"in_nc": 2, "out_nc": 1, "nc": 8, "nb": 20, "act_mode": "R", "mode": "FDnCNN"}
    path = save_network("m.pth", lambda: DnCNN(**options))
    pixels = make_photo(9, 11)
    assert compute_max_difference(Upscaler(path)(pixels), run_spandrel(path, pixels)) <= 1


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda images: images.view(7), "m.pth: the network fails on a 16×8 tile"),
        (lambda images: images * np.nan, "m.pth: corrupt weights"),
    ],
)
def test_network_that_fails_after_loading_raises_dbdn_error(monkeypatch, forward, message):
    upscaler = Upscaler(save_network("m.pth", create_ditn))
    monkeypatch.setattr(DITN, "forward", staticmethod(forward))
    with pytest.raises(DbdnError, match=message):
        upscaler(make_photo(8, 16))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_pickled_network_runs_in_process_forked_after_torch_used_threads():
    path, pixels = save_network("m.pth", create_ditn), make_photo(8, 8)
    upscaler = Upscaler(path, threads=2)
    with limit_threads(2):
        torch.ones(10**6).exp()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            actual = pool.apply_async(upscaler, (pixels,)).get(60)
    assert compute_max_difference(actual, run_spandrel(path, pixels)) <= 1


@pytest.mark.parametrize("name", ["m.safetensors", "m.pt", "no_extension.bin"])
def test_format_is_detected_by_content_and_file_is_read_once(name):
    path = save_network("m.pth", create_ditn)
    if name == "m.pt":
        Path(name).write_bytes(path.read_bytes())
    else:
        safetensors.torch.save_file(torch.load(path), name)
    upscaler = Upscaler(name)
    Path(name).unlink()
    actual = pickle.loads(pickle.dumps(upscaler))(make_photo())
    assert compute_max_difference(actual, run_spandrel(path, make_photo())) <= 1


class DirectoryCreator:
    def __reduce__(self):
        return os.mkdir, ("created",)


@pytest.mark.parametrize("name", ["m.pth", "m.pt", "m.safetensors"])
@pytest.mark.parametrize("is_zip", [False, True])
def test_pickled_code_never_runs(dbdn, name, is_zip):
    with Path(name).open("wb") as file:
        torch.save({"params": DirectoryCreator()}, file, _use_new_zipfile_serialization=is_zip)
    dbdn("upscale", save_image("a.png"), "-m", name, check=False).assert_error(name, "code")
    assert not Path("created").exists()


@pytest.mark.parametrize("name", ["m.pth", "m.pt"])
def test_torchscript_archive_is_rejected(dbdn, name):
    with zipfile.ZipFile(save_network(name, create_ditn), "a") as archive:
        archive.writestr("m/constants.pkl", pickle.dumps(()))  # marks it as TorchScript
    dbdn("upscale", save_image("a.png"), "-m", name, check=False).assert_error(name, "TorchScript")


@pytest.mark.usefixtures("skip_conversion")
@pytest.mark.parametrize(
    ("defect", "cause"),
    [("architecture", "spandrel supports"), ("rgba", "4 to 4"), ("nan", "not finite")],
)
def test_unusable_network_is_rejected(dbdn, defect, cause):
    network = create_compact(4 if defect == "rgba" else 3)
    torch.nn.init.constant_(network.body[0].bias, np.nan)
    torch.save(
        (torch.nn.Linear(2, 2) if defect == "architecture" else network).state_dict(), "m.pth"
    )
    dbdn("upscale", save_image("a.png"), "-m", "m.pth", check=False).assert_error("m.pth", cause)


@pytest.mark.parametrize("name", ["m.pth", "realesr-general"])
def test_missing_extra_gives_install_command(dbdn, server, monkeypatch, name):
    save_network("m.pth", create_compact)
    monkeypatch.setenv("DBDN_WEIGHTS_URL", server.url)
    monkeypatch.setitem(sys.modules, "spandrel", None)
    result = dbdn("upscale", save_image("a.png"), "-m", name, check=False)
    result.assert_error(name, "pip install '.[spandrel]'")
    assert not server.requests


@pytest.mark.usefixtures("skip_conversion")
@pytest.mark.parametrize(
    ("name", "file_name"),
    [
        ("realesr-general", "realesr-general-x4v3.pth"),
        ("realesr-anime", "realesr-animevideov3.pth"),
        ("realesrgan-x4plus", "RealESRGAN_x4plus.pth"),
        ("realesrgan-x4plus-anime", "RealESRGAN_x4plus_anime_6B.pth"),
    ],
)
def test_named_model_is_verified_and_downloaded_once(dbdn, server, monkeypatch, name, file_name):
    content = save_network("m.pth", create_compact).read_bytes()
    server.add_file(file_name, content)
    monkeypatch.setenv("DBDN_WEIGHTS_URL", server.url)
    dbdn("models", "download", name, check=False).assert_error(file_name, "checksum")
    assert not list_files(get_cache_directory())

    sha256 = hashlib.sha256(content).hexdigest()
    entry = replace(EXTERNAL_MODELS[name], size=len(content), sha256=sha256)
    monkeypatch.setitem(EXTERNAL_MODELS, name, entry)
    dbdn("upscale", save_image("a.png"), "-m", name)
    assert compute_max_difference(load_image("a_x4.png"), run_spandrel("m.pth", make_photo())) <= 1
    server.files.clear()
    dbdn("upscale", "a.png", "-m", name, "-s", 2)
    [listed] = (model for model in dbdn("models", "--json").json["models"] if model["name"] == name)
    expected = {"status": "cached", "license": "BSD-3-Clause", "requires": "spandrel"}
    assert expected.items() <= listed.items()
    assert all(text in dbdn("models").stdout for text in ("Xintao Wang", "BSD", "[spandrel]"))
