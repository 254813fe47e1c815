"""What the upscaler knows about a network, whatever its architecture."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from dbdn_cli.engines.engine import Engine, Precision
from dbdn_cli.images.raster import PaddingMode
from dbdn_cli.utils.devices import GpuBackend

# Peak memory, in multiples of the largest tensor: a layer's inputs, output and skip connection.
LIVE_TENSOR_COUNT = 4


@dataclass(frozen=True)
class SizeRequirements:
    """The input sizes that a network accepts."""

    minimum: int = 1
    # The network's total stride. Every tile's size and origin is a multiple of it.
    multiple: int = 1
    square: bool = False
    # The only accepted height and width.
    fixed: tuple[int, int] | None = None

    def accepts_all_sizes(self, min_size: int) -> bool:
        return self.minimum <= min_size and self.multiple == 1 and not (self.square or self.fixed)

    def compute_padded_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the smallest accepted size that contains `height` × `width`."""
        if self.fixed:
            return self.fixed
        height, width = (
            math.ceil(max(size, self.minimum) / self.multiple) * self.multiple
            for size in (height, width)
        )
        return (max(height, width),) * 2 if self.square else (height, width)


@dataclass(frozen=True, kw_only=True)
class ModelDescriptor:
    """Sizes and costs are in input pixels."""

    scale: int
    # A gray network runs on each color plane.
    input_channels: Literal[1, 3] = 3
    size_requirements: SizeRequirements = SizeRequirements()
    # The maximum distance at which an input pixel affects the output, through any stride.
    # None if it is unknown or unbounded: tiles then have a fixed overlap and a fixed grid.
    receptive_radius: int | None
    # How the tiler pads the image. None leaves the border to the network.
    padding_mode: PaddingMode | None
    precisions: tuple[Precision, ...]
    gpu_backends: tuple[GpuBackend, ...] = ()
    # An estimate, for scheduling.
    macs_per_pixel: int
    # Exact counts, for reports. None if unknown.
    counted_macs_per_pixel: float | None = None
    parameter_count: int | None = None
    # Peak activation memory in float32.
    bytes_per_pixel: int
    # True: each CPU core runs its own tile, and a GPU runs a batch. False: one tile at a time.
    is_lightweight: bool
    # Takes "cpu" or a device of `gpu_backends`, one of `precisions`, and the number of CPU
    # threads for each call.
    create_engine: Callable[[str, Precision, int], Engine]
