"""Reads the image to compare on, and its ground truth."""

from dataclasses import dataclass, replace
from pathlib import Path

from dbdn_cli.comparison.methods import convert_channels
from dbdn_cli.comparison.regions import convert_to_opaque
from dbdn_cli.images import resample
from dbdn_cli.images.formats import ImageFormat
from dbdn_cli.images.pixels import Pixels
from dbdn_cli.images.read import open_image
from dbdn_cli.utils.errors import DbdnError, Parameter, UsageError
from dbdn_cli.utils.progress import Reporter

_MAX_MEGAPIXELS = 1000


@dataclass(frozen=True)
class LoadedImage:
    pixels: Pixels
    opaque: Pixels  # 8-bit, on white
    icc: bytes | None
    format: ImageFormat
    is_lossless: bool

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[1], self.pixels.shape[0]


def load_first_frame(path: Path, reporter: Reporter) -> LoadedImage:
    if path.is_dir():
        raise DbdnError(f"{path}: is a directory. Name one image in it.")
    image = open_image(path)
    frames = image.frames
    raster = frames[0].raster
    if raster.width * raster.height > _MAX_MEGAPIXELS * 10**6:
        raise DbdnError(f"{path}: larger than {_MAX_MEGAPIXELS:,} MP. Compare on a part of it.")
    if len(frames) > 1:
        reporter.warning(f"{path}: only the first of its {len(frames):,} frames is compared.")
    pixels = raster.collect()
    return LoadedImage(
        pixels, convert_to_opaque(pixels), frames[0].metadata.icc, image.format, image.lossless
    )


def check_integer_scale(scale: float, parameter_name: str) -> int:
    if scale != int(scale):
        parameter = Parameter("scale", f"{scale:g}")
        raise UsageError(t"{parameter}: must be an integer with {Parameter(parameter_name)}.")
    return int(scale)


def generate_lr_image(hr: LoadedImage, hr_path: Path, scale: int) -> LoadedImage:
    """Downscale as the benchmark protocol does."""
    if min(hr.size) < scale:
        raise DbdnError(f"{hr_path}: too small to score at ×{scale}.")
    lr = resample.downscale(resample.crop_to_multiple(hr.opaque, scale), scale)
    return replace(hr, pixels=lr, opaque=lr)


def match_lr_image(
    lr: LoadedImage, hr: LoadedImage, hr_path: Path, scale: int | None
) -> tuple[LoadedImage, int]:
    """Return `lr` with the channels of `hr`, and the ratio of their sizes: `scale`, if given."""
    (width, height), (hr_width, hr_height) = lr.size, hr.size
    expected = f"{scale} times" if scale else "an integer multiple of"
    scale = scale or max(max(hr.size) // max(lr.size), 1)
    if (hr_width // scale, hr_height // scale) != lr.size:
        raise DbdnError(
            t"{Parameter('reference', hr_path)}: {hr_width}×{hr_height} is not {expected} "
            t"the image's {width}×{height}. To downscale the reference instead, name no image."
        )
    pixels = convert_channels(lr.opaque, hr.opaque.shape[2])
    icc = lr.icc if pixels.shape == lr.opaque.shape else hr.icc
    return replace(lr, pixels=pixels, opaque=pixels, icc=icc), scale
