"""Random changes to a uint8 RGB image, before it is degraded."""

import cv2
import numpy as np
from numpy.random import Generator

from dbdn_cli.images.pixels import Pixels
from dbdn_train.recipe import Augmentation
from dbdn_train.synthetic.sampling import round_to_uint8, sample_log_uniform

_SATURATION_RANGE = (1.2, 1.9)
_CONTRAST_RANGE = (0.04, 0.4)
_CHROMA_SIGMA_RANGE = (0.6, 1.8)


def sample_event(probability: float, rng: Generator) -> bool:
    """A `probability` of 0 does not advance `rng`, so that a new key changes no older recipe."""
    return bool(probability) and rng.random() < probability


def flip_images(images: list[Pixels], rng: Generator) -> list[Pixels]:
    """Apply one of the eight flips and rotations to all `images`."""
    if rng.random() < 0.5:
        images = [cv2.transpose(image) for image in images]
    if (flip_code := int(rng.integers(-1, 3))) < 2:
        images = [cv2.flip(image, flip_code) for image in images]
    return images


def blur_chroma(image: Pixels, rng: Generator) -> Pixels:
    """Demosaicing and JPEG leave most photos with softer chroma than a downscaled crop has."""
    gray = cv2.cvtColor(image.astype(np.float32), cv2.COLOR_RGB2GRAY)[..., None]
    chroma = cv2.GaussianBlur(image - gray, (0, 0), rng.uniform(*_CHROMA_SIGMA_RANGE))
    return round_to_uint8(gray + chroma)


def augment_colors(image: Pixels, augmentation: Augmentation, rng: Generator) -> Pixels:
    if sample_event(augmentation.channel_permutation, rng):
        image = image.take(rng.permutation(3), axis=2)
    if sample_event(augmentation.saturation, rng):
        gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None].astype(np.float32)
        image = round_to_uint8(gray + rng.uniform(*_SATURATION_RANGE) * (image - gray))
    if sample_event(augmentation.low_contrast, rng):
        contrast = sample_log_uniform(rng, *_CONTRAST_RANGE)
        image = round_to_uint8(contrast * image + rng.uniform(0, 255 * (1 - contrast)))
    return image
