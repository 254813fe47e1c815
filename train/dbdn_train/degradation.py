"""Samples the degradation of one image from a recipe."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from numpy.random import Generator

from dbdn_cli.degradations.degradation import Degradation, Kernel
from dbdn_cli.degradations.stages import apply_stages
from dbdn_cli.images.pixels import Pixels
from dbdn_train.recipe import Recipe


class SampledDegradation(NamedTuple):
    apply: Callable[[Pixels, int, Generator], Pixels]
    teacher_fraction: float
    # Whether a codec's block grid starts at the corner of the image.
    has_fixed_block_grid: bool


def sample_choice[T](probabilities: Iterable[tuple[T, float]], rng: Generator) -> T | None:
    """Return None with the probability that the choices leave."""
    remaining = rng.random()
    for choice, probability in probabilities:
        remaining -= probability
        if remaining < 0:
            return choice
    return None


def sample_degradation(
    recipe: Recipe, rng: Generator, kernels: dict[Kernel, float] | None = None
) -> SampledDegradation:
    """`kernels` overrides those of `recipe.inputs`."""
    pipelines = [(pipeline, pipeline.probability) for pipeline in recipe.degradations]
    if pipelines and (pipeline := sample_choice(pipelines, rng)):
        apply = partial(apply_stages, pipeline.stages)
        return SampledDegradation(apply, pipeline.teacher_fraction, False)
    mix = recipe.inputs
    degradation = Degradation(
        kernel=sample_choice((kernels or mix.kernels).items(), rng) or "bicubic",
        noise=rng.uniform(0, mix.noise_sigma) if rng.random() < mix.noise else 0,
        gray_noise=rng.random() < 0.3,
        codec=sample_choice(mix.codecs.items(), rng),
        quality=int(rng.integers(*mix.quality, endpoint=True)),
    )
    return SampledDegradation(degradation, mix.teacher_fraction, degradation.codec is not None)
