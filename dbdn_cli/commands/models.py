"""dbdn models"""

from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option, Typer

from dbdn_cli.commands import console
from dbdn_cli.commands.options import Json, Quiet
from dbdn_cli.commands.parsing import StrictCommand
from dbdn_cli.utils.errors import DbdnError, UsageError
from dbdn_cli.utils.formatting import escape_unprintable, format_bytes, format_count

app = Typer(rich_markup_mode=None)


def _print_credits(listing: list[dict[str, Any]]) -> None:
    """Columns for these would not fit in a terminal."""
    get_credit = itemgetter("author", "license", "requires")
    for (author, license_name, extra), group in groupby(listing, get_credit):
        if extra:
            print(f"{', '.join(model['name'] for model in group)}:")
            print(f"  By {author}, under the {license_name} license. Downloaded on first use.")
            print(f"  They need an extra. In dbdn's directory, run: pip install '.[{extra}]'")


@app.callback(invoke_without_command=True)
def models(context: Context, json: Json = False, quiet: Quiet = False) -> None:
    """List the named models, manage downloaded ones, and export DBDNs to ONNX.

    \b
    Examples:
      dbdn models
      dbdn models download realesr-general
      dbdn models export photo -s 2 -o photo.onnx
      dbdn models clear
    """
    if context.invoked_subcommand:
        return
    from dbdn_cli.models.catalog import list_models

    if json:
        console.print_json({"models": list_models()})
    elif not quiet:
        rows = [
            (
                model["name"],
                model["purpose"],
                model["status"],
                " ".join(f"×{scale}" for scale in model["scales"]),
                format_bytes(model["bytes"]),
            )
            for model in list_models()
        ]
        columns = ("Model", "Purpose", "Status", "Native scales", "Size")
        console.print_table("Models", columns, [rows], text_column_count=4)
        _print_credits(list_models())


@app.command(cls=StrictCommand)
def download(
    name: Annotated[str, Argument(metavar="NAME|URL")], json: Json = False, quiet: Quiet = False
) -> None:
    """Fill the cache ahead of time, to work offline later.

    \b
    Examples:
      dbdn models download realesr-general
      dbdn models download "$URL#sha256=$CHECKSUM"
    """
    from dbdn_cli.models.catalog import Model

    model = Model(name, console.ConsoleReporter(quiet or json))
    paths = [str(model.get_path(scale)) for scale in model.scales]
    if json:
        console.print_json({"files": paths})
    elif not quiet:
        print("\n".join(map(escape_unprintable, paths)))


@app.command(cls=StrictCommand)
def export(
    name: Annotated[str, Argument(metavar="MODEL", help="A DBDN: a name, run, file or URL.")],
    scale: Annotated[
        int | None,
        Option("--scale", "-s", metavar="N", help="A native scale. Default: the model's lowest."),
    ] = None,
    output_path: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE.onnx", help="Default: MODEL_xSCALE.onnx."),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing file.")] = False,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Write a DBDN as one self-contained ONNX graph.

    The graph maps float32 RGB from 0 to 1, (N, 3, H, W), of any size, to the same.

    \b
    Example:
      dbdn models export photo -s 2 -o photo.onnx
    """
    from dbdn_cli.models.catalog import Model
    from dbdn_cli.utils.files import open_atomic_file

    if output_path and (output_path.suffix.lower() != ".onnx" or output_path.is_dir()):
        raise UsageError(f"--output {output_path}: must be a file whose name ends in .onnx.")
    reporter = console.ConsoleReporter(quiet or json)
    model = Model(name, reporter)
    scale = model.scales[0] if scale is None else scale
    if scale not in model.scales:
        scales = ", ".join(map(str, model.scales))
        raise UsageError(f"--scale {scale}: {model.name} has no such network. Choose {scales}.")
    weights = model.get_weights(scale)
    stem = Path(model.name).stem.removesuffix(f"_x{scale}") or "model"
    output_path = output_path or Path(f"{stem}_x{scale}.onnx")
    if output_path.exists():
        if output_path.samefile(weights.path):
            raise UsageError(f"--output {output_path}: is the model's own file.")
        if not overwrite:
            raise DbdnError(f"{output_path} exists. Replace it with --overwrite.")
    with reporter.track_step("Exporting the graph"):
        from dbdn_cli.models.dbdn.standalone import export_standalone_graph

        graph = export_standalone_graph(weights)
    with open_atomic_file(output_path, overwrite, weights.path) as file:
        file.write(graph)
    if json:
        console.print_json({"output": str(output_path), "scale": scale, "bytes": len(graph)})
    elif not quiet:
        print(escape_unprintable(output_path))


@app.command(cls=StrictCommand)
def clear(json: Json = False, quiet: Quiet = False) -> None:
    """Delete downloaded and converted weights. Bundled models and datasets are kept.

    \b
    Example:
      dbdn models clear
    """
    from dbdn_cli.models.downloads import clear_downloads

    file_count, byte_count = clear_downloads()
    if json:
        console.print_json({"removed": file_count, "bytes": byte_count})
    elif not quiet:
        print(f"Removed {format_count(file_count, 'file')}, {format_bytes(byte_count)}.")
