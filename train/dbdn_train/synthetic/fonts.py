"""Finds font files, and rasterizes their glyphs."""

import importlib.resources
import io
import string
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import freetype
import numpy as np

from dbdn_cli.images.pixels import Pixels
from dbdn_cli.utils.errors import UsageError

HINTING_MODES = (
    freetype.FT_LOAD_TARGET_NORMAL,
    freetype.FT_LOAD_TARGET_LIGHT,
    freetype.FT_LOAD_TARGET_MONO,
    freetype.FT_LOAD_FORCE_AUTOHINT,
    freetype.FT_LOAD_NO_HINTING,
)
_EXTENSIONS = (".ttf", ".otf", ".ttc")
# Repetition approximates the frequencies in prose.
_LATIN = string.ascii_lowercase * 3 + string.digits + string.printable[:94] + ".,.,:;" + " " * 24
_IDEOGRAPHS = "".join(map(chr, range(0x4E00, 0x8800, 37)))


class Glyph(NamedTuple):
    """Lengths are in HR pixels."""

    coverage: Pixels
    left: int
    top: int
    advance: int


@cache
def _load_face(path: Path) -> freetype.Face:
    return freetype.Face(io.BytesIO(path.read_bytes()))


@cache
def list_characters(path: Path) -> list[str]:
    """Return the Latin characters and the CJK ideographs that the font has glyphs for."""
    return [c for c in _LATIN + _IDEOGRAPHS if _load_face(path).get_char_index(c)]


def _check_font(path: Path) -> None:
    try:
        if _load_face(path).is_scalable and list_characters(path):
            return
    except freetype.FT_Exception:
        pass
    raise UsageError(f"`synthetic.fonts` {path}: not a scalable font with Latin or CJK glyphs.")


def find_fonts(sources: Sequence[str]) -> list[Path]:
    """List the fonts in files and directories. The default is the text fonts of Matplotlib."""
    if not sources:
        directory = Path(str(importlib.resources.files("matplotlib")), "mpl-data/fonts/ttf")
        paths = sorted([*directory.glob("DejaVu*.ttf"), *directory.glob("STIXGeneral*.ttf")])
        return [path for path in paths if "Display" not in path.name]
    paths = []
    for source in map(Path, sources):
        members = sorted(path for path in source.rglob("*") if path.suffix.lower() in _EXTENSIONS)
        if not members and not source.is_file():
            raise UsageError(f"`synthetic.fonts` {source}: no font file, or directory of them.")
        paths += members or [source]
    for path in paths:
        _check_font(path)
    return [path.absolute() for path in paths]


@lru_cache(maxsize=50_000)
def render_glyph(path: Path, font_size: int, hinting: int, character: str, scale: int) -> Glyph:
    """Hint at `font_size` LR pixels, and rasterize at `scale` times that size.

    Box downscaling of the result therefore gives the glyph as a screen shows it.
    """
    face = _load_face(path)
    face.set_pixel_sizes(0, font_size)
    face.set_transform(freetype.Matrix(scale << 16, 0, 0, scale << 16), freetype.Vector(0, 0))
    face.load_char(character, hinting | freetype.FT_LOAD_NO_BITMAP)
    slot = face.glyph
    slot.render(freetype.FT_RENDER_MODE_NORMAL)
    coverage = np.array(slot.bitmap.buffer, np.uint8).reshape(slot.bitmap.rows, slot.bitmap.pitch)
    advance = scale * max(1, round(slot.advance.x / 64 / scale))
    return Glyph(coverage, slot.bitmap_left, slot.bitmap_top, advance)
