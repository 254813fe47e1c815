"""Prints the fidelity, sharpness and artifacts of ×4 models on degraded images.

python benchmarks/restoration.py --baselines WEIGHTS --baseline-python PYTHON \\
    --data DIRECTORY... --pairs HR_DIRECTORY LR_DIRECTORY

The images of `--data` are degraded with Pillow, by code that training does not use. A model named
NAME:float runs in float32. docs/benchmark.md defines the columns.
"""

from pathlib import Path

import cv2
import numpy as np
import scoring
from baseline import REAL_ESRGAN
from PIL import Image, ImageFilter

from dbdn_cli.commands.console import ConsoleReporter
from dbdn_cli.datasets.pairs import find_image_pairs
from dbdn_cli.metrics.luma import extract_luma
from dbdn_cli.metrics.perceptual import PerceptualMetrics
from dbdn_cli.metrics.psnr import compute_psnr
from dbdn_cli.utils.devices import get_usable_cpu_count, resolve_device

SCALE = 4
BLOCK_SIZE = 64
COLUMNS = ("Luma PSNR", "Edge gradient ratio", "Residual noise", "Checkerboard", "LPIPS", "DISTS")


def add_laplace_noise(image, sigma, rng):
    shape = (image.height, image.width, rng.choice([1, 3]))
    noisy = np.asarray(image) + rng.laplace(0, sigma / np.sqrt(2), shape)
    return Image.fromarray(noisy.round().clip(0, 255).astype(np.uint8))


def degrade_mildly(hr, rng):
    image = Image.fromarray(hr).filter(ImageFilter.BoxBlur(rng.uniform(0, 2.5)))
    image = image.resize((len(hr) // SCALE,) * 2, Image.Resampling.HAMMING)
    image = add_laplace_noise(image, rng.uniform(0, 6), rng)
    if rng.random() < 0.3:
        return scoring.compress_with_pillow(
            image, "AVIF", quality=int(rng.uniform(45, 75)), speed=8
        )
    return scoring.compress_with_pillow(image, "JPEG", quality=int(rng.uniform(50, 90)))


def degrade_heavily(hr, rng):
    image = Image.fromarray(hr).filter(ImageFilter.GaussianBlur(rng.uniform(1, 3)))
    image = image.resize((round(len(hr) / rng.uniform(2, 5)),) * 2, Image.Resampling.BILINEAR)
    image = add_laplace_noise(image, rng.uniform(3, 16), rng)
    image = scoring.compress_with_pillow(image, "JPEG", quality=int(rng.uniform(35, 80)))
    image = image.resize((len(hr) // SCALE,) * 2, Image.Resampling.BICUBIC)
    image = add_laplace_noise(image, rng.uniform(0, 10), rng)
    return scoring.compress_with_pillow(image, "JPEG", quality=int(rng.uniform(30, 75)))


def load_pair_crops(options, reporter):
    lr_paths, lr_size = (
        find_image_pairs(*options.pairs, SCALE, reporter).lr_paths,
        options.crop_size // SCALE,
    )
    for hr_path in scoring.subsample_paths(list(lr_paths), options.max_images):
        hr, lr = map(scoring.read_rgb, (hr_path, lr_paths[hr_path]))
        top, left = ((size - lr_size) // 2 for size in lr.shape[:2])
        if top >= 0 and left >= 0:
            hr_crop = hr[top * SCALE :, left * SCALE :][: options.crop_size, : options.crop_size]
            yield hr_crop.copy(), lr[top : top + lr_size, left : left + lr_size].copy()


def compute_gradient_magnitude(image):
    luma = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    return np.hypot(cv2.Sobel(luma, -1, 1, 0), cv2.Sobel(luma, -1, 0, 1))


def measure_edge_gradient_ratio(hr, sr):
    hr_gradient, sr_gradient = map(compute_gradient_magnitude, (hr, sr))
    is_edge = cv2.GaussianBlur(hr_gradient, (0, 0), 1.5) > 120
    hr_sum, sr_sum = (cv2.dilate(g, None)[is_edge].sum() for g in (hr_gradient, sr_gradient))
    return sr_sum / hr_sum if is_edge.any() else np.nan


def compute_detail_energy(image):
    return np.square(image - cv2.GaussianBlur(image, (0, 0), 3)).mean(2)


def measure_residual_noise(hr, sr):
    is_flat = cv2.blur(compute_detail_energy(hr), (9, 9)) < 9
    return np.sqrt(compute_detail_energy(sr)[is_flat]).mean() if is_flat.any() else np.nan


def measure_checkerboard_energy(sr):
    detail, block_count = sr - cv2.blur(sr, (SCALE, SCALE)), len(sr) // BLOCK_SIZE
    axes = (block_count, BLOCK_SIZE // SCALE, SCALE)
    blocks = detail[: block_count * BLOCK_SIZE, : block_count * BLOCK_SIZE].reshape(*axes, *axes, 3)
    return np.sqrt(blocks.mean((1, 4)).var((1, 3)).mean())


def measure_image(hr, sr, perceptual_metrics):
    """Return one value per column: NaN where `hr` has no edge, or no flat region."""
    hr_values, sr_values = hr.astype(np.float32), sr.astype(np.float32)
    return [
        compute_psnr(extract_luma(hr, SCALE), extract_luma(sr, SCALE)),
        measure_edge_gradient_ratio(hr_values, sr_values),
        measure_residual_noise(hr_values, sr_values),
        measure_checkerboard_energy(sr_values),
        *perceptual_metrics(hr, sr).values(),
    ]


def main():
    parser = scoring.create_parser(__doc__, ["restore", "photo"])
    parser.add_argument("--pairs", nargs=2, type=Path, metavar=("HR", "LR"), help="real ×4 pairs")
    parser.add_argument("--crop-size", type=int, default=384, help="in HR pixels")
    options = parser.parse_args()
    if options.crop_size < BLOCK_SIZE or options.crop_size % SCALE:
        parser.error(f"--crop-size must be a multiple of {SCALE}, and at least {BLOCK_SIZE}")
    reporter, rng = ConsoleReporter(silent=False), np.random.default_rng(0)
    crops = list(scoring.load_center_crops(options, options.crop_size))
    datasets = {
        "Mild": [(hr, np.asarray(degrade_mildly(hr, rng))) for hr in crops],
        "Heavy": [(hr, np.asarray(degrade_heavily(hr, rng))) for hr in crops],
        "Real": list(load_pair_crops(options, reporter)) if options.pairs else [],
    }
    datasets = {label: pairs for label, pairs in datasets.items() if pairs}
    if not datasets:
        parser.error("--data or --pairs must contain an image as large as --crop-size")
    device, thread_count = resolve_device("auto"), get_usable_cpu_count()
    perceptual_metrics = PerceptualMetrics(["lpips", "dists"], device, thread_count, reporter)
    names = [*options.models, REAL_ESRGAN] if options.baselines else options.models
    print(f"| Inputs | Model | {' | '.join(COLUMNS)} |\n| --- | --- |{' ---: |' * len(COLUMNS)}")
    for label, pairs in datasets.items():
        hr_images, lr_images = zip(*pairs, strict=True)
        for name in names:
            results = zip(
                hr_images, scoring.upscale_images(options, name, SCALE, lr_images), strict=True
            )
            means = np.nanmean([measure_image(hr, sr, perceptual_metrics) for hr, sr in results], 0)
            cells = [f"{mean:.2f}" for mean in means[:4]] + [f"{mean:.3f}" for mean in means[4:]]
            print(f"| {label} ({len(pairs)}) | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
