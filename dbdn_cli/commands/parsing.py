"""The argument conventions that Typer does not have."""

import glob
import os
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from typer import BadParameter, TyperException
from typer.core import TyperCommand, TyperGroup, TyperOption

from dbdn_cli.utils.errors import UsageError
from dbdn_cli.utils.formatting import escape_unprintable

_SIZE_FLAGS = ("--width", "--height")


def expand_windows_argument(argument: str) -> list[str]:
    """Expand `~`, `*` and `?`, as Windows shells do not. Brackets are valid in file names."""
    argument = os.path.expanduser(argument)
    if "*" not in argument and "?" not in argument:
        return [argument]
    return sorted(glob.glob(argument.replace("[", "[[]"), recursive=True)) or [argument]


def _describe_value(option: TyperOption) -> str | None:
    if option.type_descriptor.item_type is Path:
        return "a readable path"
    noun = {int: "an integer", float: "a number"}.get(option.type_descriptor.item_type)
    if noun is None or option.min is None:
        return noun
    if option.max is None:
        return f"{noun} of at least {option.min}"
    return f"{noun} from {option.min} to {option.max}"


def _is_unit(text: str) -> bool:
    from dbdn_cli.upscaling.lengths import parse_length

    with suppress(UsageError):
        return text.isalpha() and bool(parse_length("width", f"1{text}", 300))
    return False


def _join_units(args: list[str]) -> list[str]:
    """Read `--width 18 cm` as one value, unless a file has the unit's name."""
    joined: list[str] = []
    for argument in args:
        follows_size = (len(joined) > 1 and joined[-2] in _SIZE_FLAGS) or (
            joined and joined[-1].startswith(tuple(f"{flag}=" for flag in _SIZE_FLAGS))
        )
        if follows_size and _is_unit(argument) and not os.path.lexists(argument):
            joined[-1] += argument
        else:
            joined.append(argument)
    return joined


def _list_values(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _describe_parser_error(command: TyperCommand | TyperGroup, ctx: Any, error: Any) -> str:
    """The parser rejects unknown options, missing values, and values for switches."""
    name = error.option_name
    options = {flag: option for option in command.get_params(ctx) for flag in option.opts}
    if name not in options:
        matches = get_close_matches(name, [flag for flag in options if flag.startswith("--")], 1)
        hint = f"Did you mean {matches[0]}?" if matches else f"See `{ctx.command_path} --help`."
        return f"{escape_unprintable(name)}: unknown option. {hint}"
    if getattr(options[name], "is_flag", False):
        return f"{name}: takes no value."
    return f"{name}: needs a value. See `{ctx.command_path} --help`."


def _split_arguments(
    command: TyperCommand | TyperGroup, ctx: Any, args: list[str]
) -> tuple[dict[str, Any], list[str], list[Any]]:
    """Return the unconverted values, the remaining arguments, and the parameters in order."""
    try:
        return command.make_parser(ctx).parse_args(list(args))
    except TyperException as error:
        raise UsageError(_describe_parser_error(command, ctx, error)) from error


def _get_name(parameter: Any) -> str:
    return str(parameter.opts[0] if isinstance(parameter, TyperOption) else parameter.metavar)


def _describe_bad_value(error: BadParameter, values: dict[str, Any], ctx: Any) -> str:
    parameter: Any = error.param
    name, value = _get_name(parameter), values.get(parameter.name)
    if value in (None, ()):
        return f"{name.removesuffix('...')} is missing. See `{ctx.command_path} --help`."
    given = " ".join(f"{name} {escape_unprintable(item)}" for item in _list_values(value))
    if expected := _describe_value(parameter):
        return f"{given}: must be {expected}."
    return f"{given}: invalid value. See `{ctx.command_path} --help`."


class StrictCommand(TyperCommand):
    """Rejects empty values and repeated options, and words every usage error itself."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:  # shell completion
            return super().parse_args(ctx, args)
        args = _join_units(args)
        values, extra_arguments, parameters = _split_arguments(self, ctx, args)
        if extra_arguments and "help" not in values:
            names = [_get_name(item) for item in self.params if not isinstance(item, TyperOption)]
            expected = f"one {names[0]}" if names else "only options"
            raise UsageError(
                f"{escape_unprintable(extra_arguments[0])}: unexpected, since `{ctx.command_path}` "
                f"takes {expected}. Put quotes around a path with spaces."
            )
        for parameter in parameters:
            name = _get_name(parameter)
            # An unset shell variable must not mean the working directory.
            if "" in _list_values(values.get(parameter.name or "")):
                raise UsageError(f'{name} "": must not be empty.')
            takes_one_value = not (parameter.multiple or getattr(parameter, "is_flag", False))
            if takes_one_value and (count := parameters.count(parameter)) > 1:
                raise UsageError(f"{name} is given {count} times, but takes one value.")
        try:
            return super().parse_args(ctx, args)
        except BadParameter as error:
            raise UsageError(_describe_bad_value(error, values, ctx)) from error


class StrictGroup(TyperGroup):
    """Words every usage error itself."""

    unknown_name_cause = "no such command"

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        names = [] if ctx.resilient_parsing else _split_arguments(self, ctx, args)[1]
        if names and names[0] not in self.commands:
            matches = get_close_matches(names[0], self.commands, 1)
            hint = f"The commands are {', '.join(self.commands)}."
            hint = f"Did you mean {matches[0]}?" if matches else hint
            raise UsageError(f"{escape_unprintable(names[0])}: {self.unknown_name_cause}. {hint}")
        return super().parse_args(ctx, args)


class RootGroup(StrictGroup):
    """Without a command's name, runs `upscale` on files, and `batch` on a directory."""

    unknown_name_cause = "no such file, directory or command"

    def _infer_command(self, ctx: Any, args: list[str]) -> list[str]:
        own_flags = [flag for option in self.get_params(ctx) for flag in option.opts]
        if ctx.resilient_parsing or not args or args[0] in (*self.commands, *own_flags):
            return []
        if not any(map(os.path.exists, args if args[0].startswith("-") else args[:1])):
            return []
        # `batch` has every option of `upscale`, so its parser finds the paths for both.
        batch: Any = self.commands["batch"]
        context = batch.context_class(batch, ctx, "batch" if os.path.isdir(args[0]) else "upscale")
        values, other_paths, _ = _split_arguments(batch, context, _join_units(args))
        if (first_path := values["directory"]) in self.commands:
            raise UsageError(f"Put the command first: `dbdn {first_path}`, then its options.")
        return ["batch" if all(map(os.path.isdir, [first_path or "", *other_paths])) else "upscale"]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, self._infer_command(ctx, args) + args)
