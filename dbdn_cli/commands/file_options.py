"""What `upscale` and `batch` share: their flags, and how results are printed."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

from typer import Option

from dbdn_cli.commands import console
from dbdn_cli.commands.options import (
    Device,
    Json,
    Quiet,
    Threads,
    parse_dpi,
    parse_scale,
    parse_strength,
)
from dbdn_cli.utils.formatting import escape_unprintable

if TYPE_CHECKING:
    from dbdn_cli.batch.manifest import Settings
    from dbdn_cli.batch.naming import Job, OutputNamer
    from dbdn_cli.batch.results import JobResult
    from dbdn_cli.batch.runner import BatchRunner
    from dbdn_cli.batch.tracking import OutputTracker
    from dbdn_cli.upscaling.sizing import Fit
    from dbdn_cli.upscaling.upscaler import Upscaler

# The options that do not affect an output, or only by rounding. Any other makes it outdated.
_UNTRACKED_OPTIONS = {
    *("format", "compare", "overwrite", "dry_run", "max_megapixels"),
    *("tile", "device", "threads", "json", "quiet"),
}
# Tracked by their parsed values, so that 18cm equals 180mm.
_SIZE_OPTIONS = ("scale", "width", "height", "dpi")


@dataclass(frozen=True)
class FileOptions:
    scale: Annotated[
        float | None,
        Option(
            "--scale",
            "-s",
            metavar="X",
            parser=parse_scale,
            help="From 1 (keep the size) to 16. Default: 2, or a third-party model's scale.",
        ),
    ] = None
    width: Annotated[
        str | None,
        Option(metavar="SIZE", help="The output width instead of a scale: 2000, 18cm or 7.5in."),
    ] = None
    height: Annotated[str | None, Option(metavar="SIZE", help="The output height.")] = None
    fit: Annotated[
        str,
        Option(
            metavar="MODE",
            help="With --width and --height: contain fits inside, and cover fills them and crops.",
        ),
    ] = "contain"
    dpi: Annotated[
        float | None,
        Option(
            metavar="N", parser=parse_dpi, help="The output's DPI. Default with cm, mm and in: 300."
        ),
    ] = None
    model: Annotated[
        str,
        Option(
            "--model",
            "-m",
            metavar="NAME",
            help="photo, restore (for degraded images), classic, fast, nearest (for pixel art), "
            "lanczos, bicubic, another name from `dbdn models`, a file or a URL.",
        ),
    ] = "photo"
    strength: Annotated[
        float,
        Option(
            metavar="X",
            parser=parse_strength,
            help="Blend from 0 (Lanczos) to 1 (the model's output).",
        ),
    ] = 1
    format: Annotated[
        str | None,
        Option(
            metavar="EXT",
            help="png, jpg, webp, tif, avif, gif, bmp or tga; for videos mp4, mov, mkv or webm. "
            "Default: the input's.",
        ),
    ] = None
    quality: Annotated[
        int | None,
        Option(min=1, max=100, metavar="N", help="Lossy quality for JPEG, WebP, AVIF and video."),
    ] = None
    strip: Annotated[bool, Option("--strip", help="Drop EXIF (with GPS), XMP and text.")] = False
    keep_mtime: Annotated[
        bool, Option("--keep-mtime", help="Copy the input's modification time.")
    ] = False
    overwrite: Annotated[bool, Option("--overwrite", help="Replace existing outputs.")] = False
    dry_run: Annotated[
        bool, Option("--dry-run", help="List the sizes and an estimated time; write nothing.")
    ] = False
    ensemble: Annotated[bool, Option("--ensemble", help="Self-ensemble: 8 times slower.")] = False
    seamless: Annotated[bool, Option("--seamless", help="Keep a texture tileable.")] = False
    compare: Annotated[bool, Option("--compare", help="Also write a crop beside Lanczos.")] = False
    full_precision: Annotated[bool, Option("--full-precision", help="Compute in float32.")] = False
    tile: Annotated[
        int | None, Option(min=0, metavar="N", help="Tile size in input pixels. 0: no tiling.")
    ] = None
    max_megapixels: Annotated[int, Option(min=1, metavar="N", help="Reject larger images.")] = 4000
    device: Device = "auto"
    threads: Threads = None
    json: Json = False
    quiet: Quiet = False

    def create_namer(self, upscaler: Upscaler) -> OutputNamer:
        from dbdn_cli.batch.naming import OutputNamer

        return OutputNamer(upscaler.output_size.label, self.format, self.compare)

    def warn_if_quality_is_unused(self, jobs: list[Job], reporter: console.ConsoleReporter) -> None:
        from dbdn_cli.batch.file_formats import takes_quality

        if self.quality and not any(takes_quality(job.output_format) for job in jobs):
            reporter.warning(
                f"--quality {self.quality} has no effect: no output is JPEG, WebP, AVIF or video."
            )

    def get_settings(self, upscaler: Upscaler) -> Settings:
        """Return the options that affect an output and differ from their defaults."""
        from dbdn_cli.batch.tracking import get_model_id

        values = vars(self) | {name: getattr(upscaler.output_size, name) for name in _SIZE_OPTIONS}
        settings = {
            field.name: values[field.name]
            for field in fields(self)
            if field.name not in _UNTRACKED_OPTIONS and values[field.name] != field.default
        }
        model_id = get_model_id(upscaler.model) if upscaler.model else upscaler.model_name
        return settings | {"model": model_id}


def with_file_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the command's first parameter with the fields of FileOptions, for Typer."""

    @wraps(command)
    def wrapper(**arguments: Any) -> None:
        shared_arguments = {name: arguments.pop(name) for name in shared_parameters}
        command(FileOptions(**shared_arguments), **arguments)

    _, *command_parameters = inspect.signature(command).parameters.values()
    shared_parameters = inspect.signature(FileOptions).parameters
    parameters = [*command_parameters, *shared_parameters.values()]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def create_upscaler(options: FileOptions, reporter: console.ConsoleReporter) -> Upscaler:
    from dbdn_cli.upscaling.upscaler import Upscaler

    upscaler = Upscaler(
        options.model,
        options.scale,
        width=options.width,
        height=options.height,
        dpi=options.dpi,
        fit=cast("Fit", options.fit),  # Upscaler validates it
        strength=options.strength,
        tile=options.tile,
        ensemble=options.ensemble,
        seamless=options.seamless,
        full_precision=options.full_precision,
        device=options.device,
        threads=options.threads,
        reporter=reporter,
    )
    model = upscaler.model
    uses_default_scale = not (options.scale or options.width or options.height)
    if (
        uses_default_scale
        and model
        and not model.is_named
        and model.default_scale not in model.scales
    ):
        reporter.warning(
            f"The default scale is 2. Add -s {model.scales[0]} for this model's scale."
        )
    return upscaler


