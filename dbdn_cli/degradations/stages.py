"""Random degradations as stages that compose and repeat. docs/benchmark.md explains each key.

`msgspec.convert(tables, list[Stage])` validates the tables of a TOML file, whose key `type`
selects the stage. A pair is an inclusive range, sampled anew for each image.
"""

import math
from collections.abc import Sequence
from typing import Annotated

import cv2
import numpy as np
from msgspec import Meta, Struct, field
from msgspec.structs import asdict
from numpy.random import Generator

from dbdn_cli.degradations import filters
from dbdn_cli.degradations.degradation import Codec, Kernel, compress_image
from dbdn_cli.images.pixels import Pixels
from dbdn_cli.images.resample import crop_to_multiple

type Stage = Blur | Ringing | Resize | Noise | Sharpen | Compress | Palette | Choice | Repeat
type Range[T] = tuple[T, T]
type Size = tuple[int, int]  # height and width

Fraction = Annotated[float, Meta(ge=0, le=1)]
Weight = Annotated[float, Meta(gt=0, le=1e6)]
Sigma = Annotated[float, Meta(ge=0.01, le=8)]

_ASPECT_RATIO_RANGE = (0.25, 1)
_BLUR_EXPONENT_RANGE = (0.7, 2.5)
_SINC_RADIUS_RANGE = (3, 10)
_GRAIN_SIGMA_RANGE = (0.4, 1.5)
_CODEC_BLOCK_SIZE = 8


def sample_weighted[T](items: Sequence[T], weights: Sequence[float], rng: Generator) -> T:
    return items[rng.choice(len(items), p=np.divide(weights, sum(weights)))]


def _sample_key[T](weights: dict[T, float], rng: Generator) -> T:
    return sample_weighted(list(weights), list(weights.values()), rng)


def _sample_integer(bounds: Range[int], rng: Generator) -> int:
    return int(rng.integers(*bounds, endpoint=True))


def _sample_sigma(bounds: Range[float], image: Pixels, lr_size: Size, rng: Generator) -> float:
    """Convert from LR pixels, in which a recipe is independent of the scale, to `image` pixels."""
    return rng.uniform(*bounds) * len(image) / lr_size[0]


class _Stage(
    Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, tag_field="type", tag=str.lower
):
    probability: Fraction = 1

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if isinstance(value, tuple) and value[0] > value[1]:
                raise ValueError(f"`{name}` must be [min, max], not {list(value)}")


class Blur(_Stage, frozen=True):
    """An `amount` below 1 blends with the input, which gives the halo of a lens."""

    sigma: Range[Sigma]
    anisotropic_probability: Fraction = 0
    amount: Range[Fraction] = (1, 1)

    def apply(self, image: Pixels, lr_size: Size, rng: Generator) -> Pixels:
        sigma = _sample_sigma(self.sigma, image, lr_size, rng)
        if rng.random() < self.anisotropic_probability:
            blurred = filters.blur_anisotropic(
                image,
                sigma,
                aspect_ratio=rng.uniform(*_ASPECT_RATIO_RANGE),
                angle=rng.uniform(0, math.pi),
                exponent=rng.uniform(*_BLUR_EXPONENT_RANGE),
            )
        else:
            blurred = filters.blur_gaussian(image, sigma)
        return filters.blend_images(image, blurred, rng.uniform(*self.amount))


class Ringing(_Stage, frozen=True):
    """`cutoff` is a fraction of the current image's Nyquist frequency."""

    cutoff: Range[Annotated[float, Meta(ge=0.1, le=1)]] = (0.33, 1)

    def apply(self, image: Pixels, lr_size: Size, rng: Generator) -> Pixels:
        radius = _sample_integer(_SINC_RADIUS_RANGE, rng)
        return filters.apply_sinc_filter(image, rng.uniform(*self.cutoff), radius)


class Resize(_Stage, frozen=True):
    """`size` is a multiple of the final LR size, and is sampled log-uniformly."""

    size: Range[Annotated[float, Meta(ge=0.1, le=4)]] = (1, 1)
    kernels: Annotated[dict[Kernel, Weight], Meta(min_length=1)] = field(
        default_factory=lambda: {"bicubic": 1}
    )

    def apply(self, image: Pixels, lr_size: Size, rng: Generator) -> Pixels:
        factor = math.exp(rng.uniform(math.log(self.size[0]), math.log(self.size[1])))
        height, width = (max(round(length * factor), 1) for length in lr_size)
        return filters.resize_image(image, height, width, _sample_key(self.kernels, rng))


