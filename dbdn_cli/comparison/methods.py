"""The methods that `compare` and `benchmark` take: interpolations, and models by scale."""

import os
import re
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from dbdn_cli.images import resample
from dbdn_cli.images.pillow_conversion import convert_to_pillow
from dbdn_cli.images.pixels import Pixels, convert_to_rgb
from dbdn_cli.images.raster import Raster
from dbdn_cli.models.catalog import Model, list_model_names
from dbdn_cli.models.downloads import is_url
from dbdn_cli.upscaling.pipeline import RasterUpscaler
from dbdn_cli.upscaling.sizing import INTERPOLATION_NAMES
from dbdn_cli.utils.errors import Parameter, UsageError
from dbdn_cli.utils.progress import Reporter


class LabeledSources(NamedTuple):
    label: str | None
    sources: list[str]


def _is_known_source(source: str) -> bool:
    is_name = source in list_model_names() or source.lower() in INTERPOLATION_NAMES
    return is_name or is_url(source) or os.path.exists(source)


def _split_sources(text: str) -> list[str]:
    # Shells expand `~` only at the start of a word.
    if os.path.exists(path := os.path.expanduser(text)):
        return [path]
    sources = re.split(r",(?=https?://)" if is_url(text) else ",", text)
    return [os.path.expanduser(source) for source in sources]


def parse_sources(parameter_name: str, argument: str) -> LabeledSources:
    """Parse `[LABEL=]SOURCE[,SOURCE…]`. A URL or an existing path may contain `=` and `,`."""
    candidates = [LabeledSources(None, _split_sources(argument))]
    for match in re.finditer("=", argument):
        label, sources = argument[: match.start()], _split_sources(argument[match.end() :])
        candidates.append(LabeledSources(label, sources))
    # If no source exists, the first `=` ends the label, and the caller reports the missing file.
    default = candidates[1] if "=" in argument else candidates[0]
    parsed = next((c for c in candidates if _is_known_source(c.sources[0])), default)
    if "" in (parsed.label, *parsed.sources):
        parameter = Parameter(parameter_name, argument)
        raise UsageError(t"{parameter}: expected PATH or LABEL=PATH,PATH, with no empty part.")
    return parsed


@dataclass(frozen=True, kw_only=True)
class InferenceOptions:
    strength: float = 1
    ensemble: bool
    full_precision: bool
    device: str
    thread_count: int | None


class Method:
    """One `--model` argument: an interpolation, a model, or one model for each scale."""

    def __init__(self, argument: str, reporter: Reporter) -> None:
        label, sources = parse_sources("model", argument)
        self._reporter = reporter
        self._sources_by_scale: dict[int, str] = {}
        self.interpolation: str | None = None
        # The label for pages and figures, which omits the host and query of a URL.
        self.short_label = self.label = label or argument
        self.default_scale: int | None = None
        if len(sources) == 1 and sources[0].lower() in INTERPOLATION_NAMES:
            self.interpolation = sources[0].lower()
            self.short_label = self.label = label or self.interpolation
            return
        parameter = Parameter("model", argument)
        if any(name.lower() in INTERPOLATION_NAMES for name in (self.label, *sources)):
            raise UsageError(t"{parameter}: only an interpolation can have its name.")
        for source in sources:
            model = Model(source, reporter)
            for scale in model.scales:
                if (first := self._sources_by_scale.setdefault(scale, source)) != source:
                    raise UsageError(
                        t"{parameter}: {first} and {source} are both ×{scale}. "
                        t"Give one model for each scale."
                    )
            if len(sources) == 1:
                self.short_label = label or model.name
                self.default_scale = model.default_scale if model.is_named else model.scales[0]

    @property
    def scales(self) -> list[int]:
        """The scales that the networks were trained for."""
        return sorted(self._sources_by_scale)

    def is_resized(self, scale: float) -> bool:
        return not self.interpolation and scale not in self.scales

    def get_source(self, scale: float) -> str:
        """Return the model of the smallest sufficient scale, or else of the largest one."""
        if self.interpolation:
            return self.interpolation
        native_scale = min((s for s in self.scales if s >= scale), default=self.scales[-1])
        return self._sources_by_scale[native_scale]

    def create_upscaler(self, scale: float, options: InferenceOptions) -> RasterUpscaler:
        if self.interpolation:
            return RasterUpscaler(self.interpolation, scale, threads=options.thread_count)
        return RasterUpscaler(
            self.get_source(scale),
            scale,
            strength=options.strength,
            ensemble=options.ensemble,
            full_precision=options.full_precision,
            device=options.device,
            threads=options.thread_count,
            reporter=self._reporter,
        )


def resolve_methods(arguments: list[str], reporter: Reporter) -> list[Method]:
    """Return one method for each distinct argument. Raises UsageError if two share a label."""
    methods: dict[str, Method] = {}
    for argument in dict.fromkeys(arguments):
        method = Method(argument, reporter)
        first = methods.setdefault(method.label, method)
        is_same_interpolation = method.interpolation and method.interpolation == first.interpolation
        if first is not method and not is_same_interpolation:
            parameter = Parameter("model", argument)
            raise UsageError(t"{parameter}: another model has the label {method.label}.")
    return list(methods.values())


def upscale_pixels(upscaler: RasterUpscaler, scale_factor: float, pixels: Pixels) -> Pixels:
    return upscaler.upscale_raster(Raster.from_pixels(pixels), scale_factor).collect()


def interpolate_pixels(name: str, scale: int, lr: Pixels) -> Pixels:
    """Upscale opaque 8-bit pixels as the benchmark protocol does: bicubic is MATLAB's."""
    if name == "bicubic":
        return resample.upscale(lr, scale)
    size = lr.shape[1] * scale, lr.shape[0] * scale
    sr = convert_to_pillow(lr).resize(size, Image.Resampling[name.upper()])
    return np.atleast_3d(np.asarray(sr))


def convert_channels(image: Pixels, channel_count: int) -> Pixels:
    """Convert between gray and RGB."""
    if image.shape[2] > channel_count:
        return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None]
    return convert_to_rgb(image) if channel_count == 3 else image
