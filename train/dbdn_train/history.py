"""The training log, as a CSV file and a plot."""

import codecs
import csv
from pathlib import Path

import msgspec

from dbdn_cli.utils.files import open_atomic_file

LOG_NAME, PLOT_NAME = "log.csv", "curves.png"


class LogRecord(msgspec.Struct):
    step: int
    seconds: float
    learning_rate: float
    loss: float | None  # None at step 0
    psnr: float
    bicubic_psnr: float
    # None in the records of checkpoints up to 0.3.0.
    chroma_psnr: float | None = None
    bicubic_chroma_psnr: float | None = None
    validation_loss: float | None = None


def write_history(directory: Path, history: list[LogRecord]) -> None:
    import numpy as np
    from matplotlib.figure import Figure

    with open_atomic_file(directory / LOG_NAME) as file:
        writer = csv.writer(codecs.getwriter("utf-8")(file))
        writer.writerows([LogRecord.__struct_fields__, *map(msgspec.structs.astuple, history)])

    steps = [record.step for record in history]
    figure = Figure(figsize=(10, 4), layout="constrained")
    loss_axes, psnr_axes = figure.subplots(1, 2)
    losses = np.array([(record.loss, record.validation_loss) for record in history], float)
    loss_axes.plot(steps, losses, marker=".", label=["Training", "Validation"])
    loss_axes.set(title="Loss", xlabel="Step")
    loss_axes.legend()
    psnr_axes.plot(steps, [record.psnr for record in history], marker=".", label="DBDN")
    psnr_axes.axhline(history[0].bicubic_psnr, color="gray", linestyle="--", label="Bicubic")
    psnr_axes.set(title="Validation luma PSNR (dB)", xlabel="Step")
    psnr_axes.legend()
    with open_atomic_file(directory / PLOT_NAME) as file:
        figure.savefig(file, format="png")
