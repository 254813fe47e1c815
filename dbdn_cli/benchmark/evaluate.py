"""Scores each method on one dataset, at one scale, with one degradation."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import cv2

from dbdn_cli.benchmark.methods import MethodDetails, Predictor, Sample, create_interpolator
from dbdn_cli.benchmark.published import PublishedResult, load_published_results
from dbdn_cli.comparison.methods import convert_channels
from dbdn_cli.comparison.regions import select_region
from dbdn_cli.datasets.testsets import Dataset
from dbdn_cli.degradations.presets import apply_preset
from dbdn_cli.images.pixels import Pixels
from dbdn_cli.images.read import read_opaque_pixels
from dbdn_cli.images.resample import crop_to_multiple
from dbdn_cli.metrics.luma import extract_luma
from dbdn_cli.metrics.psnr import compute_psnr
from dbdn_cli.metrics.ssim import SSIM_WINDOW, compute_ssim
from dbdn_cli.utils.errors import DbdnError
from dbdn_cli.utils.progress import Reporter
from dbdn_cli.utils.workers import map_with_progress

# The degradation name of a dataset that has its own LR images.
PAIRED = "paired"
_CROP_SIZE = 96
_MAX_CROP_COUNT = 5
_MIN_IMAGE_SIZE = 16  # VGG16 halves the size four times

# Maps an HR and an SR image to scores by metric name.
type PerceptualScorer = Callable[[Pixels, Pixels], dict[str, float]]


class Score(NamedTuple):
    name: str
    psnr: float
    ssim: float
    perceptual: dict[str, float]


@dataclass(frozen=True)
class MethodScores:
    model: str
    images: list[Score]
    details: MethodDetails

    @property
    def psnr(self) -> float:
        return fmean(image.psnr for image in self.images)

    @property
    def ssim(self) -> float:
        return fmean(image.ssim for image in self.images)

    @property
    def perceptual(self) -> dict[str, float]:
        names = self.images[0].perceptual
        return {name: fmean(image.perceptual[name] for image in self.images) for name in names}


class Crops(NamedTuple):
    """The most detailed region of an HR image, and that region from each method."""

    hr: Pixels
    sr: dict[str, Pixels]


@dataclass(frozen=True)
class Evaluation:
    dataset: str
    scale: int
    degradation: str
    bicubic: MethodScores
    methods: list[MethodScores]
    published: list[PublishedResult]
    crops: dict[int, Crops]  # by image index


@dataclass(frozen=True, eq=False)
class Task:
    """The methods to score on one dataset, at one scale, with one degradation."""

    dataset: Dataset
    scale: int
    degradation: str
    predictors: dict[str, Predictor]  # by label


def load_sample(dataset: Dataset, path: Path, scale: int, degradation: str) -> Sample:
    image = read_opaque_pixels(path)
    hr = crop_to_multiple(image, scale)
    if min(hr.shape[:2]) < max(SSIM_WINDOW + 2 * scale, _MIN_IMAGE_SIZE):
        raise DbdnError(f"{path}: too small to score at ×{scale}. Remove it from the dataset.")
    if degradation == PAIRED:
        lr = convert_channels(read_opaque_pixels(dataset.lr_paths[path]), hr.shape[2])
    else:
        lr = apply_preset(degradation, hr, scale)
    return Sample(path, scale, image.shape[:2], hr, lr)


def evaluate(
    task: Task,
    score_perceptual: PerceptualScorer,
    on_output: Callable[[str, Path, Pixels], None],
    thread_count: int,
    reporter: Reporter,
    with_crops: bool,
) -> Evaluation:
    """Score the task's methods, and always bicubic, which is the reference for their gains.

    `on_output` takes the label, the HR path and the scored image of each of the task's methods.
    """
    dataset, scale, degradation = task.dataset, task.scale, task.degradation
    paths, names = dataset.paths, dataset.list_image_names()
    predictors = {"bicubic": create_interpolator("bicubic")} | task.predictors
    crop_interval = math.ceil(len(paths) / _MAX_CROP_COUNT)
    crops: dict[int, Crops] = {}

    def score_image(index: int) -> dict[str, Score]:
        sample = load_sample(dataset, paths[index], scale, degradation)
        hr_luma = extract_luma(sample.hr, scale)
        if with_crops and index % crop_interval == 0:
            region = select_region(sample.hr, _CROP_SIZE)
            crops[index] = Crops(region.crop(sample.hr).copy(), {})
        scores = {}
        for label, predictor in predictors.items():
            sr = predictor.predict(sample)
            lumas = hr_luma, extract_luma(sr, scale)
            perceptual = {}
            if label in task.predictors:  # an unlisted bicubic is only the reference for PSNR
                perceptual = score_perceptual(sample.hr, sr)
                on_output(label, sample.path, sr)
            psnr, ssim = compute_psnr(*lumas), compute_ssim(*lumas)
            scores[label] = Score(names[index], psnr, ssim, perceptual)
            if index in crops:
                crops[index].sr[label] = region.crop(sr).copy()
        return scores

    cv2.setNumThreads(1)  # one image per thread is faster than OpenCV's thread pool
    title = f"{dataset.label} ×{scale}"
    rows = map_with_progress(score_image, range(len(paths)), thread_count, reporter, title)
    scores = {
        label: MethodScores(label, [row[label] for row in rows], predictor.collect_details())
        for label, predictor in predictors.items()
    }
    is_comparable = dataset.is_standard and degradation == "bicubic"
    return Evaluation(
        dataset.label,
        scale,
        degradation,
        scores["bicubic"],
        [scores[label] for label in task.predictors],
        load_published_results(dataset.label, scale) if is_comparable else [],
        dict(sorted(crops.items())),
    )
