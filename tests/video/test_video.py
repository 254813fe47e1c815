import struct
import sys
from concurrent.futures import CancelledError
from fractions import Fraction
from pathlib import Path
from threading import Event

import av
import numpy as np
import pytest
from av.sidedata.sidedata import Type as SideDataType
from clips import (
    MILLISECOND,
    SUBTITLES,
    get_yuv_values,
    load_frames,
    load_packets,
    load_pixels,
    make_frames,
    make_yuv_frame,
    save_clip,
)
from helpers import compute_max_difference, compute_mean_difference, list_files, save_image
from hypothesis import given, settings
from hypothesis import strategies as st

from dbdn_cli import Upscaler
from dbdn_cli.video import estimation, formats
from dbdn_cli.video.conversion import plan_video, write_video
from dbdn_cli.video.plan import plan_frame_size, round_to_even_size

NEAREST = ("-m", "nearest", "--quality", 100)
CODECS = {
    "mp4": {"audio": "aac", "subtitles": "mov_text"},
    "mov": {"audio": "pcm_s16le", "subtitles": "mov_text"},
    "mkv": {"audio": "flac", "subtitles": "subrip"},
    "webm": {"codec": "libvpx-vp9", "audio": "libopus", "subtitles": "webvtt"},
}


def test_frames_match_the_upscaled_images(dbdn):
    source = save_clip("a.mp4")
    dbdn("upscale", source, "-m", "fast", "--quality", 100)
    upscaler = Upscaler("fast")
    for actual, pixels in zip(load_pixels("a_x2.mp4"), load_pixels(source), strict=True):
        assert compute_mean_difference(actual, upscaler(pixels)) < 2
    data = Path("a_x2.mp4").read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")


@pytest.mark.parametrize("extension", CODECS)
def test_variable_timestamps_audio_and_subtitles_are_unchanged(dbdn, extension):
    times = [0, 17, 50, 250, 283, 700]
    source = save_clip(f"a.{extension}", times=times, **CODECS[extension])
    assert "Warning" not in dbdn("upscale", source, *NEAREST, "-o", f"b.{extension}").stderr
    output = f"b.{extension}"
    assert [round(frame.time * 1000) for frame in load_frames(output)] == times
    assert load_packets(output, audio=0) == load_packets(source, audio=0)
    assert load_packets(output, subtitles=0) == load_packets(source, subtitles=0)
    with av.open(source) as before, av.open(output) as after:
        assert after.duration == pytest.approx(before.duration, abs=10_000)


