"""What a job computes, whether its input is an image, a video or an archive."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from threading import Event
from typing import BinaryIO, Literal

from dbdn_cli.images.formats import ImageFormat
from dbdn_cli.upscaling.file_conversion import Conversion, ConversionOptions
from dbdn_cli.upscaling.pipeline import RasterUpscaler
from dbdn_cli.upscaling.sizing import ResizePlan
from dbdn_cli.utils.errors import DbdnError
from dbdn_cli.utils.memory import Budget
from dbdn_cli.utils.progress import ProgressCallback
from dbdn_cli.video.plan import VideoPlan

# Small images run concurrently up to this total. A larger image runs alone.
_MAX_OUTPUT_PIXELS_IN_FLIGHT = 100_000_000
# Roughly the time to resize and encode an output pixel, relative to a network's input pixel.
_OUTPUT_PIXEL_COST = 0.02


class UnusableContainerError(DbdnError):
    """A video or an archive is rejected as a whole, before any work."""


class NoPagesError(UnusableContainerError):
    """An archive contains no images."""


@dataclass(frozen=True)
class JobContext:
    """What all jobs of one command share."""

    upscaler: RasterUpscaler
    options: ConversionOptions
    budget: Budget = field(default_factory=lambda: Budget(_MAX_OUTPUT_PIXELS_IN_FLIGHT))
    cancel_event: Event = field(default_factory=Event)

    @property
    def io_thread_count(self) -> int:
        """These threads decode, write and wait; the upscaler's workers compute."""
        thread_count = self.upscaler.workers.thread_count
        return 2 * thread_count if thread_count > 1 else 1


@dataclass
class Workload:
    """Equal frames are counted, so that its size does not grow with their number."""

    resize_plans: Counter[ResizePlan] = field(default_factory=Counter)
    # For each image format, and whether the source is lossless.
    encoded_pixel_counts: Counter[tuple[ImageFormat, bool]] = field(default_factory=Counter)
    encoded_video: VideoPlan | None = None

    def add_conversion(self, conversion: Conversion) -> None:
        self.resize_plans.update(conversion.plans)
        if not conversion.is_copy:
            lossless = conversion.image.lossless and not conversion.options.quality
            self.encoded_pixel_counts[conversion.output_format, lossless] += conversion.pixel_count

    def compute_relative_cost(self, upscaler: RasterUpscaler) -> float:
        cost = 0.0
        for plan, count in self.resize_plans.items():
            network_cost = sum(math.prod(size) for _, size in upscaler.plan_passes(plan))
            cost += count * (network_cost + _OUTPUT_PIXEL_COST * math.prod(plan.output_size))
        return cost


@dataclass(frozen=True)
class JobPlan:
    workload: Workload
    # Runs once, and returns the warnings. The callback gets the fraction that is done.
    write: Callable[[BinaryIO, ProgressCallback], list[str]]
    unit: Literal["frame", "page"] = "frame"
    is_copy: bool = False
