"""Upscales all frames of an image file, with their metadata."""

import math
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Event
from typing import BinaryIO

from dbdn_cli.images import formats
from dbdn_cli.images.formats import ImageFormat
from dbdn_cli.images.image_file import Frame, ImageFile
from dbdn_cli.images.metadata import Metadata
from dbdn_cli.images.pixels import Pixels
from dbdn_cli.images.read import open_image
from dbdn_cli.images.write import check_format_limits, write_image
from dbdn_cli.upscaling.fork_guard import claim_libvips
from dbdn_cli.upscaling.pipeline import RasterUpscaler
from dbdn_cli.upscaling.sizing import DEFAULT_MAX_MEGAPIXELS, OutputSize, ResizePlan
from dbdn_cli.utils.errors import DbdnError, Parameter
from dbdn_cli.utils.workers import WorkerPool

_DPI_TOLERANCE = 0.02  # PNG and BMP store whole pixels per meter


@dataclass(frozen=True)
class ConversionOptions:
    quality: int | None = None
    strip_metadata: bool = False
    max_megapixels: float = DEFAULT_MAX_MEGAPIXELS


@dataclass(frozen=True)
class Conversion:
    """A planned conversion. Pixels are decoded and upscaled by `write`, which can run once."""

    input_path: Path
    image: ImageFile  # the output
    output_format: ImageFormat
    plans: list[ResizePlan]  # one for each frame
    is_copy: bool  # whether the output is the input, byte for byte
    options: ConversionOptions
    workers: WorkerPool

    @property
    def pixel_count(self) -> int:
        return self.image.pixel_count

    @property
    def warnings(self) -> list[str]:
        """Those about the size. `write` adds those about the format and the metadata."""
        return list(dict.fromkeys(warning for plan in self.plans for warning in plan.warnings))

    def write(self, file: BinaryIO, on_pixels: Callable[[int], object] | None = None) -> list[str]:
        """Return all warnings. `on_pixels` gets the pixel count of each finished strip."""

        def count_pixels(strips: Iterable[Pixels]) -> Iterator[Pixels]:
            for strip in strips:
                if on_pixels:
                    on_pixels(strip.shape[0] * strip.shape[1])
                yield strip

        image, options = self.image.wrap_strips(count_pixels), self.options
        if not self.is_copy:
            return self.warnings + write_image(
                file,
                image,
                self.output_format,
                options.quality,
                options.strip_metadata,
                self.workers,
            )
        with self.input_path.open("rb") as input_file:
            shutil.copyfileobj(input_file, file)
        for frame in image.frames:  # decoding raises if the file is corrupt, or has changed
            deque(frame.raster.strips, maxlen=0)
        return self.warnings


def _check_pixel_count(plans: list[ResizePlan], max_megapixels: float) -> None:
    """The input counts too, since a crop of it can be much smaller."""
    for subject, sizes in (
        ("the output would have", [plan.output_size for plan in plans]),
        ("it has", [plan.input_size for plan in plans]),
    ):
        if (megapixels := sum(map(math.prod, sizes)) / 1e6) > max_megapixels:
            count = f"{megapixels:,.0f}" if megapixels >= 100 else f"{megapixels:.3g}"
            limit = Parameter("max_megapixels", max_megapixels)
            raise DbdnError(t"{subject} {count} MP, more than {limit}.")


def _is_frame_unchanged(metadata: Metadata, plan: ResizePlan) -> bool:
    if plan.dpi and any(abs(dpi - plan.dpi) > _DPI_TOLERANCE for dpi in metadata.dpi or [0]):
        return False
    return plan.is_unchanged


def plan_conversion(
    input_path: Path,
    upscaler: RasterUpscaler,
    output_format: ImageFormat | None,
    options: ConversionOptions,
    cancel_event: Event | None = None,
    output_size: OutputSize | None = None,
) -> Conversion:
    """Read only the headers, and check the limits. `output_format` None keeps the input's."""
    claim_libvips()
    source = open_image(input_path)
    output_format = output_format or formats.get_default_output_format(source.format)
    plans = [
        upscaler.plan_resize(frame.raster.width, frame.raster.height, output_size)
        for frame in source.frames
    ]
    _check_pixel_count(plans, options.max_megapixels)
    pairs = list(zip(source.frames, plans, strict=True))
    frames = [
        Frame(
            upscaler.upscale_raster(frame.raster, plan, cancel_event),
            frame.metadata.transform(plan.transform),
        )
        for frame, plan in pairs
    ]
    image = replace(source, frames=frames)
    is_copy = (
        output_format == source.format
        and not (options.quality and output_format in formats.LOSSY)
        and not options.strip_metadata
        and all(_is_frame_unchanged(frame.metadata, plan) for frame, plan in pairs)
    )
    if not is_copy:
        check_format_limits(image, output_format, options.quality)
    return Conversion(input_path, image, output_format, plans, is_copy, options, upscaler.workers)
