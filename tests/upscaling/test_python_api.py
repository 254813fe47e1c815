import io
import multiprocessing
import os
import pickle
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np
import pytest
import torch
from helpers import compute_max_difference, list_files, load_image, make_photo, save_image
from PIL import Image

from dbdn_cli import DbdnError, FileResult, Upscaler
from dbdn_cli.images import buffering
from dbdn_cli.models.catalog import BUNDLED_DIRECTORY

MANUAL = Path(__file__).parents[2] / "docs/python.md"
EXAMPLES = re.findall(r"```python\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)
get_upscaler = cache(lambda **options: Upscaler("fast", **options))


class Stream:
    """Can only read and write, like the body of a request or a response."""

    def __init__(self, data=b""):
        self.buffer = io.BytesIO(data)
        self.read, self.write = self.buffer.read, self.buffer.write


class AsyncUpload:
    async def read(self, size):
        return b""


@pytest.mark.parametrize("example", EXAMPLES, ids=map(str, range(len(EXAMPLES))))
def test_manual_example_runs(example):
    save_image("photo.jpg")
    if "__main__" in example:
        Path("example.py").write_text(example)
        assert subprocess.check_output([sys.executable, "example.py"], text=True).strip() == str(
            ["png", "webp"]
        )
    else:
        exec(example, {})


@pytest.mark.parametrize("extension", ["png", "jpg", "tif", "webp", "gif"])
def test_upscale_file_equals_command(dbdn, extension):
    exif = Image.Exif()
    exif[274], exif[271] = 6, "Maker"
    source = save_image("a.png", exif=exif, dpi=(100, 100))
    (record,) = dbdn("upscale", source, "-m", "fast", "-o", f"b.{extension}", "--json").json[
        "files"
    ]
    result = get_upscaler().upscale_file(source, f"c.{extension}")
    assert result == FileResult(96, 128, extension, tuple(record["notices"]))
    stream = Stream()
    get_upscaler().upscale_file(Stream(source.read_bytes()), stream, format=extension)
    expected = Path(f"b.{extension}").read_bytes()
    assert Path(f"c.{extension}").read_bytes() == stream.buffer.getvalue() == expected


def test_upscale_file_object_uses_position_and_name():
    source, output = io.BytesIO(b"prefix" + save_image("a.jpg").read_bytes()), io.BytesIO()
    source.seek(6)
    output.write(b"header")
    assert get_upscaler().upscale_file(source, output).format == "jpg"
    assert output.getvalue().startswith(b"header\xff\xd8") and not source.closed
    with open("b.png", "wb") as file:
        get_upscaler().upscale_file("a.jpg", file)
    assert Path("b.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["a.jpg", "a.avif"])
def test_upscale_file_corrupt_upload_writes_nothing_and_names_no_temporary_file(name):
    data, output = save_image(name, make_photo(200, 200)).read_bytes(), io.BytesIO()
    with pytest.raises(DbdnError, match=r"^source: corrupt[^/\\]*$") as caught:
        get_upscaler().upscale_file(io.BytesIO(data[:-2000]), output)
    assert not output.getvalue()
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize(
    ("size", "message"),
    [
        ({}, "output would have 1 MP"),
        ({"width": 9, "height": 9, "fit": "cover"}, "it has 0.25 MP"),
    ],
)
def test_upscale_file_rejects_large_upload_from_its_header(size, message):
    header = save_image("a.jpg", make_photo(500, 500, 0, 0)).read_bytes()[:1000]
    with pytest.raises(DbdnError, match=f"{message}, more than max_megapixels=0.2"):
        get_upscaler().upscale_file(io.BytesIO(header), io.BytesIO(), max_megapixels=0.2, **size)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"destination": "old.png"}, "old.png exists. Use overwrite=True"),
        ({"destination": "./a.png", "overwrite": True}, "is the source"),
        ({"destination": "a.png/b.png"}, "a.png"),
        ({"destination": "b.xyz"}, "destination=b.xyz: unsupported"),
        ({"destination": io.StringIO()}, "binary file"),
        ({"destination": "b\0.png"}, "destination: a path cannot"),
        ({"source": "a\0.png"}, "source: a path cannot"),
        ({"source": AsyncUpload()}, "source: its read method is async"),
        ({"source": b"\x89PNG"}, "io.BytesIO"),
        ({"source": "missing.png"}, "missing.png: No such file"),
        ({"format": "jpg"}, "format=jpg contradicts destination=b.png"),
        ({"quality": 101}, "quality=101"),
        ({"max_megapixels": float("nan")}, "max_megapixels=nan"),
        ({"progress": True}, "progress=True"),
    ],
)
def test_upscale_file_invalid_argument_raises_and_changes_nothing(arguments, message):
    contents = {name: save_image(name).read_bytes() for name in ("a.png", "old.png")}
    with pytest.raises(DbdnError, match=message):
        get_upscaler().upscale_file(**{"source": "a.png", "destination": "b.png"} | arguments)
    assert {name: Path(name).read_bytes() for name in list_files()} == contents


