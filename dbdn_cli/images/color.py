"""Color conversions for formats that cannot store the input's color space."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyvips

from dbdn_cli.images import vips
from dbdn_cli.images.image_file import Frame
from dbdn_cli.images.pixels import Pixels, expand_limited_range, get_max_value
from dbdn_cli.utils.errors import DbdnError

_DEFAULT_GAMMA = 1 / 2.2
# CICP code points. Viewers display the other transfers, such as BT.709's, as sRGB.
_SRGB_LIKE_PRIMARIES, _DISPLAY_P3 = range(8), 12
_HDR_TRANSFERS, _TRANSFER_EXPONENTS = (9, 10, 16, 18), {5: 2.8, 8: 1.0, 17: 2.6}
# x and y of white, red, green and blue.
_SRGB_CHROMATICITIES = np.array([0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06])
_BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)


def convert_cmyk_to_srgb(pixels: Pixels, icc: bytes | None) -> Pixels:
    result: Pixels = vips.apply_profile(vips.create_image(pixels, icc, "cmyk")).numpy()
    return result


def convert_to_srgb(frame: Frame) -> Frame:
    """Apply the frame's ICC profile to its pixels, and remove the profile."""
    icc, is_gray = frame.metadata.icc, frame.raster.channels < 3

    def convert_strip(strip: Pixels) -> Pixels:
        image = vips.apply_profile(vips.create_image(strip, icc))
        result: Pixels = image.numpy().reshape(*strip.shape[:2], -1)
        return np.delete(result, (0, 2), axis=2) if is_gray else result

    try:
        raster = frame.raster.map(convert_strip)
    except pyvips.Error:  # viewers also ignore an invalid profile
        raster = frame.raster
    return Frame(raster, replace(frame.metadata, icc=None))


def _encode_srgb(linear: Pixels) -> Pixels:
    return np.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


def _convert_colors(
    frame: Frame, exponent: float, matrix: Pixels | None, encode: Callable[[Pixels], Pixels]
) -> Frame:
    """Linearize with `exponent`, then apply `matrix` and `encode`."""
    color_channels = 3 if frame.raster.channels >= 3 else 1
    max_value = get_max_value(np.zeros(0, frame.raster.dtype))
    to_linear = (np.linspace(0, 1, max_value + 1) ** exponent).astype(np.float32)

    def convert_strip(strip: Pixels) -> Pixels:
        linear = to_linear[strip[..., :color_channels]]
        if matrix is not None:
            linear = (linear @ matrix.T).clip(0, 1)
        result = strip.copy()
        result[..., :color_channels] = (encode(linear) * max_value).round()
        return result

    return replace(frame, raster=frame.raster.map(convert_strip))


def _is_supported_cicp(primaries: int, transfer: int) -> bool:
    return transfer not in _HDR_TRANSFERS and primaries in (*_SRGB_LIKE_PRIMARIES, _DISPLAY_P3)


def apply_cicp(frame: Frame, primaries: int, transfer: int) -> Frame:
    """Apply CICP code points (ITU-T H.273): the transfer to the pixels, primaries as a profile."""
    if frame.metadata.icc:
        return frame
    if not _is_supported_cicp(primaries, transfer):
        raise DbdnError("HDR and BT.2020 color are not supported. Convert it to sRGB first.")
    if exponent := _TRANSFER_EXPONENTS.get(transfer):
        frame = _convert_colors(frame, exponent, None, _encode_srgb)
    if primaries != _DISPLAY_P3 or frame.raster.channels < 3:
        return frame
    p3_image = pyvips.Image.black(1, 1, bands=3).copy(interpretation="srgb").icc_transform("p3")
    return replace(frame, metadata=replace(frame.metadata, icc=p3_image.get("icc-profile-data")))


def _compute_cone_matrix(chromaticities: Pixels) -> Pixels:
    """The matrix from linear RGB to cone responses that are 1 for white."""
    x, y = chromaticities.reshape(4, 2).T
    cones = _BRADFORD @ np.array([x, y, 1 - x - y])
    white, primaries = cones[:, 0], cones[:, 1:]
    result: Pixels = primaries * np.linalg.solve(primaries, white) / white[:, None]
    return result


def _compute_srgb_matrix(chunk: bytes) -> Pixels | None:
    """The matrix for a cHRM chunk. None if the chunk is invalid or describes sRGB."""
    with suppress(ValueError), np.errstate(all="ignore"):
        chromaticities = np.frombuffer(chunk, ">u4") / 100_000
        if not np.allclose(chromaticities, _SRGB_CHROMATICITIES, atol=0.005):
            srgb_cones = _compute_cone_matrix(_SRGB_CHROMATICITIES)
            matrix = np.linalg.solve(srgb_cones, _compute_cone_matrix(chromaticities))
            return matrix.astype(np.float32) if np.isfinite(matrix).all() else None
    return None


def apply_png_chunks(frame: Frame) -> Frame:
    """Convert a PNG's color chunks into an ICC profile, or apply them to the pixels."""
    chunks = dict(frame.metadata.png_display)
    # The standard's order of precedence: cICP if supported, iCCP, sRGB, cHRM and gAMA.
    if len(cicp := chunks.get(b"cICP", b"")) == 4:
        primaries, transfer, _, is_full_range = cicp
        if _is_supported_cicp(primaries, transfer):
            raster = frame.raster if is_full_range else frame.raster.map(expand_limited_range)
            frame = Frame(raster, replace(frame.metadata, icc=None))
        return apply_cicp(frame, primaries, transfer)
    if frame.metadata.icc or b"sRGB" in chunks:
        return frame
    gamma = int.from_bytes(chunks.get(b"gAMA", b"")) / 100_000 or _DEFAULT_GAMMA
    matrix = _compute_srgb_matrix(chunks.get(b"cHRM", b"")) if frame.raster.channels >= 3 else None
    if matrix is None and abs(gamma - _DEFAULT_GAMMA) < 0.01:
        return frame
    return _convert_colors(frame, 1 / gamma, matrix, lambda linear: linear**_DEFAULT_GAMMA)
