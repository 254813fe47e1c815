"""Evaluates every combination of dataset, scale and degradation."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from dbdn_cli.benchmark.evaluate import PAIRED, Evaluation, PerceptualScorer, Task, evaluate
from dbdn_cli.benchmark.methods import create_predictor
from dbdn_cli.benchmark.results import PrecomputedResults
from dbdn_cli.benchmark.saving import ImageSaver
from dbdn_cli.comparison.methods import InferenceOptions, Method
from dbdn_cli.datasets.pairs import find_image_pairs
from dbdn_cli.datasets.testsets import Dataset, get_directory_label, resolve_datasets
from dbdn_cli.images.pixels import Pixels
from dbdn_cli.utils.devices import get_usable_cpu_count, resolve_device
from dbdn_cli.utils.errors import Parameter, UsageError
from dbdn_cli.utils.progress import Reporter

_STANDARD_SCALES = [2, 3, 4]


@dataclass(frozen=True, kw_only=True)
class BenchmarkConfig:
    dataset_names: list[str]
    data_paths: list[Path]
    lr_data_path: Path | None  # requires one of `data_paths`, and replaces the degradations
    scales: list[int]  # if empty, that of the pairs or every native scale of the models
    methods: list[Method]
    degradation_names: list[str]
    metric_names: list[str]  # in addition to PSNR and SSIM
    result_arguments: list[str]  # each is `[LABEL=]PATH[,PATH…]`
    options: InferenceOptions
    save_directory: Path | None
    overwrite: bool
    with_crops: bool


def _create_perceptual_scorer(
    config: BenchmarkConfig, thread_count: int, reporter: Reporter
) -> PerceptualScorer:
    if not config.metric_names:
        return lambda hr, sr: {}
    from dbdn_cli.metrics.perceptual import PerceptualMetrics

    # The metrics run in torch, which has no WebGPU backend.
    device = "cpu" if config.options.device == "webgpu" else resolve_device(config.options.device)
    return PerceptualMetrics(config.metric_names, device, thread_count, reporter)


def _warn_about_infinite_psnr(evaluation: Evaluation, reporter: Reporter) -> None:
    images = (image for scores in evaluation.methods for image in scores.images)
    if names := sorted({image.name for image in images if math.isinf(image.psnr)}):
        reporter.warning(f"Reproduced exactly, so PSNR is infinite: {', '.join(names)}.")


def _list_settings(config: BenchmarkConfig, reporter: Reporter) -> list[tuple[Dataset, int, str]]:
    """Return each dataset, scale and degradation, and download the datasets."""
    if config.lr_data_path:
        hr_path, requested_scale = config.data_paths[0], next(iter(config.scales), None)
        pairs = find_image_pairs(hr_path, config.lr_data_path, requested_scale, reporter)
        label = get_directory_label(hr_path)
        dataset = Dataset(label, list(pairs.lr_paths), is_standard=False, lr_paths=pairs.lr_paths)
        return [(dataset, pairs.scale, PAIRED)]
    native_scales = {scale for method in config.methods for scale in method.scales}
    default_scales = [scale for scale in _STANDARD_SCALES if scale in native_scales]
    scales = list(dict.fromkeys(config.scales)) or default_scales or _STANDARD_SCALES
    return [
        (load_dataset(scale), scale, degradation)
        for load_dataset in resolve_datasets(config.dataset_names, config.data_paths, reporter)
        for scale in scales
        for degradation in config.degradation_names
    ]


def _add_results(tasks: list[Task], argument: str, reporter: Reporter) -> list[Path]:
    """Add another tool's outputs to the tasks that it has any for, and return their paths."""
    dataset_labels = [task.dataset.label for task in tasks]
    scale_count = len({task.scale for task in tasks})
    results = PrecomputedResults(argument, dataset_labels, scale_count, reporter)
    if results.label == "bicubic" or any(results.label in task.predictors for task in tasks):
        parameter = Parameter("results", argument)
        raise UsageError(t"{parameter}: another method has the label {results.label}.")
    missing_settings = []
    for task in tasks:
        if predictor := results.create_predictor(task.dataset, task.scale, task.degradation):
            task.predictors[results.label] = predictor
        else:
            missing_settings.append(f"{task.dataset.label} ×{task.scale}")
    if len(missing_settings) == len(tasks):
        raise results.create_empty_error(tasks[0].dataset, tasks[0].scale)
    if missing_settings:
        reporter.warning(f"{results.label} has no images for {', '.join(missing_settings)}.")
    return results.paths


def run_benchmark(config: BenchmarkConfig, reporter: Reporter) -> Iterator[Evaluation]:
    """Yield each evaluation as soon as it is complete. All arguments are checked first."""
    if config.options.device not in ("auto", "webgpu"):
        resolve_device(config.options.device)  # raises before any download
    get_predictor = cache(partial(create_predictor, options=config.options, reporter=reporter))
    tasks = []
    for dataset, scale, degradation in _list_settings(config, reporter):
        predictors = {method.label: get_predictor(method, scale) for method in config.methods}
        tasks.append(Task(dataset, scale, degradation, predictors))
    result_paths = []
    for argument in dict.fromkeys(config.result_arguments):
        result_paths += _add_results(tasks, argument, reporter)
    saver = None
    if config.save_directory:
        saver = ImageSaver(config.save_directory, tasks, result_paths, config.overwrite)
    thread_count = config.options.thread_count or get_usable_cpu_count()
    score_perceptual = _create_perceptual_scorer(config, thread_count, reporter)

    def save_output(task: Task, label: str, hr_path: Path, sr: Pixels) -> None:
        if saver:
            saver.save_image(task, label, hr_path, sr)

    for task in tasks:
        on_output = partial(save_output, task)
        evaluation = evaluate(
            task, score_perceptual, on_output, thread_count, reporter, config.with_crops
        )
        _warn_about_infinite_psnr(evaluation, reporter)
        yield evaluation
