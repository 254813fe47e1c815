import pytest
from helpers import compute_reference_scores, make_noise, make_photo
from hypothesis import given
from hypothesis import strategies as st

from dbdn_cli.metrics.luma import extract_luma
from dbdn_cli.metrics.psnr import compute_psnr
from dbdn_cli.metrics.ssim import compute_ssim


@given(
    height=st.integers(19, 200),
    width=st.integers(19, 60),
    border=st.integers(2, 4),
    channels=st.sampled_from([1, 3]),
    noise_amplitude=st.sampled_from([2, 20, 255]),
    flat=st.booleans(),
)
def test_psnr_and_ssim_noisy_image_match_scikit_image(
    height, width, border, channels, noise_amplitude, flat
):
    hr = make_photo(height, width)[..., :channels]
    if flat:  # float32 variances suffer cancellation in bright flat regions
        hr[: height // 2], hr[height // 2 :] = 255, 0
    sr = hr ^ (make_noise(*hr.shape) % noise_amplitude)
    psnr, ssim = compute_reference_scores(hr, sr, border)
    lumas = [extract_luma(pixels, border) for pixels in (hr, sr)]
    assert compute_psnr(*lumas) == pytest.approx(psnr, abs=0.001)
    assert compute_ssim(*lumas) == pytest.approx(ssim, abs=0.0002)
