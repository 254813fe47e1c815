"""The output size, and the network passes that reach it."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal, NamedTuple, Self

from dbdn_cli.images.geometry import Box, Transform
from dbdn_cli.upscaling.arguments import check_number
from dbdn_cli.upscaling.lengths import parse_length
from dbdn_cli.utils.errors import Parameter, UsageError

type Fit = Literal["contain", "cover"]

INTERPOLATION_NAMES = ("nearest", "bicubic", "lanczos")
# At an unchanged size, any other model is worth running: it may restore the image.
_UPSCALE_ONLY_NAMES = ("photo", "classic", "fast", *INTERPOLATION_NAMES)
DEFAULT_SCALE = 2
MAX_SCALE = 16  # of the network passes together
_MAX_INTERPOLATION_SCALE = 1024
DEFAULT_MAX_MEGAPIXELS = 4000
# Input pixels around a crop that are upscaled with it, so that its border has context.
_CROP_MARGIN = 24
_DEFAULT_DPI, _MAX_DPI = 300, 65_535  # JPEG stores 16 bits


@dataclass(frozen=True)
class ResizePlan:
    """What happens to one image. Sizes are (width, height)."""

    input_size: tuple[int, int]
    output_size: tuple[int, int]
    scale_factor: float  # before `output_size` was rounded
    box: Box | None = None  # the region of the input that the output shows; None for all of it
    dpi: float | None = None  # None scales the input's
    skips_network: bool = False
    warnings: tuple[str, ...] = ()

    @classmethod
    def from_scale(cls, width: int, height: int, scale_factor: float) -> Self:
        return cls((width, height), compute_scaled_size(width, height, scale_factor), scale_factor)

    @property
    def is_unchanged(self) -> bool:
        """Whether the output has exactly the input's pixels."""
        return self.skips_network and self.output_size == self.input_size

    @property
    def transform(self) -> Transform:
        return Transform(
            self.input_size, self.output_size, self.scale_factor, box=self.box, dpi=self.dpi
        )

    def get_input_region(self) -> tuple[int, int, int, int]:
        """Return the left, top, right and bottom of the input pixels that affect the output."""
        box, (width, height) = self.transform.region, self.input_size
        margin = _CROP_MARGIN / min(self.scale_factor, 1)
        left, top = (max(int(start - margin), 0) for start in box[:2])
        right, bottom = (math.ceil(stop + margin) for stop in box[2:])
        return left, top, min(right, width), min(bottom, height)

    def add_warning(self, warning: str) -> Self:
        return replace(self, warnings=(*self.warnings, warning))


def _center_span(input_length: int, output_length: int, scale_factor: float) -> tuple[float, float]:
    overflow = input_length * scale_factor - output_length
    if overflow < 1e-6:
        return 0, input_length
    # At an integer scale, an offset of half an output pixel would need a blurring resize.
    offset = overflow // 2 if scale_factor.is_integer() else overflow / 2
    return offset / scale_factor, (offset + output_length) / scale_factor


