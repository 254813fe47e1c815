"""Writes the scored images as DIRECTORY/METHOD/DATASET/xSCALE/NAME.png."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from dbdn_cli.benchmark.evaluate import Task
from dbdn_cli.datasets.testsets import Dataset
from dbdn_cli.images.discovery import mark_output_directory
from dbdn_cli.images.pillow_conversion import convert_to_pillow
from dbdn_cli.images.pixels import Pixels
from dbdn_cli.utils.errors import DbdnError, Parameter
from dbdn_cli.utils.files import open_atomic_file

_MAX_NAME_LENGTH = 60  # characters of up to four bytes


def _assign_directory_names(labels: Iterable[str]) -> dict[str, str]:
    """Map each label to one path component, unique also where letter case is ignored."""
    names: dict[str, str] = {}
    for label in dict.fromkeys(labels):
        stem = re.sub(r"[^\w+.-]+", "_", label)[-_MAX_NAME_LENGTH:].strip("_.") or "unnamed"
        name, count = stem, 1
        while name.casefold() in map(str.casefold, names.values()):
            count += 1
            name = f"{stem}-{count}"
        names[label] = name
    return names


def _list_file_names(dataset: Dataset) -> list[str]:
    """Return each image's name with .png. Namesakes, as a.jpg and a.png, keep their extensions."""
    names = dataset.list_image_names()
    counts = Counter(name.casefold() for name in names)
    return [
        f"{name}{path.suffix if counts[name.casefold()] > 1 else ''}.png"
        for path, name in zip(dataset.paths, names, strict=True)
    ]


class ImageSaver:
    """Raises on creation if it would replace an input, or any file without `overwrite`."""

    def __init__(
        self, directory: Path, tasks: list[Task], result_paths: list[Path], overwrite: bool
    ) -> None:
        self._directory, self._overwrite = directory, overwrite
        self._method_names = _assign_directory_names(
            label for task in tasks for label in task.predictors
        )
        dataset_names = _assign_directory_names(task.dataset.label for task in tasks)
        self._output_paths: dict[tuple[Task, str, Path], Path] = {}
        input_paths = list(result_paths)
        for task in tasks:
            dataset = task.dataset
            input_paths += [*dataset.paths, *dataset.lr_paths.values()]
            suffix = "" if task.degradation == "bicubic" else f"-{task.degradation}"
            subdirectory = Path(dataset_names[dataset.label], f"x{task.scale}{suffix}")
            for hr_path, file_name in zip(dataset.paths, _list_file_names(dataset), strict=True):
                for label in task.predictors:
                    path = directory / self._method_names[label] / subdirectory / file_name
                    self._output_paths[task, label, hr_path] = path
        self._check_output_paths({path.resolve() for path in input_paths})

    def _check_output_paths(self, input_paths: set[Path]) -> None:
        parameter = Parameter("save", self._directory)
        if os.path.lexists(self._directory) and not self._directory.is_dir():
            raise DbdnError(t"{parameter}: is not a directory.")
        existing_paths = list(filter(os.path.lexists, self._output_paths.values()))
        for path in existing_paths:
            if path.resolve() in input_paths:
                raise DbdnError(t"{parameter}: would replace the input {path}.")
        if existing_paths and not self._overwrite:
            raise DbdnError(
                t"{existing_paths[0]} exists. Use {Parameter('overwrite')} to replace it."
            )

    def save_image(self, task: Task, label: str, hr_path: Path, sr: Pixels) -> None:
        output_path = self._output_paths[task, label, hr_path]
        output_path.parent.mkdir(parents=True, exist_ok=True)
        # A later run must not take these images for ground truth.
        mark_output_directory(self._directory / self._method_names[label])
        with open_atomic_file(output_path, self._overwrite, hr_path) as file:
            convert_to_pillow(sr).save(file, "PNG", compress_level=1)
