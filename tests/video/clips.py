"""Writes and reads the small videos of the tests."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from helpers import make_photo

MILLISECOND = Fraction(1, 1000)
SUBTITLES = [(0, 80, "Hello"), (120, 60, "Grüße")]  # start and duration in milliseconds


def make_frames(count=6, width=64, height=48):
    return [make_photo(height, width, left=170 + 3 * index) for index in range(count)]


def make_yuv_frame(values, pixel_format="yuv420p", size=(64, 48)):
    frame = av.VideoFrame(*size, pixel_format)
    for plane, value in zip(frame.planes, values, strict=True):
        np.frombuffer(plane, "u2" if "10" in pixel_format else "u1")[:] = value
    return frame


def _mux_audio(output, stream, sample_count):
    samples = np.sin(np.arange(sample_count, dtype="f4") * 2 * np.pi * 440 / 48_000) / 2
    frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.sample_rate, frame.pts, frame.time_base = 48_000, 0, Fraction(1, 48_000)
    output.mux(stream.encode(frame) + stream.encode(None))


def _mux_subtitles(output, stream, codec):
    for start, duration, text in SUBTITLES:
        data = text.encode()
        packet = av.Packet(len(data).to_bytes(2) + data if codec == "mov_text" else data)
        packet.stream, packet.time_base = stream, MILLISECOND
        packet.pts, packet.dts, packet.duration = start, start, duration
        output.mux(packet)


def save_clip(
    name,
    frames=None,
    times=None,
    *,
    codec="libx264",
    audio=None,
    subtitles=None,
    options=None,
    muxer_options=None,
    configure=lambda output, stream: None,
    **properties,
):
    """`times` are milliseconds, and `properties` are those of the codec context."""
    frames = [
        frame if isinstance(frame, av.VideoFrame) else av.VideoFrame.from_ndarray(frame)
        for frame in (make_frames() if frames is None else frames)
    ]
    times = times or range(0, 40 * len(frames), 40)
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(name), "w", container_options=muxer_options) as output:
        stream = output.add_stream(codec, 25, options or {"qp": "0"} if "264" in codec else options)
        defaults = {"width": frames[0].width, "height": frames[0].height, "pix_fmt": "yuv420p"}
        for key, value in (defaults | {"time_base": MILLISECOND} | properties).items():
            setattr(stream.cctx, key, value)
        audio_stream = audio and output.add_stream(audio, 48_000, layout="mono")
        subtitle_stream = subtitles and output.add_mux_stream(subtitles)
        configure(output, stream)
        for frame, time in zip(frames, times, strict=True):
            frame.pts, frame.time_base = time, MILLISECOND
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
        if audio:
            _mux_audio(output, audio_stream, 48 * (times[-1] + 40))
        if subtitles:
            _mux_subtitles(output, subtitle_stream, subtitles)
    return Path(name)


def load_frames(name):
    with av.open(str(name)) as container:
        return list(container.decode(video=0))


def load_pixels(name):
    flags = av.video.reformatter.Interpolation
    interpolation = flags.BICUBIC | flags.ACCURATE_RND | flags.FULL_CHR_H_INT
    return [f.to_ndarray(format="rgb24", interpolation=interpolation) for f in load_frames(name)]


def load_packets(name, **selector):
    """The time in seconds and the data of each packet."""
    with av.open(str(name)) as container:
        packets = (packet for packet in container.demux(**selector) if packet.size)
        return [
            (round(packet.pts * float(packet.time_base), 3), bytes(packet)) for packet in packets
        ]


def get_yuv_values(frame):
    dtype = "u2" if "10" in frame.format.name else "u1"
    return [int(np.frombuffer(plane, dtype)[4]) for plane in frame.planes]
