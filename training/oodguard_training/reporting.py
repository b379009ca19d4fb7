"""What self-contained HTML reports share: the template engine, and pictures as data URIs."""

import base64
import io
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure
from PIL import Image

from oodguard.images import Pixels
from oodguard.text import printable

ACCEPTED_COLOUR, REJECTED_COLOUR = "#2563a8", "#c2410c"


def write_report(path: Path, template: str, **values: object) -> None:
    """Render a template that extends `base.html`. All values are escaped."""
    environment = Environment(
        loader=PackageLoader("oodguard_training"), autoescape=True, undefined=StrictUndefined
    )
    environment.filters |= {"percent": lambda share: f"{share:.1%}", "printable": printable}
    path.write_text(environment.get_template(template).render(values), encoding="utf-8")


def figure_uri(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=140, bbox_inches="tight")
    return _data_uri("png", buffer)


def thumbnail_uri(pixels: Pixels, side: int = 160) -> str:
    image, buffer = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((side, side))
    image.save(buffer, "JPEG", quality=90)
    return _data_uri("jpeg", buffer)


def _data_uri(kind: str, buffer: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
