"""dbdn batch"""

import time
from functools import cache, partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from dbdn_cli.commands import console, file_options, summary
from dbdn_cli.utils.errors import UsageError
from dbdn_cli.utils.formatting import escape_unprintable


@file_options.with_file_options
def batch(
    options: file_options.FileOptions,
    directory: Annotated[Path, Argument(metavar="DIR", help="The files to upscale.")],
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="DIR", help="Default: DIR/upscaled_xSCALE.")
    ] = None,
    recursive: Annotated[bool, Option("--recursive", "-r", help="Mirror subdirectories.")] = False,
    shard: Annotated[
        str, Option(metavar="I/N", help="Process only shard I of N, to use several machines.")
    ] = "1/1",
    update: Annotated[
        bool, Option("--update", help="Regenerate the outputs whose input or settings changed.")
    ] = False,
    images_only: Annotated[
        bool, Option("--images-only", help="Ignore videos and archives.")
    ] = False,
) -> None:
    """Upscale a directory of images, videos and ZIP or CBZ archives.

    Up-to-date outputs are skipped, so the same command resumes an interrupted run.

    \b
    Examples:
      dbdn batch ./photos                  # writes photos/upscaled_x2/
      dbdn batch ./photos -r -o out --format webp
      dbdn batch ./photos -m restore --update
      dbdn batch ./shop --width 2000 --height 2000 --dry-run
      dbdn batch ./photos -m fast --shard 2/8
    """
    from dbdn_cli.batch import jobs as planning
    from dbdn_cli.batch.manifest import Manifest
    from dbdn_cli.batch.results import JobResult
    from dbdn_cli.batch.tracking import OutputTracker

    start, selected_shard = time.monotonic(), planning.Shard.parse(shard)
    dry_run = options.dry_run
    if update and options.overwrite:
        raise UsageError("Give --update or --overwrite, not both.")
    if output == Path("-"):
        raise UsageError("--output -: a batch needs a directory.")
    planning.check_input_directory(directory)
    reporter = console.ConsoleReporter(options.quiet or options.json)
    upscaler = file_options.create_upscaler(options, reporter)
    namer = options.create_namer(upscaler)
    output = output or directory / f"upscaled_{namer.size_label}"
    results: list[JobResult] = []

    def report_unreadable_directory(error: OSError) -> None:
        results.append(JobResult(Path(error.filename), None, "failed", f"{error.strerror}."))
        if not options.json:
            console.print_error(f"{escape_unprintable(error.filename)}: {error.strerror}.")

    get_manifest = cache(partial(Manifest, reporter=reporter, read_only=dry_run))
    with reporter.track_step("Listing files"):
        paths, ignored = planning.find_batch_inputs(
            directory, output, recursive, images_only, report_unreadable_directory
        )
        jobs = planning.plan_directory_jobs(
            paths, directory, output, namer, get_manifest, upscaler.output_size
        )
    options.warn_if_quality_is_unused(jobs, reporter)
    if not dry_run:
        planning.create_output_directory(directory, output)
    tracker = OutputTracker(
        get_manifest, options.get_settings(upscaler), upscaler.output_size, update
    )
    runner = file_options.create_runner(options, upscaler, paths, tracker)
    runner.ignored_error_types = planning.get_ignored_error_types(jobs)
    jobs = selected_shard.select_jobs(jobs, directory)
    try:
        results += file_options.run_jobs(options, runner, jobs)
    except KeyboardInterrupt:
        if dry_run:
            raise
        if options.overwrite:
            reporter.info(
                "Interrupted. --overwrite would start over; with --update instead, only missing "
                "and outdated outputs are written."
            )
        else:
            reporter.info("Interrupted. The same command resumes from here.")
        raise
    for result in results:
        if result.status == "ignored":
            ignored.files.append(result.input_path)
            reporter.messages += (f"{result.input_path}: {text}" for text in result.warnings)
    results = [result for result in results if result.status != "ignored"]
    notices = summary.describe_ignored_paths(ignored)
    if options.json:
        document = {
            "files": list(map(file_options.format_result_json, results)),
            "ignored": {category: len(entries) for category, entries in vars(ignored).items()},
            "notices": reporter.messages + notices,
        }
        console.print_json(document | summary.format_estimate_json(results, dry_run))
    elif not options.quiet:
        lines = [
            summary.format_planned_job(r, r.input_path.relative_to(directory))
            for r in results
            if r.preview
        ]
        seconds = None if dry_run else time.monotonic() - start
        lines += [summary.format_summary(results, seconds), *notices]
        if dry_run:
            lines.append(f"Nothing was written. Results would be in {output}")
        elif any(result.status != "failed" for result in results):
            lines.append(f"Results are in {output}")
        print("\n".join(map(escape_unprintable, lines)))
    raise Exit(any(result.status == "failed" for result in results))
