"""Chooses and configures the video encoder."""

import struct

import av
import numpy as np
from av.codec.context import Flags
from av.container import OutputContainer
from av.sidedata.sidedata import Type as SideDataType
from av.video.reformatter import ChromaLocation

from dbdn_cli.video.color import ColorFormat
from dbdn_cli.video.decoder import get_rate
from dbdn_cli.video.plan import VideoPlan

_DEFAULT_QUALITY = 80
# Each encoder's constant rate factor at these qualities.
_QUALITIES = (1, _DEFAULT_QUALITY, 100)
_RATE_FACTORS = {"libx264": (45, 18, 6), "libx265": (47, 20, 8), "libvpx-vp9": (63, 24, 6)}


def _format_hdr_parameters(side_data: dict[SideDataType, bytes]) -> str:
    """The static HDR10 metadata, as x265's parameters."""
    text = ""
    if data := side_data.get(SideDataType.MASTERING_DISPLAY_METADATA):
        integers = struct.unpack_from("=20i", data)  # rationals: R, G, B, white, luminance range
        values = [a / (b or 1) for a, b in zip(integers[::2], integers[1::2], strict=True)]
        red, green, blue, white = (
            f"({round(values[i] * 50_000)},{round(values[i + 1] * 50_000)})" for i in (0, 2, 4, 6)
        )
        luminance = f"({round(values[9] * 10_000)},{round(values[8] * 10_000)})"
        text += f":master-display=G{green}B{blue}R{red}WP{white}L{luminance}"
    if data := side_data.get(SideDataType.CONTENT_LIGHT_LEVEL):
        text += ":max-cll={},{}".format(*struct.unpack_from("=2I", data))
    return text


def add_video_stream(
    output: OutputContainer,
    source: av.VideoStream,
    plan: VideoPlan,
    color: ColorFormat,
    quality: int | None,
    thread_count: int,
    warnings: list[str],
) -> av.VideoStream:
    """Add H.264, HEVC for 10 bits, or VP9 for WebM, with the time base of `source`."""
    hdr_parameters = _format_hdr_parameters(plan.info.side_data)
    if output.format.name == "webm":
        codec, options = "libvpx-vp9", {"deadline": "good", "cpu-used": "5", "row-mt": "1"}
    elif color.is_10_bit:
        parameters = f"log-level=none:pools={thread_count}{hdr_parameters}"
        codec, options = "libx265", {"preset": "veryfast", "x265-params": parameters}
    else:
        codec, options = "libx264", {"preset": "fast"}
    if hdr_parameters and codec != "libx265":
        warnings.append("its HDR mastering metadata was dropped.")
    rate_factor = np.interp(quality or _DEFAULT_QUALITY, _QUALITIES, _RATE_FACTORS[codec])
    stream = output.add_stream(codec, get_rate(source), options | {"crf": f"{rate_factor:.0f}"})
    assert isinstance(stream, av.VideoStream)
    context = stream.cctx
    context.width, context.height = plan.output_size
    context.pix_fmt, context.bit_rate = color.pixel_format, 0
    context.colorspace, context.color_range = color.matrix, color.range
    context.color_primaries, context.color_trc = color.primaries, color.transfer
    context.chroma_sample_location = ChromaLocation.LEFT
    context.sample_aspect_ratio = plan.pixel_aspect_ratio
    stream.time_base = context.time_base = source.time_base
    context.flags |= Flags.frame_duration
    context.thread_type, context.thread_count = "AUTO", min(thread_count, 16)
    if codec == "libx265" and output.format.name != "matroska":
        context.codec_tag = "hvc1"  # Apple's players reject hev1
    return stream
