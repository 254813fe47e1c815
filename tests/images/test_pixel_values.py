"""Files whose stored values are not their pixels: ranges, transfers, alpha, canvases and delays."""

import io
import struct
from pathlib import Path

import numpy as np
import pillow_heif
import png
import pytest
import pyvips
from decoding import decode_frames
from helpers import compute_max_difference, load_image, make_noise, make_photo, save_image
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image, ImageSequence, PngImagePlugin

from dbdn_cli.images import formats
from dbdn_cli.images.image_file import Animation, Frame, ImageFile
from dbdn_cli.images.metadata import Metadata
from dbdn_cli.images.raster import Raster
from dbdn_cli.images.read import open_image
from dbdn_cli.images.write import write_image
from dbdn_cli.utils.workers import WorkerPool


@pytest.mark.parametrize("frame_count", [1, 2])
@pytest.mark.parametrize("color", [(200, 100, 50, 128), (200, 200, 200, 64)])
def test_open_image_premultiplied_avif_has_straight_alpha(color, frame_count):
    image = Image.new("RGBA", (16, 16), color)
    others = [image] * (frame_count - 1)
    image.save("a.avif", alpha_premultiplied=True, quality=100, append_images=others)
    assert compute_max_difference(decode_frames("a.avif"), color) <= 4


@pytest.mark.parametrize(("mode", "scale"), [("RGBa", 1), ("RGBa;16", 257)])
def test_open_image_premultiplied_heic_has_straight_alpha(mode, scale):
    pixels = (np.full((64, 64, 4), (100, 50, 25, 128)) * scale).astype("u1" if scale == 1 else "u2")
    pillow_heif.from_bytes(mode, (64, 64), pixels.tobytes()).save("a.heic", quality=-1, chroma=444)
    assert compute_max_difference(decode_frames("a.heic")[0] / scale, (200, 100, 50, 128)) <= 4


@pytest.mark.parametrize("value_range", ["limited", "full"])
@pytest.mark.parametrize("mode", ["L", "LA", "RGB"])
def test_open_image_avif_of_either_range_has_full_range(mode, value_range):
    image = Image.fromarray(np.repeat(np.uint8([[0, 100, 255]] * 16), 16, axis=1)).convert(mode)
    subsampling = "4:4:4" if mode == "RGB" else "4:0:0"
    image.save("a.avif", range=value_range, subsampling=subsampling, quality=100)
    assert compute_max_difference(decode_frames("a.avif")[0][8, 8::16, 0], (0, 100, 255)) <= 1


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_open_image_limited_range_heic_has_full_range(mode):
    image = pillow_heif.from_pillow(Image.new(mode, (64, 64), "white" if mode == "RGB" else 235))
    nclx = {"color_primaries": 1, "transfer_characteristics": 13, "matrix_coefficients": 6}
    image.save("a.heic", quality=-1, full_range_flag=0, **nclx)
    assert compute_max_difference(decode_frames("a.heic"), 255) <= 1


@pytest.mark.parametrize(
    ("cicp", "stored", "expected"),
    [
        ((1, 8, 0, 1), 55, 128),
        ((1, 13, 0, 0), 235, 255),
        ((1, 13, 0, 0), 16, 0),
        ((1, 8, 0, 0), 63, 128),
        ((1, 5, 0, 1), 128, 106),
        ((1, 13, 0, 1), 55, 55),
    ],
)
@pytest.mark.parametrize("channels", [1, 3])
def test_upscale_cicp_png_to_other_format_applies_transfer_and_range(
    dbdn, cicp, stored, expected, channels
):
    info = PngImagePlugin.PngInfo()
    info.add(b"cICP", bytes(cicp))
    save_image("a.png", np.full((8, 8, channels), stored, np.uint8).squeeze(), pnginfo=info)
    dbdn("upscale", "a.png", "-o", "a.tif", "-m", "fast")
    assert compute_max_difference(load_image("a.tif"), expected) <= 1


def test_open_image_linear_avif_becomes_srgb():
    data = save_image("a.avif", np.full((8, 8, 3), 55, np.uint8), quality=100).read_bytes()
    assert b"nclx\0\1\0\x0d" in data
    Path("a.avif").write_bytes(data.replace(b"nclx\0\1\0\x0d", b"nclx\0\1\0\x08"))
    assert compute_max_difference(decode_frames("a.avif"), 128) <= 1


def test_upscale_heic_collection_writes_primary_image(dbdn):
    images = pillow_heif.from_pillow(Image.new("RGB", (64, 64), "red"))
    images.add_from_pillow(Image.new("RGB", (64, 64), "blue"))
    images.save("a.heic", primary_index=1)
    assert "2 images" in dbdn("upscale", "a.heic", "-m", "fast").stderr
    with Image.open("a_x2.png") as result:
        assert result.n_frames == 1 and compute_max_difference(result, (0, 0, 255)) <= 3


def test_open_image_avif_collection_reads_primary_image():
    stack = pyvips.Image.new_from_array(np.repeat(np.uint8([40, 200]), 16 * 16).reshape(32, 16))
    stack.heifsave("a.avif", compression="av1", page_height=16, lossless=True, effort=0)
    assert compute_max_difference(decode_frames("a.avif"), 40) <= 1
    assert "2 images" in open_image(Path("a.avif")).warnings[0]


