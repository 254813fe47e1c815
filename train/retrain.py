"""Retrains a bundled model by its built-in recipe, and installs it in weights/.

Other flags go to `dbdn train`. Repeating the command resumes it.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import asdict
from safetensors.torch import load_file

from dbdn_cli import __version__
from dbdn_cli.commands.console import ConsoleReporter
from dbdn_cli.models.catalog import BUNDLED_DIRECTORY
from dbdn_cli.models.dbdn.config import SCALES
from dbdn_cli.models.dbdn.export import export_graph
from dbdn_cli.models.dbdn.graphs import BUNDLED_GRAPHS_DIRECTORY, get_graph_name
from dbdn_cli.models.dbdn.network import DBDN
from dbdn_cli.models.dbdn.serialization import load_network
from dbdn_cli.models.dbdn.weights import Header, open_weights, save_weights
from dbdn_cli.utils.cache import compute_sha256
from dbdn_cli.utils.errors import ModelError
from dbdn_train.config import create_config
from dbdn_train.finalization import finalize_network
from dbdn_train.losses import Loss
from dbdn_train.recipe_files import load_recipe
from dbdn_train.request import TrainingRequest
from dbdn_train.sources import load_images
from dbdn_train.validation import Validation

DBDN_COMMAND = [sys.executable, "-m", "dbdn_cli"]
INDEX_PATH = BUNDLED_DIRECTORY / "index.json"
MODEL_SCALES = {"photo": SCALES, "classic": SCALES, "fast": SCALES, "restore": (4,)}


def load_trained_network(path: Path, recipe_name: str) -> tuple[DBDN, dict[str, Any] | None]:
    """Return the network and any provenance. A bare state dict must be of the recipe's network."""
    try:
        weights = open_weights(path)
    except ModelError:
        tensors, (recipe, _) = load_file(path), load_recipe(recipe_name)
        network = DBDN(recipe.network, math.isqrt(len(tensors["tail.bias"]) // 3))
        network.load_state_dict(tensors)
        return network, None
    return load_network(weights), weights.header.provenance


def write_bundled_weights(source: Path, options: argparse.Namespace) -> Path:
    """Store the convolution weights as float16, with everything else derived from those values."""
    reporter = ConsoleReporter(False)
    network, provenance = load_trained_network(source, options.recipe)
    for parameter in network.parameters():
        if parameter.dim() == 4:
            parameter.data = parameter.data.half().float()
    with tempfile.TemporaryDirectory() as unused_directory:
        request = TrainingRequest(
            recipe_name=options.recipe,
            training_sources=options.data,
            validation_sources=options.val,
            scale=network.scale,
            output_directory=Path(unused_directory),
            teacher_model=options.teacher,
        )
        config = create_config(request, reporter, offline=False)
    if provenance is None:
        teacher = {f"teacher.{key}": value for key, value in asdict(config.recipe.teacher).items()}
        provenance = {"dbdn": __version__, "settings": teacher}
    training_images, validation_images = load_images(config, reporter)
    device = torch.device("cpu")
    validation = Validation(validation_images, config, Loss(config, device, reporter), device)
    groups = finalize_network(network, config, training_images, validation, reporter)
    for key, tensor in groups["network"].items():
        if tensor.ndim == 4:
            groups["network"][key] = tensor.astype("float16")
    path = BUNDLED_DIRECTORY / f"{options.model}_x{network.scale}.safetensors"
    save_weights(path, Header(network.config, network.scale, provenance), **groups)
    return path


def update_index(name: str, path: Path, purpose: str | None) -> None:
    scores = json.loads(subprocess.check_output([*DBDN_COMMAND, "benchmark", "-m", path, "--json"]))
    index = json.loads(INDEX_PATH.read_bytes())
    model = index["models"].setdefault(name, {"purpose": name, "scales": {}})
    model["purpose"] = purpose or model["purpose"]
    model["scales"][str(open_weights(path).header.scale)] = {
        "size": path.stat().st_size,
        "sha256": compute_sha256(path),
        "set5_psnr": round(scores["results"][0]["psnr"], 2),
    }
    INDEX_PATH.write_text(json.dumps(index, indent=2) + "\n")


def regenerate_graphs() -> None:
    stale_paths = set(BUNDLED_GRAPHS_DIRECTORY.glob("*.onnx"))
    for weights in map(open_weights, BUNDLED_DIRECTORY.glob("*.safetensors")):
        for int8 in {False, weights.has_int8}:
            path = BUNDLED_GRAPHS_DIRECTORY / get_graph_name(weights, int8)
            stale_paths.discard(path)
            if not path.exists():
                path.write_bytes(export_graph(weights, int8))
    for path in stale_paths:
        path.unlink()


def train_model(options: argparse.Namespace, other_flags: list[str]) -> list[Path]:
    """Train the lowest scale from scratch, and each other one from its predecessor."""
    command = [*DBDN_COMMAND, "train", "--recipe", options.recipe, *other_flags]
    command += [f"--data={source}" for source in options.data]
    command += [f"--val={source}" for source in options.val]
    if options.teacher:
        command.append(f"--teacher={options.teacher}")
    paths: list[Path] = []
    for scale in MODEL_SCALES[options.model]:
        directory = Path(f"runs/{options.model}_x{scale}")
        init_flags = ["--init", paths[-1]] if paths else []
        subprocess.run([*command, "-s", str(scale), "--out", directory, *init_flags], check=True)
        paths.append(directory / "model.safetensors")
    return paths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", choices=MODEL_SCALES)
    parser.add_argument("--data", action="append", required=True)
    parser.add_argument("--val", action="append", default=[])
    parser.add_argument("--recipe", help="default: the built-in one of the model's name")
    parser.add_argument("--teacher", help="default: the recipe's")
    parser.add_argument("--weights", nargs="+", type=Path, help="bundle these instead of training")
    parser.add_argument("--purpose", help="what `dbdn models` shows; default: unchanged")
    options, train_flags = parser.parse_known_args()
    if options.weights and train_flags:
        parser.error(f"--weights skips the training, so these have no effect: {train_flags}")
    options.recipe = options.recipe or options.model
    for source in options.weights or train_model(options, train_flags):
        update_index(options.model, write_bundled_weights(source, options), options.purpose)
    regenerate_graphs()


if __name__ == "__main__":
    main()
