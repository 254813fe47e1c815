"""The training loop."""

import itertools
import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import torch
from torch.utils.data import DataLoader

from dbdn_cli.utils.errors import DbdnError, Parameter
from dbdn_cli.utils.progress import Reporter
from dbdn_train.checkpoint import save_checkpoint
from dbdn_train.config import TrainingConfig
from dbdn_train.history import LogRecord, write_history
from dbdn_train.patches import PatchDataset
from dbdn_train.report import format_luma_gain
from dbdn_train.state import CHECKPOINT_NAME, RunState
from dbdn_train.stop_signals import STOP_SIGNALS
from dbdn_train.trainer import Trainer
from dbdn_train.validation import Validation


def _initialize_worker(worker_id: int) -> None:
    # Runs only in the loader's subprocesses, which must outlive a signal to the process group.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def _load_batches(dataset: PatchDataset, first_step: int, device: torch.device) -> Iterator[Any]:
    loader = DataLoader(
        dataset,
        batch_size=None,
        sampler=itertools.count(first_step),
        num_workers=0 if device.type == "cpu" else min(4, torch.get_num_threads()),
        pin_memory=device.type == "cuda",
        worker_init_fn=_initialize_worker,
    )
    batches: Any = iter(loader)
    try:
        yield batches
    finally:
        if loader.num_workers:  # they ignore the SIGTERM that would terminate them at exit
            batches._shutdown_workers()


def run_steps(
    config: TrainingConfig,
    state: RunState,
    trainer: Trainer,
    dataset: PatchDataset,
    validation: Validation,
    reporter: Reporter,
    is_stop_requested: Callable[[], bool],
) -> None:
    """Train from `state` to the end. On a stop request, save and raise KeyboardInterrupt."""
    context, directory = trainer.context, config.output_directory
    losses: list[float] = []
    is_history_current = True

    def save_history() -> None:
        nonlocal is_history_current
        try:
            write_history(directory, state.history)
            is_history_current = True
        except PermissionError as error:  # on Windows, while another program has the file open
            if is_history_current:
                reporter.warning(
                    f"Could not update {error.filename2 or error.filename}. Close it in other "
                    "programs. The next checkpoint, or repeating the command, updates it."
                )
            is_history_current = False

    def check_finite(value: float) -> None:
        if not math.isfinite(value):
            raise DbdnError(
                t"Training diverged at step {state.step}: the loss is not finite. The checkpoint "
                t"in {directory} is the last valid one.\n"
                t"Start again in another {Parameter('out')}, with a lower `learning_rate`."
            )

    def validate_and_save(learning_rate: float) -> None:
        scores, bicubic = validation.evaluate(trainer.network), validation.bicubic_scores
        check_finite(scores.loss)
        record = LogRecord(
            step=state.step,
            seconds=round(state.seconds, 1),
            learning_rate=learning_rate,
            loss=fmean(losses) if losses else None,
            psnr=scores.psnr,
            bicubic_psnr=bicubic.psnr,
            chroma_psnr=scores.chroma_psnr,
            bicubic_chroma_psnr=bicubic.chroma_psnr,
            validation_loss=scores.loss,
        )
        losses.clear()
        state.history.append(record)
        if context.is_main_process:
            save_checkpoint(directory / CHECKPOINT_NAME, state, trainer)
            save_history()

    learning_rate = 0.0
    if not state.history:
        validate_and_save(learning_rate)
    elif context.is_main_process:
        save_history()
    start_time, saved_seconds = time.monotonic() - state.seconds, state.seconds
    progress = config.get_progress(state.step, state.seconds)
    with (
        _load_batches(dataset, state.step, context.device) as batches,
        reporter.track_progress("Training", 1, "fraction") as update_progress,
    ):
        while progress < 1:
            try:
                loss = trainer.forward_backward(next(batches), state.step)
                # All processes must agree on divergence, on the elapsed time and on stopping.
                loss, state.seconds, should_stop = context.all_reduce_mean(
                    loss, time.monotonic() - start_time, is_stop_requested()
                )
            except Exception:
                if losses:  # the weights and the optimizer are still those of the last step
                    validate_and_save(learning_rate)
                    reporter.info(f"Saved at step {state.step:,}.")
                raise
            check_finite(loss)
            learning_rate = config.recipe.get_learning_rate(state.step, progress)
            trainer.update_weights(learning_rate)
            state.step += 1
            progress = config.get_progress(state.step, state.seconds)
            losses.append(loss)
            recent_loss = fmean(losses[-100:])

            checkpoint_interval = min(300, max(20, saved_seconds / 5))
            if state.seconds - saved_seconds >= checkpoint_interval or should_stop or progress >= 1:
                validate_and_save(learning_rate)
                saved_seconds = state.seconds
            psnr_text = format_luma_gain(state.history, config.is_fine_tuning)
            update_progress(
                min(progress, 1), f"step {state.step:,}, loss {recent_loss:.3f}, {psnr_text}"
            )
            if should_stop:
                reporter.info(f"Saved at step {state.step:,}. The same command resumes the run.")
                raise KeyboardInterrupt
