"""Runs a torch module."""

import threading
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from dbdn_cli.images.pixels import Pixels

_ALLOCATION_MESSAGES = ("out of memory", "DefaultCPUAllocator", "bad_alloc", "ALLOC_FAILED")
# MPS is not thread-safe, and all engines share its command queue: ×8 runs two at once.
_MPS_LOCK = threading.Lock()


class TorchEngine:
    """On CUDA each calling thread has a separate stream, so transfers overlap with compute."""

    def __init__(self, network: nn.Module, device: str, half: bool) -> None:
        """`network` maps float RGB batches (N, 3, H, W) with values from 0 to 1 to the same."""
        self.device, self.half = torch.device(device), half
        if self.device.type == "cuda":  # TF32 has the mantissa of float16
            torch.backends.cudnn.allow_tf32 = False
        self.network = network.eval()
        self._lock = nullcontext() if self.device.type in ("cpu", "cuda") else _MPS_LOCK
        with self._lock:
            self.network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if self.device.type == "cuda":  # other streams do not wait for the upload
            torch.cuda.synchronize(self.device)
        self._thread_local = threading.local()

    def _get_thread_stream(self) -> AbstractContextManager[object]:
        if self.device.type != "cuda":
            return nullcontext()
        if not hasattr(self._thread_local, "stream"):
            self._thread_local.stream = torch.Stream(self.device)
        stream: AbstractContextManager[object] = self._thread_local.stream
        return stream

    def _upscale_tiles(self, tiles: Tensor, max_value: int, half: bool) -> Tensor:
        with torch.autocast(self.device.type, torch.float16, enabled=half):
            result: Tensor = self.network(tiles.float().permute(0, 3, 1, 2) / max_value)
        result = (result.float() * max_value).permute(0, 2, 3, 1)
        if half and not result.isfinite().all():  # float16 overflowed
            return self._upscale_tiles(tiles, max_value, half=False)
        return result.round().clamp(0, max_value).to(tiles.dtype).contiguous()

    def __call__(self, tiles: Pixels) -> Pixels:
        # GPUs have little support for unsigned 16-bit tensors.
        source = torch.from_numpy(tiles.astype(np.uint8 if tiles.itemsize == 1 else np.int32))
        try:
            if self.device.type == "cuda":
                # A new thread starts on GPU 0, where pinning or a stream would open a context.
                torch.cuda.set_device(self.device)
                source = source.pin_memory()
            with torch.inference_mode(), self._lock, self._get_thread_stream():
                on_device = source.to(self.device, non_blocking=self.device.type == "cuda")
                result = self._upscale_tiles(on_device, np.iinfo(tiles.dtype).max, self.half).cpu()
        except RuntimeError as error:
            if any(text in str(error) for text in _ALLOCATION_MESSAGES):
                raise MemoryError from error
            raise
        return result.numpy().astype(tiles.dtype, copy=False)
