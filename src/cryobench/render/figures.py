"""Matplotlib figures in one style, as SVG for a page."""

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import matplotlib
from markupsafe import Markup, escape
from matplotlib.figure import Figure

from cryobench.render.words import wrapped

BLUE, GREY = "#0072b2", "#7b8794"
PAGE_COLOURS = {"#000000": "currentColor", "#ffffff": "var(--paper)", BLUE: "var(--accent)"}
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
def svg_figure(
    width: float,
    height: float,
    svg: io.StringIO,
    layout: Literal["constrained"] | None = "constrained",
) -> Iterator[Figure]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        # The reader's own fonts draw the text.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((width, height), layout=layout)
        yield figure
        figure.savefig(
            svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Type", "Format"))
        )


def inline_svg(svg: str, name: str) -> Markup:
    """Without the XML header, and with ids that no other figure on the page has."""

    def renamed(tag: re.Match[str]) -> str:
        return re.sub(r'( id="|href="#|url\(#)', rf"\g<1>{name}-", tag[0])

    return Markup(re.sub("<[^>]+>", renamed, svg[svg.index("<svg") :]))


def in_page_colours(svg: str) -> str:
    """With the page's own ink and paper, so that it suits a dark page too."""

    def recoloured(tag: re.Match[str]) -> str:
        return re.sub("|".join(PAGE_COLOURS), lambda colour: PAGE_COLOURS[colour[0]], tag[0])

    return re.sub("<[^>]+>", recoloured, svg)


def side_by_side(panels: Sequence[str], across: int = 3, notes: Sequence[str] = ()) -> str:
    """One SVG file of several, with the notes below them."""
    placed, top, widest = [], 0.0, 0.0
    for start in range(0, len(panels), across):
        left = tallest = 0.0
        for number, panel in enumerate(panels[start : start + across], start):
            opening, _, rest = str(inline_svg(panel, f"p{number}")).partition(">")
            width, height = map(float, re.findall(r'(?:width|height)="([\d.]+)pt"', opening))
            unitless = opening.replace('pt"', '"')
            placed.append(f'{unitless} x="{left:g}" y="{top:g}">{rest}')
            left, tallest = left + width, max(tallest, height)
        top, widest = top + tallest, max(widest, left)
    for line in (line for note in notes for line in wrapped(note, int(widest / 4.2))):
        top += 9
        placed.append(f'<text x="6" y="{top:g}" style="font: 7px sans-serif">{escape(line)}</text>')
    top += 6 * bool(notes)
    size = f'width="{widest:g}pt" height="{top:g}pt" viewBox="0 0 {widest:g} {top:g}"'
    paper = '<rect width="100%" height="100%" fill="white"/>'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size}>{paper}{"".join(placed)}</svg>\n'
