"""Describes a video file from its headers, its packet timestamps and its first frame."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
from av.container import InputContainer
from av.sidedata.sidedata import Type as SideDataType
from av.stream import Disposition

from dbdn_cli.images.read import UnreadableImageError
from dbdn_cli.utils.errors import DbdnError
from dbdn_cli.video.color import ColorFormat, get_bit_depth
from dbdn_cli.video.formats import VideoFormat

# The EXIF orientation for the signs of a display matrix's upper left 2×2 elements.
_ORIENTATIONS = {
    (1, 0, 0, 1): 1,
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
_DROPPED_SIDE_DATA = {
    SideDataType.DOVI_RPU_BUFFER: "Dolby Vision metadata",
    SideDataType.DYNAMIC_HDR_PLUS: "HDR10+ metadata",
    SideDataType.DYNAMIC_HDR_VIVID: "HDR Vivid metadata",
    SideDataType.A53_CC: "closed caption data",
    SideDataType.SPHERICAL: "360° projection tag",
    SideDataType.STEREO3D: "stereo 3D tag",
    SideDataType.ICC_PROFILE: "ICC profile",
}
# Seconds by which the packets of a complete file may end before its stated duration.
_DURATION_TOLERANCE = 0.15


@dataclass(frozen=True)
class VideoInfo:
    path: Path
    format: VideoFormat
    stream_index: int
    frame_count: int
    coded_size: tuple[int, int]  # width and height, before the orientation
    orientation: int  # as in EXIF
    pixel_aspect_ratio: Fraction  # after the orientation
    color: ColorFormat
    side_data: dict[SideDataType, bytes]  # of the first frame
    # What is lost when the frames are encoded again.
    warnings: tuple[str, ...]

    @property
    def size(self) -> tuple[int, int]:
        width, height = self.coded_size
        return (height, width) if self.orientation >= 5 else (width, height)


@contextmanager
def translate_errors(path: Path, video_format: VideoFormat) -> Iterator[None]:
    try:
        yield
    except MemoryError, UnreadableImageError:
        raise
    except DbdnError as error:
        raise UnreadableImageError(path, str(error)) from error
    except av.FFmpegError as error:
        cause = f"corrupt, truncated or unsupported {video_format} file."
        raise UnreadableImageError(path, cause) from error


def open_container(path: Path, video_format: VideoFormat) -> InputContainer:
    # Generated timestamps are wrong for B-frames in AVI, where the decoder's are right.
    options = {"protocol_whitelist": "file", "fflags": "-genpts"}
    if video_format.demuxer == "mpeg":  # it has no list of streams, and subtitles start late
        options |= {"probesize": "200M", "analyzeduration": "300M"}
    with translate_errors(path, video_format):
        return av.open(path, "r", video_format.demuxer, container_options=options)


def _find_video_stream(container: InputContainer) -> av.VideoStream:
    streams = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
    if not streams:
        raise DbdnError("it has no video stream.")
    stream = max(streams, key=lambda stream: bool(stream.disposition & Disposition.default))
    if not stream.cctx:
        raise DbdnError("its video codec is not supported.")
    return stream


def _count_frames(container: InputContainer, video: av.VideoStream) -> int:
    """Read the whole file without decoding, so that a truncated one fails before any upscaling."""
    frame_count, end_time, is_last_packet_partial = 0, 0.0, False
    for packet in container.demux():
        if packet.size:
            frame_count += packet.stream_index == video.index and not packet.is_discard
            is_last_packet_partial = packet.is_corrupt
        if packet.pts is not None:
            end = (packet.pts + (packet.duration or 0)) * float(packet.time_base)
            end_time = max(end_time, end)
    demuxer, duration = container.format.name, (container.duration or 0) / av.time_base
    if demuxer.startswith("mov"):
        ends = (entry.pos + entry.size for s in container.streams for entry in s.index_entries[-1:])
        is_truncated = max(ends, default=0) > (container.size or 0)
    elif demuxer.startswith(("matroska", "flv")):
        frame_interval = end_time / max(frame_count, 1)  # the last may have no duration
        is_truncated = end_time + frame_interval + _DURATION_TOLERANCE < duration
    else:  # MPEG streams can end anywhere, and state no duration
        is_truncated = is_last_packet_partial and not demuxer.startswith("mpeg")
    if is_truncated:
        raise DbdnError("the video is truncated. Copy or download it again.")
    return frame_count


def _decode_first_frame(container: InputContainer, stream: av.VideoStream) -> av.VideoFrame:
    for packet in container.demux(stream):
        with suppress(av.InvalidDataError):  # a recording may start between key frames
            if frames := packet.decode():
                return frames[0]
    raise DbdnError("none of its frames can be decoded.")


def _parse_orientation(display_matrix: bytes | None) -> int:
    if not display_matrix:
        return 1
    a, b, _, c, d = struct.unpack_from("=5i", display_matrix)
    magnitude = max(map(abs, (a, b, c, d, 1)))
    # Any other angle is rounded to a right angle, or ignored, as most players do.
    signs = [round(value / magnitude) for value in (a, b, c, d)]
    return _ORIENTATIONS.get((signs[0], signs[1], signs[2], signs[3]), 1)


def _iter_warnings(stream: av.VideoStream, frame: av.VideoFrame) -> Iterator[str]:
    for side_data_type, name in _DROPPED_SIDE_DATA.items():
        if side_data_type in frame.side_data:
            yield f"its {name} was dropped."
    has_alpha = any(component.is_alpha for component in frame.format.components)
    if has_alpha or "alpha_mode" in map(str.lower, stream.metadata):  # the tag is WebM's
        yield "its alpha channel was dropped."
    if (bit_depth := get_bit_depth(frame)) > 10:
        yield f"its {bit_depth} bits were scaled to 10."


def probe_video(path: Path, video_format: VideoFormat) -> VideoInfo:
    with translate_errors(path, video_format):
        with open_container(path, video_format) as container:
            frame_count = _count_frames(container, _find_video_stream(container))
        with open_container(path, video_format) as container:
            stream = _find_video_stream(container)
            # The third byte is the profile. 5 has no HDR10 or HLG base layer.
            if stream.cctx.coded_side_data.get("dovi_conf", b"")[2:3] == b"\5":
                raise DbdnError("Dolby Vision profile 5 is not supported. Convert it to HDR10.")
            frame = _decode_first_frame(container, stream)
            side_data = {key: bytes(value) for key, value in frame.side_data.items()}
            orientation = _parse_orientation(side_data.get(SideDataType.DISPLAYMATRIX))
            ratio = stream.sample_aspect_ratio
            aspect_ratio = Fraction(ratio.num, ratio.den) if ratio else Fraction(1)
            return VideoInfo(
                path,
                video_format,
                stream.index,
                frame_count,
                (frame.width, frame.height),
                orientation,
                1 / aspect_ratio if orientation >= 5 else aspect_ratio,
                ColorFormat.from_frame(frame),
                side_data,
                tuple(_iter_warnings(stream, frame)),
            )
