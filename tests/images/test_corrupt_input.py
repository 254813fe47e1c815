import io
import re
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import pillow_heif
import pytest
import pyvips
import tifffile
import tifftools
from helpers import compute_mean_difference, list_files, load_image, make_photo, save_image
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from dbdn_cli.images.read import UnreadableImageError, open_image

SUFFIXES = ["png", "jpg", "progressive.jpg", "webp", "tif", "avif", "gif", "bmp", "tga"]
SUFFIXES += ["frames.png", "frames.gif", "frames.webp", "frames.tif"]
TIFF_SUFFIXES = [
    f"{layout}.{compression}.tif"
    for layout in ("strips", "tiles")
    for compression in ("none", "lzw", "deflate", "packbits", "jpeg", "lzma", "zstd")
]
OTHER_SUFFIXES = [
    "frames.avif",
    "heic",
    "dib",
    "rle.tga",
    "restarts.jpg",
    "444.jpg",
    *TIFF_SUFFIXES,
]


def encode_tiff(layout, compression):
    data, tile = io.BytesIO(), (16, 16) if layout == "tiles" else None
    if compression in ("lzw", "packbits", "jpeg"):
        image = pyvips.Image.new_from_array(make_photo(40, 40)).copy(interpretation="srgb")
        options = {"tile": bool(tile), "tile_width": 16, "tile_height": 16, "keep": "none"}
        encoded = image.tiffsave_buffer(compression=compression, **options)
        # With the IFD first, so that truncation removes pixels.
        tifftools.write_tiff(tifftools.read_tiff(io.BytesIO(encoded)), data, ifdsFirst=True)
    else:
        options = {"compression": None if compression == "none" else compression}
        tifffile.imwrite(data, make_photo(40, 40), tile=tile, rowsperstrip=16, **options)
    return data.getvalue()


@cache
def encode_valid_image(suffix):
    if suffix in TIFF_SUFFIXES:
        return encode_tiff(*suffix.split(".")[:2])
    exif = Image.Exif()
    exif[271], exif[282], exif[283] = "Maker", 72, 72
    options = {"progressive": "progressive" in suffix, "exif": exif.tobytes()}
    options |= {"rle": "rle" in suffix, "restart_marker_blocks": int("restarts" in suffix)}
    if "444" in suffix:
        options["subsampling"] = "4:4:4"
    if "frames" in suffix:
        options["append_images"] = [Image.fromarray(make_photo(40, 40, top)) for top in (100, 200)]
    data, image = io.BytesIO(), Image.fromarray(make_photo(40, 40))
    if suffix == "heic":
        pillow_heif.from_pillow(image).save(data)
    else:
        image.save(data, Image.registered_extensions()[f".{suffix.split('.')[-1]}"], **options)
    return data.getvalue()


def decode_bytes(data):
    """Return the frames and the warnings, or None after an UnreadableImageError."""
    Path("input").write_bytes(data)
    with suppress(UnreadableImageError):
        image = open_image(Path("input"))
        if image.pixel_count <= 10**6:
            frames = [frame.raster.collect() for frame in image.frames]
            assert len(image.timing.get_durations()) == len(frames)
            return frames, image.warnings
    return None


def decode_valid_image(suffix):
    frames, _ = decode_bytes(encode_valid_image(suffix))
    assert len(frames) == (3 if "frames" in suffix else 1)
    assert compute_mean_difference(frames[0][..., :3], make_photo(40, 40)) < 8
    return frames


def upscale_bytes(dbdn, suffix, data):
    """Return the output's frames, or None after a short error that left no file behind."""
    for path in Path().iterdir():
        path.unlink()
    Path(f"a.{suffix}").write_bytes(data)
    result = dbdn("upscale", f"a.{suffix}", "-m", "fast", "--max-megapixels", 1, check=False)
    if result.exit_code:
        result.assert_error(f"a.{suffix}")
        assert list_files() == [f"a.{suffix}"]
        return None
    return np.array([np.asarray(f) for f in iter_frames(result.stdout.strip())], dtype=object)


def iter_frames(path):
    if path.endswith(".jpg"):  # Pillow rejects a JPEG for corrupt EXIF, which dbdn copies
        pixels = cv2.imread(path, cv2.IMREAD_UNCHANGED)
        assert pixels is not None
        yield pixels
        return
    with Image.open(path) as image:
        for index in range(getattr(image, "n_frames", 1)):
            image.seek(index)
            yield image.convert("RGBA")


@pytest.mark.parametrize("suffix", SUFFIXES + OTHER_SUFFIXES)
def test_open_image_truncated_file_fails_or_is_complete(suffix):
    data, expected = encode_valid_image(suffix), decode_valid_image(suffix)
    rng = np.random.default_rng(0)
    for length in [*rng.integers(len(data), size=25), *range(len(data) - 14, len(data))]:
        if result := decode_bytes(data[:length]):
            assert np.array_equal(result[0], expected), length


