"""Streams a video through the decoder, the network and the encoder.

The calling thread demuxes and muxes in order. Several frames are upscaled at once, and both codecs
have threads of their own.
"""

import errno
import math
import os
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any, BinaryIO

import av
from av.container import InputContainer, OutputContainer
from av.stream import Disposition
from av.video.reformatter import VideoReformatter

from dbdn_cli.images.pixels import Pixels
from dbdn_cli.images.raster import Raster
from dbdn_cli.upscaling.pipeline import RasterUpscaler
from dbdn_cli.utils.errors import DbdnError, Parameter
from dbdn_cli.video import formats
from dbdn_cli.video.decoder import DecodedFrame, Decoder, iter_packets
from dbdn_cli.video.encoder import add_video_stream
from dbdn_cli.video.plan import VideoPlan, round_to_even_size
from dbdn_cli.video.probe import open_container
from dbdn_cli.video.repeats import ReferenceFrame
from dbdn_cli.video.streams import StreamCopier, filter_tags

type _Task = tuple[DecodedFrame, ReferenceFrame]

_MAX_OUTPUT_PIXELS_IN_FLIGHT = 40_000_000


@dataclass
class Transcoder:
    """Writes one video."""

    plan: VideoPlan
    upscaler: RasterUpscaler
    quality: int | None
    strip_metadata: bool
    cancel_event: Event | None
    on_frame: Callable[[int], object]

    def __post_init__(self) -> None:
        self._warnings: list[str] = []
        self._color = self.plan.info.color.resize(*self.plan.output_size)
        self._thread_state = threading.local()

    def _upscale_pixels(self, pixels: Pixels) -> Pixels:
        source, plan = Raster.from_pixels(pixels), self.plan.resize_plan
        return self.upscaler.upscale_raster(source, plan, self.cancel_event).collect()

    def _iter_tasks(self, frames: Iterable[DecodedFrame]) -> Iterator[_Task]:
        plan, reference = self.plan.resize_plan, None
        has_network = bool(self.upscaler.plan_passes(plan))
        for frame in frames:
            pixels = frame.pixels
            if pixels is not None and not (
                has_network and reference and reference.is_repeated_by(pixels)
            ):
                reference = ReferenceFrame(pixels, self._upscale_pixels, plan.transform.region)
            assert reference
            yield frame, reference

    def _upscale_frame(self, task: _Task) -> tuple[av.VideoFrame | None, int, int]:
        (pixels, pts, duration), reference = task
        if pixels is None:
            return None, pts, duration
        reformatter = vars(self._thread_state).setdefault("reformatter", VideoReformatter())
        output = self._color.convert_from_rgb(reference.upscale_repeat(pixels), reformatter)
        return output, pts, duration

    def _upscale_frames(self, frames: Iterable[DecodedFrame]) -> Iterator[av.VideoFrame]:
        thread_count = self.upscaler.workers.thread_count
        max_frame_count = max(2, _MAX_OUTPUT_PIXELS_IN_FLIGHT // math.prod(self.plan.output_size))
        concurrency, previous = min(thread_count + 1, max_frame_count), None
        # These threads convert colors and wait; the upscaler's workers run the network.
        with ThreadPoolExecutor(concurrency) as executor:
            # Identical frames are in the queue too, without pixels.
            run = partial(executor.map, buffersize=2 * concurrency) if thread_count > 1 else map
            for frame, pts, duration in run(self._upscale_frame, self._iter_tasks(frames)):
                previous = frame or previous
                assert previous
                previous.pts, previous.duration = pts, duration
                yield previous

    def _iter_video_packets(
        self, source: InputContainer, copier: StreamCopier
    ) -> Iterator[av.Packet[Any]]:
        """Mux the other streams' packets along the way."""
        for packet in iter_packets(source, self.plan.info):
            if self.cancel_event and self.cancel_event.is_set():
                raise CancelledError
            is_video = packet.stream_index == self.plan.info.stream_index
            copier.mux_packet(packet)
            if is_video:
                yield packet

    def _add_encoder(self, output: OutputContainer, source: av.VideoStream) -> av.VideoStream:
        if self.plan.output_format != formats.WEBM:  # an unchanged size may still be odd
            self.plan = replace(
                self.plan, resize_plan=round_to_even_size(self.plan.resize_plan, self.upscaler)
            )
        self._warnings += self.plan.info.warnings
        thread_count = self.upscaler.workers.thread_count
        return add_video_stream(
            output, source, self.plan, self._color, self.quality, thread_count, self._warnings
        )

    def _write_streams(self, source: InputContainer, output: OutputContainer) -> None:
        info, output_format = self.plan.info, self.plan.output_format
        video, encoder = source.streams[info.stream_index], None
        assert isinstance(video, av.VideoStream)
        copier = StreamCopier(output, info, output_format, self.strip_metadata, self._warnings)
        if self.plan.keeps_frames(self.quality) and copier.can_copy_stream(video):
            copier.add_stream(video)
        else:
            encoder = self._add_encoder(output, video)
            copier.copy_tags(video, encoder)
        for stream in source.streams:
            if stream.index == video.index:
                continue
            if stream.type == "video" and not stream.disposition & Disposition.attached_pic:
                self._warnings.append("only the first of its video streams was used.")
            else:
                copier.add_stream(stream)
        packets = self._iter_video_packets(source, copier)
        if not encoder:
            for done_count, _ in enumerate(filter(lambda packet: packet.size, packets), 1):
                self.on_frame(done_count)
            return
        decoder = Decoder(video, info, self.upscaler.workers.thread_count, self._warnings)
        for done_count, frame in enumerate(self._upscale_frames(decoder.iter_frames(packets)), 1):
            frame.time_base = video.time_base
            output.mux(encoder.encode(frame))
            self.on_frame(done_count)
        output.mux(encoder.encode(None))

    def _transcode(self, file: BinaryIO) -> None:
        info, output_format = self.plan.info, self.plan.output_format
        with open_container(info.path, info.format) as source:
            tags, options = filter_tags(source.metadata, self.strip_metadata), {}
            if output_format in (formats.MP4, formats.MOV):
                # Phones use keys such as com.apple.quicktime.make, which need QuickTime's layout.
                has_custom_keys = any(key.startswith("com.") for key in tags)
                options["movflags"] = "+faststart" + (
                    "+use_metadata_tags" if has_custom_keys else ""
                )
            # By its path, since the MP4 muxer reopens the file to move its index to the start.
            with av.open(
                Path(file.name), "w", output_format.muxer, container_options=options
            ) as output:
                output.metadata.update(tags)
                output.set_chapters(source.chapters())
                self._write_streams(source, output)

    def write(self, file: BinaryIO) -> list[str]:
        info, output_format = self.plan.info, self.plan.output_format
        status = info.path.stat()
        if self.plan.is_copy(self.quality, self.strip_metadata):
            with info.path.open("rb") as input_file:
                shutil.copyfileobj(input_file, file)
            self.on_frame(self.plan.frame_count)
        else:
            try:
                self._transcode(file)
            except av.FFmpegError as error:
                if isinstance(error, MemoryError):
                    raise
                code = error.errno or 0
                if code in errno.errorcode and code != errno.EINVAL:  # such as a full disk
                    raise OSError(code, os.strerror(code)) from error
                remedy = (
                    t"" if output_format == formats.MKV else t" Try {Parameter('format', 'mkv')}."
                )
                raise DbdnError(
                    t"its streams cannot be written as {output_format}." + remedy
                ) from error
        current = info.path.stat()
        if (current.st_size, current.st_mtime_ns) != (status.st_size, status.st_mtime_ns):
            raise DbdnError("the file changed while it was read.")
        return list(dict.fromkeys([*self.plan.resize_plan.warnings, *self._warnings]))
