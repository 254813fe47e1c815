"""Runs each method on one crop of an image."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dbdn_cli.comparison import inputs
from dbdn_cli.comparison.inputs import LoadedImage
from dbdn_cli.comparison.methods import (
    InferenceOptions,
    Method,
    convert_channels,
    interpolate_pixels,
    parse_sources,
    upscale_pixels,
)
from dbdn_cli.comparison.regions import Region, convert_to_opaque, select_region, upscale_region
from dbdn_cli.images.formats import get_default_output_format
from dbdn_cli.images.pixels import Pixels
from dbdn_cli.metrics.luma import extract_luma
from dbdn_cli.metrics.psnr import compute_psnr
from dbdn_cli.metrics.ssim import SSIM_WINDOW, compute_ssim
from dbdn_cli.upscaling.estimation import TimeEstimator
from dbdn_cli.upscaling.sizing import MAX_SCALE
from dbdn_cli.utils.errors import DbdnError, Parameter, UsageError
from dbdn_cli.utils.progress import Reporter

# The default crop: its size in the output, and the bounds of its size in the input.
_PAGE_CROP_SIZE, _FIGURE_CROP_SIZE, _REFERENCE_CROP_SIZE = 480, 320, 128
_MIN_CROP_SIZE, _MAX_CROP_SIZE = 16, 240
_MAX_OUTPUT_CROP_SIZE = 2048


@dataclass(frozen=True, kw_only=True)
class ComparisonConfig:
    # If None, the input is generated from `reference_path`.
    image_path: Path | None
    reference_path: Path | None
    scale: float | None
    methods: list[Method]
    # Each is `[LABEL=]FILE`, an image that another tool upscaled.
    result_arguments: list[str]
    # Both are in pixels of `image_path`, or without one, of `reference_path`.
    center: tuple[int, int] | None
    crop_size: int | None
    is_figure: bool
    scores_whole_image: bool
    estimates_time: bool
    options: InferenceOptions


@dataclass(frozen=True)
class MethodResult:
    label: str
    crop: Pixels
    method: Method | None = None  # None for another tool's output
    scores: tuple[float, float] | None = None  # PSNR and SSIM
    estimated_seconds: float | None = None


@dataclass(frozen=True)
class Comparison:
    config: ComparisonConfig
    scale: float
    lr: LoadedImage
    hr: LoadedImage | None
    region: Region  # in pixels of `lr`
    results: list[MethodResult]  # the baseline first


def _load_images(
    config: ComparisonConfig, reporter: Reporter
) -> tuple[LoadedImage, LoadedImage | None, float]:
    """Return the input, the ground truth and the scale."""
    default_scales = {method.default_scale for method in config.methods if method.scales}
    default_scale = (default_scales.pop() if len(default_scales) == 1 else None) or 2
    scale = config.scale or default_scale
    if config.reference_path is None:
        assert config.image_path
        return inputs.load_first_frame(config.image_path, reporter), None, scale
    scale = inputs.check_integer_scale(scale, "reference")
    hr = inputs.load_first_frame(config.reference_path, reporter)
    if config.image_path is None:
        return inputs.generate_lr_image(hr, config.reference_path, scale), hr, scale
    lr = inputs.load_first_frame(config.image_path, reporter)
    lr, scale = inputs.match_lr_image(
        lr, hr, config.reference_path, scale if config.scale else None
    )
    if scale > MAX_SCALE:
        parameter = Parameter("reference", config.reference_path)
        raise DbdnError(t"{parameter}: is {scale} times the image; the maximum is {MAX_SCALE}.")
    return lr, hr, scale


def _select_crop(config: ComparisonConfig, lr: LoadedImage, scale: float) -> Region:
    unit = 1 if config.image_path else int(scale)  # the user's pixels per input pixel
    center = None
    if config.center:
        x, y = config.center
        center = x // unit, y // unit
        if not all(0 <= value < size for value, size in zip(center, lr.size, strict=True)):
            width, height = (size * unit for size in lr.size)
            parameter = Parameter("center", f"{x},{y}")
            raise UsageError(t"{parameter}: is outside the {width}×{height} image.")
    if config.crop_size:
        size, max_size = max(config.crop_size // unit, 1), int(_MAX_OUTPUT_CROP_SIZE / scale)
        if size > max_size:
            parameter = Parameter("size", config.crop_size)
            raise UsageError(t"{parameter}: must be at most {max_size * unit} at ×{scale:g}.")
    else:
        output_size = _FIGURE_CROP_SIZE if config.is_figure else _PAGE_CROP_SIZE
        if config.reference_path:
            output_size = _REFERENCE_CROP_SIZE
        size = min(max(int(output_size / scale), _MIN_CROP_SIZE), _MAX_CROP_SIZE)
    return select_region(lr.opaque, size, center)


def _load_result(
    argument: str, lr: LoadedImage, scale: int, reporter: Reporter
) -> tuple[str, Pixels]:
    label, (source, *others) = parse_sources("results", argument)
    if others:
        raise UsageError(t"{Parameter('results', argument)}: expected one file.")
    sr = inputs.load_first_frame(Path(source), reporter)
    if tuple(size // scale for size in sr.size) != lr.size:
        raise DbdnError(
            f"{source}: is {sr.size[0]}×{sr.size[1]}, but a ×{scale} result "
            f"is {lr.size[0] * scale}×{lr.size[1] * scale}."
        )
    return label or Path(source).name, sr.opaque


def _list_methods(config: ComparisonConfig, reporter: Reporter) -> list[Method]:
    """Return the baseline, then the other methods."""
    name = "bicubic" if config.reference_path else "lanczos"
    baselines = [method for method in config.methods if method.interpolation == name]
    others = [method for method in config.methods if method not in baselines]
    return [*(baselines or [Method(name, reporter)]), *others]


def _estimate_encoding(estimator: TimeEstimator, lr: LoadedImage, scale: float) -> float:
    pixel_count = round(lr.size[0] * lr.size[1] * scale**2)
    output_format = get_default_output_format(lr.format)
    return estimator.estimate_encoding_seconds(output_format, lr.is_lossless, pixel_count)


def run_comparison(config: ComparisonConfig, reporter: Reporter) -> Comparison:
    with reporter.track_step("Reading the image"):
        lr, hr, scale = _load_images(config, reporter)
    region = _select_crop(config, lr, scale)
    # The region that is upscaled and scored, and the position of the crop in it.
    scored_region = Region(0, 0, *lr.size) if config.scores_whole_image else region
    offset = region.left - scored_region.left, region.top - scored_region.top
    output_crop = Region(*offset, region.width, region.height).multiply(scale)
    hr_luma = None
    if hr:
        min_size = SSIM_WINDOW + 2 * int(scale)
        if min(scored_region.width, scored_region.height) * scale < min_size:
            raise DbdnError(
                t"The crop is too small to score: it needs {min_size} output pixels on each side. "
                t"Use a larger image or {Parameter('size')}."
            )
        hr_luma = extract_luma(scored_region.multiply(scale).crop(hr.opaque), int(scale))

    def create_result(
        label: str, sr: Pixels, method: Method | None = None, seconds: float | None = None
    ) -> MethodResult:
        scores = None
        if hr and hr_luma is not None:
            lumas = hr_luma, extract_luma(convert_channels(sr, hr.opaque.shape[2]), int(scale))
            scores = compute_psnr(*lumas), compute_ssim(*lumas)
        crop = convert_to_opaque(output_crop.crop(sr).copy())
        return MethodResult(label, crop, method, scores, seconds)

    file_results = []
    for argument in config.result_arguments:
        integer_scale = inputs.check_integer_scale(scale, "results")
        label, sr = _load_result(argument, lr, integer_scale, reporter)
        sr = convert_channels(scored_region.multiply(scale).crop(sr), lr.opaque.shape[2])
        file_results.append(create_result(label, sr))

    results, methods = [], _list_methods(config, reporter)
    encoding_seconds = 0.0  # the same for every method
    with reporter.track_progress("Comparing", len(methods), "fraction") as update:
        for index, method in enumerate(methods):
            update(index, method.short_label)
            upscaler = method.create_upscaler(scale, config.options)
            upscale = partial(upscale_pixels, upscaler, scale)
            if hr and method.interpolation:
                upscale = partial(interpolate_pixels, method.interpolation, int(scale))
            sr = upscale_region(lr.pixels, scored_region, scale, upscale)
            seconds = None
            if config.estimates_time:
                estimator = TimeEstimator(upscaler)
                encoding_seconds = encoding_seconds or _estimate_encoding(estimator, lr, scale)
                seconds = estimator.estimate_seconds(*lr.size) + encoding_seconds
            results.append(create_result(method.short_label, sr, method, seconds))
    return Comparison(config, scale, lr, hr, region, results + file_results)