@dataclass(frozen=True)
class OutputSize:
    """A scale factor, or a width, height or both in pixels. `parse` validates them."""

    scale: float | None = None
    width: int | None = None
    height: int | None = None
    dpi: float | None = None
    fit: Fit = "contain"
    is_physical: bool = False  # whether `width` or `height` was given in cm, mm or inches
    restores: bool = False  # whether the model also runs on an input of exactly this size

    @classmethod
    def parse(
        cls,
        scale: float | None = None,
        width: int | str | None = None,
        height: int | str | None = None,
        dpi: float | None = None,
        fit: str = "contain",
        model: object = None,
    ) -> Self:
        """`model` is a Model or its name. An interpolation has a higher maximum `scale`."""
        if scale is not None:
            max_scale = _MAX_INTERPOLATION_SCALE if model in INTERPOLATION_NAMES else MAX_SCALE
            check_number("scale", scale, 1, max_scale)
            scale = float(scale)
        if dpi is not None:
            check_number("dpi", dpi, 1, _MAX_DPI)
            dpi = float(dpi)
        pixel_counts, is_physical = {}, False
        for name, value in (("width", width), ("height", height)):
            if value is None:
                continue
            if scale is not None:
                raise UsageError(t"Give {Parameter('scale')} or {Parameter(name)}, not both.")
            length = parse_length(name, value, dpi or _DEFAULT_DPI)
            pixel_counts[name] = length.pixel_count
            is_physical |= length.is_physical
        if fit not in ("contain", "cover"):
            raise UsageError(t"{Parameter('fit', str(fit))}: choose contain or cover.")
        if fit == "cover" and len(pixel_counts) < 2:
            raise UsageError(
                t"{Parameter('fit', fit)} needs {Parameter('width')} and {Parameter('height')}."
            )
        return cls(
            scale,
            pixel_counts.get("width"),
            pixel_counts.get("height"),
            dpi or (_DEFAULT_DPI if is_physical else None),
            "cover" if fit == "cover" else "contain",
            is_physical,
            model is not None and getattr(model, "name", model) not in _UPSCALE_ONLY_NAMES,
        )

    @property
    def label(self) -> str:
        """The suffix for file names: x2, x1.5, w6000 or w1920h1080."""
        sizes = [f"{axis}{size}" for axis, size in (("w", self.width), ("h", self.height)) if size]
        return "".join(sizes) or f"x{self.scale or DEFAULT_SCALE:g}"

    def _needs_model(self, scale_factor: float) -> bool:
        return scale_factor > 1 or (scale_factor == 1 and self.restores)

    def _plan_cover(self, width: int, height: int, output_size: tuple[int, int]) -> ResizePlan:
        scale_factor = max(output_size[0] / width, output_size[1] / height)
        left, right = _center_span(width, output_size[0], scale_factor)
        top, bottom = _center_span(height, output_size[1], scale_factor)
        box = None if (right, bottom) == (width, height) else Box(left, top, right, bottom)
        plan = ResizePlan((width, height), output_size, scale_factor, box, self.dpi)
        if self._needs_model(scale_factor):
            return plan
        action = "was downscaled" if scale_factor < 1 else "was cropped" if box else "kept its size"
        warning = f"at {width}×{height} it is already large enough, so it {action}."
        return replace(plan, skips_network=True).add_warning(warning)

    def plan_resize(self, width: int, height: int) -> ResizePlan:
        if self.fit == "cover" and self.width and self.height:
            return self._plan_cover(width, height, (self.width, self.height))
        axes = ((self.width, width), (self.height, height))
        factors = [size / input_size for size, input_size in axes if size]
        scale_factor = min(factors, default=self.scale or DEFAULT_SCALE)
        if not factors or self._needs_model(scale_factor):
            return replace(ResizePlan.from_scale(width, height, scale_factor), dpi=self.dpi)
        dpi, warning = self.dpi, f"at {width}×{height} it is already large enough, so it kept its"
        if dpi and self.is_physical and scale_factor < 1:
            dpi = min(dpi / scale_factor, _MAX_DPI)
            warning += f" pixels, and prints at the requested size with {dpi:.0f} DPI."
        else:
            warning += " size."
        if self.restores:
            warning += " The model did not run; it does at a scale of 1."
        size = width, height
        return ResizePlan(size, size, 1, dpi=dpi, skips_network=True, warnings=(warning,))


def compute_scaled_size(width: int, height: int, scale_factor: float) -> tuple[int, int]:
    return int(width * scale_factor + 0.5), int(height * scale_factor + 0.5)


class NetworkPass(NamedTuple):
    scale: int
    # Width and height. The previous pass's output is downscaled to it, if that is larger.
    input_size: tuple[int, int]


def _compute_cost(scales: Sequence[int]) -> int:
    """Return the number of pixels that passes of `scales` take as input, per pixel of the image."""
    return sum(math.prod(scales[:index]) ** 2 for index in range(len(scales)))


@lru_cache
def _choose_scales(scale_factor: float, native_scales: tuple[int, ...]) -> tuple[int, ...]:
    """Return the cheapest sequence of `native_scales` whose product is at least `scale_factor`."""
    candidates = (
        scales
        for pass_count in range(1, 5)
        for scales in itertools.combinations_with_replacement(sorted(native_scales), pass_count)
        if math.prod(scales) >= scale_factor
    )
    return min(candidates, key=lambda scales: (_compute_cost(scales), math.prod(scales)))


def plan_passes(
    width: int, height: int, scale_factor: float, native_scales: Sequence[int]
) -> list[NetworkPass]:
    """Return passes that upscale a `width`×`height` image by at least `scale_factor`.

    The passes of a ×1 network, and those for a factor above `MAX_SCALE`, fall short of it.
    """
    if max(native_scales) == 1:
        return [NetworkPass(1, (width, height))]
    scale_factor = min(scale_factor, MAX_SCALE)
    output_width, output_height = compute_scaled_size(width, height, scale_factor)
    passes = []
    for scale in _choose_scales(scale_factor, tuple(native_scales)):
        passes.append(NetworkPass(scale, (width, height)))
        width, height = width * scale, height * scale
    if len(native_scales) == 1 and len(passes) > 1:
        # Powers of one scale are far apart: ×4 twice would compute 7 times the pixels of ×6.
        scale = native_scales[0]
        input_size = math.ceil(output_width / scale), math.ceil(output_height / scale)
        passes[-1] = NetworkPass(scale, input_size)
    return passes
