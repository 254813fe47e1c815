"""Resolves the standard test sets and local datasets for a benchmark."""

import csv
import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from dbdn_cli.datasets.fingerprints import matches_fingerprint
from dbdn_cli.datasets.local import find_local_images
from dbdn_cli.images.read import open_image
from dbdn_cli.utils.cache import is_entry_valid
from dbdn_cli.utils.download import DownloadError, RemoteFile, download_file
from dbdn_cli.utils.errors import DbdnError, Parameter, UsageError
from dbdn_cli.utils.files import get_cache_directory, open_atomic_file
from dbdn_cli.utils.progress import Reporter
from dbdn_cli.utils.workers import map_with_progress

MANGA109 = "Manga109"
DATASET_NAMES = ("Set5", "Set14", "BSD100", "Urban100", MANGA109)
_ALIASES = {"b100": "BSD100", "bsds100": "BSD100"}
CANONICAL_NAMES = {name.lower(): name for name in DATASET_NAMES} | _ALIASES
_MANGA109_IMAGE_COUNT = 109
_CONNECTION_COUNT = 4
_MANGA109_HELP = """Manga109 cannot be downloaded, because its license forbids redistribution.
Apply for it at https://huggingface.co/datasets/hal-utokyo/Manga109"""
_DATA = Parameter("data")


@dataclass(frozen=True)
class Dataset:
    label: str
    paths: list[Path]
    # Whether published results are comparable.
    is_standard: bool
    # By HR path. If empty, a degradation generates the LR images.
    lr_paths: dict[Path, Path] = field(default_factory=dict)

    def list_image_names(self) -> list[str]:
        """Return each path below the images' common directory, without its extension."""
        root = os.path.commonpath([path.parent for path in self.paths])
        return [path.relative_to(root).with_suffix("").as_posix() for path in self.paths]


def _resolve_dataset_name(name: str) -> str:
    if name.lower() not in CANONICAL_NAMES:
        choices = f"{', '.join(DATASET_NAMES)} or all"
        raise UsageError(t"{Parameter('dataset', name)}: choose {choices}; for a path use {_DATA}.")
    return CANONICAL_NAMES[name.lower()]


def list_remote_files(name: str, scale: int) -> list[RemoteFile]:
    with Path(__file__).with_name("downloads.tsv").open(newline="") as file:
        return [
            RemoteFile(row["url"], int(row["bytes"]), row["sha256"])
            for row in csv.DictReader(file, delimiter="\t")
            if row["dataset"] == name and str(scale) in row["scales"]
        ]


def _download_dataset(name: str, scale: int, reporter: Reporter) -> Dataset:
    def get_path(remote: RemoteFile) -> Path:
        return get_cache_directory() / "datasets" / name / remote.url.rpartition("/")[2]

    remotes = list_remote_files(name, scale)
    missing = [remote for remote in remotes if not is_entry_valid(get_path(remote), remote.sha256)]
    try:
        map_with_progress(
            lambda remote: download_file(remote, get_path(remote)),
            missing,
            _CONNECTION_COUNT,
            reporter,
            f"Downloading {name}",
            byte_counts=[remote.size or 0 for remote in missing],
        )
    except DownloadError as error:
        raise DbdnError(t"{error}\nIf you have {name}, pass its path with {_DATA}.") from error
    return Dataset(name, [get_path(remote) for remote in remotes], is_standard=True)


def _get_path_cache_file() -> Path:
    return get_cache_directory() / "datasets" / "places.json"


def _load_cached_paths() -> dict[str, str]:
    try:
        return dict(json.loads(_get_path_cache_file().read_bytes()))
    except FileNotFoundError, ValueError:  # a corrupt file is replaced by the next --data
        return {}


def get_cached_path(name: str) -> Path | None:
    """Return the last local path used for dataset `name`, if it still exists."""
    path = _load_cached_paths().get(name)
    return Path(path) if path and Path(path).exists() else None


def _find_official_covers(paths: list[Path], reporter: Reporter) -> list[Path]:
    """The official release has complete books; each cover is part of the first spread."""
    covers = [path for path in paths if path.name == "000.jpg"]
    if covers:
        reporter.warning(
            "This is the official layout, where each cover is part of a spread (000.jpg). "
            "Scores may differ from published ones, which use the covers alone."
        )
    return covers


