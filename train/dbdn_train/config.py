"""Resolves a request to the configuration of a new or a resumed run, without importing torch."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from dbdn_cli.datasets.training import check_source
from dbdn_cli.models.catalog import Model
from dbdn_cli.models.dbdn.config import MAX_BLOCKS
from dbdn_cli.models.dbdn.weights import Header, Weights, open_weights
from dbdn_cli.utils.errors import DbdnError, Parameter, UsageError
from dbdn_cli.utils.formatting import escape_unprintable
from dbdn_cli.utils.progress import Reporter
from dbdn_train.history import LOG_NAME, PLOT_NAME
from dbdn_train.input_files import InputFiles, find_pairs, resolve_recipe_files
from dbdn_train.recipe import Recipe, TeacherFile
from dbdn_train.recipe_files import flatten_tables, load_recipe
from dbdn_train.request import TrainingRequest
from dbdn_train.resumption import check_unchanged, infer_arguments, restore_recipe
from dbdn_train.state import CHECKPOINT_NAME, MODEL_NAME, read_state
from dbdn_train.teacher_file import get_download_path


@dataclass(frozen=True)
class TrainingConfig:
    request: TrainingRequest
    recipe: Recipe
    scale: int
    output_directory: Path
    # Stored as RunState.arguments.
    arguments: dict[str, Any]
    init_digest: str | None
    files: InputFiles
    # None for random initialization, and for a resumed run.
    initial_weights: Weights | None = None
    is_resumed: bool = False

    @property
    def hr_patch_size(self) -> int:
        return self.recipe.get_hr_patch_size(self.scale)

    @property
    def is_fine_tuning(self) -> bool:
        return self.init_digest is not None

    @property
    def teacher_path(self) -> Path | None:
        """The teacher's file, which may not be downloaded yet."""
        if not self.recipe.teacher.model:
            return None
        return self.files.teacher_path or get_download_path(self.recipe.teacher)

    def get_progress(self, step: int, seconds: float) -> float:
        """Return the completed fraction of the run."""
        minutes = self.request.minutes
        return seconds / (60 * minutes) if minutes else step / self.recipe.steps

    def get_settings(self) -> dict[str, Any]:
        """Return every value that determines the result, except for the images."""
        settings = flatten_tables(msgspec.json.decode(msgspec.json.encode(self.recipe)))
        for resolved_key in ("added_blocks", "input_patch_size", "tuning_learning_rate"):
            del settings[resolved_key]
        return settings | {
            "scale": self.scale,
            "patch_size": self.hr_patch_size,
            "steps": None if self.request.minutes else self.recipe.steps,
            "minutes": self.request.minutes,
            "seed": self.request.seed,
            "init": self.init_digest,
        }


def _compute_digest(weights: Weights) -> str:
    tensors = sorted(weights.load_tensors("network").items())
    return hashlib.sha256(b"".join(tensor.tobytes() for _, tensor in tensors)).hexdigest()[:12]


def _adapt_recipe(recipe: Recipe, scale: int, initial: Header) -> Recipe:
    """Return `recipe` with the network and the learning rate for the `initial` model."""
    network = replace(initial.network, blocks=initial.network.blocks + recipe.added_blocks)
    if not 1 <= network.blocks <= MAX_BLOCKS:
        raise UsageError(f"`added_blocks` gives {network.blocks} blocks, not 1 to {MAX_BLOCKS}.")
    if not network.is_small_variant and not recipe.network.is_small_variant:
        # DBDN and DBDN+ differ only in the tail, so either can initialize the other.
        network = replace(network, variant=recipe.network.variant)
    is_same_network = (network, scale) == (initial.network, initial.scale)
    if is_same_network and recipe.tuning_learning_rate:
        recipe = replace(recipe, learning_rate=recipe.tuning_learning_rate)
    return replace(recipe, network=network, int8=recipe.int8 and network.is_small_variant)


