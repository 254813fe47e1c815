"""The size and the pixel aspect ratio of a video's output. This module does not import PyAV."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import TYPE_CHECKING

from dbdn_cli.upscaling.pipeline import RasterUpscaler
from dbdn_cli.upscaling.sizing import ResizePlan
from dbdn_cli.video.formats import VideoFormat

if TYPE_CHECKING:
    from dbdn_cli.video.probe import VideoInfo


@dataclass(frozen=True)
class VideoPlan:
    info: VideoInfo
    output_format: VideoFormat
    resize_plan: ResizePlan  # of one frame, after its orientation
    pixel_aspect_ratio: Fraction  # of the output

    @property
    def output_size(self) -> tuple[int, int]:
        return self.resize_plan.output_size

    @property
    def frame_count(self) -> int:
        return self.info.frame_count

    @property
    def pixel_count(self) -> int:
        return self.frame_count * math.prod(self.output_size)

    def keeps_frames(self, quality: int | None) -> bool:
        """Whether only an unsupported codec would need the frames to be encoded again."""
        return self.resize_plan.is_unchanged and not quality

    def is_copy(self, quality: int | None, strip_metadata: bool) -> bool:
        """Whether the output is the input, byte for byte."""
        keeps_container = self.output_format == self.info.format
        return self.keeps_frames(quality) and keeps_container and not strip_metadata


def _plan_square_pixels(
    upscaler: RasterUpscaler, size: tuple[int, int], pixel_aspect_ratio: Fraction
) -> ResizePlan:
    """Apply a width or height to the displayed size of an anamorphic video."""
    (width, height), requested = size, upscaler.output_size
    display_width = max(1, round(width * pixel_aspect_ratio))
    plan = upscaler.plan_resize(display_width, height)
    if plan.is_unchanged:
        return replace(plan, input_size=size, output_size=size)
    box, (output_width, output_height) = plan.box, plan.output_size
    if requested.fit != "cover":  # undo the rounding of `display_width`
        aspect_ratio = width * pixel_aspect_ratio / height
        if output_height == requested.height:
            output_width = min(round(output_height * aspect_ratio), requested.width or 2**31)
        else:
            output_height = round(output_width / aspect_ratio)
    return replace(
        plan,
        input_size=size,
        output_size=(output_width, output_height),
        scale_factor=plan.scale_factor * max(1, display_width / width),
        box=box and box.scale(width / display_width, 1),
    )


def plan_frame_size(
    upscaler: RasterUpscaler, size: tuple[int, int], pixel_aspect_ratio: Fraction
) -> tuple[ResizePlan, Fraction]:
    """Also return the pixel aspect ratio: a scale keeps it, a width or height makes it 1."""
    requested = upscaler.output_size
    if pixel_aspect_ratio == 1 or not (requested.width or requested.height):
        return upscaler.plan_resize(*size), pixel_aspect_ratio
    plan = _plan_square_pixels(upscaler, size, pixel_aspect_ratio)
    return plan, pixel_aspect_ratio if plan.is_unchanged else Fraction(1)


def round_to_even_size(plan: ResizePlan, upscaler: RasterUpscaler) -> ResizePlan:
    """H.264 and HEVC need even sizes for 4:2:0. A requested width or height is never exceeded."""
    limits = upscaler.output_size.width, upscaler.output_size.height
    width, height = (
        max(2, length - length % 2 if length == limit else length + length % 2)
        for length, limit in zip(plan.output_size, limits, strict=True)
    )
    if (width, height) == plan.output_size:
        return plan
    warning = f"its codec needs an even width and height, so the output is {width}×{height}."
    is_derived = any(limits) and not any(limit and limit % 2 for limit in limits)
    plan = replace(plan, output_size=(width, height))
    return plan if is_derived else plan.add_warning(warning)
