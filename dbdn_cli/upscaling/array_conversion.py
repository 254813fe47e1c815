"""Converts the arrays, tensors and Pillow images of the Python API to pixels, and back."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

from dbdn_cli.images import exif
from dbdn_cli.images.geometry import Transform
from dbdn_cli.images.metadata import Metadata
from dbdn_cli.images.pillow_conversion import convert_from_pillow, convert_to_pillow
from dbdn_cli.images.pixels import Pixels
from dbdn_cli.upscaling.fork_guard import claim_libvips
from dbdn_cli.utils.errors import UsageError

if TYPE_CHECKING:
    from torch import Tensor

# Resampling and networks overshoot. A value that is further outside indicates another range.
_MAX_OVERSHOOT = 0.25


class InputBatch(NamedTuple):
    pixels: Pixels  # (N, H, W, C), uint8 or uint16
    # Converts the upscaled batch to the type of the input.
    convert_output: Callable[[Pixels, Transform], Any]


def _convert_array(array: Pixels) -> InputBatch:
    pixels = np.asarray(array) if array.ndim == 4 else np.atleast_3d(np.asarray(array))[None]
    if array.ndim not in (2, 3, 4) or not array.size or pixels.shape[3] > 4:
        is_channels_first = array.ndim in (3, 4) and array.size and array.shape[-3] <= 4
        raise UsageError(
            f"Expected (H, W), (H, W, C) or (N, H, W, C) with C from 1 to 4, not {array.shape}."
            + (" Move the channel axis to the end." if is_channels_first else "")
        )
    is_float = array.dtype.kind == "f"
    if is_float:
        low, high = array.min(), array.max()
        if not -_MAX_OVERSHOOT <= low <= high <= 1 + _MAX_OVERSHOOT:
            raise UsageError(
                f"Floating-point pixels must lie between 0 and 1, not {low:g} and {high:g}."
            )
        pixels = (pixels.astype(np.float32).clip(0, 1) * 65535).round().astype(np.uint16)
    elif array.dtype.kind == "u" and array.itemsize <= 2:
        pixels = pixels.astype(array.dtype.newbyteorder("="), copy=False)
    else:
        raise UsageError(f"Pixels must be uint8, uint16 or floating-point, not {array.dtype}.")

    def convert_output(batch: Pixels, transform: Transform) -> Pixels:
        if is_float:
            batch = (batch / np.float32(65535)).astype(array.dtype, copy=False)
        return batch if array.ndim == 4 else batch.reshape(batch.shape[1:3] + array.shape[2:])

    return InputBatch(pixels, convert_output)


def _convert_tensor(tensor: Tensor) -> InputBatch:
    import torch

    # NumPy has no bfloat16.
    values = tensor.float() if tensor.is_floating_point() else tensor
    pixels, convert_to_array = _convert_array(values.numpy(force=True))

    def convert_output(batch: Pixels, transform: Transform) -> Tensor:
        return torch.from_numpy(convert_to_array(batch, transform)).to(tensor.device, tensor.dtype)

    return InputBatch(pixels, convert_output)


def _transform_blocks(
    exif_data: bytes | None, xmp: bytes | str | None, transform: Transform
) -> dict[str, bytes | None]:
    tags = exif.parse_exif(exif_data)
    xmp = xmp.encode() if isinstance(xmp, str) else xmp
    resolution = tags.resolution if tags else None
    resolution = resolution if resolution and resolution.is_valid else None
    metadata = Metadata(exif=exif_data, xmp=xmp, resolution=resolution).transform(transform)
    return {"exif": metadata.exif and exif.PREFIX + metadata.exif, "xmp": metadata.xmp}


def _convert_pillow_image(image: Image.Image) -> InputBatch:
    info: dict[str, Any] = {key: image.info.get(key) for key in ("icc_profile", "exif", "xmp")}
    if image.mode == "F":
        array = np.atleast_3d(np.asarray(image))
    elif image.mode == "I":
        array = np.atleast_3d(np.asarray(image))
        if array.min(initial=0) < 0 or array.max(initial=0) > 65535:
            raise UsageError("An image of mode I must have values from 0 to 65535.")
        array = array.astype(np.uint16)
    elif image.mode == "CMYK":
        from dbdn_cli.images.color import convert_cmyk_to_srgb

        claim_libvips()
        array = convert_cmyk_to_srgb(np.asarray(image), info.pop("icc_profile", None))
    else:
        array = convert_from_pillow(image)
    pixels, convert_to_array = _convert_array(array)

    def convert_output(batch: Pixels, transform: Transform) -> Image.Image:
        result = convert_to_pillow(convert_to_array(batch, transform))
        # As with Image.resize, the pixels are not rotated, so the orientation tags stay valid.
        blocks = info | _transform_blocks(info["exif"], info["xmp"], transform)
        result.info.update((key, value) for key, value in blocks.items() if value)
        if transform.dpi:
            result.info["dpi"] = transform.dpi, transform.dpi
        elif "dpi" in image.info:
            result.info["dpi"] = tuple(float(d) * transform.scale_factor for d in image.info["dpi"])
        return result

    return InputBatch(pixels, convert_output)


def convert_input(image: Any) -> InputBatch:
    if isinstance(image, np.ndarray):
        return _convert_array(image)
    if isinstance(image, Image.Image):
        return _convert_pillow_image(image)
    # A caller that has a tensor has imported torch.
    if (torch := sys.modules.get("torch")) and torch.is_tensor(image):
        return _convert_tensor(image)
    raise UsageError(
        f"Expected a Pillow image, a NumPy array or a torch tensor, not {type(image).__name__}. "
        "For a file, call upscale_file."
    )