def create_runner(
    options: FileOptions,
    upscaler: Upscaler,
    input_paths: list[Path],
    tracker: OutputTracker | None = None,
) -> BatchRunner:
    from dbdn_cli.batch.job_plan import JobContext
    from dbdn_cli.batch.runner import BatchRunner, WriteOptions
    from dbdn_cli.upscaling.file_conversion import ConversionOptions

    conversion_options = ConversionOptions(options.quality, options.strip, options.max_megapixels)
    context = JobContext(upscaler, conversion_options)
    write_options = WriteOptions(options.overwrite, options.keep_mtime, options.compare)
    return BatchRunner(
        context, write_options, input_paths, tracker, console.format_flag, options.dry_run
    )


def run_jobs(
    options: FileOptions, runner: BatchRunner, jobs: list[Job], labels: Mapping[Path, str] = {}
) -> list[JobResult]:
    """Run `jobs`, printing their warnings and errors. `labels` replace input paths there."""
    reporter = console.ConsoleReporter(options.quiet or options.json)

    def print_result(result: JobResult) -> None:
        name = escape_unprintable(labels.get(result.input_path, result.input_path))
        for warning in result.warnings:
            reporter.warning(f"{name}: {warning}")
        if result.error and not options.json:
            console.print_error(f"{name}: {result.error}")

    return runner.run(jobs, reporter, print_result)


def format_result_json(result: JobResult, label: str | None = None) -> dict[str, object]:
    name = label or str(result.input_path)
    document: dict[str, object] = {
        "input": name,
        "output": result.output_path and str(result.output_path),
        "status": result.status,
        "error": result.error and f"{name}: {result.error}",
        "outdated": result.is_outdated,
        "seconds": round(result.seconds, 3),
        "notices": result.warnings,
    }
    if preview := result.preview:
        document |= {"input_size": preview.input_size, "output_size": preview.output_size}
        document |= {"frames": preview.frame_count, "copy": preview.is_copy}
    return document
