"""Loads a state dict as a torch module, without running any code from the file."""

import os
import tempfile
import warnings
from pathlib import Path
from threading import Lock

import spandrel
import torch
from torch import Tensor, nn

from dbdn_cli.models.network_file import NetworkFile
from dbdn_cli.utils.errors import ModelError


def _load_state_dict(file: NetworkFile) -> dict[str, Tensor]:
    # spandrel chooses its loader by extension: an allow-list unpickler for .pth, but
    # TorchScript's, which runs code, for .pt. So it never sees the user's file name.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        path = Path(directory, f"model.{file.format}")
        path.write_bytes(file.content)
        try:
            state_dict: dict[str, Tensor] = spandrel.ModelLoader().load_state_dict_from_file(path)
        except Exception as error:  # a corrupt pickle can raise anything
            raise ModelError(
                f"{file.path}: corrupt, or contains code as well as weights (TorchScript or a "
                "pickled object), which dbdn never runs."
            ) from error
    return state_dict


class SpandrelNetwork(nn.Module):
    """Upscales batches (N, C, H, W) of any size, with values from 0 to 1.

    The network is no submodule, so `to` does not affect it: some architectures fail in the
    channels-last memory format that engines request.
    """

    def __init__(self, file: NetworkFile, device: str | torch.device = "cpu") -> None:
        super().__init__()
        # Building a network draws initial weights, which must not advance the caller's generator.
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            state_dict = _load_state_dict(file)
            try:
                model = spandrel.ModelLoader().load_from_state_dict(state_dict)
            except Exception as error:  # an architecture's loader raises anything on missing keys
                raise ModelError(
                    f"{file.path}: contains no DBDN, and no complete network of an architecture "
                    "that spandrel supports."
                ) from error
        channel_counts = model.input_channels, model.output_channels
        is_image_model = isinstance(model, spandrel.ImageModelDescriptor)
        if not is_image_model or channel_counts not in ((1, 1), (3, 3)):
            raise ModelError(
                f"{file.path}: not an image-to-image model for RGB or gray: {model.purpose} by "
                f"{model.architecture.name}, from {channel_counts[0]} to {channel_counts[1]} "
                "channels."
            )
        self._path = file.path
        self.descriptor = model.to(torch.device(device)).eval()
        # By process id: a fork inherits a held lock without the thread that releases it.
        self._locks: dict[int, Lock] = {}

    def forward(self, images: Tensor) -> Tensor:
        # Some architectures store state during a call.
        with self._locks.setdefault(os.getpid(), Lock()):
            result: Tensor = self.descriptor(images.contiguous())
        # Under autocast, the engine repeats an overflow in float32.
        if not torch.is_autocast_enabled(images.device.type) and result.isnan().any():
            raise ModelError(f"{self._path}: corrupt weights (the output is not finite).")
        return result