@pytest.mark.parametrize("suffix", OTHER_SUFFIXES)
def test_open_image_corrupt_file_raises_only_unreadable_image_error(suffix):
    data, expected = encode_valid_image(suffix), decode_valid_image(suffix)
    rng = np.random.default_rng(0)
    for start in rng.integers(len(data) - 4, size=20):
        result = decode_bytes(data[:start] + rng.bytes(4) + data[start + 4 :])
        if result and start > 600 and ("deflate" in suffix or "lzma" in suffix):  # checksums
            assert np.array_equal(result[0], expected), start


@pytest.mark.parametrize("suffix", [s for s in TIFF_SUFFIXES if not re.search("none|zstd", s)])
def test_open_image_tiff_with_any_unreadable_segment_fails(suffix):
    data = encode_valid_image(suffix)
    assert decode_valid_image(suffix)
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        segments = list(zip(file.pages[0].dataoffsets, file.pages[0].databytecounts, strict=True))
    filler = b"\x80" if "packbits" in suffix else b"\xff"  # neither encodes any pixels
    for offset, byte_count in segments:
        start, end = offset + byte_count // 4, offset + byte_count
        assert decode_bytes(data[:start] + filler * (end - start) + data[end:]) is None, offset


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_upscale_complete_file_succeeds_and_half_file_fails(dbdn, suffix):
    data = encode_valid_image(suffix)
    assert upscale_bytes(dbdn, suffix, data).shape[1:3] == (80, 80)
    assert upscale_bytes(dbdn, suffix, data[: len(data) // 2]) is None


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("suffix", SUFFIXES)
@given(
    position=st.floats(0, 1, exclude_max=True),
    in_header=st.booleans(),
    patch=st.binary(min_size=1, max_size=4),
)
@example(position=0.3125, in_header=True, patch=b"\x01")  # an EXIF offset beyond the segment
@example(position=0, in_header=True, patch=b"")
def test_upscale_corrupt_file_fails_or_writes_valid_image(dbdn, suffix, position, in_header, patch):
    data = bytearray(encode_valid_image(suffix))
    start = int(position * (200 if in_header else len(data)))
    data[start : start + len(patch)] = patch
    result = upscale_bytes(dbdn, suffix, data)
    assert result is not None or data != encode_valid_image(suffix)
    if result is not None and suffix.endswith("png"):  # its CRCs detect the change
        assert np.array_equal(result, upscale_bytes(dbdn, suffix, encode_valid_image(suffix)))


@pytest.mark.parametrize(
    ("suffix", "byte_count"),
    [("jpg", 2), ("progressive.jpg", 2), ("png", 12), ("frames.png", 12), ("frames.gif", 1)],
)
def test_open_image_without_end_marker_decodes(suffix, byte_count):
    frames, warnings = decode_bytes(encode_valid_image(suffix)[:-byte_count])
    assert np.array_equal(frames, decode_valid_image(suffix))
    assert bool(warnings) == suffix.endswith("gif")  # a GIF does not state its frame count


@pytest.mark.parametrize(
    ("suffix", "marker", "distance"),
    [
        ("progressive.jpg", b"\xff\xc4", 0),
        ("progressive.jpg", b"\xff\xda", 0),
        ("frames.png", b"fcTL", 4),
        ("frames.png", b"fdAT", 4),
        ("frames.gif", b"\0,\0\0\0\0", -1),
    ],
)
def test_open_image_truncated_at_block_boundary_fails(suffix, marker, distance):
    data = encode_valid_image(suffix)
    if suffix.endswith("gif"):  # end with a frame's control block
        data = data[:-1] + b"!\xf9\4\0\0\0\0" + marker
    assert decode_bytes(data[: data.rindex(marker) - distance]) is None


def test_open_image_jpeg_truncated_and_padded_with_zeros_fails():
    assert decode_bytes(encode_valid_image("jpg")[:-300] + bytes(3000)) is None


@pytest.mark.parametrize("byte_count", [9, 20, 60])
def test_open_image_truncated_cmyk_jpeg_with_end_marker_fails(byte_count):
    Image.fromarray(make_photo(48, 48)).convert("CMYK").save("a.jpg", quality=95)
    data = Path("a.jpg").read_bytes()
    assert decode_bytes(data) is not None
    assert decode_bytes(data[:-byte_count] + b"\xff\xd9") is None


def test_open_image_tiff_with_zeros_from_tile_offsets_on_fails():
    data = encode_valid_image("tiles.deflate.tif")
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        offset = file.pages[0].tags["TileOffsets"].valueoffset
    assert decode_bytes(data[:offset].ljust(len(data), b"\0")) is None


@pytest.mark.parametrize("block_start", [b",\0\0\0\0", b";"])
def test_open_image_gif_with_extra_block_terminator_decodes(block_start):
    data = encode_valid_image("frames.gif")
    offset = data.rindex(block_start)
    frames, warnings = decode_bytes(data[:offset] + b"\0" + data[offset:])
    assert np.array_equal(frames, decode_valid_image("frames.gif")) and not warnings


def test_open_image_gray_jpeg_with_benign_warning_decodes():
    data = save_image("a.jpg", np.full((16, 16), 128, np.uint8)).read_bytes()
    frames, _ = decode_bytes(data.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1))
    assert (frames[0] == 128).all()


@pytest.mark.parametrize("suffix", ["png", "jpg", "progressive.jpg", "webp", "gif", "bmp", "tif"])
def test_upscale_concatenated_frames_fail_on_stdin_and_warn_in_file(dbdn, monkeypatch, suffix):
    assert not decode_bytes(encode_valid_image(suffix))[1]
    data = encode_valid_image(suffix) * 3
    frames, warnings = decode_bytes(data)
    assert np.array_equal(frames, decode_valid_image(suffix)) and "concatenated" in warnings[0]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    dbdn("upscale", "-", "-o", f"b.{suffix}", check=False).assert_error("concatenated")


@pytest.mark.parametrize("appended", ["preview", "video", "stereo"])
def test_open_image_jpeg_with_appended_data_decodes_primary_image(appended):
    second = Image.fromarray(make_photo(top=200))
    data = save_image("a.jpg").read_bytes() + b"\0\0\0\x18ftypmp42\xff\xd8\xff"
    if appended == "preview":
        data = Path("a.jpg").read_bytes() + encode_valid_image("jpg")
    elif appended == "stereo":
        data = save_image("b.mpo", append_images=[second]).read_bytes()
    frames, warnings = decode_bytes(data)
    assert np.array_equal(frames, [load_image("a.jpg")])
    assert bool(warnings) == (appended == "preview")


def test_open_image_file_overwritten_while_open_fails():
    suffixes = [*SUFFIXES, "frames.avif", "heic", "tiles.lzw.tif", "strips.lzma.tif"]
    for suffix in suffixes:
        Path(f"a.{suffix}").write_bytes(encode_valid_image(suffix))
    # In a subprocess, since a decoder that maps the file dies of SIGBUS.
    script = """
from pathlib import Path
from dbdn_cli.images.read import UnreadableImageError, open_image
for path in sorted(Path().iterdir()):
    image = open_image(path)
    path.write_bytes(b"")
    try:
        image.frames[0].raster.collect()
    except UnreadableImageError:
        print(path)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120)
    assert output.split() == list_files()


def test_upscale_corrupt_animated_avif_fails(dbdn):
    data = encode_valid_image("frames.avif")
    Path("a.avif").write_bytes(data[: data.index(b"mdat") + 4].ljust(len(data), b"\xff"))
    for output_format in ("png", "gif", "webp", "avif"):
        dbdn("upscale", "a.avif", "--format", output_format, check=False).assert_error("a.avif")


@pytest.mark.parametrize(("suffix", "byte_count"), [("jpg", 300), ("444.jpg", 40)])
def test_upscale_truncated_jpeg_with_end_marker_fails(dbdn, suffix, byte_count):
    data = encode_valid_image(suffix)
    assert upscale_bytes(dbdn, "jpg", data[:-byte_count] + b"\xff\xd9") is None


def test_upscale_jpeg_with_extraneous_bytes_keeps_pixels(dbdn):
    data = save_image("a.jpg", make_photo(300, 200)).read_bytes()
    Path("stray.jpg").write_bytes(data.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1))
    Path("padded.jpg").write_bytes(data[:-2] + bytes(20) + b"\xff\xd9" + b"a phone's video")
    dbdn("upscale", "a.jpg", "stray.jpg", "padded.jpg", "-m", "fast")
    assert (load_image("a_x2.jpg") == load_image("stray_x2.jpg")).all()
    assert (load_image("a_x2.jpg") == load_image("padded_x2.jpg")).all()


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (b"", "empty"), (b"<html>Not found", "not a PNG")],
)
def test_upscale_non_image_input_fails_with_cause(dbdn, content, cause):
    if content is not None:
        Path("a.png").write_bytes(content)
    dbdn("upscale", "a.png", check=False).assert_error("a.png", cause)


def test_upscale_tiff_with_ifd_loop_fails(dbdn):
    data = bytearray(save_image("a.tif").read_bytes())
    ifd_offset = int.from_bytes(data[4:8], "little")
    pointer = ifd_offset + 2 + 12 * int.from_bytes(data[ifd_offset : ifd_offset + 2], "little")
    data[pointer : pointer + 4] = data[4:8]
    Path("a.tif").write_bytes(data)
    dbdn("upscale", "a.tif", check=False).assert_error("a.tif", "loop")


def test_upscale_truncated_jpeg_with_benign_warning_fails(dbdn):
    data = encode_valid_image("jpg").replace(b"\xff\xdb", b"\0\0\xff\xdb", 1)
    assert upscale_bytes(dbdn, "jpg", data[:-300] + b"\xff\xd9") is None


def test_upscale_camera_raw_file_fails(dbdn):
    with tifffile.TiffWriter("a.tif") as raw:
        raw.write(make_photo(8, 8), subfiletype=1, subifds=1)
        raw.write(make_photo()[..., 0])
    dbdn("upscale", "a.tif", check=False).assert_error("a.tif", "raw file")
