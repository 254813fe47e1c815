"""`--compare`: the most detailed crop of an image, upscaled by Lanczos and by the model."""

import math
from functools import partial
from pathlib import Path
from typing import BinaryIO

from dbdn_cli.comparison.figure import draw_grid
from dbdn_cli.comparison.inputs import load_first_frame
from dbdn_cli.comparison.methods import upscale_pixels
from dbdn_cli.comparison.panels import Panel, create_display_image
from dbdn_cli.comparison.regions import Region, select_region, upscale_region
from dbdn_cli.upscaling.pipeline import RasterUpscaler
from dbdn_cli.utils.progress import SILENT_REPORTER

_PANEL_SIZE = 480
_MAX_NAME_LENGTH = 24


def write_comparison(file: BinaryIO, input_path: Path, upscaler: RasterUpscaler) -> None:
    image = load_first_frame(input_path, SILENT_REPORTER)
    plan = upscaler.plan_resize(*image.size)
    pixels, opaque = image.pixels, image.opaque
    if plan.box:
        left, top, right, bottom = map(math.ceil, plan.box)
        visible_region = Region(left, top, right - left, bottom - top)
        pixels, opaque = visible_region.crop(pixels), visible_region.crop(opaque)
    scale = max(plan.scale_factor, 1)
    region = select_region(opaque, max(int(_PANEL_SIZE / scale), 1))
    baseline = RasterUpscaler("lanczos", threads=1)
    upscalers = {"Input" if scale == 1 else "Lanczos": baseline}
    if plan.skips_network:
        upscalers["Large enough"] = baseline
    else:
        upscalers[f"dbdn {upscaler.model_name[-_MAX_NAME_LENGTH:]}"] = upscaler
    panels = []
    for label, panel_upscaler in upscalers.items():
        crop = upscale_region(pixels, region, scale, partial(upscale_pixels, panel_upscaler, scale))
        panels.append(Panel(f"{label}, ×{scale:.3g}", create_display_image(crop, image.icc)))
    draw_grid(panels, len(panels), captions_above=True).save(file, "PNG")
