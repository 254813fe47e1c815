import hashlib
import importlib
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import list_files
from safetensors.numpy import load_file
from safetensors.torch import save_file
from train_helpers import load_weights, save_teacher

from dbdn_cli.models.dbdn.config import NetworkConfig
from dbdn_cli.models.dbdn.network import DBDN
from dbdn_cli.models.dbdn.serialization import load_network
from dbdn_cli.models.dbdn.weights import open_weights


@pytest.fixture
def run_retrain(dbdn, tiny_recipe, monkeypatch):
    """Runs the script on a copy of the index, and returns the index's models."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "train")
    retrain = importlib.import_module("retrain")
    Path("weights/graphs").mkdir(parents=True)
    shutil.copy(retrain.INDEX_PATH, "weights")
    commands = SimpleNamespace(
        run=lambda command, check: dbdn(*command),
        check_output=lambda command: dbdn(*command, "--data", "images/0.png").stdout,
    )
    replacements = {
        "BUNDLED_DIRECTORY": Path("weights"),
        "BUNDLED_GRAPHS_DIRECTORY": Path("weights/graphs"),
        "INDEX_PATH": Path("weights/index.json"),
        "DBDN_COMMAND": [],
        "subprocess": commands,
        "export_graph": lambda weights, int8: b"graph",
    }
    for name, value in replacements.items():
        monkeypatch.setattr(retrain, name, value)

    def run(arguments):
        monkeypatch.setattr("sys.argv", ["retrain.py", "--data", "images", *arguments.split()])
        retrain.main()
        return json.loads(Path("weights/index.json").read_text())["models"]

    return run


def test_retrain_installs_float16_weights_index_entries_and_graphs(run_retrain):
    Path("weights/graphs/stale.onnx").touch()
    entries = run_retrain("classic --recipe tiny.toml --steps 1 --device cpu")["classic"]["scales"]
    for scale in ("2", "3", "4"):
        path = Path(f"weights/classic_x{scale}.safetensors")
        stored = load_file(path)
        for name, trained in load_weights(f"runs/classic_x{scale}").items():
            expected = trained.astype(np.float16 if trained.ndim == 4 else np.float32)
            assert stored[f"network.{name}"].dtype == expected.dtype
            assert name == "tail.bias" or np.array_equal(stored[f"network.{name}"], expected)
        assert entries[scale]["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
        assert bool(open_weights(path).header.provenance["settings"]["init"]) == (scale != "2")
        assert any(f"-x{scale}-float" in name for name in list_files("weights/graphs"))
    assert "stale.onnx" not in list_files("weights/graphs")


def test_retrain_bundles_bare_state_dict_with_exact_flat_colors(run_retrain):
    Path("r.toml").write_text(
        "base = 'restore'\ninput_patch_size = 12\n"
        "network = { variant = 'small', features = 8, growth = 8, blocks = 1, layers = 1 }"
    )
    save_teacher("t.pth", 4)
    save_file(DBDN(NetworkConfig("small", 8, 8, 1, 1), 4).state_dict(), "bare.safetensors")
    flags = "--recipe r.toml --teacher t.pth --weights bare.safetensors --purpose Degraded"
    model = run_retrain(f"restore {flags}")["restore"]
    assert (model["purpose"], list(model["scales"])) == ("Degraded", ["4"])
    weights = open_weights(Path("weights/restore_x4.safetensors"))
    assert weights.has_int8 and not Path("runs").exists()
    assert weights.header.provenance["settings"]["teacher.model"] == "t.pth"
    sr = load_network(weights)(torch.full((1, 3, 9, 9), 0.5))
    assert (sr[..., 16:20, 16:20] - 0.5).abs().max() < 1e-6
