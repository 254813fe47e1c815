"""Carries audio, subtitles, attachments, chapters and tags over to the output."""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import av
from av.container import OutputContainer
from av.stream import AttachmentStream, Disposition, Stream
from av.subtitles.stream import SubtitleStream

from dbdn_cli.video.formats import MKV, MOV, MP4, WEBM, WRITABLE, VideoFormat
from dbdn_cli.video.probe import VideoInfo, open_container

# Turns a packet of an input stream into packets of its output stream. An empty packet flushes it.
type PacketConverter = Callable[[av.Packet[Any]], Iterable[av.Packet[Any]]]

_AUDIO_BITS_PER_CHANNEL = 96_000
_SUBTITLE_ENCODERS = {MP4: "mov_text", MOV: "mov_text", MKV: "srt", WEBM: "webvtt"}
# The muxer also accepts PCM and Vorbis, which many players reject, or decode as noise.
_MP4_AUDIO_CODECS = ("aac", "mp3", "ac3", "eac3", "dts", "alac", "flac", "opus")
# A MOV's chapter titles and a DVD's menu navigation.
_STRUCTURAL_STREAMS = ("bin_data", "dvd_nav_packet")
# Players need these, so they survive `strip_metadata`.
_PLAYBACK_TAGS = ("language", "filename", "mimetype")
# These describe the input's encoding, including mkvmerge's statistics.
_STALE_PREFIXES = (
    "encoder",
    "major_brand",
    "minor_version",
    "compatible_brands",
    "vendor_id",
    "duration",
    "bps",
    "number_of_",
    "_statistics_",
    "alpha_mode",
    "stereo_mode",
)


def filter_tags(tags: Mapping[str, str], strip_metadata: bool) -> dict[str, str]:
    if strip_metadata:
        return {key: value for key, value in tags.items() if key.lower() in _PLAYBACK_TAGS}
    return {
        key: value for key, value in tags.items() if not key.lower().startswith(_STALE_PREFIXES)
    }


def _is_accepted_by_muxer(stream: Stream, output_format: VideoFormat) -> bool:
    """Ask the muxer, whose list of codecs is incomplete, to write a header for `stream`."""
    with suppress(av.FFmpegError, ValueError):
        with av.open(io.BytesIO(), "w", output_format.muxer) as output:
            output.add_stream_from_template(stream, opaque=True)
            output.start_encoding()
        return True
    return False


def _get_codec_name(stream: Stream) -> str:
    return stream.cctx.codec.canonical_name if stream.cctx else stream.name or "unknown"


