"""dbdn compare"""

import re
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from dbdn_cli.commands import console
from dbdn_cli.commands.method_options import check_output_file, warn_about_unused_options
from dbdn_cli.commands.options import Device, Json, Quiet, Threads, parse_scale, parse_strength
from dbdn_cli.utils.errors import DbdnError, UsageError
from dbdn_cli.utils.formatting import escape_unprintable

if TYPE_CHECKING:
    from dbdn_cli.comparison.runner import Comparison, MethodResult

_EXTENSIONS = (".html", ".htm", ".png")
# Leaves room for the suffix within the usual limit of 255 bytes.
_MAX_STEM_BYTES = 220


def _parse_center(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"\s*([0-9]{1,9})\s*,\s*([0-9]{1,9})\s*", text)):
        raise UsageError(f"--center {text}: must be X,Y in pixels from the top left, as 640,480.")
    return int(match[1]), int(match[2])


def _is_same_file(path: Path, other_path: Path) -> bool:
    return path.exists() and other_path.exists() and path.samefile(other_path)


def _plan_default_output(source_path: Path, scale: float, overwrite: bool) -> Path:
    stem = source_path.stem.encode(errors="ignore")[:_MAX_STEM_BYTES].decode(errors="ignore")
    path = source_path.with_name(f"{stem}_x{scale:g}_compare.html")
    check_output_file("--output", path, _EXTENSIONS, overwrite)
    return path


def _quote_argument(argument: str) -> str:
    import shlex

    if argument.startswith("-"):
        argument = f"./{argument}"
    if sys.platform == "win32":  # file names cannot contain `"`
        return argument if re.fullmatch(r"[\w.:/\\-]+", argument) else f'"{argument}"'
    return shlex.quote(argument)


def _format_command(comparison: Comparison, result: MethodResult) -> str:
    image_path, options = comparison.config.image_path, comparison.config.options
    method = result.method
    if not (image_path and method) or (method.interpolation and comparison.scale == 1):
        return ""
    image, model = map(_quote_argument, (str(image_path), method.get_source(comparison.scale)))
    words = ["dbdn upscale", image, f"-s {comparison.scale:g}", f"-m {model}"]
    if not method.interpolation:
        flags = {
            f"--strength {options.strength:g}": options.strength != 1,
            "--ensemble": options.ensemble,
            "--full-precision": options.full_precision,
            f"--device {options.device}": options.device != "auto",
        }
        words += [flag for flag, is_set in flags.items() if is_set]
    if options.thread_count:
        words.append(f"--threads {options.thread_count}")
    return " ".join(words)


def compare(
    image: Annotated[
        Path | None,
        Argument(metavar="IMAGE", help="The image to upscale. Default: --reference, downscaled."),
    ] = None,
    scale: Annotated[
        float | None,
        Option("--scale", "-s", metavar="N", parser=parse_scale, help="From 1 to 16. Default: 2."),
    ] = None,
    model: Annotated[
        list[str] | None,
        Option(
            "--model",
            "-m",
            metavar="[LABEL=]NAME",
            help="A model, file or URL; repeatable. Default: every bundled model.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help=".html for a page, or .png for a figure."),
    ] = None,
    center: Annotated[
        str | None,
        Option(metavar="X,Y", help="The crop's center. Default: the most detailed region."),
    ] = None,
    size: Annotated[
        int | None, Option(min=4, metavar="PIXELS", help="The crop's width and height.")
    ] = None,
    reference: Annotated[
        Path | None, Option(metavar="HR", help="The ground truth. Adds PSNR and SSIM.")
    ] = None,
    score_image: Annotated[
        bool, Option("--score-image", help="Score the whole image instead of the crop.")
    ] = False,
    results: Annotated[
        list[str] | None,
        Option(metavar="[LABEL=]FILE", help="Add another tool's output image; repeatable."),
    ] = None,
    strength: Annotated[
        float,
        Option(
            metavar="X", parser=parse_strength, help="From 0 to 1: blend each model with Lanczos."
        ),
    ] = 1,
    ensemble: Annotated[bool, Option("--ensemble", help="Use the self-ensemble.")] = False,
    full_precision: Annotated[bool, Option("--full-precision", help="Compute in float32.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing output.")] = False,
    device: Device = "auto",
    threads: Threads = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Show several models on one crop, to choose between them.

    \b
    Examples:
      dbdn compare old.jpg -s 4            # writes old_x4_compare.html beside it
      dbdn compare old.jpg -s 4 -m photo -m restore --center 640,480 -o choice.html
      dbdn compare --reference img_004.png -s 4 -m ours=runs/x4 -o figure.png
    """
    from dbdn_cli.comparison import output as formats
    from dbdn_cli.comparison.methods import InferenceOptions, parse_sources, resolve_methods
    from dbdn_cli.comparison.runner import ComparisonConfig, run_comparison
    from dbdn_cli.models.catalog import list_models
    from dbdn_cli.upscaling.blending import check_strength
    from dbdn_cli.upscaling.sizing import MAX_SCALE
    from dbdn_cli.utils.devices import check_device_name
    from dbdn_cli.utils.files import open_atomic_file

    if not (source_path := image or reference):
        raise UsageError("Name an IMAGE to upscale, or its ground truth with --reference.")
    if score_image and not reference:
        raise UsageError("--score-image requires --reference, the ground truth.")
    if scale is not None and not 1 <= scale <= MAX_SCALE:
        raise UsageError(f"--scale {scale:g}: must be from 1 to {MAX_SCALE}.")
    check_strength(strength)
    check_device_name(device)
    center_coordinates = _parse_center(center) if center else None
    if output:
        result_paths = [Path(parse_sources("results", text).sources[0]) for text in results or []]
        input_paths = filter(None, (image, reference, *result_paths))
        if any(_is_same_file(output, path) for path in input_paths):
            raise DbdnError(f"--output {output}: is an input. Name another file.")
        check_output_file("--output", output, _EXTENSIONS, overwrite)
    elif scale and source_path.is_file():
        output = _plan_default_output(source_path, scale, overwrite)
    if image and reference and _is_same_file(image, reference):
        image = None

    reporter = console.ConsoleReporter(quiet or json)
    bundled_names = [entry["name"] for entry in list_models() if entry["status"] == "bundled"]
    methods = resolve_methods(model or bundled_names, reporter)
    options = InferenceOptions(
        strength=strength,
        ensemble=ensemble,
        full_precision=full_precision,
        device=device,
        thread_count=threads,
    )
    warn_about_unused_options(methods, options, reporter)
    is_figure = output is not None and output.suffix.lower() == ".png"
    config = ComparisonConfig(
        image_path=image,
        reference_path=reference,
        scale=scale,
        methods=methods,
        result_arguments=results or [],
        center=center_coordinates,
        crop_size=size,
        is_figure=is_figure,
        scores_whole_image=score_image,
        estimates_time=image is not None and (json or not is_figure),
        options=options,
    )
    comparison = run_comparison(config, reporter)
    # Without --scale, the name depends on the models or the reference.
    output = output or _plan_default_output(source_path, comparison.scale, overwrite)
    format_command = partial(_format_command, comparison)
    with open_atomic_file(output, overwrite, source_path) as file:
        if is_figure:
            file.write(formats.encode_figure(comparison))
        else:
            file.write(formats.encode_page(comparison, format_command))
    if json:
        paths = {"input": str(source_path), "output": str(output)}
        document = paths | formats.build_json(comparison, format_command)
        console.print_json(document | {"notices": reporter.messages})
    elif not quiet:
        print(escape_unprintable(output))
