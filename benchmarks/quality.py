"""Prints the luma and chroma PSNR of dbdn's models and the baselines for many degradations.

python benchmarks/quality.py --baselines WEIGHTS --baseline-python PYTHON --data DIRECTORY... -s 2

Only center crops are scored, because the baselines are slow. `--degradations main` selects the
first six of `dbdn benchmark`. A model named NAME:float runs in float32.
"""

import numpy as np
import scoring
from baseline import BASELINE_SCALES, REAL_ESRGAN
from PIL import Image, ImageFilter

from dbdn_cli.degradations.degradation import Degradation
from dbdn_cli.degradations.presets import DEGRADATIONS
from dbdn_cli.metrics.luma import extract_luma
from dbdn_cli.metrics.psnr import compute_psnr

CROP_SIZE = 240
# BT.601 Cb and Cr, without their offset.
CHROMA_WEIGHTS = np.array([[-37.797, -74.203, 112], [112, -93.786, -18.214]]) / 255


def create_pillow_degradation(kernel=Image.Resampling.BICUBIC, blur=0.0, codec=None, **options):
    def degrade(hr, scale, rng):
        image = Image.fromarray(hr).filter(ImageFilter.GaussianBlur(blur * scale))
        image = image.resize((image.width // scale, image.height // scale), kernel)
        if codec:
            image = scoring.compress_with_pillow(image, codec, **options)
        return np.asarray(image)

    return degrade


def compress_twice(hr, scale, rng):
    compressed = scoring.compress_with_pillow(Image.fromarray(hr), "JPEG", quality=70)
    return DEGRADATIONS["jpeg75"](np.asarray(compressed), scale, rng)


MAIN = {
    name: DEGRADATIONS[name] for name in ("bicubic", "box", "aliased", "jpeg75", "jpeg40", "noise5")
}
SEEN = {
    "lanczos": Degradation("lanczos"),
    "jpeg90": Degradation(codec="jpeg", quality=90),
    "webp75": Degradation(codec="webp"),
}
UNSEEN = {
    "hamming": create_pillow_degradation(Image.Resampling.HAMMING),
    "gaussian": create_pillow_degradation(blur=0.4),
    "avif60": create_pillow_degradation(codec="AVIF", quality=60, speed=8),
    "jpeg2000": create_pillow_degradation(
        codec="JPEG2000", quality_layers=[10], irreversible=True, mct=1
    ),
    "gif": create_pillow_degradation(codec="GIF"),
    "jpeg15": Degradation(codec="jpeg", quality=15),
    "jpeg-twice": compress_twice,
}
GROUPS = {"main": MAIN, "other": SEEN | UNSEEN, "all": MAIN | SEEN | UNSEEN}


def extract_chroma(image, border):
    return image[border:-border, border:-border] @ CHROMA_WEIGHTS.T


def compute_luma_and_chroma_psnr(hr, sr, border):
    """Chroma is NaN for a gray image, whose infinite PSNR would hide the others."""
    luma_psnr = compute_psnr(extract_luma(hr, border), extract_luma(sr, border))
    if (hr == hr[..., :1]).all():
        return luma_psnr, np.nan
    return luma_psnr, compute_psnr(extract_chroma(hr, border), extract_chroma(sr, border))


def print_gains(degradation_names, lanczos_psnr, model_psnr):
    """Print a Markdown table. Each PSNR array has a luma and a chroma mean per degradation."""
    rows = {}
    for index, name in enumerate(degradation_names):
        rows[f"{name}*" if name in UNSEEN else name] = [index]
    if degradation_names == list(GROUPS["all"]):
        rows["Mean of the first six"] = range(len(MAIN))
    rows["Mean of all"] = range(len(degradation_names))
    print("| Input | Lanczos (dB) | " + " | ".join(model_psnr) + " |")
    print("| --- | ---: |" + " ---: |" * len(model_psnr))
    for label, indices in rows.items():
        reference = lanczos_psnr[indices].mean(0)
        gains = (psnr[indices].mean(0) - reference for psnr in model_psnr.values())
        cells = " | ".join(f"{luma:+.2f}, {chroma:+.2f}" for luma, chroma in gains)
        print(f"| {label} | {reference[0]:.2f}, {reference[1]:.2f} | {cells} |")


def main():
    parser = scoring.create_parser(__doc__, ["photo", "fast", "classic"])
    parser.add_argument("--degradations", choices=GROUPS, default="all")
    parser.add_argument("-s", "--scale", type=int, default=2)
    options = parser.parse_args()
    scale, degradations = options.scale, GROUPS[options.degradations]
    hr_images = list(scoring.load_center_crops(options, CROP_SIZE))
    if not hr_images:
        parser.error(f"--data must contain an image of at least {CROP_SIZE}×{CROP_SIZE}")
    rng = np.random.default_rng(0)
    lr_images = [degrade(hr, scale, rng) for degrade in degradations.values() for hr in hr_images]

    def score_method(name):
        sr_images = scoring.upscale_images(options, name, scale, lr_images)
        pairs = zip(hr_images * len(degradations), sr_images, strict=True)
        scores = [compute_luma_and_chroma_psnr(hr, sr, scale) for hr, sr in pairs]
        return np.nanmean(np.reshape(scores, (len(degradations), -1, 2)), axis=1)

    names = options.models
    if options.baselines:
        supported = (name for name, scales in BASELINE_SCALES.items() if scale in scales)
        names += [name for name in supported if name != REAL_ESRGAN]  # see restoration.py
    model_psnr = {name: score_method(name) for name in names}
    print(f"×{scale}, {len(hr_images)} images.")
    print("Luma and chroma, in dB over Lanczos; * is unseen in training.\n")
    print_gains(list(degradations), score_method("lanczos"), model_psnr)


if __name__ == "__main__":
    main()
