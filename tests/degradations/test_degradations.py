import numpy as np
import pytest
from helpers import compute_max_difference, load_image, make_noise, make_photo, save_image

from dbdn_cli.degradations.presets import DEGRADATIONS
from dbdn_cli.images import resample


def test_box_downscale_equals_block_means():
    hr, rng = make_noise(120, 90, 3), np.random.default_rng(0)
    means = hr.reshape(40, 3, 30, 3, 3).mean((1, 3))
    assert compute_max_difference(DEGRADATIONS["box"](hr, 3, rng), means) < 1


def test_noise5_flat_image_has_standard_deviation_5():
    gray, rng = np.full((120, 90, 3), 128, np.uint8), np.random.default_rng(0)
    assert DEGRADATIONS["noise5"](gray, 2, rng).std() == pytest.approx(5, abs=0.2)


@pytest.mark.parametrize("codec", ["jpeg75", "jpeg40"])
def test_jpeg_degradation_matches_pillow(codec):
    expected = load_image(
        save_image("a.jpg", resample.downscale(make_photo(96, 96), 2), quality=int(codec[4:]))
    )
    assert compute_max_difference(DEGRADATIONS[codec](make_photo(96, 96), 2, None), expected) <= 1
