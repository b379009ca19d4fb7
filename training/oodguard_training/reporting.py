"""What self-contained HTML reports share: the template engine, and pictures as data URIs."""

import io
from pathlib import Path
from typing import TYPE_CHECKING

from jinja2 import Environment, PackageLoader, StrictUndefined

from oodguard.text import printable
from oodguard.thumbnails import data_uri

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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
    return data_uri("png", buffer)