def _is_complete_dataset(name: str, paths: list[Path]) -> bool:
    if name == MANGA109:  # no redistributable copy exists to hash, so check the image sizes
        rasters = (open_image(path).frames[0].raster for path in paths)
        return len(paths) == _MANGA109_IMAGE_COUNT and all(
            750 <= raster.width <= 900 and 1100 <= raster.height <= 1250 for raster in rasters
        )
    return matches_fingerprint(name, paths)


def get_directory_label(data_path: Path) -> str:
    path = data_path.resolve()
    return path.parent.name if path.name.upper() == "HR" else path.name


def load_local_dataset(name: str | None, data_path: Path, reporter: Reporter) -> Dataset:
    """List the images in `data_path`. Only a complete dataset gets a standard label."""
    paths = find_local_images(data_path, reporter)
    directory_name = get_directory_label(data_path)
    covers = _find_official_covers(paths, reporter) if name == MANGA109 else []
    expected_name = name or CANONICAL_NAMES.get(directory_name.lower())
    if expected_name is None:
        return Dataset(directory_name, paths, is_standard=False)
    is_complete = len(covers) == _MANGA109_IMAGE_COUNT or _is_complete_dataset(expected_name, paths)
    if name and (is_complete or (name == MANGA109 and not get_cached_path(name))):
        with open_atomic_file(_get_path_cache_file()) as file:
            file.write(json.dumps(_load_cached_paths() | {name: str(data_path.resolve())}).encode())
    if not is_complete:
        reporter.warning(f"{data_path} is not all of {expected_name}: no published results apply.")
        return Dataset("custom", covers or paths, is_standard=False)
    if covers:
        return Dataset(f"{expected_name} (spreads)", covers, is_standard=False)
    return Dataset(expected_name, paths, is_standard=True)


def _assign_data_paths(names: list[str], data_paths: list[Path]) -> dict[str, Path]:
    """Map dataset names to `data_paths`: by directory name, and the others in order."""
    assigned: dict[str, Path] = {}
    for path in data_paths:
        if (name := CANONICAL_NAMES.get(get_directory_label(path).lower())) and name in names:
            assigned.setdefault(name, path)
    other_names = [name for name in names if name not in assigned]
    other_paths = [path for path in data_paths if path not in assigned.values()]
    if len(other_paths) == 1 and MANGA109 in other_names:  # the only set without a download
        other_names = [MANGA109]
    if other_paths and len(other_paths) != len(other_names):
        raise UsageError(
            t"{Parameter('data', other_paths[0])}: cannot tell which dataset it is. "
            t"Give one {Parameter('dataset')} for each {_DATA}, in the same order, or none."
        )
    return assigned | dict(zip(other_names, other_paths, strict=False))


def resolve_datasets(
    names: list[str], data_paths: list[Path], reporter: Reporter
) -> list[Callable[[int], Dataset]]:
    """Return one loader per dataset, which takes the scale. The datasets' labels are unique."""
    labels: set[str] = set()

    def create_local_loader(name: str | None, path: Path) -> Callable[[int], Dataset]:
        dataset = load_local_dataset(name, path, reporter)
        if dataset.label in labels:
            dataset = replace(dataset, label=f"{dataset.label} ({path})", is_standard=False)
        labels.add(dataset.label)
        return lambda scale: dataset

    data_paths = list({path.resolve(): path for path in data_paths}.values())
    if data_paths and not names:
        return [create_local_loader(None, path) for path in data_paths]
    explicit_names = [_resolve_dataset_name(name) for name in names if name.lower() != "all"]
    includes_all = any(name.lower() == "all" for name in names)
    requested_names = list(DATASET_NAMES if includes_all else dict.fromkeys(explicit_names))
    assigned_paths = _assign_data_paths(requested_names, data_paths)
    loaders = []
    for name in requested_names or ["Set5"]:
        if path := assigned_paths.get(name) or get_cached_path(name):
            loaders.append(create_local_loader(name, path))
        elif name != MANGA109:
            loaders.append(partial(_download_dataset, name, reporter=reporter))
        elif name in explicit_names:
            stale_path = _load_cached_paths().get(name)
            prefix = f"{stale_path} no longer exists. " if stale_path else ""
            raise DbdnError(t"{prefix}{_MANGA109_HELP}, then pass it once with {_DATA}.")
        else:
            reporter.warning(f"Skipping {name}. {_MANGA109_HELP}")
    return loaders