@pytest.mark.parametrize(("mode", "message"), [("w", "binary file"), ("rb", "not writable")])
def test_upscale_file_checks_wrapped_file_object(mode, message):
    with NamedTemporaryFile(mode) as file, pytest.raises(DbdnError, match=message):
        get_upscaler().upscale_file(save_image("a.png"), file)


def test_upscale_file_memory_check_depends_on_quality(monkeypatch):
    """Lossless WebP buffers three times as much as lossy WebP."""
    monkeypatch.setattr(buffering, "_NEGLIGIBLE_BYTES", 0)
    monkeypatch.setattr(buffering, "get_available_memory", lambda: 20 * 96 * 128)
    with pytest.raises(DbdnError, match="of memory"):
        get_upscaler().upscale_file(save_image("a.png"), "b.webp")
    assert get_upscaler().upscale_file("a.png", "b.webp", quality=80).format == "webp"


@pytest.mark.parametrize("mode", ["I", "F", "RGB"])
def test_empty_pillow_image_is_rejected(mode):
    with pytest.raises(DbdnError, match="Expected"):
        get_upscaler()(Image.new(mode, (0, 4)))


def test_upscale_file_overwrite_replaces_output():
    get_upscaler().upscale_file(save_image("a.png"), save_image("b.png"), overwrite=True)
    assert load_image("b.png").shape == (96, 128, 3)


@pytest.mark.parametrize("extension", [None, "png", "webp", "tif", "avif", "gif"])
def test_progress_rises_from_0_to_1_in_calling_thread(extension):
    calls, upscaler = [], get_upscaler(tile=24)

    def record_progress(fraction):
        calls.append((fraction, threading.get_ident()))

    if extension:
        upscaler.upscale_file(save_image("a.png"), f"b.{extension}", progress=record_progress)
    else:
        upscaler(np.stack([make_photo()] * 2), progress=record_progress)
    fractions, thread_ids = zip(*calls, strict=True)
    assert (fractions[0], fractions[-1]) == (0, 1) and sorted(fractions) == list(fractions)
    assert set(thread_ids) == {threading.get_ident()}


@pytest.mark.parametrize("extension", ["png", "webp", "tif", "jpg"])
def test_progress_exception_cancels_call(extension):
    def cancel_call(fraction):
        if fraction:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        get_upscaler().upscale_file(save_image("a.png"), f"b.{extension}", progress=cancel_call)
    assert list_files() == ["a.png"]


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_batch_equals_separate_calls(channels):
    images = [make_photo(9, 11, top)[..., [0, 1, 2, 0][:channels]] for top in (0, 99, 199)]
    expected = [get_upscaler(scale=3)(image) for image in images]
    assert np.array_equal(get_upscaler()(np.stack(images), scale=3), expected)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.float16, torch.bfloat16])
def test_tensor_keeps_dtype_and_equals_array(dtype):
    tensor = torch.from_numpy(make_photo(9, 11))[None]
    if dtype.is_floating_point:
        tensor = (tensor / 255).to(dtype).requires_grad_()
    array = tensor.detach().float().numpy() if dtype.is_floating_point else tensor.numpy()
    expected = torch.from_numpy(get_upscaler()(array)).to(dtype)
    torch.testing.assert_close(get_upscaler()(tensor), expected, rtol=0, atol=0)


def test_channels_first_tensor_error_gives_remedy():
    with pytest.raises(DbdnError, match=r"\(1, 3, 8, 8\)\. Move the channel axis"):
        get_upscaler()(torch.zeros(1, 3, 8, 8))


