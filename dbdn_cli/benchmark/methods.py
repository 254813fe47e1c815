"""A method at one scale, as the benchmark scores it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from dbdn_cli.benchmark.costs import Cost, count_cost, list_pass_scales
from dbdn_cli.comparison.methods import InferenceOptions, Method, interpolate_pixels
from dbdn_cli.images.pixels import Pixels
from dbdn_cli.images.raster import Raster
from dbdn_cli.upscaling.runtime import Backend
from dbdn_cli.utils.progress import Reporter


@dataclass(frozen=True)
class Sample:
    """One HR and LR pair. `original_size` is the HR height and width before cropping."""

    path: Path
    scale: int
    original_size: tuple[int, ...]
    hr: Pixels
    lr: Pixels


@dataclass(frozen=True, kw_only=True)
class MethodDetails:
    """The defaults are those of a method that runs no network here."""

    is_ensemble: bool = False
    # Whether the model has no weights for the scale.
    is_resized: bool = False
    cost: Cost = field(default_factory=Cost)
    device: str | None = None
    precision: str | None = None


@dataclass(frozen=True)
class Predictor:
    predict: Callable[[Sample], Pixels]
    # Describes the calls of `predict` since its own last call.
    collect_details: Callable[[], MethodDetails] = MethodDetails


def create_interpolator(name: str) -> Predictor:
    return Predictor(lambda sample: interpolate_pixels(name, sample.scale, sample.lr))


def create_predictor(
    method: Method, scale: int, options: InferenceOptions, reporter: Reporter
) -> Predictor:
    if method.interpolation:
        return create_interpolator(method.interpolation)
    upscaler = method.create_upscaler(scale, options)
    model, runtime = upscaler.model, upscaler.runtime
    assert model and runtime
    if method.is_resized(scale):
        reporter.warning(f"{method.short_label} has no ×{scale} weights; its result is resized.")
    details = MethodDetails(
        is_ensemble=options.ensemble,
        is_resized=method.is_resized(scale),
        cost=count_cost(model, scale, options.ensemble),
    )

    pass_scale = list_pass_scales(model, scale)[0]
    # Device "auto" can move to a GPU between images, and a GPU can fall back to the CPU.
    backends: set[Backend] = set()

    def predict(sample: Sample) -> Pixels:
        raster = upscaler.upscale_raster(Raster.from_pixels(sample.lr), scale)
        backends.add(runtime.get_backend(pass_scale))
        sr = raster.collect()
        backends.add(runtime.get_backend(pass_scale))
        return sr

    def collect_details() -> MethodDetails:
        devices, precisions = zip(*sorted(backends), strict=True)
        backends.clear()
        if len(devices) > 1:
            reporter.warning(
                f"{method.short_label} ran on {' and '.join(devices)}. "
                "Name one device for a repeatable score."
            )
        return replace(details, device="+".join(devices), precision="+".join(precisions))

    return Predictor(predict, collect_details)
