"""Screen text and user interface elements, aligned to the LR pixel grid."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image

from dbdn_cli.images.pixels import Pixels
from dbdn_train.synthetic.fonts import HINTING_MODES, list_characters, render_glyph
from dbdn_train.synthetic.sampling import blend_colors, sample_color_pair, sample_log_uniform


def _render_lines(size: int, scale: int, font_path: Path, rng: Generator) -> Pixels:
    """Return the coverage, from 0 to 1, of lines of random characters."""
    canvas, characters = Image.new("L", (size, size)), list_characters(font_path)
    font_size = round(sample_log_uniform(rng, 8, 16 if rng.random() < 0.7 else 36))
    hinting = HINTING_MODES[rng.integers(len(HINTING_MODES))]
    # An image that was scrolled or cropped before downscaling is off the grid.
    x_offset, y_offset = rng.integers(scale, size=2).tolist() if rng.random() < 0.25 else (0, 0)
    baseline = y_offset + scale * int(rng.integers(font_size))
    while baseline < size + scale * font_size // 2:
        x = x_offset + scale * int(rng.integers(-font_size, size // scale // 4))
        line_end = size if rng.random() < 0.8 else rng.integers(size)
        while x < line_end:
            character = characters[rng.integers(len(characters))]
            glyph = render_glyph(font_path, font_size, hinting, character, scale)
            canvas.paste(
                255, (x + glyph.left, baseline - glyph.top), Image.fromarray(glyph.coverage)
            )
            x += glyph.advance
        baseline += scale * round(font_size * rng.uniform(1.05, 1.9))
    coverage: Pixels = np.asarray(canvas) / 255
    return coverage


def _draw_panels(background: Pixels, scale: int, rng: Generator) -> None:
    """Add faint rectangles and thin rules."""
    lr_size = len(background) // scale
    for _ in range(rng.integers(4)):
        lr_shape = rng.choice([1, 1, 2, rng.integers(1, lr_size), lr_size], 2)
        corner = rng.integers(lr_size, size=2) - lr_shape // 2
        (top, left), (bottom, right) = corner.clip(0) * scale, (corner + lr_shape) * scale
        opacity = rng.uniform(0.1, 1 if lr_shape.min() <= 2 else 0.4)
        panel = background[top:bottom, left:right]
        panel += opacity * (sample_color_pair(rng)[0] - panel)


def render_text(photo: Pixels, scale: int, rng: Generator, font_paths: Sequence[Path]) -> Pixels:
    size = len(photo)
    coverage = _render_lines(size, scale, font_paths[int(rng.integers(len(font_paths)))], rng)
    if rng.random() < 0.12:  # subpixel antialiasing
        shifts = (np.array([[1, 0, offset * scale / 3], [0, 1, 0]]) for offset in (1, 0, -1))
        coverage = np.dstack([cv2.warpAffine(coverage, shift, (size, size)) for shift in shifts])
    foreground, color = sample_color_pair(rng)
    background = np.full(photo.shape, photo if rng.random() < 0.2 else color, float)
    _draw_panels(background, scale, rng)
    return blend_colors(coverage, foreground, background)
