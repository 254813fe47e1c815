"""Chooses the size of a network's tiles, and how many run at once, from the available memory."""

import math
import sys
from dataclasses import dataclass, replace

from dbdn_cli.engines.engine import Precision
from dbdn_cli.models.descriptor import ModelDescriptor

# For all tiles in flight on the CPU.
_MAX_CPU_BUDGET = 1.2e9
# For all tiles in flight on a GPU, and for one default tile of a very large network.
GPU_BUDGET = _MAX_TILE_BYTES = 4e9
# WebGPU guarantees only 128 MiB for a tensor, and the widest one is about half of the total.
_MAX_WEBGPU_TILE_BYTES = 256e6
# Fractions of the available memory. The rest is for strips, codecs and fragmentation.
_BUDGET_FRACTION, _TILE_FRACTION = 0.3, 0.35
# For a network without a receptive radius.
_FIXED_OVERLAP, _FIXED_TILE_SIZE = 32, 512
# Such a network may pad internally to a stride or an attention window, whose phase then matters.
_FIXED_ALIGNMENT = 16


@dataclass(frozen=True, kw_only=True)
class TilePlan:
    overlap: int
    is_exact: bool
    size_multiple: int
    tile_size: int
    bytes_per_pixel: int
    # A tile with more pixels, overlap included, does not fit in memory. A GPU reports that itself.
    max_pixel_count: int = sys.maxsize
    # The height and width of every tile, overlap included.
    fixed_size: tuple[int, int] | None
    batch_size: int = 1
    # None: one tile on each thread.
    max_concurrency: int | None = None
    # The threads that the engine uses for one call. Concurrent calls share all but their own.
    engine_thread_count: int = 1


def compute_cpu_budget(available_memory: int) -> float:
    return min(_MAX_CPU_BUDGET, _BUDGET_FRACTION * available_memory)


def _choose_overlap(descriptor: ModelDescriptor) -> int:
    radius, fixed_size = descriptor.receptive_radius, descriptor.size_requirements.fixed
    overlap = _FIXED_OVERLAP if radius is None else radius
    return min(overlap, min(fixed_size) // 4) if fixed_size else overlap


def _choose_tile_size(
    descriptor: ModelDescriptor, device: str, thread_count: int, bytes_per_pixel: int, budget: float
) -> int:
    overlap = _choose_overlap(descriptor)

    def compute_max_size(byte_count: float) -> int:
        return math.isqrt(int(byte_count / bytes_per_pixel)) - 2 * overlap

    if descriptor.receptive_radius is None:
        size = _FIXED_TILE_SIZE
    elif device == "cpu":
        # Larger tiles save less overlap than their page faults and cache misses cost.
        size = min(max(48 * overlap, 384), 640) // (1 if thread_count <= 4 else 2)
        tile_count = thread_count
        if not descriptor.is_lightweight:
            size, tile_count = max(32 * overlap, 384), 1
        # Below 8 overlaps, fewer tiles with several threads each are faster.
        size = max(min(size, compute_max_size(budget / tile_count)), min(8 * overlap, 512), 64)
    elif device == "webgpu":
        size = max(compute_max_size(_MAX_WEBGPU_TILE_BYTES), 4 * overlap)
    else:
        size = max(32 * overlap, 512)
    return min(size, max(compute_max_size(_MAX_TILE_BYTES), 128))


def plan_tiles(
    descriptor: ModelDescriptor,
    device: str,
    precision: Precision,
    *,
    thread_count: int,
    tile_size: int | None,
    ensemble: bool,
    available_memory: int,
) -> TilePlan:
    """`tile_size` is None for the default, and 0 for no tiling."""
    overlap, budget = _choose_overlap(descriptor), compute_cpu_budget(available_memory)
    # In int8, ONNX Runtime's index buffers and fragmentation double the activations' size.
    activation_bytes = descriptor.bytes_per_pixel // (2 if precision == "int8" else 1)
    # A few copies of the output; the self-ensemble sums them in float32.
    bytes_per_pixel = activation_bytes + descriptor.scale**2 * (40 if ensemble else 12)
    if tile_size is None:
        tile_size = _choose_tile_size(descriptor, device, thread_count, bytes_per_pixel, budget)
    requirements = descriptor.size_requirements
    is_exact = overlap == descriptor.receptive_radius and not requirements.fixed
    size_multiple = math.lcm(requirements.multiple, 1 if is_exact else _FIXED_ALIGNMENT)
    fixed_size = requirements.fixed
    if fixed_size and ensemble:  # a tile must also fit when it is rotated
        fixed_size = min(fixed_size), min(fixed_size)
    plan = TilePlan(
        overlap=overlap,
        is_exact=is_exact,
        size_multiple=1 if requirements.fixed else size_multiple,
        tile_size=tile_size,
        fixed_size=fixed_size,
        bytes_per_pixel=bytes_per_pixel,
    )
    if device != "cpu":
        is_batched = descriptor.is_lightweight and is_exact and device != "webgpu"
        return replace(plan, batch_size=4 if is_batched else 1, max_concurrency=2)
    concurrency = 1
    if descriptor.is_lightweight and tile_size:
        tile_bytes = (tile_size + 2 * overlap) ** 2 * bytes_per_pixel
        concurrency = min(max(int(budget / tile_bytes), 1), thread_count)
    return replace(
        plan,
        max_pixel_count=int(_TILE_FRACTION * available_memory / bytes_per_pixel),
        max_concurrency=None if concurrency == thread_count else concurrency,
        engine_thread_count=thread_count - concurrency + 1,
    )
