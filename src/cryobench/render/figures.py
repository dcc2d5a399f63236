"""Matplotlib figures in one style, as SVG for a page."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib
from markupsafe import Markup
from matplotlib.figure import Figure

BLUE, GREY = "#0072b2", "#7b8794"
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "cryobench",
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "font.size": 8.5,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.unicode_minus": False,
    # A $ in a name is a $.
    "text.parse_math": False,
}


@contextmanager
def svg_figure(width: float, height: float, svg: io.StringIO) -> Iterator[Figure]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        # The reader's own fonts draw the text.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((width, height), layout="constrained")
        yield figure
        figure.savefig(
            svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Type", "Format"))
        )


def inline_svg(svg: str, name: str) -> Markup:
    """Without the XML header, and with ids that no other figure on the page has."""

    def renamed(tag: re.Match[str]) -> str:
        return re.sub(r'( id="|href="#|url\(#)', rf"\g<1>{name}-", tag[0])

    return Markup(re.sub("<[^>]+>", renamed, svg[svg.index("<svg") :]))