def pack_gif(size, positions):
    """One white pixel in each frame."""
    header = b"GIF89a" + struct.pack("<2H3B", *size, 0x80, 1, 0) + b"\xff\xff\xff\0\0\0"
    frames = [
        b"!\xf9\4\4\7\0\0\0," + struct.pack("<4HB", left, top, 1, 1, 0) + b"\2\2\x44\1\0"
        for left, top in positions
    ]
    return header + b"".join(frames) + b";"


@pytest.mark.parametrize("size", [(640, 480), (800, 600), (2100, 9), (30, 20)])
@pytest.mark.parametrize("frame_count", [1, 2])
def test_open_image_gif_with_small_first_frame_keeps_canvas(size, frame_count):
    positions = [(1, 2), (size[0] - 2, size[1] - 1)][:frame_count]
    Path("a.gif").write_bytes(pack_gif(size, positions))
    frames, canvas = decode_frames("a.gif"), np.zeros((size[1], size[0], 4), np.uint8)
    for frame, (left, top) in zip(frames, positions, strict=True):
        canvas[top, left] = 255
        assert np.array_equal(frame, canvas)
    animation = open_image(Path("a.gif")).animation
    assert (animation and animation.get_durations()) == (None if frame_count == 1 else [70, 70])


def test_open_image_10000_frames_keeps_every_frame():
    Path("a.gif").write_bytes(pack_gif((1, 1), [(0, 0)] * 10_000))
    first, second = (Image.new("RGB", (1, 1), color) for color in ("red", "blue"))
    first.save(buffer := io.BytesIO(), "WEBP", append_images=[second], lossless=True)
    header, marker, frames = buffer.getvalue()[8:].partition(b"ANMF")
    body = header + (marker + frames) * 5000
    Path("a.webp").write_bytes(b"RIFF" + struct.pack("<I", len(body)) + body)
    for name in ("a.gif", "a.webp"):
        image = open_image(Path(name))
        assert (len(image.frames), image.pixel_count) == (10_000, 10_000)


@given(st.lists(st.integers(1, 60) | st.just(1000), min_size=2, max_size=20))
@example([14] * 12)
@example([1000 / 30] * 30)
def test_write_gif_keeps_total_duration_with_delays_of_20_ms_or_more(durations):
    frames = [
        Frame(Raster.from_pixels(np.full((2, 2, 3), 8 * index, np.uint8)), Metadata())
        for index in range(len(durations))
    ]
    image = ImageFile(formats.WEBP, frames, animation=Animation(lambda: durations, 0))
    warnings = write_image(file := io.BytesIO(), image, formats.GIF, None, False, WorkerPool(1))
    with Image.open(file) as result:
        delays = [frame.info.get("duration") for frame in ImageSequence.Iterator(result)]
    assert any("dropped" in warning for warning in warnings) == (len(delays) < len(durations))
    assert len(delays) == len(durations) or sum(durations) < 20 * len(durations)
    if len(delays) > 1:
        assert min(delays) >= 20 and abs(sum(delays) - sum(durations)) <= 5


def test_upscale_fast_apng_to_gif_drops_frames_in_order(dbdn):
    first, *rest = (Image.new("RGB", (4, 4), (40 * index,) * 3) for index in range(6))
    first.save("a.png", append_images=rest, duration=10)
    dbdn("upscale", "a.png", "-o", "a.gif", "-m", "fast")
    assert compute_max_difference([f[0, 0, 0] for f in decode_frames("a.gif")], (40, 120, 200)) <= 3


@pytest.mark.parametrize("top_down", [False, True])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_open_image_tga_with_packets_across_rows_decodes(channels, top_down):
    run, literal = make_noise(1, channels), make_noise(13, channels, seed=1)
    image_type = 11 if channels == 1 else 10
    header = struct.pack("<2xB9x2H2B", image_type, 5, 4, 8 * channels, 0x20 * top_down)
    Path("a.tga").write_bytes(header + b"\x86" + run.tobytes() + b"\x0c" + literal.tobytes())
    stored = np.vstack([*[run] * 7, literal]).reshape(4, 5, channels)[:: 1 if top_down else -1]
    expected = stored if channels == 1 else stored[..., [2, 1, 0, 3][:channels]]
    assert np.array_equal(decode_frames("a.tga"), [expected])


def test_upscale_dib_input_succeeds(dbdn):
    assert np.array_equal(decode_frames(save_image("a.dib")), [make_photo()])
    assert load_image(dbdn("upscale", "a.dib", "-m", "fast").stdout.strip()).shape == (96, 128, 3)


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("mode", ["LA", "RGBA"])
def test_open_image_png_keeps_exact_alpha(mode, bits):
    pixels = make_noise(5, 7, len(mode), dtype=np.dtype(f"u{bits // 8}"))
    png.from_array(pixels.reshape(5, -1).tolist(), f"{mode};{bits}").save("a.png")
    assert np.array_equal(decode_frames("a.png"), [pixels])
