"""Checks for the extra `spandrel` without importing it."""

from importlib.util import find_spec

from dbdn_cli.utils.errors import ModelError


def require_spandrel(model_name: object) -> None:
    if not find_spec("spandrel"):
        raise ModelError(
            f"{model_name}: architectures other than DBDN need the extra `spandrel`. "
            "In dbdn's directory, run: pip install '.[spandrel]'"
        )
