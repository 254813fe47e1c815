"""Decodes a video's packets to progressive RGB frames, with the orientation applied."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.filter import Graph
from av.format import Flags
from av.video.reformatter import VideoReformatter

from dbdn_cli.images.orientation import orient_pixels
from dbdn_cli.images.pixels import Pixels
from dbdn_cli.video.probe import VideoInfo, translate_errors

# In an MPEG stream, a longer jump forward or back, in seconds, is a new clock.
_MAX_TIMESTAMP_GAP, _MAX_TIMESTAMP_OVERLAP = 10, 0.2


class DecodedFrame(NamedTuple):
    pixels: Pixels | None  # None if they are identical to the previous frame's
    # In the time base of the input stream.
    pts: int
    duration: int


def _make_timestamps_continuous(
    packets: Iterable[av.Packet[Any]], start_time: float
) -> Iterator[av.Packet[Any]]:
    """An MPEG stream's clock starts anywhere, and restarts where recordings were concatenated."""
    latest_offset = -start_time
    offsets: dict[int, float] = {}
    expected_times: dict[int, float] = {}
    for packet in packets:
        index, time_base = packet.stream_index, float(packet.time_base)
        if packet.dts is not None and packet.stream and packet.stream.type in ("video", "audio"):
            time, offset = packet.dts * time_base, offsets.get(index, latest_offset)
            gapless_offset = expected_times.get(index, time + offset) - time
            if not -_MAX_TIMESTAMP_OVERLAP < offset - gapless_offset < _MAX_TIMESTAMP_GAP:
                # Streams pass a join one after another, and stay in sync by sharing its offset.
                if offset == latest_offset:
                    latest_offset = gapless_offset
                offset = latest_offset
            offsets[index] = offset
            expected_times[index] = time + offset + (packet.duration or 0) * time_base
        tick_count = round(offsets.get(index, latest_offset) / time_base)
        if packet.dts is not None:
            packet.dts += tick_count
        if packet.pts is not None:
            packet.pts += tick_count
        yield packet


def iter_packets(container: InputContainer, info: VideoInfo) -> Iterator[av.Packet[Any]]:
    """Yield the packets of all streams, and then an empty one for each, which flushes it."""
    with translate_errors(info.path, info.format):
        if container.format.flags & Flags.ts_discont.value:
            start_time = (container.start_time or 0) / av.time_base
            yield from _make_timestamps_continuous(container.demux(), start_time)
        else:
            yield from container.demux()


def _get_layout(frame: av.VideoFrame) -> tuple[int, int, str]:
    return frame.width, frame.height, frame.format.name


class _Deinterlacer:
    """Interpolates the second field of frames that are flagged as interlaced."""

    def __init__(self, template: av.VideoFrame) -> None:
        self.layout, self._graph = _get_layout(template), Graph()
        self._graph.threads = 1
        self._graph.link_nodes(
            self._graph.add_buffer(template, time_base=template.time_base),
            self._graph.add("bwdif", mode="send_frame", deint="interlaced"),
            self._graph.add("settb", str(template.time_base)),  # bwdif halves the time base
            self._graph.add("buffersink"),
        ).configure()

    def filter_frame(self, frame: av.VideoFrame | None) -> Iterator[av.VideoFrame]:
        """The output lags by one frame. None flushes it."""
        self._graph.vpush(frame)
        with suppress(av.BlockingIOError, av.EOFError):
            while True:
                yield self._graph.vpull()


class Decoder:
    def __init__(
        self, stream: av.VideoStream, info: VideoInfo, thread_count: int, warnings: list[str]
    ) -> None:
        self._info, self._warnings = info, warnings
        stream.cctx.thread_type, stream.cctx.thread_count = "AUTO", min(thread_count, 4)
        self._default_duration = round(1 / float(stream.time_base) / float(get_rate(stream)))

    def _decode_packets(self, packets: Iterable[av.Packet[Any]]) -> Iterator[av.VideoFrame]:
        """Yield frames with increasing timestamps. Like a player, it goes on after an error."""
        last_pts, next_pts, is_corrupt = None, 0, False
        for packet in packets:
            try:
                frames: list[av.VideoFrame] = packet.decode()
            except av.FFmpegError as error:
                if isinstance(error, MemoryError):
                    raise
                frames, is_corrupt = [], True
            for frame in frames:
                is_corrupt |= frame.is_corrupt or bool(frame.decode_error_flags)
                pts = frame.best_effort_timestamp
                pts = next_pts if pts is None else pts
                frame.pts = last_pts = pts if last_pts is None else max(pts, last_pts + 1)
                frame.duration = frame.duration or self._default_duration
                next_pts = last_pts + frame.duration
                yield frame
        if is_corrupt:
            self._warnings.append("some of its frames are corrupt, and were concealed or dropped.")

    def _deinterlace_frames(self, frames: Iterable[av.VideoFrame]) -> Iterator[av.VideoFrame]:
        deinterlacer = None
        for frame in frames:
            if deinterlacer and deinterlacer.layout != _get_layout(frame):
                yield from deinterlacer.filter_frame(None)
                deinterlacer = None
            if frame.interlaced_frame and not deinterlacer:
                deinterlacer = _Deinterlacer(frame)
                self._warnings.append("it was deinterlaced, at the same frame rate.")
            yield from deinterlacer.filter_frame(frame) if deinterlacer else [frame]
        if deinterlacer:
            yield from deinterlacer.filter_frame(None)

    def iter_frames(self, packets: Iterable[av.Packet[Any]]) -> Iterator[DecodedFrame]:
        info, reformatter, previous = self._info, VideoReformatter(), None
        has_size_changed = False
        for frame in self._deinterlace_frames(self._decode_packets(packets)):
            has_size_changed |= (frame.width, frame.height) != info.coded_size
            pixels = info.color.convert_to_rgb(frame, info.coded_size, reformatter)
            is_repeated = previous is not None and np.array_equal(pixels, previous)
            oriented = None if is_repeated else orient_pixels(pixels, info.orientation)
            previous = pixels
            yield DecodedFrame(oriented, frame.pts or 0, frame.duration)
        if has_size_changed:
            self._warnings.append("its frames differ in size, and were resized to the first one's.")


def get_rate(stream: av.VideoStream) -> av.AVRational:
    """The nominal frames per second."""
    return stream.guessed_rate or stream.average_rate or av.AVRational(25)
