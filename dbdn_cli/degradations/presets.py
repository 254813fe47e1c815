"""The named degradations that benchmarks use. Changing one changes published scores."""

import zlib
from collections.abc import Callable
from functools import partial

import numpy as np

from dbdn_cli.degradations.degradation import Degradation, Kernel
from dbdn_cli.degradations.stages import (
    Blur,
    Compress,
    Noise,
    Repeat,
    Resize,
    Ringing,
    Stage,
    apply_stages,
)
from dbdn_cli.images.pixels import Pixels

_KERNELS: dict[Kernel, float] = {"bicubic": 1, "box": 1, "bilinear": 1, "aliased": 1}
_NOISE = Noise((1, 12), gray_probability=0.4, grain_probability=0.3, shot_probability=0.4)
_REAL_WORLD_STAGES: list[Stage] = [
    Blur((0.1, 0.75), anisotropic_probability=0.4),
    Ringing(probability=0.1),
    Resize((0.75, 2), _KERNELS),
    _NOISE,
    Compress((40, 95)),
    Repeat([Blur((0.1, 0.6)), Resize((0.75, 1.25), _KERNELS)], probability=0.5),
    Resize(kernels=_KERNELS),
    _NOISE,
    Compress((40, 95)),
]

DEGRADATIONS: dict[str, Callable[[Pixels, int, np.random.Generator], Pixels]] = {
    "bicubic": Degradation(),
    "box": Degradation("box"),
    "aliased": Degradation("aliased"),
    "jpeg75": Degradation(codec="jpeg", quality=75),
    "jpeg40": Degradation(codec="jpeg", quality=40),
    "noise5": Degradation(noise=5),
    "noise15": Degradation(noise=15),
    "blur": partial(apply_stages, [Blur((0.5, 0.5))]),
    "realworld": partial(apply_stages, _REAL_WORLD_STAGES),
}


def apply_preset(name: str, hr: Pixels, scale: int) -> Pixels:
    """Degrade with a seed from `hr`, so that the result does not depend on any other image."""
    # The released scores of noise5 use the first row, which images with a plain border share.
    seed = int(hr[0].sum()) if name == "noise5" else zlib.crc32(hr.tobytes())
    return DEGRADATIONS[name](hr, scale, np.random.default_rng(seed))
