import numpy as np
import torch
from helpers import make_noise
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from dbdn_cli.images import resample


def resize_like_matlab(pixels, scale_factor, padding):
    """Torch's antialiased bicubic has MATLAB's kernel; symmetric padding gives its borders."""
    padded = np.pad(pixels, ((padding, padding), (padding, padding), (0, 0)), "symmetric")
    batch = torch.from_numpy(padded).double().permute(2, 0, 1)[None]
    height, width = (round(length * scale_factor) for length in padded.shape[:2])
    for size in ((height, padded.shape[1]), (height, width)):
        batch = functional.interpolate(batch, size, mode="bicubic", antialias=True)
        batch = (batch + 0.5).floor().clamp(0, 255)
    border = round(padding * scale_factor)
    return batch[0].permute(1, 2, 0).numpy()[border:-border, border:-border]


sizes = st.integers(3, 20)


@given(height=sizes, width=sizes, scale=st.integers(2, 4), channels=st.sampled_from([1, 3]))
def test_resample_bicubic_matches_matlab(height, width, scale, channels):
    hr = make_noise(height * scale, width * scale, channels)
    lr = resample.downscale(hr, scale)
    assert (lr == resize_like_matlab(hr, 1 / scale, 3 * scale)).all()
    assert (resample.upscale(lr, scale) == resize_like_matlab(lr, scale, 3)).all()
