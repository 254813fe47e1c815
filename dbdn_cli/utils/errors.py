"""The errors that users see as one or two lines."""

from collections.abc import Callable
from dataclasses import dataclass
from string.templatelib import Template, convert


@dataclass(frozen=True)
class Parameter:
    """An argument that an error names: `max_megapixels=9`, or `--max-megapixels 9` in a command."""

    name: str
    value: object = None

    def __str__(self) -> str:
        return self.name if self.value is None else f"{self.name}={self.value}"


class DbdnError(Exception):
    """A failure with a message for the user: the file or parameter, the cause, and the remedy.

    A message that names a parameter, or includes an error that may, is a t-string:

    >>> UsageError(t"{Parameter('scale', 17)}: must be at most 16.")
    """

    def __init__(self, message: str | Template) -> None:
        super().__init__(message)
        self._template = Template(message) if isinstance(message, str) else message

    def __str__(self) -> str:
        return self.format_message(str)

    def format_message(self, format_parameter: Callable[[Parameter], str]) -> str:
        text = ""
        for part in self._template:
            if isinstance(part, str):
                text += part
            elif isinstance(part.value, Parameter):
                text += format_parameter(part.value)
            elif isinstance(part.value, DbdnError):
                text += part.value.format_message(format_parameter)
            else:
                text += format(convert(part.value, part.conversion), part.format_spec)
        return text


class UsageError(DbdnError):
    """The arguments are invalid, regardless of the contents of any file."""


class ModelError(DbdnError):
    """The model cannot be used, so no file of a batch could succeed."""


def format_error(error: Exception, format_parameter: Callable[[Parameter], str] = str) -> str:
    """Format any exception as a message for the user."""
    if isinstance(error, DbdnError):
        return error.format_message(format_parameter)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    if isinstance(error, MemoryError):
        return "Out of memory."
    cause = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {cause}\nSet DBDN_DEBUG=1 to see where this happened."
