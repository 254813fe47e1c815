"""One method's crop, as the figure and the viewer show it."""

from dataclasses import dataclass

from PIL import Image

from dbdn_cli.comparison.regions import convert_to_opaque
from dbdn_cli.images.color import convert_to_srgb
from dbdn_cli.images.image_file import Frame
from dbdn_cli.images.metadata import Metadata
from dbdn_cli.images.pillow_conversion import convert_to_pillow
from dbdn_cli.images.pixels import Pixels
from dbdn_cli.images.raster import Raster

GROUND_TRUTH_LABEL = "ground truth"


@dataclass(frozen=True)
class Panel:
    label: str
    image: Image.Image
    caption: str = ""
    # The command line that upscales the whole image with this method.
    command: str = ""


def create_display_image(pixels: Pixels, icc: bytes | None = None) -> Image.Image:
    """Return an opaque 8-bit sRGB image of `pixels`, whose color profile is `icc`."""
    pixels = convert_to_opaque(pixels)
    if icc:
        frame = Frame(Raster.from_pixels(pixels), Metadata(icc=icc))
        pixels = convert_to_srgb(frame).raster.collect()
    return convert_to_pillow(pixels).convert("RGB")


def format_scores(psnr: float, ssim: float) -> str:
    return f"{format_psnr(psnr)}/{ssim:.4f}"


def format_psnr(psnr: float) -> str:
    return f"{psnr:.2f}".replace("inf", "∞")
