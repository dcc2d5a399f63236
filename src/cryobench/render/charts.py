"""Charts as small SVG images. They are written directly, since a page has hundreds of them.

Lengths are in CSS pixels. Ink is `currentColor`, so that it suits a dark page too.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, timedelta
from typing import Any

import numpy as np
from markupsafe import Markup, escape
from numpy.typing import ArrayLike

from cryobench.render.words import wrapped

BLUE, GREY, INK, PAPER = "#0072b2", "#7b8794", "currentColor", "#ffffff"
# A chart of this WIDTH fits a phone. The others are the room that text takes.
WIDTH, CHARACTER, LINE = 355, 7.1, 14
FONT = 'font-family="DejaVu Sans, Verdana, sans-serif" font-size="11.5" fill="currentColor"'
LONGEST_TITLE = 42
MARKS = {
    "circle": "m-3,0a3,3 0 1 0 6,0a3,3 0 1 0-6,0z",
    "square": "m-2.6,-2.6h5.2v5.2h-5.2z",
    "up": "m0,-3.4l3.2,6h-6.4z",
    "diamond": "m0,-3.6l3.6,3.6-3.6,3.6-3.6,-3.6z",
    "down": "m0,3.4l3.2,-6h-6.4z",
    "left": "m-3.4,0l6,3.2v-6.4z",
    "plus": "m-4,0h8m-4,-4v8",
    "cross": "m-3,-3l6,6m0,-6l-6,6",
}
# Yellow is left for last, because a yellow line is hard to see on white.
_LINES = BLUE, "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", INK, "#f0e442"
# The colour and mark of each line in turn. Colour-blind readers can tell them apart.
LOOKS = list(zip(_LINES, MARKS, strict=True))

Limits = tuple[float, float]
# Each label by its value.
Ticks = Mapping[float, str]


class Chart:
    """A plot of some `height`, with a title and `margins` at its left, right, top and foot.

    Places are in the units of the limits `x` and `y`, and the second of `y` is at the top.
    Lines and areas end at the edge of the plot.
    """

    def __init__(
        self,
        x: Limits,
        y: Limits,
        height: float,
        title: str = "",
        margins: tuple[float, float, float, float] = (58, 19, 12, 43),
        width: float = WIDTH,
    ) -> None:
        left, right, above, below = margins
        titles = wrapped(title, LONGEST_TITLE) if title else []
        self._x, self._y, self._clipped, self._over = x, y, "", ""
        self._left, self._right, self._top = left, width - right, above + LINE * len(titles)
        self._foot = self._top + height
        self._size = width, self._foot + below
        self._write(width / 2, 4 + LINE * len(titles) / 2, titles, "middle", font_weight="bold")

    def svg(self) -> Markup:
        size = 'width="{0:g}" height="{1:g}" viewBox="0 0 {0:g} {1:g}"'.format(*self._size)
        box = self._left, self._top, self._right - self._left, self._foot - self._top
        plot = 'x="{0:g}" y="{1:g}" width="{2:g}" height="{3:g}" viewBox="{0:g} {1:g} {2:g} {3:g}"'
        return Markup(
            f"<svg {size} {FONT}><svg {plot.format(*box)}>{self._clipped}</svg>{self._over}</svg>"
        )

    def line(self, xs: ArrayLike, ys: ArrayLike, colour: str, **style: Any) -> None:
        """NaN leaves a gap. `style` has SVG's attributes, with _ for -."""
        pieces = " ".join(self._points(xs, ys)).split("gap")
        outline = "".join(f"M{piece.strip()}" for piece in pieces if piece.strip())
        self._clipped += _element("path", d=outline, stroke=colour, fill="none", **style)

    def area(self, xs: ArrayLike, ys: ArrayLike, colour: str, **style: Any) -> None:
        points = " ".join(self._points(xs, ys))
        self._clipped += _element("polygon", points=points, fill=colour, **style)

    def marks(
        self, xs: ArrayLike, ys: ArrayLike, colour: str, mark: str, is_filled: bool = True
    ) -> None:
        if points := [point for point in self._points(xs, ys) if point != "gap"]:
            outline = "".join(f"M{point}{MARKS[mark]}" for point in points)
            self._over += _element(
                "path", d=outline, stroke=colour, fill=colour if is_filled else PAPER
            )

    def text(
        self, x: float, y: float, lines: Sequence[str], anchor: str = "middle", **style: Any
    ) -> None:
        self._write(*self._place(x, y), lines, anchor, **style)

    def x_axis(self, ticks: Ticks, label: str = "") -> None:
        """A tick is left out if it is beyond the limits, or its label would touch the last."""
        outline, taken = f"M{self._left:g},{self._foot:g}H{self._right:g}", -math.inf
        for value, text in ticks.items():
            x, half = self._place(value, 0)[0], CHARACTER * len(text) / 2
            if self._x[0] <= value <= self._x[1] and x - half > taken:
                outline, taken = f"{outline}M{x:.1f},{self._foot:g}v4", x + half
                self._write(min(x, self._size[0] - half), self._foot + 13, [text], "middle")
        self._over += _element("path", d=outline, stroke=GREY)
        lines = wrapped(label, int(self._size[0] / CHARACTER))
        half, more = CHARACTER * max(map(len, lines)) / 2, LINE * (len(lines) - 1)
        x = max(min((self._left + self._right) / 2, self._size[0] - half), half)
        self._write(x, self._foot + 31 + more / 2, lines, "middle")
        self._size = self._size[0], self._size[1] + more

    def y_axis(self, ticks: Ticks, label: str = "") -> None:
        """A tick's label may have several lines."""
        outline = f"M{self._left:g},{self._top:g}V{self._foot:g}"
        for value, text in ticks.items():
            y = self._place(0, value)[1]
            outline += f"M{self._left:g},{y:.1f}h-4"
            self._write(self._left - 7, y, text.splitlines(), "end")
        self._over += _element("path", d=outline, stroke=GREY)
        self._write(-(self._top + self._foot) / 2, 9, [label], "middle", transform="rotate(-90)")

    def column_name(self, x: float, lines: Sequence[str]) -> None:
        """Upright, above the plot."""
        self._write(4 - self._top, self._place(x, 0)[0], lines, "start", transform="rotate(-90)")

    def _place(self, x: float, y: float) -> tuple[float, float]:
        (x0, x1), (y0, y1) = self._x, self._y
        return (
            self._left + (self._right - self._left) * (x - x0) / (x1 - x0),
            self._foot + (self._top - self._foot) * (y - y0) / (y1 - y0),
        )

    def _points(self, xs: ArrayLike, ys: ArrayLike) -> list[str]:
        places = map(self._place, *(np.array(own, float, ndmin=1).tolist() for own in (xs, ys)))
        return [f"{x:.1f},{y:.1f}" if math.isfinite(y) else "gap" for x, y in places]

    def _write(self, x: float, y: float, lines: Sequence[str], anchor: str, **style: Any) -> None:
        """With its middle at the height y."""
        for number, line in enumerate(filter(None, lines)):
            base = y + 4 + LINE * (number - (len(lines) - 1) / 2)
            self._over += _element(
                "text", line, x=f"{x:.1f}", y=f"{base:.1f}", text_anchor=anchor, **style
            )


