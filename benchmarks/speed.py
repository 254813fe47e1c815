"""Times dbdn and the baselines as whole processes, and prints Markdown. Run on an idle machine.

python benchmarks/speed.py --images DIRECTORY --baselines WEIGHTS --baseline-python PYTHON [PART...]
"""

import argparse
import contextlib
import os
import sys
import tempfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
from baseline import REAL_ESRGAN
from PIL import Image, ImageDraw
from timing import MosaicGenerator, measure_commands

from dbdn_cli import Upscaler
from dbdn_cli.images import resample
from dbdn_cli.images.read import read_opaque_pixels
from dbdn_cli.metrics.luma import extract_luma
from dbdn_cli.metrics.psnr import compute_psnr
from dbdn_cli.models.catalog import Model
from dbdn_cli.utils.devices import get_usable_cpu_count

DBDN = Path(sys.executable).with_name("dbdn")
DBDN_FLAGS = ("--quiet", "--overwrite", "--device", "cpu")
BASELINE_SCRIPT = Path(__file__).resolve().with_name("baseline.py")
BASELINE_JOBS = (
    (1920, 1080, "png", 2, "photo", ("waifu2x", "waifu2x-denoise")),
    (3000, 2000, "jpg", 2, "fast", ("espcn", "fsrcnn")),
    (1280, 720, "jpg", 4, "restore", (REAL_ESRGAN,)),
    (1280, 720, "jpg", 4, "realesr-general", ("spandrel", REAL_ESRGAN)),
)


def print_header(*columns):
    print(f"\n| {' | '.join(columns)} |\n| --- |{' ---: |' * (len(columns) - 1)}")


def print_row(label, measurement, *values):
    cells = [label, f"{measurement.seconds:.2f}", f"{measurement.peak_megabytes:.0f}"]
    cells += [f"{value:.2f}" for value in values]
    print(f"| {' | '.join(cells)} |", flush=True)


def print_timings(title, commands, run_count):
    print_header(title, "Seconds", "Peak MB")
    for label, measurement in measure_commands(commands, run_count).items():
        print_row(label, measurement)


def save_image(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, quality=92, compress_level=3)
    return path


def time_baselines(options, make_mosaic):
    print_header("Job", "Seconds", "Peak MB", "Time relative to dbdn", "File MB", "PSNR (dB)")
    for width, height, extension, scale, model, baselines in BASELINE_JOBS:
        hr = make_mosaic(scale * width, scale * height)
        lr_path = save_image(Path("lr", model, f"image.{extension}"), resample.downscale(hr, scale))
        output_path = Path(model, lr_path.name)
        pth_path = Path(options.baselines, "realesrgan", f"{REAL_ESRGAN}.pth")
        source = pth_path if model == "realesr-general" else model
        flags = ["-m", source, "-s", scale, "-o", output_path, *DBDN_FLAGS]
        commands = {model: [DBDN, "upscale", lr_path, *flags]}
        for name in baselines:
            python = sys.executable if name == "spandrel" else options.baseline_python
            arguments = [options.baselines, name, scale, lr_path.parent, name]
            commands[name] = [python, BASELINE_SCRIPT, *arguments]
        measurements = measure_commands(commands, options.runs)
        for name, measurement in measurements.items():
            sr_path = Path(name, lr_path.name)
            sr_luma = extract_luma(read_opaque_pixels(sr_path), scale)
            psnr = compute_psnr(extract_luma(hr, scale), sr_luma)
            ratio = measurement.seconds / measurements[model].seconds
            label = f"{width}×{height} {extension}, ×{scale}, {name}"
            print_row(label, measurement, ratio, sr_path.stat().st_size / 1e6, psnr)


def time_startup(options, make_mosaic):
    path = save_image("image.png", make_mosaic(250, 250))
    commands = {
        "`import torch`": [sys.executable, "-c", "import torch"],
        "A 250×250 PNG": [DBDN, "upscale", path, *DBDN_FLAGS],
        "`--help`": [DBDN, "--help"],
    }
    print_timings("Start-up", commands, options.runs)


def measure_network_seconds(model, images, run_count):
    """Time the ×2 int8 engine alone, on one padded image per core."""
    descriptor = Model(model).get_descriptor(2)
    engine, radius = descriptor.create_engine("cpu", "int8", 1), descriptor.receptive_radius
    tiles = [
        np.pad(image, [(radius, radius)] * 2 + [(0, 0)], "symmetric")[None] for image in images
    ]
    durations = []
    with ThreadPoolExecutor(get_usable_cpu_count()) as executor:
        for _ in range(run_count):
            start = time.perf_counter()
            list(executor.map(lambda tile: engine(tile).shape, tiles))
            durations.append(time.perf_counter() - start)
    return min(durations)


