"""dbdn benchmark"""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from dbdn_cli.commands import console
from dbdn_cli.commands.method_options import check_output_file, warn_about_unused_options
from dbdn_cli.commands.options import Device, Json, Quiet, Threads
from dbdn_cli.utils.errors import UsageError
from dbdn_cli.utils.formatting import escape_unprintable

_PERCEPTUAL_METRICS = ("lpips", "dists")


def benchmark(
    dataset: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Set5 (default), Set14, BSD100, Urban100, Manga109 or all."),
    ] = None,
    data: Annotated[
        list[Path] | None, Option(metavar="PATH", help="A directory or archive of HR images.")
    ] = None,
    lr_data: Annotated[
        Path | None,
        Option(metavar="PATH", help="Your own LR versions of the --data images, paired by name."),
    ] = None,
    scale: Annotated[
        list[int] | None,
        Option("--scale", "-s", min=2, max=4, metavar="N", help="Default: 2, 3 and 4."),
    ] = None,
    model: Annotated[
        list[str] | None,
        Option(
            "--model",
            "-m",
            metavar="[LABEL=]NAME,...",
            help="A model, one model for each scale, bicubic or lanczos. "
            "Default: classic and bicubic; for your own --data, photo too.",
        ),
    ] = None,
    degradation: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="bicubic (default), box, aliased, jpeg75, jpeg40, noise5, noise15, blur, "
            "realworld or all.",
        ),
    ] = None,
    metric: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Add lpips or dists. Downloads VGG16 (553 MB) once."),
    ] = None,
    results: Annotated[
        list[str] | None,
        Option(metavar="[LABEL=]PATH,...", help="Score another tool's output images."),
    ] = None,
    ensemble: Annotated[bool, Option("--ensemble", help="Score the self-ensemble.")] = False,
    full_precision: Annotated[bool, Option("--full-precision", help="Compute in float32.")] = False,
    report: Annotated[
        Path | None, Option(metavar="FILE", help="Write an HTML page with tables and crops.")
    ] = None,
    table: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Write methods by datasets and scales: .md, .csv or .tex."),
    ] = None,
    save: Annotated[
        Path | None, Option(metavar="DIRECTORY", help="Write the scored images.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace existing outputs.")] = False,
    device: Device = "auto",
    threads: Threads = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Measure PSNR and SSIM with the standard protocol.

    --dataset, --data, -s, -m, --degradation, --metric, --results and --table can be repeated.

    \b
    Examples:
      dbdn benchmark --dataset Set5
      dbdn benchmark --dataset all -m ours=runs/x2,runs/x3,runs/x4 --table results.tex
      dbdn benchmark --dataset Manga109 --data ~/Manga109
      dbdn benchmark --data ./my-photos -s 2 -m photo -m lanczos --degradation jpeg75
      dbdn benchmark --data ./sharp --lr-data ./blurry --metric lpips
      dbdn benchmark --dataset Set14 -s 4 --results ./output-of-another-tool
    """
    # Images are scored in parallel, so BLAS threads would oversubscribe the CPU.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from dbdn_cli.benchmark import tables
    from dbdn_cli.benchmark.suite import BenchmarkConfig, run_benchmark
    from dbdn_cli.benchmark.table_files import TABLE_FORMATS, write_table
    from dbdn_cli.comparison.methods import InferenceOptions, resolve_methods
    from dbdn_cli.degradations.presets import DEGRADATIONS
    from dbdn_cli.utils.devices import check_device_name

    reporter = console.ConsoleReporter(quiet or json)
    degradations = list(dict.fromkeys(degradation or ["bicubic"]))
    if unknown := set(degradations) - {*DEGRADATIONS, "all"}:
        raise UsageError(f"--degradation {unknown.pop()}: choose {', '.join(DEGRADATIONS)} or all.")
    if "all" in degradations:
        degradations = list(DEGRADATIONS)
    metrics = list(dict.fromkeys(name.lower() for name in metric or []))
    if unknown := set(metrics).difference(_PERCEPTUAL_METRICS):
        raise UsageError(f"--metric {unknown.pop()}: choose {' or '.join(_PERCEPTUAL_METRICS)}.")
    if lr_data and len(data or []) != 1:
        raise UsageError("--lr-data requires exactly one --data, the HR images.")
    if lr_data and (dataset or degradation or len(set(scale or [])) > 1):
        raise UsageError("--lr-data allows at most one --scale, and no --dataset or --degradation.")
    if results and len(degradations) > 1:
        raise UsageError("--results allows at most one --degradation.")
    check_device_name(device)
    if report:
        check_output_file("--report", report, (".html", ".htm"), overwrite)
    table_paths = list(dict.fromkeys(table or []))
    for path in table_paths:
        check_output_file("--table", path, tuple(TABLE_FORMATS), overwrite)
    if model:
        model_names = model
    elif results:
        model_names = ["bicubic"]
    elif data and not dataset:
        model_names = ["photo", "classic", "bicubic"]
    else:
        model_names = ["classic", "bicubic"]
    methods = resolve_methods(model_names, reporter)
    options = InferenceOptions(
        ensemble=ensemble, full_precision=full_precision, device=device, thread_count=threads
    )
    warn_about_unused_options(methods, options, reporter)
    config = BenchmarkConfig(
        dataset_names=dataset or [],
        data_paths=data or [],
        lr_data_path=lr_data,
        scales=scale or [],
        methods=methods,
        degradation_names=degradations,
        metric_names=metrics,
        result_arguments=results or [],
        options=options,
        save_directory=save,
        overwrite=overwrite,
        with_crops=bool(report),
    )
    evaluations = []
    for evaluation in run_benchmark(config, reporter):
        evaluations.append(evaluation)
        if not (json or quiet):
            title, columns = tables.format_title(evaluation), tables.list_columns(evaluation)
            sections = tables.build_sections(evaluation)
            console.print_table(title, columns, sections, text_column_count=2)
    for path in table_paths:
        write_table(path, evaluations, overwrite, reporter)
        reporter.info(f"Wrote {escape_unprintable(path)}")
    if report:
        from dbdn_cli.benchmark.report import write_report

        write_report(report, evaluations, overwrite)
        reporter.info(f"Wrote {escape_unprintable(report)}")
    if json:
        console.print_json(tables.build_json(evaluations) | {"notices": reporter.messages})
