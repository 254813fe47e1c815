"""Repeating patterns in perspective: railings, bricks, windows, cloth.

Downscaling turns such patterns into moiré, and photos contain too few to learn from.
"""

import cv2
import numpy as np
from numpy.random import Generator

from dbdn_cli.degradations.filters import resize_image
from dbdn_cli.images.pixels import Pixels
from dbdn_train.synthetic.sampling import round_to_uint8, sample_log_uniform

_OVERSAMPLING = 3
_SHAPES, _SHAPE_PROBABILITIES = ["row", "column", "box", "dot"], [0.38, 0.38, 0.18, 0.06]


def _sample_crop(photo: Pixels, size: int, rng: Generator) -> Pixels:
    top, left = rng.integers(max(1, len(photo) - size), size=2)
    return photo[top : top + size, left : left + size]


def _render_period(photo: Pixels, rng: Generator) -> Pixels:
    """One period of a pattern: bars and dots, on a plain color or on a crop of the photo."""

    def sample_color() -> list[float]:
        gain = sample_log_uniform(rng, 0.4, 1.4)
        return [gain * float(value) for value in _sample_crop(photo, 1, rng)[0, 0]]

    width, height = (round(_OVERSAMPLING * sample_log_uniform(rng, 4, 80)) for _ in range(2))
    background = _sample_crop(photo, int(rng.choice([1, 1, 4, 32, 128])), rng)
    result = cv2.resize(background, (width, height), interpolation=cv2.INTER_AREA)
    is_striped = rng.random() < 0.4
    for _ in range(rng.integers(1, 6)):
        x, y = int(rng.integers(width)), int(rng.integers(height))
        across, down = (round(n * sample_log_uniform(rng, 0.05, 0.6)) for n in (width, height))
        shape = "row" if is_striped else rng.choice(_SHAPES, p=_SHAPE_PROBABILITIES)
        if shape == "dot":
            cv2.circle(result, (width // 2, height // 2), min(across, down), sample_color(), -1)
        else:
            left, right = (0, width) if shape == "row" else (x, x + across)
            top, bottom = (0, height) if shape == "column" else (y, y + down)
            cv2.rectangle(result, (left, top), (right, bottom), sample_color(), -1)
    if rng.random() < 0.2:  # brick bond
        return np.vstack([result, np.roll(result, width // 2, 1)])
    return result


def _render_surface(photo: Pixels, rng: Generator) -> Pixels:
    """An oversampled pattern seen at an angle, perhaps curved, with the photo as lighting."""
    size, canvas_shape = len(photo), (len(photo) * _OVERSAMPLING,) * 2
    y, x = np.meshgrid(*[np.linspace(-1, 1, size)] * 2, indexing="ij")
    if rng.random() < 0.5:  # nearly axis-aligned
        angles = rng.normal(0, 0.08, 2)
    else:
        angles = rng.normal(0, 0.35, 2) + rng.uniform(0, np.pi)
    angles += np.array([0, np.pi / 2]) + rng.integers(2) * np.pi / 2
    depth = 1 + rng.uniform(-0.2, 0.2) * x + rng.uniform(-0.2, 0.2) * y
    u, v = ((np.cos(angle) * x + np.sin(angle) * y) / depth for angle in angles)
    if rng.random() < 0.25:
        v = v + rng.uniform(0, 0.25) * np.sin(u * rng.uniform(1, 4) + rng.uniform(0, 7))
    coordinates = np.dstack([u, v]).astype(np.float32) * (size * _OVERSAMPLING / 2)
    x_map, y_map = cv2.split(cv2.resize(coordinates, canvas_shape))
    period = _render_period(photo, rng)
    pattern = cv2.remap(period, x_map, y_map, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)
    crop = _sample_crop(photo, round(size * sample_log_uniform(rng, 0.1, 1)), rng)
    light = cv2.resize(crop, canvas_shape, interpolation=cv2.INTER_CUBIC)
    if rng.random() < 0.5:
        weight = rng.uniform(0.05, 0.5)
    else:
        weight, light = rng.uniform(0.2, 0.8), cv2.multiply(pattern, light, scale=1 / 128)
    return cv2.addWeighted(pattern, 1 - weight, light, weight, 0)


def render_pattern(photo: Pixels, scale: int, rng: Generator) -> Pixels:
    """Overlapping surfaces, with the blur and the grain of a camera."""
    size, canvas = len(photo), _render_surface(photo, rng)
    for _ in range(rng.integers(3)):
        center, extent = (rng.uniform(low, 1, 2) * len(canvas) for low in (0, 0.2))
        corners = cv2.boxPoints((center.tolist(), extent.tolist(), rng.uniform(0, 180)))
        mask = np.zeros(canvas.shape[:2], np.uint8)
        cv2.fillConvexPoly(mask, corners.astype(np.int32), 1)
        cv2.copyTo(_render_surface(photo, rng), mask, canvas)
    canvas = cv2.GaussianBlur(canvas, (7, 7), rng.uniform(0.3, 1.0))
    image = resize_image(canvas, size, size, "lanczos" if rng.random() < 0.6 else "box")
    return round_to_uint8(image + rng.normal(0, sample_log_uniform(rng, 0.4, 2), (size, size, 1)))
