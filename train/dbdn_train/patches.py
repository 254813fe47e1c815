"""Samples training batches. A patch depends only on the seed, the step and its index in the batch,
so a resumed or distributed run sees identical data.

Stored recipes depend on the order of the calls to `rng`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from torch.utils.data import Dataset

from dbdn_cli.images.pixels import Pixels, convert_to_rgb
from dbdn_cli.images.resample import crop_to_multiple
from dbdn_train.augmentation import augment_colors, blur_chroma, flip_images, sample_event
from dbdn_train.degradation import sample_choice, sample_degradation
from dbdn_train.image_cache import CachedImage, Images
from dbdn_train.recipe import Recipe
from dbdn_train.synthetic import textures
from dbdn_train.synthetic.patterns import render_pattern
from dbdn_train.synthetic.text import render_text

# LR pixels of context around a patch, so that it is downscaled as in the full image.
_KERNEL_PADDING = 3
# The range of a random LR offset, which varies the position of a codec's block grid.
_CODEC_BLOCK_SIZE = 8
# Gaussian sigmas that make a sharply downscaled image resemble one from a lens or a scanner.
_BLUR_SIGMA_RANGE = (0.3, 0.65)


class Batch(NamedTuple):
    """The images are uint8 (N, H, W, 3). A DataLoader converts each field to a tensor."""

    lr: Pixels
    hr: Pixels
    teacher_fractions: Pixels


class _Location(NamedTuple):
    image: CachedImage
    pixels: Pixels
    top: int
    left: int


def _crop_square(pixels: Pixels, top: int, left: int, size: int) -> Pixels:
    return pixels[top : top + size, left : left + size]


class PatchDataset(Dataset[Batch]):
    """Item `step` is the patches at `indices` of that step's batch."""

    def __init__(
        self,
        images: Images,
        recipe: Recipe,
        scale: int,
        seed: int,
        indices: range,
        font_paths: Sequence[Path] = (),
    ) -> None:
        self.images, self.recipe, self.scale = images, recipe, scale
        self.seed, self.indices = seed, indices
        self.hr_size = recipe.get_hr_patch_size(scale)
        self.lr_size = self.hr_size // scale
        self.renderers: dict[str, Callable[[Pixels, int, Generator], Pixels]] = {
            "text": partial(render_text, font_paths=font_paths),
            "screentone": textures.render_screentone,
            "dither": textures.render_dither,
            "weave": textures.render_weave,
            "gradient": textures.render_gradient,
            "pattern": render_pattern,
        }

    def __getitem__(self, step: int) -> Batch:
        rngs = (np.random.default_rng([self.seed, step, index]) for index in self.indices)
        return Batch(*map(np.stack, zip(*map(self._sample_patch, rngs), strict=True)))

    def _sample_location(self, rng: Generator) -> _Location:
        image = self.images[rng.integers(len(self.images))]
        pixels = crop_to_multiple(image.load_pixels(), self.scale)
        stride = self.scale if self.recipe.aligned_patches else 1
        top, left = (
            stride * int(rng.integers((size - self.hr_size) // stride + 1))
            for size in pixels.shape[:2]
        )
        return _Location(image, pixels, top, left)

    def _measure_detail(self, location: _Location) -> float:
        patch = _crop_square(location.pixels, location.top, location.left, self.hr_size)
        return cv2.norm(patch[1:, 1:], patch[:-1, :-1], cv2.NORM_L1)

    def _crop_region(self, location: _Location, padding: int) -> Pixels:
        """Return the patch with `padding` pixels of context, mirrored at the image's borders."""
        (_, pixels, top, left), size = location, self.hr_size
        above, before = min(top, padding), min(left, padding)
        region = pixels[top - above : top + size + padding, left - before : left + size + padding]
        below, after = region.shape[0] - above - size, region.shape[1] - before - size
        borders = (padding - above, padding - below, padding - before, padding - after)
        return cv2.copyMakeBorder(region, *borders, cv2.BORDER_REFLECT)

    def _sample_patch(self, rng: Generator) -> tuple[Pixels, Pixels, float]:
        candidates = [self._sample_location(rng) for _ in range(self.recipe.candidate_count)]
        image, pixels, top, left = location = max(candidates, key=self._measure_detail)
        if not image.lr:
            return self._generate_pair(location, rng)
        y, x = top // self.scale, left // self.scale
        lr = _crop_square(image.lr.load_pixels(), y, x, self.lr_size)
        lr, hr = flip_images([lr, _crop_square(pixels, top, left, self.hr_size)], rng)
        return lr, hr, 0.0

    def _generate_pair(self, location: _Location, rng: Generator) -> tuple[Pixels, Pixels, float]:
        scale, recipe = self.scale, self.recipe
        probabilities = recipe.synthetic.probabilities
        source_name = sample_choice(probabilities.items(), rng) if probabilities else None
        is_photographic = source_name in (None, "pattern")
        kernels = None if is_photographic else recipe.synthetic.kernels
        degradation = sample_degradation(recipe, rng, kernels)
        offset_range = _CODEC_BLOCK_SIZE if degradation.has_fixed_block_grid else 0

        region = self._crop_region(location, (_KERNEL_PADDING + offset_range // 2) * scale)
        if source_name:
            region = self.renderers[source_name](region, scale, rng)
        [region] = flip_images([region], rng)
        if is_photographic and sample_event(recipe.blur_probability, rng):
            region = cv2.GaussianBlur(region, (5, 5), rng.uniform(*_BLUR_SIGMA_RANGE))
        if not source_name and sample_event(recipe.augmentation.chroma_blur, rng):
            region = blur_chroma(region, rng)
        region = augment_colors(region, recipe.augmentation, rng)
        if rng.random() < recipe.inputs.gray_probability:
            region = cv2.cvtColor(region, cv2.COLOR_RGB2GRAY)[..., None]

        lr_region = degradation.apply(region, scale, rng)
        y, x = (_KERNEL_PADDING + rng.integers(max(offset_range, 1), size=2)).tolist()
        lr = _crop_square(lr_region, y, x, self.lr_size)
        hr = _crop_square(region, y * scale, x * scale, self.hr_size)
        return convert_to_rgb(lr), convert_to_rgb(hr), degradation.teacher_fraction
