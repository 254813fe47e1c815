"""Rasterizes labels in any script."""

import html
import math
import textwrap
from importlib.util import find_spec
from pathlib import Path

import pyvips
from PIL import Image, ImageDraw, ImageFont

from dbdn_cli.utils.formatting import escape_unprintable

LINE_HEIGHT = 24
_FONT_SIZE = 17
_MAX_LABEL_LENGTH = 200
# The end of the Latin, Greek and Cyrillic blocks, which the font covers and which need no shaping.
_MAX_SIMPLE_CHARACTER = "\u04ff"


def _get_font_path() -> Path:
    spec = find_spec("matplotlib")  # importing it would take longer than the whole figure
    assert spec and spec.origin
    return Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"


def _render_line(text: str) -> Image.Image:
    """Return the coverage of `text` as an "L" image."""
    if all(character <= _MAX_SIMPLE_CHARACTER or character == "∞" for character in text):
        font = ImageFont.truetype(_get_font_path(), _FONT_SIZE)
        mask = Image.new("L", (math.ceil(font.getlength(text)) + 1, LINE_HEIGHT))
        ImageDraw.Draw(mask).text((0, 2), text, 255, font)
        return mask
    # Pango shapes any script with the system's fonts, but complains where there are none.
    # It parses markup, and rejects a line without visible pixels, hence the background.
    markup = f'<span background="white" foreground="black">{html.escape(text)} </span>'
    line = pyvips.Image.text(
        markup, font=f"DejaVu Sans {_FONT_SIZE}", fontfile=str(_get_font_path()), dpi=72, rgba=True
    )
    return Image.fromarray(line.flatten(background=255)[1].invert().numpy())


def render_lines(text: str, max_width: int) -> list[Image.Image]:
    """Return the coverage of each line of `text`, at most `max_width` × LINE_HEIGHT pixels."""
    text = escape_unprintable(text)[-_MAX_LABEL_LENGTH:]
    line_length = max(1, len(text) * max_width // _render_line(text).width)
    masks = [_render_line(line) for line in textwrap.wrap(text, line_length)]
    for mask in masks:
        mask.thumbnail((max_width, LINE_HEIGHT), Image.Resampling.LANCZOS)
    return masks
