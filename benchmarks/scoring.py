"""What the quality scripts share: their options, center crops, and running each method."""

import argparse
import io
import math
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from baseline import BASELINE_SCALES
from PIL import Image

from dbdn_cli import Upscaler
from dbdn_cli.datasets.local import find_local_images
from dbdn_cli.images.pixels import convert_to_rgb
from dbdn_cli.images.read import read_opaque_pixels
from dbdn_cli.utils.progress import SILENT_REPORTER


def create_parser(description, default_models):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", nargs="+", type=Path, default=[], help="held-out HR images")
    parser.add_argument("--max-images", type=int, default=25, help="per directory")
    parser.add_argument("-m", "--models", nargs="+", default=default_models)
    parser.add_argument("--baselines", help="the directory of their weights")
    parser.add_argument("--baseline-python", help="a Python with ncnn and OpenCV contrib")
    return parser


def subsample_paths(paths, max_count):
    return paths[:: math.ceil(len(paths) / max_count)]


def read_rgb(path):
    return convert_to_rgb(read_opaque_pixels(path))


def load_center_crops(options, crop_size):
    """Yield a square of each image in `options.data` that is large enough."""
    for directory in options.data:
        paths = find_local_images(directory, SILENT_REPORTER)
        for image in map(read_rgb, subsample_paths(paths, options.max_images)):
            top, left = ((size - crop_size) // 2 for size in image.shape[:2])
            if top >= 0 and left >= 0:
                yield image[top : top + crop_size, left : left + crop_size].copy()


def compress_with_pillow(image, codec, **options):
    image.save(encoded := io.BytesIO(), codec, **options)
    return Image.open(encoded).convert("RGB")


def run_baseline(options, name, scale, lr_images):
    file_names = [f"{index}.png" for index in range(len(lr_images))]
    with tempfile.TemporaryDirectory() as directory:
        for file_name, lr in zip(file_names, lr_images, strict=True):
            Image.fromarray(lr).save(Path(directory, file_name), compress_level=1)
        script = Path(__file__).with_name("baseline.py")
        # The SR images replace the LR images.
        arguments = [options.baselines, name, str(scale), directory, directory]
        subprocess.run([options.baseline_python, script, *arguments], check=True)
        return [read_opaque_pixels(Path(directory, file_name)) for file_name in file_names]


def upscale_images(options, name, scale, lr_images):
    """`name` is a baseline, lanczos, a model, or MODEL:float for float32."""
    if name in BASELINE_SCALES:
        return run_baseline(options, name, scale, lr_images)
    if name == "lanczos":
        images, kernel = map(Image.fromarray, lr_images), Image.Resampling.LANCZOS
        return [
            np.asarray(lr.resize((lr.width * scale, lr.height * scale), kernel)) for lr in images
        ]
    upscaler = Upscaler(name.removesuffix(":float"), scale, full_precision=name.endswith(":float"))
    return [upscaler(lr) for lr in lr_images]