def _element(tag: str, text: str = "", **attributes: object) -> str:
    given = "".join(f' {name.replace("_", "-")}="{own}"' for name, own in attributes.items())
    return f"<{tag}{given}>{escape(text)}</{tag}>"


def key(looks: Mapping[str, tuple[str, str]]) -> Markup:
    """Each line's name beside its colour and mark."""
    names = [wrapped(name, LONGEST_TITLE - 2) for name in looks]
    heights = np.array([5 + LINE * len(name) for name in names])
    chart = Chart((0, 24), (heights.sum(), 0), heights.sum(), margins=(20, WIDTH - 44, 12, 12))
    for name, y, look in zip(names, heights.cumsum() - heights / 2, looks.values(), strict=True):
        chart.line([0, 24], [y, y], look[0], stroke_width=1.6)
        chart.marks(12, y, *look)
        chart.text(32, y, name, "start")
    return chart.svg()


def round_ticks(low: float, high: float, most: int = 4, finest: float = 0) -> dict[float, str]:
    """Round numbers within some limits, with at most this many steps between them."""
    least = max((high - low) / most, finest) or 1
    decade = 10.0 ** math.floor(math.log10(least))
    step = next(own * decade for own in (1, 2, 5, 10) if own * decade >= least * (1 - 1e-9))
    places = max(0, -math.floor(math.log10(step) + 1e-9))
    values = (n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1))
    return {value: f"{value:,.{places}f}" for value in values}


def date_ticks(first: float, last: float, most: int) -> dict[float, str]:
    """Years, months or days, whichever give at most this many. Values are days' ordinals."""
    start, end = date.fromordinal(math.ceil(first)), date.fromordinal(math.floor(last))
    days: Iterable[date]
    if last - first > 800:
        years = round_ticks(start.year + (start > date(start.year, 1, 1)), end.year, most, 1)
        days, form = (date(round(year), 1, 1) for year in years), "%Y"
    elif last - first > 75:
        step = next((n for n in (1, 2, 3, 4, 6) if last - first <= 30 * n * most), 12)
        years_on = range(start.year, end.year + 1)
        days, form = (date(y, m, 1) for y in years_on for m in range(1, 13, step)), "%b %Y"
    else:
        step = math.ceil(1.3 * (last - first) / most)
        days, form = (start + timedelta(n) for n in range(0, 76, step)), "%Y-%m-%d"
    return {day.toordinal(): f"{day:{form}}" for day in days if start <= day <= end}


def side_by_side(panels: Sequence[str], across: int = 3, notes: Sequence[str] = ()) -> str:
    """One SVG file of several charts, with the notes below them."""
    placed, top, widest = [], 0.0, 0.0
    for start in range(0, len(panels), across):
        left = tallest = 0.0
        for panel in map(str, panels[start : start + across]):
            width, height = map(float, re.findall(r"[\d.]+", panel.partition("viewBox")[0]))
            placed.append(panel.replace("<svg", f'<svg x="{left:g}" y="{top:g}"', 1))
            left, tallest = left + width, max(tallest, height)
        top, widest = top + tallest, max(widest, left)
    for line in (line for note in notes for line in wrapped(note, int(widest / 5.6))):
        top += 12
        placed.append(f'<text x="8" y="{top:g}" style="font: 9px sans-serif">{escape(line)}</text>')
    top += 8 * bool(notes)
    size = f'width="{widest:g}" height="{top:g}" viewBox="0 0 {widest:g} {top:g}"'
    paper = '<rect width="100%" height="100%" fill="white"/>'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size}>{paper}{"".join(placed)}</svg>\n'
