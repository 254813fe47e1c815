"""Checks the types of arguments, which Python callers often take from a form or a JSON file."""

from collections.abc import Hashable
from numbers import Integral, Real

from dbdn_cli.utils.errors import Parameter, UsageError


def check_type(name: str, value: object, types: type | tuple[type, ...], expected: str) -> None:
    if not isinstance(value, types) or isinstance(value, bool):
        parameter = Parameter(name, repr(value)[:40])
        raise UsageError(t"{parameter}: must be {expected}, not {type(value).__name__}.")


def check_number(
    name: str, value: float, minimum: float, maximum: float | None = None, *, integer: bool = False
) -> None:
    check_type(name, value, Integral if integer else Real, "an integer" if integer else "a number")
    if not minimum <= value <= (value if maximum is None else maximum):
        limits = f"at least {minimum:g}" if maximum is None else f"from {minimum:g} to {maximum:,}"
        parameter = Parameter(name, value if isinstance(value, Integral) else f"{float(value):g}")
        raise UsageError(t"{parameter}: must be {limits}.")


def check_flag(name: str, value: object) -> None:
    """Rejects the string "false", which is truthy."""
    if not isinstance(value, Hashable) or value not in (True, False):
        raise UsageError(t"{Parameter(name, repr(value)[:40])}: must be True or False.")
