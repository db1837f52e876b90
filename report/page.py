"""A page of text, tables and pictures in one HTML file. All text is escaped."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


class Section(NamedTuple):
    title: str
    text: str = ""  # each line is a paragraph
    table: Table | None = None
    image: bytes | None = None  # PNG


def render_page(title: str, sections: Sequence[Section]) -> str:
    import jinja2

    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True)
    return template.render(title=title, sections=sections, base64=lambda png: base64.b64encode(png).decode())


def new_figure(width: float, height: float) -> "Figure":
    """A figure, sized in inches, that needs no display."""
    from matplotlib.figure import Figure

    return Figure((width, height), dpi=110, layout="constrained")


def figure_png(figure: "Figure") -> bytes:
    png = io.BytesIO()
    figure.savefig(png, format="png")
    return png.getvalue()
