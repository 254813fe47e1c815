"""dbdn train"""

import math
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from dbdn_cli.commands import console
from dbdn_cli.commands.options import Device, Json, Quiet, Threads
from dbdn_cli.utils.devices import check_device_name
from dbdn_cli.utils.errors import UsageError
from dbdn_cli.utils.formatting import escape_unprintable, format_bytes, format_duration

_MAX_PRACTICAL_CPU_SECONDS = 7 * 86_400


def train(
    scale: Annotated[
        int | None,
        Option(
            "--scale",
            "-s",
            min=2,
            max=4,
            metavar="N",
            help="Default: that of --lr-data or --init, or 2.",
        ),
    ] = None,
    recipe: Annotated[
        str,
        Option(
            metavar="NAME",
            help="paper, paper-plus, classic, photo, fast, restore, quick, or a file.",
        ),
    ] = "paper",
    data: Annotated[
        list[str] | None,
        Option(metavar="SET", help="DIV2K (default), Flickr2K, directory or archive. Repeatable."),
    ] = None,
    val: Annotated[
        list[str] | None,
        Option(metavar="SET", help="Validation images. Default: DIV2K's, or a split of --data."),
    ] = None,
    lr_data: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="Your own LR images, paired by name. One for each --data."),
    ] = None,
    lr_val: Annotated[
        list[str] | None, Option(metavar="PATH", help="With --lr-data: the same for each --val.")
    ] = None,
    output_directory: Annotated[
        Path | None, Option("--out", "-o", metavar="DIR", help="Default: runs/RECIPE_xSCALE.")
    ] = None,
    steps: Annotated[int | None, Option(min=1, metavar="N", help="The length in steps.")] = None,
    minutes: Annotated[float | None, Option(metavar="M", help="The length in minutes.")] = None,
    init: Annotated[
        str | None, Option(metavar="MODEL", help="The initial weights, of any scale.")
    ] = None,
    teacher: Annotated[
        str | None, Option(metavar="MODEL", help="Supplies the targets. Default: the recipe's.")
    ] = None,
    seed: Annotated[int, Option(min=0, max=2**32, metavar="N", help="The random seed.")] = 0,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan; download nothing.")] = False,
    device: Device = "auto",
    threads: Threads = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Train a model, by the paper's recipe or on your own images.

    Repeating the command resumes from the last checkpoint.

    \b
    Examples:
      dbdn train -s 2 --out runs/paper
      dbdn train --recipe photo --init photo --data ./my-photos --minutes 5 --out runs/mine
      dbdn train --recipe restore --init restore --data ./sharp --lr-data ./blurry --minutes 20
      torchrun --nproc-per-node 8 -m dbdn_cli train --data DIV2K --data Flickr2K --out runs/big
    """
    if dry_run:
        # Beside other work, OpenMP's spin-waiting multiplies the time of the measured steps.
        # It reads this when torch loads.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    from dbdn_train.config import create_config
    from dbdn_train.report import format_result, has_regressed, summarize_history
    from dbdn_train.request import TrainingRequest
    from dbdn_train.state import MODEL_NAME

    if steps is not None and minutes is not None:
        raise UsageError("Give --steps or --minutes, not both.")
    if minutes is not None and not 0 < minutes < math.inf:
        raise UsageError(f"--minutes {minutes:g}: must be a finite number above 0.")
    if lr_data and not data:
        raise UsageError("--lr-data requires --data, the HR images.")
    check_device_name(device)
    reporter = console.ConsoleReporter(quiet or json)
    request = TrainingRequest(
        recipe_name=recipe,
        scale=scale,
        training_sources=data or ["DIV2K"],
        validation_sources=val or [],
        lr_training_sources=lr_data or [],
        lr_validation_sources=lr_val or [],
        output_directory=output_directory,
        steps=steps,
        minutes=minutes,
        init_model=init,
        teacher_model=teacher,
        seed=seed,
    )
    config = create_config(request, reporter, offline=dry_run)
    # Imported after validation, so that an invalid request does not wait for torch.
    from dbdn_train.run import TrainingRun

    run = TrainingRun(config, device, threads)
    summary = run.summarize()
    if not run.context.is_main_process:
        reporter, json, quiet = console.ConsoleReporter(True), False, True
    if dry_run:
        result = _format_plan(summary)
    else:
        if not json:
            reporter.info(_format_plan(summary))
        history = run.train(reporter, _defer_stop_signals)
        model_path = config.output_directory / MODEL_NAME
        summary |= {"model": str(model_path), **summarize_history(history)}
        reporter.info(format_result(history, config.is_fine_tuning))
        if config.is_fine_tuning and has_regressed(history):
            reporter.warning("The validation loss is higher than that of the --init weights.")
        result = escape_unprintable(model_path)
    if json:
        console.print_json(summary | {"notices": reporter.messages})
    elif not quiet:
        print(result)


@contextmanager
def _defer_stop_signals() -> Iterator[Callable[[], bool]]:
    """Record stop signals, so that the step can finish. A second SIGINT interrupts it."""
    from dbdn_train.stop_signals import STOP_SIGNALS

    received: set[int] = set()

    def record_signal(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.add(number)

    # Under nohup, SIGHUP must stay ignored.
    numbers = [
        n for n in STOP_SIGNALS if (n.name, signal.getsignal(n)) != ("SIGHUP", signal.SIG_IGN)
    ]
    previous = {number: signal.signal(number, record_signal) for number in numbers}
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _format_plan(summary: dict[str, Any]) -> str:
    training = "{steps:,} steps" if summary["steps"] else "{minutes:g} minutes"
    training += ", batches of {batch_size} patches of {patch_size} px"
    training += ", {optimizer} at {learning_rate:g}"
    loss, data = summary["loss"], ", ".join(summary["data"])
    if isinstance(loss, dict):
        loss = " + ".join(f"{weight:g} × {name}" for name, weight in loss.items())
    if summary["teacher.model"]:
        loss += f", with the teacher {summary['teacher.model']}"
    if summary["lr_data"]:
        data += f", paired with {', '.join(summary['lr_data'])}"
        data += " (no degradations, synthetic data or teacher)"
    qualifier = "more than" if summary["expected_seconds_is_minimum"] else "about"
    download, seconds = summary["download_bytes"], summary["expected_seconds"]
    lines = [
        "Network   {network}, ×{scale}, {parameters:,} parameters".format(**summary),
        f"Training  {training.format(**summary)}",
        f"Loss      {loss}",
        f"Data      {data}",
        f"Download  {f'about {format_bytes(download)}' if download else 'nothing'}",
        f"Disk      about {format_bytes(summary['disk_bytes'])}",
        f"Time      {qualifier} {format_duration(seconds)} on {summary['device']}",
        f"Output    {summary['out']}",
    ]
    if summary["device"] == "cpu" and seconds > _MAX_PRACTICAL_CPU_SECONDS:
        lines.append(
            f"This needs a GPU: it would take {format_duration(seconds)} here. "
            "The recipes quick, fast, photo and classic suit a CPU."
        )
    return "\n".join(map(escape_unprintable, lines))
