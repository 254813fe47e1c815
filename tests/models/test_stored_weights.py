"""Weights that earlier releases wrote must give the pixels that those releases gave."""

import pytest
from helpers import (
    FIXTURES,
    compute_max_difference,
    compute_mean_difference,
    load_image,
    make_photo,
)

from dbdn_cli import Upscaler


@pytest.mark.parametrize("precision", ["int8", "float32"])
def test_upscaler_reproduces_released_pixels(precision):
    directory = FIXTURES / "0.3.0"
    upscaler = Upscaler(
        directory / "model.safetensors", full_precision=precision == "float32", device="cpu"
    )
    actual, expected = (
        upscaler(make_photo(24, 32)),
        load_image(directory / f"upscaled-{precision}.png"),
    )
    assert compute_max_difference(actual, expected) <= 1
    assert compute_mean_difference(actual, expected) < 0.01
