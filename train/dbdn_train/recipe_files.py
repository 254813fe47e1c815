"""Reads recipes from TOML files, which can inherit from each other."""

import tomllib
from pathlib import Path
from typing import Any

import msgspec

from dbdn_cli.models.catalog import list_model_names
from dbdn_cli.utils.errors import Parameter, UsageError
from dbdn_train.recipe import Recipe, TeacherFile


def _list_recipes(directory: Path) -> dict[str, Path]:
    return {path.stem: path for path in sorted(directory.glob("*.toml"))}


BUILT_IN_RECIPES = _list_recipes(Path(__file__).with_name("recipes"))
# The recipes that `base` names in each format. An older file keeps its meaning when one changes.
_BASE_OVERRIDES = {1: _list_recipes(Path(__file__).with_name("recipes") / "format1"), 2: {}}
_TABLES = ("network", "inputs", "augmentation", "synthetic", "teacher")
_NOT_FOUND = f"no such file. The built-in recipes are {', '.join(BUILT_IN_RECIPES)}"
# Setting one of these keys discards the inherited values of those that it lists.
_SUPERSEDED_KEYS = {
    "patch_size": ["input_patch_size"],
    "learning_rate": ["tuning_learning_rate"],
    "teacher.model": ["teacher.size", "teacher.sha256"],
}


def flatten_tables(document: dict[str, Any]) -> dict[str, Any]:
    """Replace the tables of a recipe with dotted keys, such as `network.blocks`."""
    keys = dict(document)
    for table in _TABLES:
        if isinstance(keys.get(table), dict):
            keys |= {f"{table}.{key}": value for key, value in keys.pop(table).items()}
    return keys


def parse_recipe(keys: dict[str, Any]) -> Recipe:
    """Convert flattened `keys` to a Recipe, or raise msgspec.ValidationError."""
    document = dict(keys)
    for table in _TABLES:
        members = [key for key in keys if key.startswith(f"{table}.")]
        document.setdefault(table, {key.partition(".")[2]: document.pop(key) for key in members})
    return msgspec.convert(document, Recipe)


def _override_keys(base: dict[str, Any], keys: dict[str, Any]) -> dict[str, Any]:
    superseded = {name for key in keys for name in _SUPERSEDED_KEYS.get(key, [])}
    return {key: value for key, value in base.items() if key not in superseded} | keys


def _resolve_paths(keys: dict[str, Any], directory: Path) -> None:
    """Make the paths in valid `keys` relative to `directory`."""
    if fonts := keys.get("synthetic.fonts"):
        keys["synthetic.fonts"] = [str(directory / font) for font in fonts]
    teacher = TeacherFile(keys.get("teacher.model"))
    if teacher.model and not teacher.is_remote and teacher.model not in list_model_names():
        keys["teacher.model"] = str(directory / teacher.model)


def _read_keys(path: Path, visited: list[Path]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the flattened keys of `path` and its bases: all of them, and the explicit ones."""
    try:
        keys = flatten_tables(tomllib.loads(path.read_text("utf-8-sig")))
        if not keys:
            raise ValueError("it is empty")
        version = keys.pop("format", 1)
        if version not in list(_BASE_OVERRIDES):
            raise ValueError(f"`format` is {version!r}, but this dbdn reads only 1 and 2")
        if "patch_size" in keys and "input_patch_size" in keys:
            raise ValueError("set `patch_size` or `input_patch_size`, not both")
        base_keys: dict[str, Any] = {}
        explicit_base_keys: dict[str, Any] = {}
        built_in_recipes = BUILT_IN_RECIPES | _BASE_OVERRIDES[version]
        if "base" in keys:
            base_name = str(keys.pop("base"))
            base_path = built_in_recipes.get(base_name, path.parent / base_name)
            if not base_path.is_file():
                raise ValueError(f"`base` {base_path}: {_NOT_FOUND}")
            if any(map(base_path.samefile, [*visited, path])):
                raise ValueError(f"`base` {base_path} forms a cycle")
            base_keys, explicit_base_keys = _read_keys(base_path, [*visited, path])
        parse_recipe(_override_keys(base_keys, keys))
    except UnicodeDecodeError as error:
        raise UsageError(f"Recipe {path}: not UTF-8 text. Save it as UTF-8.") from error
    except (ValueError, msgspec.ValidationError) as error:
        raise UsageError(f"Recipe {path}: {str(error).replace('$.', '')}.") from error
    _resolve_paths(keys, path.parent)
    if path in built_in_recipes.values():
        return _override_keys(base_keys, keys), {"recipe": path.stem}
    return _override_keys(base_keys, keys), _override_keys(explicit_base_keys, keys)


def load_recipe(name: str) -> tuple[Recipe, dict[str, Any]]:
    """Load a built-in recipe by name, or a TOML file by path.

    Also return the explicit keys: those that the user's own files set, and under `recipe` the
    name of the built-in recipe that they extend. No release can change these.
    """
    path = BUILT_IN_RECIPES.get(name, Path(name))
    if not path.is_file():
        raise UsageError(t"{Parameter('recipe', name)}: {_NOT_FOUND}.")
    keys, explicit_keys = _read_keys(path, [])
    return parse_recipe(keys), explicit_keys
