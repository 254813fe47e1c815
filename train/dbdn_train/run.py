"""A complete run: load the images, start or resume the loop, and save the model."""

import dataclasses
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import cv2
import torch
from filelock import FileLock, Timeout
from msgspec.structs import replace

from dbdn_cli import __version__
from dbdn_cli.datasets.training import estimate_required_bytes
from dbdn_cli.models.dbdn.serialization import load_network
from dbdn_cli.models.dbdn.weights import Header, open_weights, save_weights
from dbdn_cli.utils.devices import get_usable_cpu_count
from dbdn_cli.utils.errors import DbdnError
from dbdn_cli.utils.formatting import format_count
from dbdn_cli.utils.progress import SILENT_REPORTER, Reporter
from dbdn_train.checkpoint import restore_optimizer
from dbdn_train.config import TrainingConfig
from dbdn_train.distributed import DistributedContext
from dbdn_train.finalization import finalize_network
from dbdn_train.history import LogRecord
from dbdn_train.image_cache import Images
from dbdn_train.initialization import create_initial_network
from dbdn_train.loop import run_steps
from dbdn_train.losses import Loss, count_download_bytes
from dbdn_train.patches import PatchDataset
from dbdn_train.recipe import TeacherFile
from dbdn_train.report import summarize_history
from dbdn_train.request import TrainingRequest
from dbdn_train.resumption import check_unchanged
from dbdn_train.sources import compute_fingerprints, load_images
from dbdn_train.state import CHECKPOINT_NAME, MODEL_NAME, RunState, read_state
from dbdn_train.trainer import Trainer, count_parameters, measure_step_seconds
from dbdn_train.validation import Validation

# A context around the loop. It yields a function that tells whether to stop after this step.
type StopDeferral = Callable[[], AbstractContextManager[Callable[[], bool]]]


class TrainingRun:
    def __init__(self, config: TrainingConfig, device: str, thread_count: int | None) -> None:
        self.config = config
        self.context = DistributedContext.from_environment(device)
        local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        torch.set_num_threads(thread_count or max(1, get_usable_cpu_count() // local_world_size))
        cv2.setNumThreads(1)

    def _estimate_seconds(self) -> float:
        """Exclude the networks of the loss if they are not downloaded yet."""
        config = self.config
        if config.request.minutes:
            return config.request.minutes * 60
        if count_download_bytes(config):
            recipe = replace(config.recipe, loss="l1", teacher=TeacherFile())
            config = dataclasses.replace(config, recipe=recipe)
        loss = Loss(config, self.context.device, SILENT_REPORTER)
        return measure_step_seconds(config, self.context, loss) * config.recipe.steps

    def summarize(self) -> dict[str, Any]:
        """Return the settings and the estimated cost, under the keys of `dbdn train --json`."""
        config, request, recipe = self.config, self.config.request, self.config.recipe
        loss_bytes = count_download_bytes(config)
        download_bytes, disk_bytes = estimate_required_bytes(
            request.training_sources + request.lr_training_sources,
            request.validation_sources + request.lr_validation_sources,
        )
        # A checkpoint contains the weights and the optimizer state, and is replaced by a copy.
        disk_bytes += count_parameters(config) * 4 * (7 if recipe.optimizer == "adam" else 60)
        return {
            "parameters": count_parameters(config),
            "network": str(recipe.network),
            **config.get_settings(),
            "data": request.training_sources,
            "lr_data": request.lr_training_sources,
            "out": str(config.output_directory),
            "device": str(self.context.device),
            "download_bytes": download_bytes + loss_bytes,
            "disk_bytes": disk_bytes + loss_bytes,
            "expected_seconds": round(self._estimate_seconds(), 1),
            "expected_seconds_is_minimum": bool(loss_bytes) and not request.minutes,
        }

    def train(self, reporter: Reporter, defer_stop: StopDeferral) -> list[LogRecord]:
        """Start or resume the run, save the model, and return the history."""
        config, context, directory = self.config, self.context, self.config.output_directory
        with ExitStack() as stack:
            if context.is_main_process:
                try:
                    stack.enter_context(FileLock(directory / ".lock", timeout=0))
                except Timeout:
                    raise DbdnError(f"{directory}: another run is using this directory.") from None
            loss = Loss(config, context.device, reporter)
            images = load_images(config, reporter)
            settings = config.get_settings() | compute_fingerprints(images)

            # Another run may have written a checkpoint before this one took the lock.
            is_resumed = config.is_resumed or (directory / CHECKPOINT_NAME).exists()
            context.init_process_group(stack)
            if context.all_reduce_mean(is_resumed)[0] not in (0, 1):
                raise DbdnError(f"{directory}: the checkpoint is not on a shared file system.")
            if is_resumed:
                checkpoint = open_weights(directory / CHECKPOINT_NAME)
                state = read_state(checkpoint)
                if not state.arguments and not _has_images(state, images):
                    legacy_images = load_images(config, SILENT_REPORTER, is_legacy=True)
                    if _has_images(state, legacy_images):
                        images = legacy_images
                        settings |= compute_fingerprints(images)
                        reporter.warning(
                            "This run began with the skipped images, so it keeps using them. "
                            "A new run would not."
                        )
                check_unchanged(directory, settings | state.settings, settings)
                trainer = Trainer(load_network(checkpoint), loss, config, context)
                restore_optimizer(trainer, state, checkpoint.load_tensors("optimizer"))
            else:
                state = RunState(settings, config.arguments)
                trainer = Trainer(create_initial_network(config), loss, config, context)
            training_images, validation_images = images
            reporter.info(
                f"{f'Resuming from step {state.step:,}' if is_resumed else 'Starting'} with "
                f"{format_count(len(training_images), 'image')}, "
                f"and {len(validation_images):,} for validation."
            )

            indices = context.get_sample_indices(config.recipe.batch_size)
            seed, fonts = config.request.seed, config.files.font_paths
            dataset = PatchDataset(
                training_images, config.recipe, config.scale, seed, indices, fonts
            )
            validation = Validation(validation_images, config, loss, context.device)
            with defer_stop() as is_stop_requested:
                run_steps(config, state, trainer, dataset, validation, reporter, is_stop_requested)
            if context.is_main_process:
                network, provenance = trainer.network, _get_provenance(config.request, state)
                groups = finalize_network(network, config, training_images, validation, reporter)
                header = Header(network.config, config.scale, provenance)
                save_weights(directory / MODEL_NAME, header, **groups)
        return state.history


def _has_images(state: RunState, images: tuple[Images, Images]) -> bool:
    return compute_fingerprints(images).items() <= state.settings.items()


def _get_provenance(request: TrainingRequest, state: RunState) -> dict[str, Any]:
    return {
        "dbdn": __version__,
        "data": [Path(source).name for source in request.training_sources],
        "lr_data": [Path(source).name for source in request.lr_training_sources],
        "settings": state.settings,
        "seconds": round(state.seconds),
        **summarize_history(state.history),
    }
