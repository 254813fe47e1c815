"""Draws labeled crops side by side, and the figure that papers print."""

import math

import numpy as np
from PIL import Image, ImageDraw

from dbdn_cli.comparison.panels import Panel, create_display_image
from dbdn_cli.comparison.regions import Region
from dbdn_cli.comparison.text import LINE_HEIGHT, render_lines
from dbdn_cli.images.pillow_conversion import convert_to_pillow
from dbdn_cli.images.pixels import Pixels

_GAP = 8
_MIN_CELL_WIDTH = 180
_MIN_PANEL_SIZE = 256
_BOX_COLOR, _BOX_WIDTH = "red", 3


def _draw_caption(texts: list[str], width: int) -> Image.Image:
    masks = [mask for text in texts if text for mask in render_lines(text, width)]
    caption = Image.new("RGB", (width, _GAP + LINE_HEIGHT * len(masks)), "white")
    for index, mask in enumerate(masks):
        top = _GAP // 2 + index * LINE_HEIGHT + (LINE_HEIGHT - mask.height) // 2
        caption.paste("black", ((width - mask.width) // 2, top), mask)
    return caption


def draw_grid(panels: list[Panel], column_count: int, captions_above: bool = False) -> Image.Image:
    """Arrange panels of equal size in rows, each with its label and caption."""
    image_width, image_height = panels[0].image.size
    width = max(image_width, _MIN_CELL_WIDTH)
    captions = [_draw_caption([panel.label, panel.caption], width) for panel in panels]
    caption_height = max(caption.height for caption in captions)
    stride_x, stride_y = width + _GAP, image_height + caption_height
    row_count = math.ceil(len(panels) / column_count)
    grid = Image.new("RGB", (column_count * stride_x - _GAP, row_count * stride_y), "white")
    image_top, caption_top = (caption_height, 0) if captions_above else (0, image_height)
    for index, (panel, caption) in enumerate(zip(panels, captions, strict=True)):
        row, column = divmod(index, column_count)
        grid.paste(panel.image, (column * stride_x, row * stride_y + image_top))
        grid.paste(caption, (column * stride_x, row * stride_y + caption_top))
    return grid


def draw_overview(
    opaque: Pixels, icc: bytes | None, region: Region, max_width: int, max_height: int
) -> Image.Image:
    """Return the whole image, resized to the given bounds, with a box around `region`."""
    height, width = opaque.shape[:2]
    scale_factor = min(max_width / width, max_height / height)
    size = max(1, round(width * scale_factor)), max(1, round(height * scale_factor))
    resized = convert_to_pillow(opaque).resize(size, Image.Resampling.LANCZOS, reducing_gap=2)
    overview = create_display_image(np.atleast_3d(np.asarray(resized)), icc)
    box = region.multiply(scale_factor)
    # The outline surrounds the region, except at the image's border.
    corners = (
        max(box.left - _BOX_WIDTH, 0),
        max(box.top - _BOX_WIDTH, 0),
        min(box.left + box.width + _BOX_WIDTH, size[0]) - 1,
        min(box.top + box.height + _BOX_WIDTH, size[1]) - 1,
    )
    draw = ImageDraw.Draw(overview)
    draw.rectangle(corners, outline="white", width=_BOX_WIDTH + 1)  # visible on a red image too
    draw.rectangle(corners, outline=_BOX_COLOR, width=_BOX_WIDTH)
    return overview


def _magnify_panel(panel: Panel) -> Panel:
    """Repeat the pixels of a small crop, so that no interpolation hides the differences."""
    factor = math.ceil(_MIN_PANEL_SIZE / max(panel.image.size))
    size = panel.image.width * factor, panel.image.height * factor
    return Panel(panel.label, panel.image.resize(size, Image.Resampling.NEAREST), panel.caption)


def draw_figure(
    opaque: Pixels, icc: bytes | None, region: Region, title: str, panels: list[Panel]
) -> Image.Image:
    """Return the whole image with `region` boxed and `title` under it, beside the panels."""
    panels = [_magnify_panel(panel) for panel in panels]
    row_count = 1 if len(panels) <= 3 else max(2, math.ceil(len(panels) / 5))
    grid = draw_grid(panels, math.ceil(len(panels) / row_count))
    # The overview ends where the last row of crops does.
    height = max(grid.height - grid.height // row_count + panels[0].image.height, _MIN_CELL_WIDTH)
    overview = draw_overview(opaque, icc, region, height * 3 // 2, height)
    parts = draw_grid([Panel(title, overview)], 1), grid
    size = sum(part.width for part in parts) + 3 * _GAP, max(part.height for part in parts) + _GAP
    figure = Image.new("RGB", size, "white")
    figure.paste(parts[0], (_GAP, _GAP))
    figure.paste(parts[1], (parts[0].width + 2 * _GAP, _GAP))
    return figure
