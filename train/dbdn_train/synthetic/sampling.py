"""The random values and the compositing that the renderers share."""

import numpy as np
from numpy.random import Generator

from dbdn_cli.images.pixels import Pixels


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def sample_color_pair(rng: Generator) -> tuple[Pixels, Pixels]:
    """Return a foreground and a background: saturated, arbitrary, or dark and light."""
    if rng.random() < 0.15:  # most of the values are near 0 or 255
        return 255 * rng.beta(0.2, 0.2, 3), 255 * rng.beta(0.2, 0.2, 3)
    if rng.random() < 0.3:
        return rng.uniform(0, 255, 3), rng.uniform(0, 255, 3)
    dark = np.full(3, rng.choice([0, rng.uniform(0, 90)]))
    light = np.full(3, rng.choice([255, rng.uniform(170, 255)]))
    foreground, background = (dark, light) if rng.random() < 0.65 else (light, dark)
    return (rng.uniform(0, 255, 3) if rng.random() < 0.25 else foreground), background


def round_to_uint8(values: Pixels) -> Pixels:
    return values.round().clip(0, 255).astype(np.uint8)


def blend_colors(coverage: Pixels, foreground: Pixels, background: Pixels) -> Pixels:
    """`coverage` is (H, W) or (H, W, 3), from 0 to 1."""
    return round_to_uint8(background + np.atleast_3d(coverage) * (foreground - background))
