"""Formats a comparison as a page, a figure or JSON."""

import io
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dbdn_cli.comparison.figure import draw_figure, draw_overview
from dbdn_cli.comparison.inputs import LoadedImage
from dbdn_cli.comparison.panels import (
    GROUND_TRUTH_LABEL,
    Panel,
    create_display_image,
    format_scores,
)
from dbdn_cli.comparison.regions import Region
from dbdn_cli.comparison.runner import Comparison, MethodResult
from dbdn_cli.utils.formatting import format_duration

_OVERVIEW_SIZE = 640

# Returns the command line that upscales the whole image as for this result, or "".
type CommandFormatter = Callable[[MethodResult], str]


def _is_resized(result: MethodResult, scale: float) -> bool:
    return bool(result.method and result.method.is_resized(scale))


def _format_label(result: MethodResult, comparison: Comparison) -> str:
    if result.method is None:
        return result.label
    if result.method.interpolation:
        return "input" if comparison.scale == 1 else result.label
    notes = []
    if result.scores and _is_resized(result, comparison.scale):
        notes.append("resized")
    if comparison.config.options.ensemble:
        notes.append("self-ensemble")
    if (strength := comparison.config.options.strength) != 1:
        notes.append(f"strength {strength:g}")
    return f"{result.label} ({', '.join(notes)})" if notes else result.label


def _format_caption(result: MethodResult, with_time: bool) -> str:
    parts = [format_scores(*result.scores)] if result.scores else []
    if with_time and (seconds := result.estimated_seconds) is not None:
        duration = "under 1 s" if seconds < 1 else f"about {format_duration(seconds)}"
        parts.append(f"The whole image takes {duration}.")
    return " · ".join(parts)


def _build_panels(comparison: Comparison, format_command: CommandFormatter | None) -> list[Panel]:
    """Only a page has `format_command`, and shows commands and times."""
    panels = []
    if hr := comparison.hr:
        crop = comparison.region.multiply(comparison.scale).crop(hr.opaque)
        scope = "whole image" if comparison.config.scores_whole_image else "crop"
        image = create_display_image(crop, hr.icc)
        panels.append(Panel(GROUND_TRUTH_LABEL, image, f"PSNR/SSIM of the {scope}"))
    for result in comparison.results:
        panels.append(
            Panel(
                _format_label(result, comparison),
                create_display_image(result.crop, comparison.lr.icc),
                _format_caption(result, with_time=format_command is not None),
                format_command(result) if format_command else "",
            )
        )
    return panels


def _get_name(comparison: Comparison) -> str:
    path = comparison.config.image_path or comparison.config.reference_path
    assert path
    return path.name


def _get_overview_source(comparison: Comparison) -> tuple[LoadedImage, Region]:
    if comparison.hr:
        return comparison.hr, comparison.region.multiply(comparison.scale)
    return comparison.lr, comparison.region


def _get_user_region(comparison: Comparison) -> Region:
    """Return the crop in pixels of the first file that the user named."""
    return comparison.region.multiply(1 if comparison.config.image_path else comparison.scale)


def encode_figure(comparison: Comparison) -> bytes:
    image, region = _get_overview_source(comparison)
    title = f"{_get_name(comparison)}, ×{comparison.scale:g}"
    figure = draw_figure(image.opaque, image.icc, region, title, _build_panels(comparison, None))
    encoded = io.BytesIO()
    figure.save(encoded, "PNG")
    return encoded.getvalue()


def encode_page(comparison: Comparison, format_command: CommandFormatter) -> bytes:
    from dbdn_cli.comparison.pages import render_page

    image, region = _get_overview_source(comparison)
    panels = _build_panels(comparison, format_command)
    return render_page(
        Path(__file__).with_name("compare.html"),
        name=_get_name(comparison),
        scale=f"{comparison.scale:g}",
        input_size=comparison.lr.size,
        output_size=Region(0, 0, *comparison.lr.size).multiply(comparison.scale)[2:],
        region=_get_user_region(comparison),
        overview=draw_overview(image.opaque, image.icc, region, _OVERVIEW_SIZE, _OVERVIEW_SIZE),
        panels=panels,
        # The first method after the ground truth and the baseline.
        right_index=min(2 if comparison.hr else 1, len(panels) - 1),
        has_estimates=comparison.config.estimates_time,
        has_resized_scores=bool(comparison.hr)
        and any(_is_resized(result, comparison.scale) for result in comparison.results),
    )


def build_json(comparison: Comparison, format_command: CommandFormatter) -> dict[str, Any]:
    def encode_result(result: MethodResult) -> dict[str, Any]:
        encoded = {
            "model": result.label,
            "resized": _is_resized(result, comparison.scale),
            "estimated_seconds": result.estimated_seconds,
            "command": format_command(result) or None,
        }
        if result.scores:
            psnr, ssim = result.scores
            encoded |= {"psnr": psnr if math.isfinite(psnr) else None, "ssim": ssim}
        return encoded

    return {
        "scale": comparison.scale,
        "crop": _get_user_region(comparison)._asdict(),
        "results": list(map(encode_result, comparison.results)),
    }
