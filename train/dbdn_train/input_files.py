"""Locates the LR images, the teacher and the fonts of a run.

The run records a teacher and fonts by name and content, so they can move before it resumes.
"""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from dbdn_cli.datasets.pairs import find_image_pairs
from dbdn_cli.models.dbdn.config import SCALES
from dbdn_cli.utils.errors import Parameter, UsageError
from dbdn_cli.utils.formatting import escape_unprintable
from dbdn_cli.utils.progress import Reporter
from dbdn_train.recipe import (
    TARGET_TERMS,
    Augmentation,
    InputMix,
    Recipe,
    SyntheticData,
    TeacherFile,
)
from dbdn_train.request import TrainingRequest
from dbdn_train.synthetic.fonts import find_fonts
from dbdn_train.teacher_file import resolve_teacher


@dataclass
class InputFiles:
    # For each HR source that has an LR source, the LR path of each HR path.
    lr_paths: dict[str, dict[Path, Path]] = field(default_factory=dict)
    pair_scale: int | None = None
    # None unless the teacher is a local file.
    teacher_path: Path | None = None
    font_paths: list[Path] = field(default_factory=list)
    # Replace the paths among the run's arguments.
    digests: dict[str, str | None] = field(default_factory=dict)


def find_pairs(request: TrainingRequest, reporter: Reporter) -> InputFiles:
    if not request.lr_training_sources + request.lr_validation_sources:
        return InputFiles()
    if request.teacher_model:
        raise UsageError(
            t"{Parameter('teacher')} conflicts with {Parameter('lr_data')}, whose HR images are "
            t"the targets."
        )
    files = InputFiles(pair_scale=request.scale)
    for name, hr_sources, lr_sources in (
        ("data", request.training_sources, request.lr_training_sources),
        ("val", request.validation_sources, request.lr_validation_sources),
    ):
        if len(lr_sources) != len(hr_sources):
            raise UsageError(
                t"Training on pairs needs one {Parameter(f'lr_{name}')} for each "
                t"{Parameter(name)}, not {len(lr_sources)} for {len(hr_sources)}."
            )
        for hr_source, lr_source in zip(hr_sources, lr_sources, strict=True):
            pairs = find_image_pairs(Path(hr_source), Path(lr_source), files.pair_scale, reporter)
            if pairs.scale not in SCALES:
                raise UsageError(
                    t"{Parameter(f'lr_{name}', lr_source)}: the scale of the pairs is "
                    t"{pairs.scale}, not 2, 3 or 4."
                )
            files.pair_scale = pairs.scale
            files.lr_paths.setdefault(hr_source, {}).update(pairs.lr_paths)
    return files


def _adapt_to_pairs(recipe: Recipe) -> Recipe:
    """Reset the keys that pairs do not use, so that the stored settings describe the run."""
    return replace(
        recipe,
        inputs=InputMix(),
        degradations=[],
        augmentation=Augmentation(),
        synthetic=SyntheticData(),
        teacher=TeacherFile(),
        blur_probability=0,
        aligned_patches=True,
    )


def _add_teacher(files: InputFiles, recipe: Recipe, scale: int, is_explicit: bool) -> Recipe:
    if not recipe.teacher.model:
        if "teacher" in recipe.loss_weights:
            raise UsageError(t"The teacher loss needs `teacher.model` or {Parameter('teacher')}.")
        return recipe
    if TARGET_TERMS.isdisjoint(recipe.loss_weights):
        if is_explicit:
            raise UsageError(
                f"Teacher {recipe.teacher.model}: the recipe's `loss` has no term that uses it "
                f"({', '.join(sorted(TARGET_TERMS))})."
            )
        return replace(recipe, teacher=TeacherFile())
    teacher, files.teacher_path = resolve_teacher(recipe.teacher, scale)
    if is_explicit:
        files.digests["teacher.sha256"] = teacher.sha256
    return replace(recipe, teacher=teacher)


def _add_fonts(files: InputFiles, recipe: Recipe) -> Recipe:
    # A resumed run can need the default fonts even if the current recipe has no text.
    files.font_paths = find_fonts(recipe.synthetic.fonts)
    if not recipe.synthetic.fonts:
        return recipe
    digest = hashlib.sha256()
    for path in files.font_paths:
        digest.update(path.read_bytes())
    files.digests["synthetic.fonts"] = digest.hexdigest()[:12]
    names = [escape_unprintable(path.name) for path in files.font_paths]
    return replace(recipe, synthetic=replace(recipe.synthetic, fonts=names))


def resolve_recipe_files(
    files: InputFiles, recipe: Recipe, scale: int, is_teacher_explicit: bool
) -> Recipe:
    """Add the teacher and the fonts to `files`. Return `recipe` with their names, not paths."""
    if files.lr_paths:
        return _adapt_to_pairs(recipe)
    return _add_fonts(files, _add_teacher(files, recipe, scale, is_teacher_explicit))