def _get_arguments(
    request: TrainingRequest, explicit_keys: dict[str, Any], pair_scale: int | None
) -> dict[str, Any]:
    """Return what the user specified, under the keys of `TrainingConfig.get_settings`."""
    file_keys = ("teacher.model", "teacher.size", "teacher.sha256", "synthetic.fonts")
    arguments = {key: value for key, value in explicit_keys.items() if key not in file_keys}
    arguments |= {
        "init": request.init_model and escape_unprintable(request.init_model),
        "minutes": request.minutes,
        "seed": request.seed,
    }
    if request.steps or request.minutes:
        arguments["steps"] = request.steps
    if (scale := request.scale or pair_scale) or not request.init_model:
        arguments["scale"] = scale or 2
    return arguments


def _check_loss_size(recipe: Recipe, scale: int) -> None:
    size = recipe.get_hr_patch_size(scale) - 2 * scale * recipe.loss_border
    min_sizes = {"edge": 4, "checkerboard": 2 * scale, "lpips": 32, "dists": 32}
    for name in recipe.loss_weights:
        if size < (min_size := min_sizes.get(name, 1)):
            raise UsageError(
                f"The {name} loss needs {min_size} HR pixels inside `loss_border`, and the patch "
                f"size leaves {max(size, 0)}."
            )


def create_config(request: TrainingRequest, reporter: Reporter, offline: bool) -> TrainingConfig:
    """Validate `request`. With `offline`, an `init_model` that is not cached is an error."""
    recipe, explicit_keys = load_recipe(request.recipe_name)
    for source in request.training_sources + request.validation_sources:
        check_source(source)
    files = find_pairs(request, reporter)
    arguments = _get_arguments(request, explicit_keys, files.pair_scale)

    def open_initial_weights() -> Weights:
        assert request.init_model
        model = Model(request.init_model, reporter, offline)
        return model.get_nearest_weights(arguments.get("scale", 2))

    def get_scale() -> int:
        return arguments.get("scale") or open_initial_weights().header.scale

    recipe_stem = Path(request.recipe_name).stem
    directory = request.output_directory or Path("runs", f"{recipe_stem}_x{get_scale()}")
    checkpoint_path = directory / CHECKPOINT_NAME
    state = read_state(open_weights(checkpoint_path)) if checkpoint_path.exists() else None
    scale = state.settings["scale"] if state else get_scale()
    if request.teacher_model:
        recipe = replace(recipe, teacher=TeacherFile(request.teacher_model))
    is_teacher_explicit = bool(request.teacher_model) or "teacher.model" in explicit_keys
    recipe = resolve_recipe_files(files, recipe, scale, is_teacher_explicit)
    arguments |= files.digests

    if state:
        recipe, digest = restore_recipe(state.settings), state.settings["init"]
        config = TrainingConfig(
            request, recipe, scale, directory, {}, digest, files, is_resumed=True
        )
        settings = config.get_settings()
        stored = state.arguments or infer_arguments(settings, arguments)
        is_init_renamed = request.init_model and arguments["init"] != stored["init"]
        if is_init_renamed and _compute_digest(open_initial_weights()) == digest:
            arguments["init"] = stored["init"]
        check_unchanged(directory, settings | stored, dict.fromkeys(stored) | arguments)
        if not state.arguments:
            reporter.warning("dbdn 0.3.0 or older began this run. It keeps its stored recipe.")
        return config

    for path in (directory / MODEL_NAME, directory / LOG_NAME, directory / PLOT_NAME):
        if path.exists():
            raise DbdnError(t"{path} exists without a checkpoint. Change {Parameter('out')}.")
    weights, digest = None, None
    if recipe.get_hr_patch_size(scale) % scale:
        raise UsageError(
            f"Recipe {request.recipe_name}: `patch_size` {recipe.patch_size} is not a multiple "
            f"of the scale {scale}."
        )
    _check_loss_size(recipe, scale)
    recipe = replace(recipe, steps=request.steps or recipe.steps)
    if request.init_model:
        weights = open_initial_weights()
        requested_network = recipe.network
        recipe, digest = _adapt_recipe(recipe, scale, weights.header), _compute_digest(weights)
        if requested_network not in (recipe.network, weights.header.network):
            reporter.warning(
                f"Recipe {request.recipe_name} specifies the network {requested_network}, but the "
                f"initial weights {request.init_model} determine it: {recipe.network}."
            )
    elif recipe.added_blocks:
        raise UsageError(t"The recipe sets `added_blocks`, which requires {Parameter('init')}.")
    return TrainingConfig(request, recipe, scale, directory, arguments, digest, files, weights)
