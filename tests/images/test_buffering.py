import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from helpers import list_files, make_noise, save_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageSequence

from dbdn_cli.images import buffering, formats
from dbdn_cli.images.image_file import Animation, Frame, ImageFile
from dbdn_cli.images.metadata import Metadata
from dbdn_cli.images.raster import Raster
from dbdn_cli.images.read import UnreadableImageError, open_image
from dbdn_cli.images.write import write_image
from dbdn_cli.utils.workers import WorkerPool

WORKERS = WorkerPool(2)


def save_rasters(name, rasters, image_format, metadata=None):
    frames = [Frame(raster, metadata or Metadata()) for raster in rasters]
    animation = Animation(lambda: [50] * len(frames), 0) if len(frames) > 1 else None
    with open(name, "w+b") as file:
        image = ImageFile(formats.PNG, frames, animation=animation)
        write_image(file, image, image_format, None, False, WORKERS)


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@given(st.integers(0, 1000), st.sampled_from([2, 40, 255, 256]), st.booleans(), st.integers(1, 5))
def test_gif_frames_of_up_to_256_colors_are_exact(seed, color_count, has_alpha, frame_count):
    rng = np.random.default_rng(seed)
    palette = np.c_[np.arange(256), rng.integers(100, 104, (256, 2)), [255] * 256].astype("u1")
    palette[0] *= not has_alpha
    indices, frames = rng.permutation(1600).reshape(40, 40) % color_count, []
    for top, left, size in rng.integers(0, 40, (frame_count, 3)):
        frames.append(palette[indices])
        region = indices[top : top + size, left : left + size]
        region[:] = rng.integers(color_count, size=region.shape)
    save_rasters("a.gif", map(Raster.from_pixels, frames), formats.GIF)
    with Image.open("a.gif") as image:
        by_pillow = [np.asarray(frame.convert("RGBA")) for frame in ImageSequence.Iterator(image)]
    by_libvips = [frame.raster.collect() for frame in open_image(Path("a.gif")).frames]
    for expected, *results in zip(frames, by_pillow, by_libvips, strict=True):
        for actual in results:
            visible = actual * (actual[..., 3:] > 0) if actual.shape[2] == 4 else actual
            assert np.array_equal(visible, expected[..., : actual.shape[2]])


@pytest.mark.parametrize("color_step", [1, 37, 64])
def test_quantized_gif_keeps_transparency_that_starts_in_a_later_frame(color_step):
    frames = [make_noise(40, 40, 4, seed=seed) // color_step for seed in range(4)]
    for pixels in frames:
        pixels[..., 3] = 255
    frames[2][5:20, 9:30] = 0
    save_rasters("a.gif", map(Raster.from_pixels, frames), formats.GIF)
    with Image.open("a.gif") as image:
        decoded = [np.asarray(frame.convert("RGBA")) for frame in ImageSequence.Iterator(image)]
    np.testing.assert_array_equal(np.array(decoded)[..., 3], np.array(frames)[..., 3])


def test_gif_stores_only_changed_pixels():
    frames = [make_noise(64, 64, 3) for _ in range(20)]
    for index, pixels in enumerate(frames):
        pixels[index, index] = 0
    save_rasters("one.gif", [Raster.from_pixels(frames[0])], formats.GIF)
    save_rasters("all.gif", map(Raster.from_pixels, frames), formats.GIF)
    assert Path("all.gif").stat().st_size < 1.5 * Path("one.gif").stat().st_size


@pytest.mark.parametrize("image_format", [formats.GIF, formats.PNG, formats.WEBP, formats.AVIF])
def test_animation_memory_is_independent_of_the_frame_count(image_format):
    def iter_strips(index):
        yield np.full((128, 128, 4), 255 - index, np.uint8)

    def save_animation(count):
        rasters = [Raster(128, 128, 4, np.dtype("u1"), iter_strips(i)) for i in range(count)]
        save_rasters("a", rasters, image_format)

    save_animation(2)  # imports the codec
    assert measure_peak_bytes(lambda: save_animation(80)) < 30 * 128 * 128 * 4


def test_xmp_is_written_to_tiff_without_expansion():
    xmp, raster = b"<x>" + b" " * 2_000_000 + b"</x>", Raster.from_pixels(make_noise(4, 4, 3))
    save_rasters("a.tif", [raster], formats.TIFF)  # imports the codec
    peak = measure_peak_bytes(
        lambda: save_rasters("a.tif", [raster], formats.TIFF, Metadata(xmp=xmp))
    )
    assert peak < 4 * len(xmp)
    with Image.open("a.tif") as image:
        assert image.info["xmp"] == xmp


def test_progressive_jpeg_with_too_little_data_is_rejected_by_its_header():
    data = bytearray(save_image("a.jpg", progressive=True).read_bytes())
    struct.pack_into(">2H", data, data.index(b"\xff\xc2") + 5, 31_000, 31_000)
    Path("a.jpg").write_bytes(data)
    with pytest.raises(UnreadableImageError, match="truncated"):
        open_image(Path("a.jpg"))


@pytest.fixture
def small_memory(monkeypatch):
    monkeypatch.setattr(buffering, "_NEGLIGIBLE_BYTES", 0)
    monkeypatch.setattr(buffering, "get_available_memory", lambda: 8000)


@pytest.mark.parametrize("extension", ["webp", "avif", "gif", "bmp", "tga"])
def test_output_that_cannot_be_buffered_names_a_streamed_format(dbdn, small_memory, extension):
    result = dbdn("upscale", save_image("a.png"), "--format", extension, check=False)
    result.assert_error("128×96", "memory", "--format png")
    assert list_files() == ["a.png"]
    dbdn("upscale", "a.png", "-m", "nearest", "--format", "png")


def test_input_that_cannot_be_buffered_is_rejected_by_its_header(small_memory):
    exif = Image.Exif()
    exif[274] = 3
    buffered = [("a.jpg", {"progressive": True}), ("b.jpg", {"exif": exif}), ("a.webp", {})]
    for name, options in buffered:
        with pytest.raises(UnreadableImageError, match=r"64×48 .* memory.* streamed"):
            open_image(save_image(name, **options))
    for name in ("c.jpg", "c.png", "c.tif"):
        assert open_image(save_image(name)).buffered_bytes == 0
