"""LPIPS and DISTS for 8-bit images. Importing this module imports torch."""

import threading

import torch

from dbdn_cli.images.pixels import Pixels, convert_to_rgb
from dbdn_cli.metrics.dists import DISTS
from dbdn_cli.metrics.lpips import LPIPS
from dbdn_cli.utils.progress import Reporter

_NETWORKS = {"lpips": LPIPS, "dists": DISTS}


class PerceptualMetrics:
    """Computes the metrics in `names`. Calls are serialized, since each one uses every thread."""

    def __init__(
        self, names: list[str], device: str, thread_count: int, reporter: Reporter
    ) -> None:
        torch.set_num_threads(thread_count)
        if device.startswith("cuda"):  # TF32 has the mantissa of float16
            torch.backends.cudnn.allow_tf32 = False
        self._networks = {name: _NETWORKS[name](reporter).to(device) for name in names}
        self._device, self._lock = device, threading.Lock()

    def _convert_to_batch(self, image: Pixels) -> torch.Tensor:
        pixels = torch.tensor(convert_to_rgb(image), device=self._device)
        return pixels[None].permute(0, 3, 1, 2) / 255

    def __call__(self, hr: Pixels, sr: Pixels) -> dict[str, float]:
        """Score two uint8 images of (H, W, 1 or 3), with H and W of at least 16."""
        with self._lock, torch.inference_mode():
            batches = self._convert_to_batch(sr), self._convert_to_batch(hr)
            return {name: network(*batches).item() for name, network in self._networks.items()}
