"""The arguments of a run."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class TrainingRequest:
    """None selects the default."""

    recipe_name: str
    training_sources: list[str]
    validation_sources: list[str]
    # Each of these is empty, or has one entry for each of its HR sources.
    lr_training_sources: list[str] = field(default_factory=list)
    lr_validation_sources: list[str] = field(default_factory=list)
    scale: int | None = None
    output_directory: Path | None = None
    steps: int | None = None
    minutes: float | None = None
    init_model: str | None = None
    teacher_model: str | None = None
    seed: int = 0
