"""Matplotlib figures in one style, and the pages that hold them.

A map also gets coordinates, a scale bar and north. Its axes are in a raster's columns and rows.
"""

import io
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import matplotlib
import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from matplotlib import patheffects
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cryobench.geo.surface import Surface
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

HALO = [patheffects.withStroke(linewidth=3, foreground="white")]
GRATICULE_POINTS = 65
HATCH, HATCH_GROUND = (120, 120, 120), (235, 235, 235)
STRIPES_ACROSS = 90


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


def page_templates() -> Environment:
    """Those in templates/. Every value is escaped, and one that is missing is an error."""
    return Environment(
        loader=PackageLoader("cryobench"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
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


def hatched(picture: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """Stripes, because plain grey could be rock or cloud."""
    rows, cols = np.indices(gaps.shape)
    period = max(max(gaps.shape) // STRIPES_ACROSS, 4)
    stripes = np.where(np.expand_dims((rows + cols) % period < period / 3, -1), HATCH, HATCH_GROUND)
    return np.where(gaps[..., None], stripes, picture).astype(np.uint8)


def map_shape(surface: Surface) -> float:
    """The height of a map's axes over their width, within what suits a page."""
    (height, width), (tall, wide, _) = surface.shape, surface.central_size
    return float(np.clip(height * tall / (width * wide), 0.25, 1))


def draw_map(axes: Axes, picture: np.ndarray, surface: Surface, **style: Any) -> None:
    """A picture of the whole raster, in its true proportions. `style` is as for `imshow`."""
    (height, width), (tall, wide, _) = surface.shape, surface.central_size
    axes.imshow(picture, aspect=tall / wide, **{"extent": (0, width, height, 0), **style})
    _draw_coordinates(axes, surface)
    _draw_scale(axes, surface)
    axes.spines[:].set_visible(True)
    axes.set(xlim=(0, width), ylim=(height, 0))


def _draw_scale(axes: Axes, surface: Surface) -> None:
    """True at the centre. In pixels if the raster has no size."""
    (_, width), side = surface.shape, surface.central_size[1]
    most = side * width / 4
    decade = 10 ** math.floor(math.log10(most))
    length = max(step * decade for step in (1, 2, 5) if step * decade <= most)
    metres = f"{length / 1000:g} km" if length >= 1000 else f"{length:g} m"
    start, end = 0.04, 0.04 + length / side / width
    for colour, thickness in ("white", 7), ("black", 3.5):
        [bar] = axes.plot([start, end], [0.05, 0.05], color=colour, transform=axes.transAxes)
        bar.set(linewidth=thickness, solid_capstyle="butt")
    label, place = metres if surface.has_size else f"{length:g} px", ((start + end) / 2, 0.05)
    _write(axes, label, place, (0, 12), path_effects=HALO)


def _write(
    axes: Axes, text: str, place: tuple[float, float], points: tuple[int, int], **style: Any
) -> None:
    """Centred some points away from a place, which is in shares of the axes."""
    axes.annotate(
        text, place, points, "axes fraction", "offset points", ha="center", va="center", **style
    )


def _draw_coordinates(axes: Axes, surface: Surface) -> None:
    """A graticule with its degrees at the edges, and an arrow to the north."""
    height, width = surface.shape
    cols, rows = np.meshgrid(*(np.linspace(0, n, GRATICULE_POINTS) for n in (width, height)))
    degrees = np.array(surface.degrees(cols, rows)) if surface.is_on_earth else np.array(np.nan)
    if not np.isfinite(degrees).all():
        axes.set(xlabel="column", ylabel="row")
        return
    (lon, lat), middle = degrees, GRATICULE_POINTS // 2
    lon = (lon - lon[middle, middle] + 180) % 360 + lon[middle, middle] - 180
    # Round a pole, longitude jumps.
    has_pole = np.ptp(lon) > 180
    fields = {"NS": lat} if has_pole else {"EW": lon, "NS": lat}
    levels = {
        key: MaxNLocator(4, steps=[1, 2, 5, 10]).tick_values(values.min(), values.max())
        for key, values in fields.items()
    }
    for key, values in fields.items():
        lines = axes.contour(cols, rows, values, levels[key], colors="white", linewidths=0.5)
        lines.set(alpha=0.6, linestyle="solid")
        if has_pole:
            axes.clabel(lines, fmt=lambda value: _in_degrees(value, "NS"), colors="black")
    shrink = {"EW": math.cos(math.radians(lat[middle, middle])), "NS": 1}
    for axis, edge, places in (axes.xaxis, np.s_[-1], cols), (axes.yaxis, np.s_[:, 0], rows):
        key = max(fields, key=lambda key: np.ptp(fields[key][edge]) * shrink[key])
        ticks = {} if has_pole else _crossings(fields[key][edge], places[edge], levels[key])
        axis.set_ticks(list(ticks), [_in_degrees(value, key) for value in ticks.values()])
    if not has_pole:
        down, across = (slope[middle, middle] for slope in np.gradient(lat))
        tall, wide, _ = surface.central_size
        way = np.array([across / (wide * width), -down / (tall * height)])
        _draw_north(axes, way / np.linalg.norm(way))


def _crossings(
    values: np.ndarray, places: np.ndarray, levels: Sequence[float]
) -> dict[float, float]:
    found = {}
    for level in levels:
        for i in np.flatnonzero(np.diff(values >= level)):
            share = (level - values[i]) / (values[i + 1] - values[i])
            found[places[i] + share * (places[i + 1] - places[i])] = level
    return found


def _in_degrees(value: float, letters: str) -> str:
    value = round((value + 180) % 360 - 180, 7)
    return f"{abs(value):.9g}°{letters[int(value < 0)]}"


def _draw_north(axes: Axes, way: np.ndarray) -> None:
    angle = math.degrees(math.atan2(way[1], way[0]))
    arrow = {"boxstyle": "rarrow,pad=0.25", "fc": "white", "ec": "black", "lw": 0.8}
    _write(axes, "     ", (1, 1), (-24, -26), rotation=angle, bbox=arrow)
    _write(axes, "N", (1, 1), (-24, -26), fontsize=9)
