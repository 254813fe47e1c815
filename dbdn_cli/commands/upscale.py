"""dbdn upscale"""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from dbdn_cli.commands import console, file_options, summary
from dbdn_cli.commands.streams import copy_file_to_stdout
from dbdn_cli.utils.errors import UsageError
from dbdn_cli.utils.formatting import escape_unprintable


def _is_stream(name: str) -> bool:
    """Standard input, a pipe such as `<(command)`, or a file descriptor."""
    is_descriptor = name == "/dev/stdin" or name.startswith(("/dev/fd/", "/proc/self/fd/"))
    return name == "-" or is_descriptor or Path(name).is_fifo()


def _copy_stream(name: str, directory: Path) -> Path:
    from shutil import copyfileobj

    directory.mkdir()
    path = directory / ("stdin" if name == "-" else Path(name).name)
    with (
        nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as stream,
        path.open("wb") as file,
    ):
        copyfileobj(stream, file)
    return path


@file_options.with_file_options
def upscale(
    options: file_options.FileOptions,
    inputs: Annotated[list[str], Argument(metavar="FILE...", help="Files, or - for a pipe.")],
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="PATH", help="A file, a directory, or - for a pipe."),
    ] = None,
) -> None:
    """Upscale images, videos and ZIP or CBZ archives, keeping their format and metadata.

    \b
    Examples:
      dbdn upscale photo.png -s 3          # writes photo_x3.png beside it
      dbdn upscale old.jpg -s 4 -m restore --strength 0.7
      dbdn upscale a.jpg b.jpg -o out/
      dbdn upscale scan.tif --width 6000 -o print.tif
      dbdn upscale photo.jpg --width 18cm --height 13cm --dpi 300 --fit cover
      dbdn upscale sprite.png -s 6 -m nearest
      dbdn upscale clip.mp4 --height 1080
      dbdn upscale book.cbz
      cat in.png | dbdn upscale - -o - > out.png
    """
    from tempfile import TemporaryDirectory

    from dbdn_cli.batch.jobs import plan_file_jobs
    from dbdn_cli.batch.naming import Job

    reads_stdin = "-" in inputs
    writes_stdout = output == "-" or (reads_stdin and not output)
    if (reads_stdin or writes_stdout) and len(inputs) > 1:
        raise UsageError(f"Standard input and output (-) take one image, not {len(inputs)}.")
    if reads_stdin and sys.stdin.isatty():
        raise UsageError("Standard input is a terminal. Pipe an image in, or name a file.")
    if writes_stdout and (options.json or options.compare or options.dry_run):
        raise UsageError(
            "--json, --compare and --dry-run need --output to be a file or directory, not -."
        )
    if writes_stdout and sys.stdout.isatty():
        raise UsageError("Standard output is a terminal. Redirect it, or give --output.")
    stream_names = list(filter(_is_stream, dict.fromkeys(inputs)))
    if options.keep_mtime and (stream_names or writes_stdout):
        raise UsageError("--keep-mtime needs files: a pipe has no modification time.")
    reporter = console.ConsoleReporter(options.quiet or options.json)
    upscaler = file_options.create_upscaler(options, reporter)
    namer = options.create_namer(upscaler)
    # The codecs need seekable files, and a pipe must not get an incomplete image.
    with TemporaryDirectory() if stream_names or writes_stdout else nullcontext("") as directory:
        copies = {
            name: _copy_stream(name, Path(directory, str(index)))
            for index, name in enumerate(stream_names)
        }
        paths = [copies.get(name, Path(name)) for name in inputs]
        labels = {path: name for name, path in copies.items()}
        if writes_stdout:
            jobs = [Job(paths[0], Path(directory, "stdout"), namer.get_output_format(paths[0]))]
            namer.check_format_is_used(jobs)
        else:
            jobs = plan_file_jobs(paths, output, namer, labels)
        options.warn_if_quality_is_unused(jobs, reporter)
        runner = file_options.create_runner(options, upscaler, paths)
        results = file_options.run_jobs(options, runner, jobs, labels)
        if options.json:
            files = [file_options.format_result_json(r, labels.get(r.input_path)) for r in results]
            document = {"files": files, "notices": reporter.messages}
            console.print_json(document | summary.format_estimate_json(results, options.dry_run))
        elif options.dry_run and not options.quiet:
            lines = [
                summary.format_planned_job(r, labels.get(r.input_path, r.input_path))
                for r in results
                if r.preview
            ]
            lines.append(summary.format_summary(results, None))
            print("\n".join(map(escape_unprintable, lines)))
        for job, result in zip(jobs, results, strict=True):
            if result.status == "done" and writes_stdout:
                copy_file_to_stdout(job.output_path)
            elif result.status == "done" and not (options.json or options.quiet):
                for path in filter(None, (job.output_path, job.comparison_path)):
                    print(escape_unprintable(path))
    raise Exit(any(result.status == "failed" for result in results))
