"""Renders self-contained HTML pages that contain the viewer."""

import base64
import io
from pathlib import Path

import jinja2
from PIL import Image

from dbdn_cli import __version__
from dbdn_cli.utils.formatting import escape_unprintable


def _encode_data_url(image: Image.Image, image_format: str = "png") -> str:
    encoded = io.BytesIO()
    image.save(encoded, image_format)
    return f"data:image/{image_format};base64,{base64.b64encode(encoded.getvalue()).decode()}"


def render_page(template_path: Path, **variables: object) -> bytes:
    """Render a template that extends page.html. It may include viewer.html, which shows `panels`.

    Every value is escaped, so that names stay text.
    """
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([template_path.parent, Path(__file__).parent]),
        autoescape=True,
        finalize=escape_unprintable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["data_url"] = _encode_data_url
    template = environment.get_template(template_path.name)
    return template.render(program=f"dbdn {__version__}", **variables).encode()
