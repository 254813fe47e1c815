"""Counts parameters and multiply-adds as the super-resolution literature does."""

from typing import NamedTuple

from dbdn_cli.models.catalog import Model
from dbdn_cli.upscaling.sizing import plan_passes

# The output size for which papers have stated multiply-adds since CARN (Ahn et al. 2018).
OUTPUT_WIDTH, OUTPUT_HEIGHT = 1280, 720
_ENSEMBLE_SIZE = 8


class Cost(NamedTuple):
    """None means unknown, or no network."""

    parameters: int | None = None
    multiply_adds: int | None = None


def list_pass_scales(model: Model, scale: int) -> list[int]:
    return [native_scale for native_scale, _ in plan_passes(1, 1, scale, model.scales)]


def count_cost(model: Model, scale: int, ensemble: bool) -> Cost:
    """Count every network pass that ×`scale` takes, without the overlap of tiles."""
    # 1280 is no multiple of 3, so plan a multiple of every scale and convert by area.
    size = 12 * OUTPUT_HEIGHT
    passes = plan_passes(size // scale, size // scale, scale, model.scales)
    descriptors = {step.scale: model.get_descriptor(step.scale) for step in passes}
    parameter_counts = [descriptor.parameter_count for descriptor in descriptors.values()]
    parameter_count = None if None in parameter_counts else sum(filter(None, parameter_counts))
    macs = 0.0
    for native_scale, (width, height) in passes:
        descriptor = descriptors[native_scale]
        if descriptor.counted_macs_per_pixel is None:
            return Cost(parameter_count)
        plane_count = 3 // descriptor.input_channels
        macs += descriptor.counted_macs_per_pixel * width * height * plane_count
    macs *= OUTPUT_WIDTH * OUTPUT_HEIGHT / size**2
    return Cost(parameter_count, round(macs * (_ENSEMBLE_SIZE if ensemble else 1)))
