"""Loads the images of a run's sources, and splits off those for validation."""

from pathlib import Path

import torch

from dbdn_cli.datasets.local import resolve_directory
from dbdn_cli.datasets.training import TRAINING_SETS, find_training_images, get_validation_sources
from dbdn_cli.images.discovery import find_images, is_image_name
from dbdn_cli.utils.errors import DbdnError, Parameter
from dbdn_cli.utils.progress import Reporter
from dbdn_train.config import TrainingConfig
from dbdn_train.history import PLOT_NAME
from dbdn_train.image_cache import Images, cache_images, compute_fingerprint

_MAX_VALIDATION_SPLIT = 32


def _find_legacy_images(source: str, output_directory: Path, reporter: Reporter) -> list[Path]:
    """List `source` as versions up to 0.3.0 did: only siblings of an HR directory are excluded."""
    if source.lower() in TRAINING_SETS or (Path(source).is_file() and is_image_name(Path(source))):
        return find_training_images(source, reporter)
    paths = list(find_images(resolve_directory(Path(source), reporter)))
    parents = {path.parent.parent for path in paths if path.parent.name.upper() == "HR"}
    plot_path = (output_directory / PLOT_NAME).resolve()
    return [
        path
        for path in paths
        if path.parent.name.upper() == "HR" or parents.isdisjoint(path.parents)
        if path.resolve() != plot_path
    ]


def compute_fingerprints(images: tuple[Images, Images]) -> dict[str, str]:
    """The settings that identify the result of `load_images`."""
    return {"data": compute_fingerprint(images[0]), "val": compute_fingerprint(images[1])}


def load_images(
    config: TrainingConfig, reporter: Reporter, is_legacy: bool = False
) -> tuple[Images, Images]:
    """Return the training images and the validation images.

    With `is_legacy`, they include the LR images and outputs that versions up to 0.3.0 trained on.
    """
    request = config.request

    def find_source_images(source: str) -> list[Path]:
        if is_legacy:
            return _find_legacy_images(source, config.output_directory, reporter)
        return find_training_images(source, reporter)

    def load_sources(sources: list[str]) -> Images:
        lr_paths: dict[Path, Path] = {}
        paths: list[Path] = []
        for source in sources:
            pairs = config.files.lr_paths.get(source, {})
            lr_paths |= pairs
            paths += pairs or find_source_images(source)
        min_size = max(config.hr_patch_size, 16)
        if images := cache_images(paths, min_size, torch.get_num_threads(), reporter, lr_paths):
            return images
        raise DbdnError(f"{', '.join(sources)}: no image is usable for training.")

    images = load_sources(request.training_sources)
    sources = request.validation_sources
    if not config.files.lr_paths:
        sources = get_validation_sources(request.training_sources, sources)
    if sources:
        validation_images = load_sources(sources)
        if training_images := sorted(set(images) - set(validation_images)):
            return training_images, validation_images
        raise DbdnError(t"{Parameter('val')} contains every training image. Change or omit it.")
    if len(images) == 1:
        reporter.warning("With only one image, validation uses the training image.")
        return images, images
    validation_count = min(_MAX_VALIDATION_SPLIT, max(1, len(images) // 20))
    return images[validation_count:], images[:validation_count]
