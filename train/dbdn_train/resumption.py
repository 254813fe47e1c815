"""Decides whether a request may resume a stored run.

A release can replace a bundled model or change a built-in recipe. A resumed run therefore takes
its settings from the checkpoint, and only what the user specified is compared.
"""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from dbdn_cli.utils.errors import Parameter, UsageError
from dbdn_train.recipe import Recipe
from dbdn_train.recipe_files import parse_recipe

# Checkpoints up to 0.3.0 identify `init` by digest only. Later ones store its name, so this
# table of the models bundled up to 0.3.0 never grows.
_LEGACY_MODEL_DIGESTS = {
    "photo": "455a89066851 67d9b42f6737 c9025c49b43b 78c4bac08b5c f557b34ec7ac",
    "classic": "17b153d86a0a d2cd12d39899 853420062eba 62da06241615 eebcafd2deb4 0ea638f0eb62",
    "fast": "141e45edee34 da803a44a47b d1593b888285",
}


def restore_recipe(settings: dict[str, Any]) -> Recipe:
    """Rebuild the resolved recipe. A key added since the run began takes its default."""
    other_keys = ("steps", "scale", "minutes", "seed", "init", "data", "val")
    recipe = parse_recipe({key: value for key, value in settings.items() if key not in other_keys})
    return replace(recipe, steps=settings["steps"] or recipe.steps)


def infer_arguments(settings: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Reconstruct the arguments of a checkpoint up to 0.3.0, which stored only `settings`.

    The current `arguments` substitute for those that `settings` does not determine.
    """
    inferred = {key: value for key, value in arguments.items() if key not in settings}
    inferred["init"] = digest = settings["init"]
    if digest:
        for name, digests in _LEGACY_MODEL_DIGESTS.items():
            if digest in digests.split():
                inferred["init"] = name
        for key, value in arguments.items():
            if key.startswith(("network.", "int8", "learning_rate")):  # `init` overrides these
                inferred[key] = value
    return inferred


def _format_difference(key: str, stored: object, current: object) -> str:
    text = f"{key} was {stored} and is now {current}".replace("None", "not set")
    return text if len(text) < 300 else f"{key} has changed"


def check_unchanged(directory: Path, stored: dict[str, Any], current: dict[str, Any]) -> None:
    """Raise UsageError if any value of `current` differs from the stored run's."""
    differences = [
        _format_difference(key, stored.get(key), value)
        for key, value in current.items()
        if stored.get(key) != value
    ]
    if differences:
        raise UsageError(
            t"{directory} contains a run with other settings: {'; '.join(differences)}.\n"
            t"Repeat its command to resume it, or choose another {Parameter('out')}."
        )