class Noise(_Stage, frozen=True):
    """Gaussian noise with `sigma` in 8-bit values.

    It can be equal in all channels (gray), spatially correlated (grain), or have a variance that
    grows with the signal (shot).
    """

    sigma: Range[Annotated[float, Meta(ge=0, le=255)]]
    gray_probability: Fraction = 0
    grain_probability: Fraction = 0
    shot_probability: Fraction = 0

    def apply(self, image: Pixels, lr_size: Size, rng: Generator) -> Pixels:
        shape = (*image.shape[:2], 1) if rng.random() < self.gray_probability else image.shape
        noise: Pixels = rng.standard_normal(shape, np.float32)
        if rng.random() < self.grain_probability:
            noise = filters.blur_gaussian(noise, rng.uniform(*_GRAIN_SIGMA_RANGE))
            noise /= np.sqrt(np.mean(noise**2))
        if rng.random() < self.shot_probability:
            noise = noise * np.sqrt(image / np.float32(128) + 0.05)
        noisy: Pixels = image + rng.uniform(*self.sigma) * noise
        return noisy.round().clip(0, 255).astype(np.uint8)


class Sharpen(_Stage, frozen=True):
    """An unsharp mask."""

    sigma: Range[Sigma]
    amount: Range[Annotated[float, Meta(ge=0, le=5)]]

    def apply(self, image: Pixels, lr_size: Size, rng: Generator) -> Pixels:
        blurred = filters.blur_gaussian(image, _sample_sigma(self.sigma, image, lr_size, rng))
        return filters.blend_images(image, blurred, -rng.uniform(*self.amount))


class Compress(_Stage, frozen=True):
    """Lossy compression, with the codec's block grid at a random offset, as after cropping."""

    quality: Range[Annotated[int, Meta(ge=1, le=100)]]
    codecs: Annotated[dict[Codec, Weight], Meta(min_length=1)] = field(
        default_factory=lambda: {"jpeg": 1}
    )

    def apply(self, image: Pixels, lr_size: Size, rng: Generator) -> Pixels:
        top, left = rng.integers(_CODEC_BLOCK_SIZE, size=2).tolist()
        padded = np.atleast_3d(cv2.copyMakeBorder(image, top, 0, left, 0, cv2.BORDER_REFLECT))
        quality = _sample_integer(self.quality, rng)
        return compress_image(padded, _sample_key(self.codecs, rng), quality)[top:, left:]


class Palette(_Stage, frozen=True):
    """Color quantization, as in a GIF."""

    colors: Range[Annotated[int, Meta(ge=2, le=256)]]
    dither_probability: Fraction = 0

    def apply(self, image: Pixels, lr_size: Size, rng: Generator) -> Pixels:
        dither = rng.random() < self.dither_probability
        return filters.quantize_colors(image, _sample_integer(self.colors, rng), dither)


class Branch(Struct, frozen=True, forbid_unknown_fields=True):
    stages: list[Stage]
    weight: Weight = 1


class Choice(_Stage, frozen=True):
    """One of `branches`, with a probability proportional to its weight."""

    branches: Annotated[list[Branch], Meta(min_length=1)]

    def apply(self, image: Pixels, lr_size: Size, rng: Generator) -> Pixels:
        branch = sample_weighted(self.branches, [branch.weight for branch in self.branches], rng)
        return _apply_sequence(branch.stages, image, lr_size, rng)


class Repeat(_Stage, frozen=True):
    """With the default `count`, this groups `stages` under one probability."""

    stages: list[Stage]
    count: Range[Annotated[int, Meta(ge=0, le=8)]] = (1, 1)

    def apply(self, image: Pixels, lr_size: Size, rng: Generator) -> Pixels:
        return _apply_sequence(self.stages * _sample_integer(self.count, rng), image, lr_size, rng)


def _apply_sequence(stages: list[Stage], image: Pixels, lr_size: Size, rng: Generator) -> Pixels:
    for stage in stages:
        if rng.random() < stage.probability:
            image = stage.apply(image, lr_size, rng)
    return image


def apply_stages(stages: list[Stage], hr: Pixels, scale: int, rng: Generator) -> Pixels:
    """Degrade uint8 `hr` of (H, W, 1 or 3) to (H // scale, W // scale, 1 or 3).

    If the stages end at another size, a bicubic resize follows.
    """
    lr_size = (hr.shape[0] // scale, hr.shape[1] // scale)
    image = _apply_sequence(stages, crop_to_multiple(hr, scale), lr_size, rng)
    return filters.resize_image(image, *lr_size, "bicubic")
