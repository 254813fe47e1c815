"""Times the video encoder on a sample of the input."""

import io
import time
from dataclasses import replace
from itertools import islice

import av
import cv2
from av.video.reformatter import VideoReformatter

from dbdn_cli.images.pixels import Pixels
from dbdn_cli.video.decoder import Decoder, iter_packets
from dbdn_cli.video.encoder import add_video_stream
from dbdn_cli.video.plan import VideoPlan
from dbdn_cli.video.probe import open_container, translate_errors

_SAMPLE_FRAME_COUNT, _MAX_SAMPLE_SIZE = 24, (640, 360)


def _resize_center(pixels: Pixels, scale_factor: float, size: tuple[int, int]) -> Pixels:
    """Return the central `size` pixels of the upscaled frame."""
    width, height = (max(round(length / scale_factor), 1) for length in size)
    top, left = max(pixels.shape[0] - height, 0) // 2, max(pixels.shape[1] - width, 0) // 2
    crop = pixels[top : top + height, left : left + width]
    return cv2.resize(crop, size, interpolation=cv2.INTER_CUBIC)


def measure_seconds_per_pixel(plan: VideoPlan, quality: int | None, thread_count: int) -> float:
    """Return the time to convert the color of one output pixel, and to encode it."""
    info, reformatter = plan.info, VideoReformatter()
    width, height = (
        min(length + length % 2, limit)
        for length, limit in zip(plan.output_size, _MAX_SAMPLE_SIZE, strict=True)
    )
    sample_plan = replace(plan, resize_plan=replace(plan.resize_plan, output_size=(width, height)))
    with (
        translate_errors(info.path, info.format),
        open_container(info.path, info.format) as source,
        av.open(io.BytesIO(), "w", plan.output_format.muxer) as output,
    ):
        video = source.streams[info.stream_index]
        assert isinstance(video, av.VideoStream)
        packets = (p for p in iter_packets(source, info) if p.stream_index == video.index)
        frames = Decoder(video, info, thread_count, []).iter_frames(packets)
        samples = []
        for pixels, pts, _ in islice(frames, _SAMPLE_FRAME_COUNT):
            if pixels is not None:
                sample = _resize_center(pixels, plan.resize_plan.scale_factor, (width, height))
            samples.append((sample, pts))
        encoder = add_video_stream(
            output, video, sample_plan, info.color, quality, thread_count, []
        )
        output.start_encoding()
        start = time.perf_counter()
        for sample, pts in samples:
            frame = info.color.convert_from_rgb(sample, reformatter)
            frame.pts, frame.time_base = pts, video.time_base
            encoder.encode(frame)
        encoder.encode(None)
        return (time.perf_counter() - start) / (len(samples) * width * height)
