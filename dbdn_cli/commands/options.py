"""Options that every command shares."""

import re
from contextlib import suppress
from functools import partial
from typing import Annotated

from typer import Option

from dbdn_cli.utils.errors import UsageError
from dbdn_cli.utils.formatting import escape_unprintable


def _parse_number(flag: str, unit: str, value: str | float) -> float:
    """Also takes a decimal comma, and `unit` before or after the number: 1,5 or 4x."""
    text = str(value).lower().replace("×", "x").strip().removeprefix(unit).removesuffix(unit)
    # In 1,200 the comma may separate thousands.
    if not re.search(r"[1-9],\d{3}\s*$", text):
        with suppress(ValueError):
            return float(text.replace(",", "."))
    raise UsageError(f"{flag} {escape_unprintable(value)}: must be a number.")


parse_scale = partial(_parse_number, "--scale", "x")
parse_dpi = partial(_parse_number, "--dpi", "dpi")
parse_strength = partial(_parse_number, "--strength", "")

Device = Annotated[
    str,
    Option("--device", metavar="NAME", help="auto, cpu, cuda, cuda:N, mps or webgpu (any GPU)."),
]
TorchDevice = Annotated[
    str, Option("--device", metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.")
]
Threads = Annotated[
    int | None,
    Option(min=1, max=1024, metavar="N", help="Default: the CPU cores available to the process."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON document and nothing else.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Print errors only.")]