def time_batch(options, make_mosaic):
    print_header("500 JPEGs of 200×150", "Seconds", "Peak MB", "Time relative to the network")
    images = [make_mosaic(200, 150) for _ in range(500)]
    with zipfile.ZipFile("book.cbz", "w") as archive:
        for index, image in enumerate(images):
            archive.write(save_image(f"small/{index}.jpg", image))
    for model in ("photo", "fast"):
        network_seconds = measure_network_seconds(model, images, options.runs)
        commands = {
            f"`batch`, {model}": [DBDN, "batch", "small", "-m", model, *DBDN_FLAGS],
            f"CBZ, {model}": [DBDN, "upscale", "book.cbz", "-m", model, *DBDN_FLAGS],
        }
        for label, measurement in measure_commands(commands, options.runs).items():
            print_row(label, measurement, measurement.seconds / network_seconds)


def encode_video(path, images):
    """Encode with dbdn's default settings, and return the seconds that the encoder took."""
    frames = [av.VideoFrame.from_ndarray(image).reformat(format="yuv420p") for image in images]
    start = time.perf_counter()
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 30, {"preset": "fast", "crf": "18"})
        stream.cctx.width, stream.cctx.height = frames[0].width, frames[0].height
        stream.cctx.thread_type = "AUTO"
        for frame in [*frames, None]:
            container.mux(stream.encode(frame))
    return time.perf_counter() - start


def time_video(options, make_mosaic):
    print_header("Video", "Seconds", "Peak MB", "Time relative to the network plus the encoder")
    mosaic = make_mosaic(1440, 480)
    encode_video("clip.mp4", [mosaic[:360, 3 * n : 3 * n + 640].copy() for n in range(150)])
    with av.open("clip.mp4") as container:
        images = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode()])
    outputs = Upscaler("fast", device="cpu")(images)
    encoder_seconds = min(encode_video("sr.mp4", outputs) for _ in range(options.runs))
    base_seconds = encoder_seconds + measure_network_seconds("fast", images, options.runs)
    commands = {"150 frames of 640×360, fast": [DBDN, "clip.mp4", "-m", "fast", *DBDN_FLAGS]}
    for label, measurement in measure_commands(commands, options.runs).items():
        print_row(label, measurement, measurement.seconds / base_seconds)


def render_page(width, height):
    page = Image.new("RGB", (width, height), "white")
    text = "\n".join(f"{line}. The quick brown fox jumps over the lazy dog." for line in range(20))
    ImageDraw.Draw(page).text((width // 8, height // 8), text, "black", font_size=20, spacing=20)
    return np.asarray(page)


def time_jobs(options, make_mosaic):
    save_image("photo.png", make_mosaic(1240, 1754))
    save_image("page.png", render_page(1240, 1754))
    save_image("large.jpg", make_mosaic(6000, 4000))
    python_call = "import dbdn_cli; dbdn_cli.Upscaler(device='cpu').upscale_file('photo.png', {})"
    cover_flags = ["--width", 2480, "--height", 1000, "--fit", "cover"]
    commands = {
        "A photo of 1240×1754": [DBDN, "upscale", "photo.png", *DBDN_FLAGS],
        "The same in Python": [sys.executable, "-c", python_call.format("open('out.png', 'wb')")],
        "The same, cropped to 29%": [DBDN, "upscale", "photo.png", *cover_flags, *DBDN_FLAGS],
        "A page of text of that size": [DBDN, "upscale", "page.png", *DBDN_FLAGS],
        "`compare -s 4` on 24 MP": [DBDN, "compare", "large.jpg", "-s", 4, *DBDN_FLAGS],
    }
    print_timings("Job", commands, options.runs)


def time_large_images(options, make_mosaic):
    commands = {}
    for width, height in ((1897, 1265), (6000, 4000)):
        path = save_image(f"{width}.jpg", make_mosaic(width, height))
        label = f"{width * height / 1e6:.1f} MP"
        commands[label] = [DBDN, "upscale", path, "-m", "fast", "-s", 4, *DBDN_FLAGS]
    print_timings("`-m fast -s 4`, JPEG", commands, options.runs)


def main():
    parts = {
        "baselines": time_baselines,
        "startup": time_startup,
        "batch": time_batch,
        "video": time_video,
        "jobs": time_jobs,
        "memory": time_large_images,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=parts, help="default: all")
    parser.add_argument("--images", type=Path, required=True, help="photos, at least 480×480")
    parser.add_argument("--baselines", type=os.path.abspath, help="the directory of their weights")
    parser.add_argument("--baseline-python", type=os.path.abspath)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    image_directory = options.images.resolve()
    for name in options.parts or parts:
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            os.environ["DBDN_CACHE_DIR"] = str(Path(directory, "cache"))
            parts[name](options, MosaicGenerator(image_directory))


if __name__ == "__main__":
    main()
