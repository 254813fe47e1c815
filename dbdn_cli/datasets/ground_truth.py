"""Tells by their paths which images of a dataset are not ground truth."""

import re
from pathlib import Path

_HR_DIRECTORY = re.compile(
    r"(?<![a-z])(hr|gt|hq|gtmod|high[-_ ]?res(olution)?)(?![a-z])", re.IGNORECASE
)
_LR_DIRECTORY = re.compile(
    r"(?<![a-z])(l[rq](bi|bic|bicubic|bd|dn)?x?|low[-_ ]?res(olution)?)(?![a-z])", re.IGNORECASE
)
_LR_STEM = re.compile(r"(.+[-_. ])l[rq]\d?")
_SIZE_LABEL = r"(x[\d.]+|w\d+(h\d+)?|h\d+)"
_OUTPUT_STEM = re.compile(rf"(.+)_{_SIZE_LABEL}")
_COMPARISON_NAME = re.compile(rf".+_{_SIZE_LABEL}_compare\.png")


def _get_lowercase_stems(paths: list[Path]) -> set[tuple[Path, str]]:
    return {(path.parent, path.stem.lower()) for path in paths}


def find_non_hr_images(paths: list[Path], root: Path) -> set[Path]:
    """Return the images under `root` that accompany HR images, in the usual dataset layouts."""
    directories = {path.parent for path in paths}
    # An HR/ or GTmod12/ directory is a complete set, of which its siblings are versions.
    complete = {d for d in directories if re.fullmatch(r"hr|gtmod\d+", d.name, re.IGNORECASE)}
    parents = {directory.parent for directory in complete}
    excluded = {d for d in directories - complete if not parents.isdisjoint([d, *d.parents])}

    names = {directory: directory.relative_to(root).as_posix() for directory in directories}
    if any(map(_HR_DIRECTORY.search, names.values())):
        for directory, name in names.items():
            # The innermost marker decides: HR_LR_pairs/HR is ground truth.
            after_lr_marker = _LR_DIRECTORY.split(name)[-1]
            if after_lr_marker != name and not _HR_DIRECTORY.search(after_lr_marker):
                excluded.add(directory)

    stems = _get_lowercase_stems(paths)

    def has_hr_sibling(path: Path) -> bool:
        if match := _LR_STEM.fullmatch(path.stem.lower()):
            return any((path.parent, match[1] + marker) in stems for marker in ("hr", "gt", "hq"))
        return False

    return {path for path in paths if path.parent in excluded or has_hr_sibling(path)}


def find_generated_images(paths: list[Path]) -> set[Path]:
    """Return dbdn's outputs beside their inputs, its comparisons, and the plots of its runs."""
    stems = _get_lowercase_stems(paths)
    # Inputs with the same stem get outputs such as hat_jpg_x2.
    stems |= {(path.parent, f"{path.stem}_{path.suffix[1:]}".lower()) for path in paths}

    def is_generated(path: Path) -> bool:
        if path.name == "curves.png":
            return any(path.with_name(n).exists() for n in ("log.csv", "checkpoint.safetensors"))
        if match := _OUTPUT_STEM.fullmatch(path.stem.lower()):
            return (path.parent, match[1]) in stems
        return bool(_COMPARISON_NAME.fullmatch(path.name))

    return set(filter(is_generated, paths))
