"""Finds the images in a directory."""

import os
import re
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from dbdn_cli.images.formats import READ_EXTENSIONS

OUTPUT_MARKER = ".dbdn-output"
# 0.3.0 wrote no marker in a directory with the default name.
_DEFAULT_OUTPUT_NAME = re.compile(r"upscaled_(x[\d.]+|w\d+(h\d+)?|h\d+)")


@dataclass
class IgnoredPaths:
    """What a search passed over, apart from hidden entries and duplicates."""

    files: list[Path] = field(default_factory=list)  # without the extension of an image format
    subdirectories: list[Path] = field(default_factory=list)  # in a non-recursive search
    output_directories: list[Path] = field(default_factory=list)


def mark_output_directory(directory: Path) -> None:
    (directory / OUTPUT_MARKER).touch()


def is_output_directory(directory: Path) -> bool:
    has_default_name = bool(_DEFAULT_OUTPUT_NAME.fullmatch(directory.name))
    return has_default_name or os.path.exists(directory / OUTPUT_MARKER)


def _leads_to_output_directory(subdirectory: Path, root: Path) -> bool:
    """A symbolic link can also lead to a subdirectory of an output directory."""
    candidates = [subdirectory]
    if subdirectory.is_symlink():
        target = subdirectory.resolve()
        candidates += [path for path in (target, *target.parents) if not root.is_relative_to(path)]
    return any(map(is_output_directory, candidates))


def is_image_name(path: PurePath, extensions: Container[str] = READ_EXTENSIONS) -> bool:
    return path.suffix.lower() in extensions and not path.name.startswith(".")


def _raise_error(error: OSError) -> None:
    raise error


def find_images(
    directory: Path,
    recursive: bool = True,
    on_error: Callable[[OSError], None] = _raise_error,
    include_outputs: bool = False,
    ignored: IgnoredPaths | None = None,
    extensions: Container[str] = READ_EXTENSIONS,
) -> Iterator[Path]:
    """Yield the images in `directory` and its subdirectories, in a deterministic order.

    Output directories are skipped unless `include_outputs` is set. Symbolic links are followed,
    but each directory is visited once. What is skipped is appended to `ignored`.
    """
    root, ignored = directory.resolve(), ignored or IgnoredPaths()
    visited = {root}
    for parent, subdirectories, names in os.walk(directory, onerror=on_error, followlinks=True):
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            if is_image_name(path, extensions):
                yield path
            else:
                ignored.files.append(path)
        candidates = [Path(parent, name) for name in sorted(subdirectories)]
        subdirectories.clear()
        for subdirectory in candidates:
            resolved = subdirectory.resolve()
            overlaps_root = resolved.is_relative_to(root) or root.is_relative_to(resolved)
            is_duplicate = resolved in visited or (subdirectory.is_symlink() and overlaps_root)
            is_hidden = subdirectory.name.startswith(".") or subdirectory.name == "__MACOSX"
            if is_hidden or is_duplicate:
                continue
            if not include_outputs and _leads_to_output_directory(subdirectory, root):
                ignored.output_directories.append(subdirectory)
            elif not recursive:
                ignored.subdirectories.append(subdirectory)
            else:
                visited.add(resolved)
                subdirectories.append(subdirectory.name)