def test_arrays_and_files_do_not_import_torch():
    code = f"""import sys, numpy, dbdn_cli
upscaler = dbdn_cli.Upscaler("fast")
upscaler(numpy.zeros((2, 4, 4, 3)))
upscaler.upscale_file({save_image("a.png").name!r}, "b.png")
print("torch" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_float_overshoot_is_clamped():
    pixels = np.array([[-1e-7, 0.5], [1.0000001, 1.1]], np.float32)
    assert np.array_equal(get_upscaler()(pixels), get_upscaler()(pixels.clip(0, 1)))
    for value in (np.nan, -1, 2, np.inf):
        with pytest.raises(DbdnError, match="between 0 and 1"):
            get_upscaler()(np.array([[0.5, value]]))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("scale", "2"),
        ("scale", True),
        ("scale", 10**400),
        ("tile", 16.0),
        ("threads", "2"),
        ("device", None),
        ("model", None),
        ("strength", None),
        ("width", 1.5),
        ("dpi", "300"),
        ("fit", "fill"),
        ("fit", "cover"),
        ("ensemble", "false"),
        ("seamless", np.zeros(2)),
    ],
    ids=lambda value: str(value)[:9],
)
def test_constructor_invalid_argument_names_parameter(name, value):
    with pytest.raises(DbdnError, match=f"^{name}="):
        Upscaler(**{name: value})


def test_constructor_accepts_numpy_scalars():
    upscaler = Upscaler("fast", np.float32(1.5), tile=np.int64(32), ensemble=np.False_)
    assert upscaler(make_photo()).shape == (72, 96, 3)
    assert upscaler(make_photo(), width=np.int64(128)).shape == (96, 128, 3)


def test_size_per_call_replaces_constructor_size_for_that_call():
    upscaler = Upscaler("nearest", width="1in", height="1in", dpi=192, fit="cover")
    image = Image.fromarray(make_photo())
    calls = [{"scale": 2}, {"width": "2in"}, {"dpi": 96}, {"fit": "contain"}, {}]
    expected = [(128, 96), (384, 288), (96, 96), (192, 144), (192, 192)]
    assert [upscaler(image, **arguments).size for arguments in calls] == expected


def test_concurrent_calls_with_different_scales_equal_serial_calls():
    upscaler, scales = Upscaler("fast", threads=2), [2, 3, 1.5, 4] * 3
    with ThreadPoolExecutor(6) as executor:
        results = list(executor.map(lambda scale: upscaler(make_photo(), scale), scales))
    for scale, result in zip(scales, results, strict=True):
        assert compute_max_difference(result, get_upscaler()(make_photo(), scale)) <= 1


def test_model_file_is_read_once_also_for_pickles(monkeypatch):
    path = Path(shutil.copy(BUNDLED_DIRECTORY / "fast_x2.safetensors", "m.safetensors"))
    options = {"scale": 1.5, "strength": 0.8, "seamless": True}
    upscaler = Upscaler(path, **options)
    path.write_bytes((BUNDLED_DIRECTORY / "photo_x2.safetensors").read_bytes())
    monkeypatch.chdir(BUNDLED_DIRECTORY)
    for pixels in (make_photo(), make_photo() * np.uint16(257)):
        expected = get_upscaler(**options)(pixels)
        assert np.array_equal(upscaler(pixels), expected)
        assert np.array_equal(pickle.loads(pickle.dumps(upscaler))(pixels), expected)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_fork_while_another_thread_computes_does_not_hang():
    upscaler, stop_event = Upscaler("fast", threads=2), threading.Event()
    expected = upscaler(make_photo())

    def compute_until_stopped():
        while not stop_event.is_set():
            upscaler(make_photo(200, 200))

    def check_output():
        assert compute_max_difference(upscaler(make_photo()), expected) <= 1

    with ThreadPoolExecutor(1) as executor:
        executor.submit(compute_until_stopped)
        try:
            for _ in range(3):
                child = multiprocessing.get_context("fork").Process(
                    target=check_output, daemon=True
                )
                child.start()
                child.join(60)
                assert child.exitcode == 0
        finally:
            stop_event.set()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_upscale_file_in_process_forked_after_use_raises():
    get_upscaler().upscale_file(save_image("a.webp"), "b.jpg")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        result = pool.apply_async(get_upscaler().upscale_file, ("a.webp", "c.jpg"))
        with pytest.raises(DbdnError, match=r"after the fork.*forkserver"):
            result.get(60)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_fork_while_another_thread_loads_model_does_not_hang():
    upscaler = Upscaler("fast")
    child = multiprocessing.get_context("fork").Process(
        target=upscaler, args=(make_photo(),), daemon=True
    )
    with ThreadPoolExecutor(1) as executor:
        executor.submit(upscaler.model._lock.acquire).result()
        child.start()
        child.join(60)
    assert child.exitcode == 0
