"""Regular and smooth textures, which a model must not mistake for noise or aliasing."""

import cv2
import numpy as np
from numpy.random import Generator

from dbdn_cli.images.pixels import Pixels
from dbdn_train.synthetic.sampling import (
    blend_colors,
    round_to_uint8,
    sample_color_pair,
    sample_log_uniform,
)

# In LR pixels. The minimum is just above the Nyquist limit.
_PERIOD_RANGE = (2.15, 9)
_BAYER_MATRIX = np.array([[0, 8, 2, 10], [12, 4, 14, 6], [3, 11, 1, 9], [15, 7, 13, 5]]) / 16


def _compute_phase(size: int, period: float, angle: float) -> Pixels:
    """Return each pixel's position, in periods, along the direction `angle`."""
    y, x = np.ogrid[:size, :size]
    phase: Pixels = (x * np.cos(angle) + y * np.sin(angle)) / period
    return phase


def _render_screen(photo: Pixels, scale: int, rng: Generator) -> Pixels:
    """Return the ink coverage of a grid of dots or lines."""
    period = scale * sample_log_uniform(rng, *_PERIOD_RANGE)
    angle = rng.normal(np.pi / 4, 0.02) if rng.random() < 0.4 else rng.uniform(0, np.pi)
    u, v = (_compute_phase(len(photo), period, a) % 1 - 0.5 for a in (angle, angle + np.pi / 2))
    distance = np.abs(u) if rng.random() < 0.2 else np.hypot(u, v)
    radius: Pixels = np.array(rng.uniform(0.12, 0.5))
    if rng.random() < 0.4:  # a halftone of the photo
        radius = cv2.blur(photo[..., 1], (4 * scale, 4 * scale)) * (0.6 / 255)
    coverage: Pixels = ((radius - distance) * period + 0.5).clip(0, 1)
    return coverage


def render_screentone(photo: Pixels, scale: int, rng: Generator) -> Pixels:
    """Two screens, bounded by flat regions and crossed by ink lines."""
    size = len(photo)
    field = cv2.resize(rng.random((4, 4)), (size, size), interpolation=cv2.INTER_CUBIC)
    first, second = (_render_screen(photo, scale, rng) for _ in range(2))
    coverage = np.where(field > rng.uniform(0.4, 0.9), first, second)
    if rng.random() < 0.6:
        coverage[field < rng.uniform(0.2, 0.5)] = rng.random() < 0.2
    ink = round_to_uint8(coverage * 255)
    for _ in range(rng.integers(6)):
        center, axes = rng.integers(size, size=2), rng.integers(size // 8, 2 * size, size=2)
        angle, thickness = rng.uniform(0, 180), int(rng.integers(1, 3 * scale))
        cv2.ellipse(ink, center.tolist(), axes.tolist(), angle, 0, 360, 255, thickness, cv2.LINE_AA)
    colors = (np.zeros(3), np.full(3, 255)) if rng.random() < 0.5 else sample_color_pair(rng)
    return blend_colors(ink / 255, *colors)


def render_dither(photo: Pixels, scale: int, rng: Generator) -> Pixels:
    """Two colors on the LR pixel grid: a one-bit screentone, ordered dither or a small tile."""
    lr_photo, variant = np.ascontiguousarray(photo[::scale, ::scale]), rng.random()
    if variant < 0.4:
        screentone = render_screentone(lr_photo, 1, rng)[..., 1]
        bits = screentone > screentone.mean()
    else:
        tile = _BAYER_MATRIX if variant < 0.6 else rng.random(rng.integers(1, 7, 2).tolist())
        thresholds = np.pad(tile, (0, len(lr_photo)), "wrap")[: len(lr_photo), : len(lr_photo)]
        bits = thresholds < (lr_photo[..., 1] / 255 if variant < 0.52 else rng.uniform(0.2, 0.8))
    return blend_colors(bits.repeat(scale, 0).repeat(scale, 1), *sample_color_pair(rng))


def _sample_smooth_field(size: int, rng: Generator) -> Pixels:
    """Return a flat color, a ramp or a low-order polynomial, unrounded."""
    amplitude = 0 if rng.random() < 0.15 else sample_log_uniform(rng, 2, 120)
    degree, channel_count = rng.choice([1, 1, 2, 4]), rng.choice([1, 3])
    basis = np.polynomial.legendre.legvander(np.linspace(-1, 1, size), degree)
    coefficients = rng.uniform(-1, 1, (channel_count, degree + 1, degree + 1)) / (degree + 1)
    variation = (basis @ coefficients @ basis.T).transpose(1, 2, 0)
    field: Pixels = rng.uniform(0, 255, 3) + amplitude * variation
    return field


def render_gradient(photo: Pixels, scale: int, rng: Generator) -> Pixels:
    return round_to_uint8(_sample_smooth_field(len(photo), rng))


def render_weave(photo: Pixels, scale: int, rng: Generator) -> Pixels:
    """One to three sinusoids, mostly faint, over a gradient or the photo."""
    angle = rng.choice([0, np.pi / 4, *rng.uniform(0, np.pi, 2)])
    period, waves = sample_log_uniform(rng, *_PERIOD_RANGE), []
    for _ in range(rng.choice([1, 2, 2, 3])):
        phase = _compute_phase(len(photo), scale * period, angle) + rng.random()
        waves.append(np.sin(2 * np.pi * phase))
        angle += np.pi / 2 if rng.random() < 0.7 else rng.uniform(0, np.pi)
        if rng.random() < 0.4:
            period = sample_log_uniform(rng, *_PERIOD_RANGE)
    weave = waves[0] * waves[-1] if rng.random() < 0.3 else np.sum(waves, 0)
    weave = (weave - weave.mean()) * sample_log_uniform(rng, 1, 25) / (weave.std() + 1e-3)
    tint = 1 if rng.random() < 0.8 else rng.uniform(0, 1.3, 3)
    background = photo if rng.random() < 0.35 else _sample_smooth_field(len(photo), rng)
    return round_to_uint8(background + weave[..., None] * tint)