class StreamCopier:
    """Adds output streams, and converts their packets. What cannot be copied gets a warning."""

    def __init__(
        self,
        output: OutputContainer,
        info: VideoInfo,
        output_format: VideoFormat,
        strip: bool,
        warnings: list[str],
    ) -> None:
        self._output, self._info, self._format = output, info, output_format
        self._strip, self._warnings = strip, warnings
        self._converters: dict[int, PacketConverter] = {}

    def can_copy_stream(self, source: Stream) -> bool:
        """In another container than the input's, players must support the codec too."""
        codec, input_format = _get_codec_name(source), self._info.format
        if self._format != input_format:
            is_common_video = codec in ("h264", "hevc") and input_format in WRITABLE
            if source.type == "video" and not is_common_video:
                return False
            if source.type == "audio" and self._format == MP4 and codec not in _MP4_AUDIO_CODECS:
                return False
        return _is_accepted_by_muxer(source, self._format)

    def copy_tags(self, source: Stream, stream: Stream) -> None:
        tags = filter_tags(source.metadata, self._strip)
        stream.metadata.clear()
        stream.metadata.update(tags)
        stream.disposition = source.disposition

    def _copy_stream(self, source: Stream) -> Stream:
        stream = self._output.add_stream_from_template(source, opaque=True)
        last_dts = None

        def copy_packet(packet: av.Packet[Any]) -> Iterator[av.Packet[Any]]:
            nonlocal last_dts
            if not packet.size:
                return
            # Muxers reject the overlap at a join of two recordings.
            if packet.dts is not None and last_dts is not None and packet.dts < last_dts:
                return
            last_dts, packet.stream = packet.dts, stream
            yield packet

        self._converters[source.index] = copy_packet
        return stream

    def _transcode_audio(self, source: av.AudioStream) -> Stream:
        codec, name = ("libopus", "Opus") if self._format == WEBM else ("aac", "AAC")
        channel_count = min(source.cctx.layout.nb_channels, 8)
        stream = self._output.add_stream(codec, 48_000)
        assert isinstance(stream, av.AudioStream)
        stream.cctx.layout = f"{channel_count}c"  # the default layout for that count
        stream.cctx.bit_rate = _AUDIO_BITS_PER_CHANNEL * channel_count

        def transcode_packet(packet: av.Packet[Any]) -> Iterator[av.Packet[Any]]:
            with suppress(av.InvalidDataError):  # a recording may start or end within a packet
                for frame in packet.decode():
                    yield from stream.encode(frame)
            if not packet.size:
                yield from stream.encode(None)

        self._converters[source.index] = transcode_packet
        self._warn_of_conversion(source, name)
        return stream

    def _transcode_subtitles(self, source: SubtitleStream) -> Stream:
        codec = _SUBTITLE_ENCODERS[self._format]
        stream = self._output.add_stream(codec)
        assert isinstance(stream, SubtitleStream)
        source.cctx.open()
        stream.cctx.subtitle_header = source.cctx.subtitle_header
        stream.time_base = stream.cctx.time_base = source.time_base

        def transcode_packet(packet: av.Packet[Any]) -> Iterator[av.Packet[Any]]:
            if packet.size and (subtitles := source.cctx.decode2(packet)):
                result = stream.cctx.encode_subtitle(subtitles)
                result.stream, result.time_base = stream, packet.time_base
                result.pts, result.dts, result.duration = packet.pts, packet.pts, packet.duration
                yield result

        self._converters[source.index] = transcode_packet
        self._warn_of_conversion(source, codec)
        return stream

    def _warn_of_conversion(self, source: Stream, codec: str) -> None:
        self._warnings.append(
            f"{self._format} does not support its {_get_codec_name(source)} {source.type} stream, "
            f"so that was converted to {codec}."
        )

    def _add_cover(self, source: Stream) -> None:
        extension = {"mjpeg": "jpeg", "png": "png"}.get(_get_codec_name(source))
        if self._strip:  # it may have EXIF
            return
        if extension and self._format == MP4:
            self.copy_tags(source, self._copy_stream(source))
        elif extension and self._format == MKV:  # its muxer would write a video track
            name = source.metadata.get("filename", f"cover.{extension}")
            with open_container(self._info.path, self._info.format) as container:
                data = bytes(next(container.demux(container.streams[source.index])))
            self._output.add_attachment(name, f"image/{extension}", data)
        else:
            self._warnings.append("its cover art was dropped.")

    def add_stream(self, source: Stream) -> None:
        codec = _get_codec_name(source)
        if source.disposition & Disposition.attached_pic:
            self._add_cover(source)
        elif isinstance(source, AttachmentStream):
            if self._format == MKV:
                self._output.add_stream_from_template(source)
            else:
                self._warnings.append(
                    f"{self._format} does not support attachments, so they were dropped."
                )
        elif source.type not in ("video", "audio", "subtitle"):
            # The muxer rebuilds a timecode track from its tag.
            if not (self._strip or codec in _STRUCTURAL_STREAMS or "timecode" in source.metadata):
                self._warnings.append("its data tracks, such as sensor readings, were dropped.")
        elif self.can_copy_stream(source):
            self.copy_tags(source, self._copy_stream(source))
        elif isinstance(source, av.AudioStream) and source.cctx:
            self.copy_tags(source, self._transcode_audio(source))
        elif isinstance(source, SubtitleStream) and source.cctx and source.cctx.codec.text_sub:
            self.copy_tags(source, self._transcode_subtitles(source))
        else:
            self._warnings.append(
                f"{self._format} does not support its {codec} {source.type} stream, "
                "so that was dropped."
            )

    def mux_packet(self, packet: av.Packet[Any]) -> None:
        if convert := self._converters.get(packet.stream_index):
            self._output.mux(list(convert(packet)))