@pytest.mark.parametrize(("source", "output"), [("mp4", "webm"), ("mp4", "mkv"), ("mkv", "mov")])
def test_unsupported_streams_are_converted_with_a_warning(dbdn, source, output):
    save_clip(f"a.{source}", **CODECS[source])
    assert "converted" in dbdn("upscale", f"a.{source}", *NEAREST, "-o", f"b.{output}").stderr
    cues = [
        (time, data.lstrip(bytes(range(9))))
        for time, data in load_packets(f"b.{output}", subtitles=0)
    ]
    assert [cue for cue in cues if cue[1]] == [
        (ms / 1000, text.encode()) for ms, _, text in SUBTITLES
    ]
    with av.open(f"b.{output}") as container:
        samples = np.hstack([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    assert abs(np.fft.rfft(samples)).argmax() * 48_000 / len(samples) == pytest.approx(440, abs=5)


@pytest.mark.parametrize("is_flipped", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_display_matrix_is_applied(dbdn, degrees, is_flipped):
    def set_rotation(output, stream):
        stream.set_display_rotation(degrees, hflip=is_flipped)

    source = save_clip("a.mp4", make_frames(1), configure=set_rotation)
    expected = np.rot90(load_pixels(source)[0], degrees // 90)  # counterclockwise, then the flip
    expected = expected[:, ::-1] if is_flipped else expected
    dbdn("upscale", source, *NEAREST, "--height", 2 * len(expected), "-o", "b.mp4")
    assert compute_mean_difference(load_pixels("b.mp4")[0][::2, ::2], expected) < 3
    assert SideDataType.DISPLAYMATRIX not in load_frames("b.mp4")[0].side_data


@pytest.mark.parametrize(
    ("arguments", "size", "pixel_aspect_ratio"),
    [
        (["-s", 2], (144, 96), Fraction(32, 27)),
        (["--height", 108], (192, 108), 1),
        (["--width", 192], (192, 108), 1),
        (["--width", 100, "--height", 100, "--fit", "cover"], (100, 100), 1),
    ],
)
def test_anamorphic_video_keeps_its_shape(dbdn, arguments, size, pixel_aspect_ratio):
    save_clip("a.mkv", make_frames(1, 72, 48), sample_aspect_ratio=Fraction(32, 27))
    dbdn("upscale", "a.mkv", "-m", "fast", *arguments, "-o", "b.mp4")
    with av.open("b.mp4") as container:
        stream = container.streams.video[0]
        assert (stream.cctx.width, stream.cctx.height) == size
        assert stream.sample_aspect_ratio == pixel_aspect_ratio


@given(
    st.tuples(st.integers(40, 400), st.integers(40, 400)),
    st.sampled_from([Fraction(1), Fraction(8, 9), Fraction(64, 45)]),
    st.tuples(st.integers(700, 2000), st.integers(700, 2000)),
)
def test_planned_size_is_even_within_the_limits_and_undistorted(size, aspect_ratio, limits):
    upscaler = Upscaler("lanczos", width=limits[0], height=limits[1])
    plan = round_to_even_size(plan_frame_size(upscaler, size, aspect_ratio)[0], upscaler)
    width, height = plan.output_size
    assert width % 2 == height % 2 == 0
    assert 0 <= min(limits[0] - width, limits[1] - height) <= 1
    expected = float(size[0] * aspect_ratio / size[1])
    assert width / height == pytest.approx(expected, rel=3 / min(width, height))


@pytest.mark.parametrize(("output", "shape"), [("b.mp4", (94, 124, 3)), ("b.webm", (93, 123, 3))])
def test_odd_size(dbdn, output, shape):
    save_clip("a.mkv", make_frames(2, 41, 31), codec="ffv1")
    stderr = dbdn("upscale", "a.mkv", "-m", "bicubic", "-s", 3, "-o", output).stderr
    assert [pixels.shape for pixels in load_pixels(output)] == [shape] * 2
    assert ("124×94" in stderr) == (output == "b.mp4")


@settings(max_examples=10)
@given(
    st.tuples(st.integers(80, 170), st.integers(108, 148), st.integers(108, 148)),
    st.sampled_from([1, 5, 6, 9]),
    st.sampled_from([1, 2]),
)
def test_tagged_color_keeps_its_values_and_tags(dbdn, values, matrix, color_range):
    tags = {"colorspace": matrix, "color_range": color_range, "color_primaries": 5, "color_trc": 1}
    frame = make_yuv_frame(values)
    frame.colorspace, frame.color_range = matrix, color_range
    save_clip("a.mp4", [frame], **tags)
    dbdn("upscale", "a.mp4", *NEAREST, "--overwrite")
    (frame,) = load_frames("a_x2.mp4")
    assert {name: getattr(frame, name) for name in tags} == tags
    assert compute_max_difference(get_yuv_values(frame), values) <= 1


@pytest.mark.parametrize(
    ("input_width", "output_width", "matrix", "expected"),
    # Red is (81, 90, 240) in BT.601, and (63, 102, 240) in BT.709.
    [(64, 128, 6, (81, 90, 240)), (640, 1280, 1, (63, 102, 240)), (1280, 2560, 1, (63, 102, 240))],
)
def test_untagged_color_follows_the_size(dbdn, input_width, output_width, matrix, expected):
    red = (63, 102, 240) if input_width >= 1280 else (81, 90, 240)
    save_clip("a.mp4", [make_yuv_frame(red, size=(input_width, 16))])
    dbdn("upscale", "a.mp4", *NEAREST)
    (frame,) = load_frames("a_x2.mp4")
    assert (frame.width, frame.colorspace) == (output_width, matrix)
    assert compute_max_difference(get_yuv_values(frame), expected) <= 1


def test_chroma_stays_aligned(dbdn):
    frame = make_yuv_frame((128, 128, 128))
    ramp = np.frombuffer(frame.planes[1], "u1").reshape(24, -1)
    ramp[:, :32] = np.clip(128 + 12 * (np.arange(32) - 16), 80, 176)
    save_clip("a.mp4", [frame])
    dbdn("upscale", "a.mp4", "-m", "bicubic", "-s", 4, "--quality", 100)
    actual = np.frombuffer(load_frames("a_x4.mp4")[0].planes[1], "u1")[56:72]
    # Both have their chroma samples on even luma columns, as H.264 does by default.
    input_columns = (2 * np.arange(56, 72) + 0.5) / 4 - 0.5
    assert (actual - (128 + 12 * (input_columns / 2 - 16))).mean() == pytest.approx(0, abs=0.5)


def test_hdr_keeps_its_depth_and_tags(dbdn):
    tags = {"colorspace": 9, "color_range": 1, "color_primaries": 9, "color_trc": 16}
    display = "G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(10000000,1)"
    options = {"x265-params": f"log-level=none:lossless=1:master-display={display}:max-cll=900,300"}
    frames = [make_yuv_frame((luma, 501, 530), "yuv420p10le") for luma in (402, 702)]
    save_clip("a.mp4", frames, codec="libx265", options=options, pix_fmt="yuv420p10le", **tags)
    dbdn("upscale", "a.mp4", *NEAREST)
    for before, after in zip(load_frames("a.mp4"), load_frames("a_x2.mp4"), strict=True):
        assert after.format.name == "yuv420p10le"
        assert {name: getattr(after, name) for name in tags} == tags
        assert compute_max_difference(get_yuv_values(after), get_yuv_values(before)) <= 1
        for key in (SideDataType.MASTERING_DISPLAY_METADATA, SideDataType.CONTENT_LIGHT_LEVEL):
            assert bytes(after.side_data[key]) == bytes(before.side_data[key])
    assert b"hvc1" in Path("a_x2.mp4").read_bytes()
    dbdn("upscale", "a.mp4", "-o", "b.webm", check=False).assert_error("10-bit", "--format mkv")


def test_interlaced_video_loses_its_combing(dbdn):
    frames = [np.full((48, 64, 3), 30, np.uint8) for _ in range(6)]
    for index, pixels in enumerate(frames):  # a bar that moves between the fields
        pixels[::2, 8 * index :][:, :4] = pixels[1::2, 8 * index + 4 :][:, :4] = 220
    options = {"flags": "+ildct+ilme", "qmax": "2"}
    save_clip("a.mpg", frames, codec="mpeg2video", options=options, time_base=Fraction(1, 25))
    assert load_frames("a.mpg")[0].interlaced_frame
    assert "deinterlaced" in dbdn("upscale", "a.mpg", *NEAREST).stderr
    assert [round(frame.time * 25, 1) for frame in load_frames("a_x2.mkv")] == list(range(6))
    pixels = load_pixels("a_x2.mkv")[3][8:-8:2]
    assert compute_max_difference(pixels[::2], pixels[1::2]) < 60


def test_concatenated_recordings_have_continuous_timestamps(dbdn):
    part = save_clip("part.mts", audio="mp2").read_bytes()
    Path("a.mts").write_bytes(part + part)
    dbdn("upscale", "a.mts", *NEAREST)
    times = [frame.time for frame in load_frames("a_x2.mkv")]
    assert len(times) == 12 and times[0] < 0.05
    assert np.diff(times) == pytest.approx(0.04, abs=0.025)


def test_repeated_frames_skip_the_network(monkeypatch):
    first, second = make_frames(2)
    source = save_clip("a.mkv", [first, first, first, second, second, first])
    upscaler, calls, progress = Upscaler("nearest", threads=2), [], []
    upscale_raster = upscaler.upscale_raster
    monkeypatch.setattr(
        upscaler, "upscale_raster", lambda *a: calls.append(1) or upscale_raster(*a)
    )
    plan = plan_video(source, upscaler, formats.MKV, 1)
    with open("b.mkv", "w+b") as file:
        write_video(file, plan, upscaler, 100, False, on_frame=progress.append)
    assert (len(calls), plan.frame_count, progress) == (3, 6, [1, 2, 3, 4, 5, 6])
    for actual, expected in zip(load_pixels("b.mkv"), load_pixels(source), strict=True):
        assert compute_mean_difference(actual[::2, ::2], expected) < 3


@pytest.mark.parametrize(("change", "expected_count"), [(10, 1), (60, 2)])
def test_nearly_repeated_frame_skips_the_network_but_keeps_its_change(
    monkeypatch, change, expected_count
):
    first, second = make_yuv_frame((100, 128, 128)), make_yuv_frame((100, 128, 128))
    np.frombuffer(second.planes[0], "u1").reshape(48, -1)[20:26, 30:36] += change
    upscaler, calls = Upscaler("fast", width=128, height=64, fit="cover"), []
    upscale_raster = upscaler.upscale_raster
    monkeypatch.setattr(
        upscaler, "upscale_raster", lambda *a: calls.append(1) or upscale_raster(*a)
    )
    plan = plan_video(save_clip("a.mkv", [first, second]), upscaler, formats.MKV, 1)
    with open("b.mkv", "w+b") as file:
        write_video(file, plan, upscaler, 100, False)
    assert len(calls) == expected_count
    before, after = (frame.to_ndarray()[:64].astype(int) for frame in load_frames("b.mkv"))
    assert (after - before)[26:34, 62:70].mean() == pytest.approx(change, rel=0.15)
    assert abs(after - before)[:16].max() <= 1


def test_avi_with_b_frames_has_regular_timestamps(dbdn):
    save_clip("a.avi", make_frames(12), options={"bf": "3"}, time_base=Fraction(1, 25))
    dbdn("upscale", "a.avi", *NEAREST)
    assert np.diff([frame.time for frame in load_frames("a_x2.mkv")]) == pytest.approx([0.04] * 11)


def test_cancellation_stops_before_the_end():
    upscaler, event, progress = Upscaler("nearest", threads=2), Event(), []
    plan = plan_video(save_clip("a.mp4", make_frames(40)), upscaler, formats.MP4, 1)
    with open("b.mp4", "w+b") as file, pytest.raises(CancelledError):
        write_video(
            file, plan, upscaler, None, False, event, lambda n: event.set() or progress.append(n)
        )
    assert len(progress) < 20


@pytest.mark.parametrize("extension", ["mp4", "mov", "mkv"])
def test_tags_and_chapters_are_kept_unless_stripped(dbdn, extension):
    def add_metadata(output, stream):
        output.metadata["com.apple.quicktime.location.ISO6709"] = "+48.8584+002.2945/"
        output.streams.audio[0].metadata["language"] = "ita"
        chapter = {"id": 1, "start": 0, "end": 200, "time_base": MILLISECOND}
        output.set_chapters([chapter | {"metadata": {"title": "One"}}])

    options = None if extension == "mkv" else {"movflags": "use_metadata_tags"}
    source = save_clip(f"a.{extension}", audio="aac", configure=add_metadata, muxer_options=options)
    dbdn("upscale", source, *NEAREST, "-o", f"kept.{extension}")
    dbdn("upscale", source, *NEAREST, "--strip", "-o", f"stripped.{extension}")
    dbdn("upscale", source, "--height", 10, "--strip", "-o", f"remuxed.{extension}")
    for name in ("kept", "stripped", "remuxed"):
        path = Path(f"{name}.{extension}")
        assert (b"48.8584" in path.read_bytes()) == (name == "kept")
        with av.open(path) as container:
            assert container.streams.audio[0].language == "ita"
            assert [chapter["metadata"] for chapter in container.chapters()] == [{"title": "One"}]
    assert load_packets(f"remuxed.{extension}", video=0) == load_packets(source, video=0)


def test_attachments_and_cover_art(dbdn):
    cover = save_image("cover.png").read_bytes()

    def add_attachments(output, stream):
        output.add_attachment("font.ttf", "font/ttf", b"glyphs")
        output.add_attachment("cover.png", "image/png", cover)

    save_clip("a.mkv", configure=add_attachments)
    assert "Warning" not in dbdn("upscale", "a.mkv", *NEAREST, "-o", "b.mkv").stderr
    assert "attachments" in dbdn("upscale", "a.mkv", *NEAREST, "-o", "b.mp4").stderr
    assert b"glyphs" in Path("b.mkv").read_bytes()
    for name in ("b.mkv", "b.mp4"):
        assert cover in Path(name).read_bytes()
        with av.open(name) as container:
            assert container.streams.video[1].disposition & av.stream.Disposition.attached_pic


def test_large_enough_video_is_copied(dbdn):
    source = save_clip("a.mp4")
    assert "large enough" in dbdn("upscale", source, "--height", 48, "-o", "b.mp4").stderr
    assert Path("b.mp4").read_bytes() == source.read_bytes()


@pytest.mark.parametrize("fraction", [0.02, 0.5, 0.8])
@pytest.mark.parametrize("name", ["a.mp4", "a.mov", "a.mkv", "a.avi"])
def test_truncated_video_is_rejected(dbdn, name, fraction):
    options = {"movflags": "faststart"} if name == "a.mp4" else None
    time_base = Fraction(1, 25) if name == "a.avi" else MILLISECOND
    data = save_clip(name, make_frames(40), muxer_options=options, time_base=time_base).read_bytes()
    Path(name).write_bytes(data[: int(len(data) * fraction)])
    dbdn("upscale", name, *NEAREST, check=False).assert_error(name)
    assert list_files() == [name]


def test_corrupt_frame_causes_a_warning(dbdn):
    data = bytearray(save_clip("a.mp4").read_bytes())
    struct.pack_into(">I", data, data.index(load_packets("a.mp4")[3][1]), 10**9)  # a NAL's length
    Path("a.mp4").write_bytes(data)
    assert "corrupt" in dbdn("upscale", "a.mp4", *NEAREST).stderr
    assert len(load_frames("a_x2.mp4")) >= 3


def test_size_beyond_the_codecs_is_rejected(dbdn):
    save_clip("a.mp4", make_frames(1))
    dbdn("upscale", "a.mp4", "--height", 9000, check=False).assert_error("12000×9000", "8K")


def test_missing_extra_gives_the_install_command(dbdn, monkeypatch):
    save_clip("a.mp4", make_frames(1))
    monkeypatch.setitem(sys.modules, "av", None)
    dbdn("upscale", "a.mp4", check=False).assert_error("a.mp4", "pip install '.[video]'")


@pytest.mark.parametrize(
    ("audio", "expected"), [("pcm_s16le", "aac"), ("pcm_s24le", "aac"), ("alac", "alac")]
)
def test_mp4_gets_only_audio_that_players_support(dbdn, audio, expected):
    result = dbdn(save_clip("a.mov", audio=audio), *NEAREST, "-o", "b.mp4")
    assert ("converted to AAC" in result.stderr) == (audio != expected)
    with av.open("b.mp4") as output:
        assert output.streams.audio[0].name == expected


def test_dry_run_counts_the_encoder_and_predicts_a_copy(dbdn, monkeypatch):
    source, measure = save_clip("a.mp4"), estimation.measure_seconds_per_pixel
    monkeypatch.setattr(estimation, "measure_seconds_per_pixel", lambda *a: 1 + measure(*a))
    command = (source, "-m", "nearest", "--dry-run", "--json")
    (file,) = dbdn(*command).json["files"]
    assert not file["copy"] and file["seconds"] >= 6 * 128 * 96
    (file,) = dbdn(*command, "--height", 48).json["files"]
    assert file["copy"] and file["seconds"] == 0
