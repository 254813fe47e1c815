"""The `dbdn` program: its commands, and how their failures become exit codes."""

import gc
import os
import signal
import sys
from contextlib import suppress
from itertools import takewhile
from typing import Annotated

import typer

from dbdn_cli import __version__
from dbdn_cli.batch.executors import has_running_threads
from dbdn_cli.commands import batch, benchmark, compare, console, models, train, upscale
from dbdn_cli.commands.parsing import RootGroup, StrictCommand, StrictGroup, expand_windows_argument
from dbdn_cli.commands.streams import configure_standard_streams
from dbdn_cli.utils.errors import DbdnError, UsageError, format_error

_IS_WINDOWS = sys.platform == "win32"
_INTERRUPTED_EXIT_CODE = 130

app = typer.Typer(
    cls=RootGroup,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (upscale.upscale, batch.batch, compare.compare, benchmark.benchmark, train.train):
    app.command(cls=StrictCommand)(command)
app.add_typer(models.app, name="models", cls=StrictGroup)


@app.callback(invoke_without_command=True)
def handle_global_options(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """Upscale images with the Deep Bi-Dense Network.

    \b
    Examples:
      dbdn photo.jpg                       # the same as: dbdn upscale photo.jpg
      dbdn ./photos                        # the same as: dbdn batch ./photos
      dbdn upscale photo.png -s 3
      dbdn compare old.jpg -s 4            # shows each model on one crop
      dbdn benchmark --dataset Set5
      dbdn train --recipe quick --data ./my-photos --minutes 5 --out runs/mine
    """
    if version:
        print(f"dbdn {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help(), err=True)
        raise typer.Exit(2)


def run(arguments: list[str]) -> int:
    """Run one command line, and return its exit code."""
    if _IS_WINDOWS:
        arguments = [path for argument in arguments for path in expand_windows_argument(argument)]
    try:
        exit_code = int(app(arguments, prog_name="dbdn", standalone_mode=False) or 0)
        sys.stdout.flush()
        if exit_code != _INTERRUPTED_EXIT_CODE:
            return exit_code
        message = "Interrupted."
    except Exception as error:
        if os.environ.get("DBDN_DEBUG") == "1":
            raise
        exit_code = 2 if isinstance(error, UsageError) else 1
        message = format_error(error, console.format_flag)
    if exit_code != _INTERRUPTED_EXIT_CODE:
        console.print_error(message)
    # The arguments may not have parsed, so the flag is looked up directly.
    if "--json" in takewhile(lambda argument: argument != "--", arguments):
        with suppress(DbdnError):
            console.print_json({"error": message})
    return exit_code


def main() -> None:
    # Raise KeyboardInterrupt on SIGTERM, so that the SIGINT cleanup runs.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    configure_standard_streams(_IS_WINDOWS)
    exit_code = run(sys.argv[1:])
    if exit_code == _INTERRUPTED_EXIT_CODE and has_running_threads():
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):
                stream.flush()
        os._exit(exit_code)
    # Skip the slow garbage collection at exit, unless triton needs it: nanobind would report
    # its objects as leaks on stderr.
    if "triton" not in sys.modules:
        gc.freeze()
    sys.exit(exit_code)
