"""A page of text, tables and pictures in one HTML file. All text is escaped."""

import base64
import io
import textwrap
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


def figure_png(figure: "Figure", dpi: float | None = None) -> bytes:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=dpi or figure.dpi)
    return png.getvalue()


def figure_pdf(figure: "Figure") -> bytes:
    import matplotlib

    pdf = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # publishers refuse the default, Type 3 fonts
        figure.savefig(pdf, format="pdf", dpi=200, metadata={"CreationDate": None})
    return pdf.getvalue()


def printable(name: str) -> str:
    """Names come from users' files, and a control character in one could drive the terminal."""
    return name if name.isprintable() else repr(name)


def plot_label(name: str, width: int = 60) -> str:
    """A user's name for a figure: wrapped, and not read as mathematics where it holds dollar signs."""
    return textwrap.fill(printable(name), width).replace("$", r"\$")
