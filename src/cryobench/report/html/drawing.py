"""Figures as SVG panels. These functions know numbers and names, and nothing of a study.

A panel fits a phone at its own size, and a wider page puts several in a row. Margins are worked
out here, which is several times quicker than having matplotlib fit them.
"""

import io
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullLocator
from scipy.optimize import isotonic_regression

from cryobench.metrics.intervals import Interval
from cryobench.render.figures import BLUE, GREY, svg_figure
from cryobench.render.pictures import COLOURS
from cryobench.render.words import wrapped

# In inches.
WIDTH, CHARACTER, LINE = 3.7, 0.074, 0.145
LONGEST_NAME, LONGEST_TITLE = 21, 44
# In points of mIoU. An axis or a colour scale spans at least this, or else a gap that is only
# chance would fill the plot.
LEAST_SPAN = 10.0
# Yellow is left for last, because a yellow line is hard to see on white.
LINES = (COLOURS[1], COLOURS[0], COLOURS[2], *COLOURS[4:], "#000000", COLOURS[3])
MARKERS = "os^Dv<PX"

Lines = Mapping[str, Mapping[float, float | None]]


def _wrapped(name: str, length: int = LONGEST_NAME) -> str:
    return "\n".join(wrapped(name, length))


def _room(names: Sequence[str]) -> tuple[float, float]:
    """The width of a column of wrapped names, and the height of each."""
    lines = [_wrapped(name).splitlines() for name in names]
    longest = max(len(line) for own in lines for line in own)
    return 0.15 + CHARACTER * longest, 0.07 + LINE * max(map(len, lines))


@contextmanager
def _panel(
    made: list[str],
    height: float,
    title: str = "",
    margins: tuple[float, float, float] = (0.58, 0.2, 0.45),
    width: float = WIDTH,
    above: float = 0.12,
) -> Iterator[Axes]:
    """Its SVG is added to `made`. `height` is the plot's. `margins` are left, right, below."""
    (left, right, below), title, svg = margins, _wrapped(title, LONGEST_TITLE), io.StringIO()
    whole = below + height + above + LINE * len(title.splitlines())
    with svg_figure(width, whole, svg, layout=None) as figure:
        figure.text(0.5, 1 - 0.05 / whole, title, ha="center", va="top", weight="bold")
        yield figure.add_axes(
            (left / width, below / whole, 1 - (left + right) / width, height / whole)
        )
    made.append(svg.getvalue())


def _spanning(values: Sequence[float], least: float) -> tuple[float, float]:
    """Limits for an axis of mIoU that hold these values."""
    span = min(max(1.15 * (max(values) - min(values)), least), 104)
    low = min(max((max(values) + min(values) - span) / 2, -2), 102 - span)
    return low, low + span


def heat_map(
    scores: Mapping[str, Sequence[float | None]], columns: Sequence[str], darkest: float
) -> list[str]:
    """The colour is the distance from a column's best, since datasets differ more than models. It
    fades to nothing over `darkest` points."""
    made: list[str] = []
    values = np.ma.masked_invalid(np.array(list(scores.values()), float))
    closeness = 1 - np.clip((values.max(axis=0) - values) / darkest, 0, 1)
    (left, row), above = _room(list(scores)), 0.2 + CHARACTER * min(max(map(len, columns)), 16)
    width = max(WIDTH, left + 0.36 * len(columns))
    with _panel(made, row * len(scores), "", (left, 0.03, 0.05), width, above) as axes:
        axes.pcolormesh(closeness, cmap=colormaps["Blues"], vmin=0, vmax=1, edgecolor="white")
        for (down, along), value in np.ndenumerate(values.filled(np.nan)):
            # Not black or white, which a dark page would swap.
            colour = "#fefefe" if closeness.filled(0)[down, along] > 0.6 else "#111111"
            text, colour = ("none", GREY) if math.isnan(value) else (f"{value:.1f}", colour)
            axes.text(along + 0.5, down + 0.5, text, ha="center", va="center", color=colour)
        axes.set_xticks(np.arange(len(columns)) + 0.5, [_wrapped(name, 16) for name in columns])
        axes.set_yticks(np.arange(len(scores)) + 0.5, list(map(_wrapped, scores)))
        axes.tick_params(length=0, labeltop=True, labelbottom=False)
        axes.tick_params(axis="x", labelrotation=90)
        axes.spines[:].set_visible(False)
        axes.invert_yaxis()
    return made


def forest(
    panels: Mapping[str, Mapping[str, tuple[Interval, bool, Interval | None]]],
    names: Sequence[str],
    label: str,
) -> list[str]:
    """A marker is filled where the flag is true. A second interval is dotted, below the first."""
    made: list[str] = []
    left, row = _room(names)
    for title, found in panels.items():
        with _panel(made, row * len(names) + 0.1, title, (left, 0.2, 0.45)) as axes:
            axes.axvline(0, color=GREY, linewidth=0.8)
            ends = [-LEAST_SPAN / 2, LEAST_SPAN / 2]
            for name, ((value, low, high, *_), is_filled, second) in found.items():
                place, face = names.index(name), BLUE if is_filled else "white"
                ends += [end for end in (value, low, high) if end is not None]
                if low is not None and high is not None:
                    axes.plot([low, high], [place, place], color=BLUE)
                if second and second.low is not None and second.high is not None:
                    ends += [second.low, second.high]
                    axes.plot(ends[-2:], [place + 0.25] * 2, ":", color=GREY)
                axes.plot(value, place, "x" if low is None else "o", color=BLUE, mfc=face, ms=5)
            axes.xaxis.set_major_locator(MaxNLocator(4))
            axes.grid(axis="y", color=GREY, alpha=0.2)
            axes.tick_params(axis="y", length=0)
            axes.set_yticks(range(len(names)), list(map(_wrapped, names)))
            axes.set(xlim=(1.1 * min(ends), 1.1 * max(ends)), ylim=(len(names) - 0.4, -0.6))
            axes.set_xlabel(textwrap.shorten(label, LONGEST_TITLE, placeholder="..."), loc="right")
    return made


def scatter(points: Mapping[str, tuple[float, Interval]], x_label: str, y_label: str) -> list[str]:
    """On a logarithmic x axis, with the names in a column at the right so that none overlap."""
    made: list[str] = []
    right, row = _room(list(points))
    ends = [end for _, found in points.values() for end in found[:3] if end is not None]
    bottom, top = _spanning(ends, LEAST_SPAN)
    height = max(2.0, row * (len(points) + 1))
    with _panel(made, height, "", (0.55, right, 0.45)) as axes:
        ranked = sorted(points, key=lambda name: points[name][1].value)
        heights = [(points[name][1].value - bottom) / (top - bottom) for name in ranked]
        for place, name in zip(_spread(heights, row / height), ranked, strict=True):
            x, (value, low, high, *_) = points[name]
            if low is not None and high is not None:
                axes.plot([x, x], [low, high], color=BLUE, lw=1)
            axes.plot(x, value, "o", color=BLUE, zorder=3, ms=4)
            axes.annotate(
                _wrapped(name),
                (x, value),
                (1.04, place),
                textcoords="axes fraction",
                va="center",
                arrowprops={"arrowstyle": "-", "color": GREY, "alpha": 0.4, "relpos": (0, 0.5)},
            )
        least, most = (limit(x for x, _ in points.values()) for limit in (min, max))
        decades = range(math.floor(math.log10(least)), math.ceil(math.log10(most)) + 1)
        steps = (1, 3) if most < 15 * least else (1,)
        _log_axis(axes, [step * 10.0**decade for decade in decades for step in steps])
        axes.set(xlim=(least / 2, most * 2), ylim=(bottom, top), ylabel=y_label)
        axes.set_xlabel(x_label, loc="left")
    return made


def _spread(rising: Sequence[float], gap: float) -> np.ndarray:
    """Heights from 0 to 1, as near to these as leaves a gap between each two."""
    room = gap * np.arange(len(rising))
    return np.clip(isotonic_regression(rising - room).x, gap / 2, 1 - gap / 2 - room[-1]) + room


def curves(
    panels: Mapping[str, Lines],
    x_label: str,
    y_labels: Sequence[str],
    is_logarithmic: bool = True,
    one_scale: bool = False,
) -> list[str]:
    """Each panel's lines by name, with their legend. None leaves a gap in a line.

    `y_labels` are repeated over the panels. An axis of mIoU is never stretched.
    """
    made: list[str] = []
    names = list(dict.fromkeys(name for lines in panels.values() for name in lines))
    looks = dict(zip(names, zip(cycle(LINES), cycle(MARKERS)), strict=False))

    def heights(*among: Lines) -> list[float]:
        return [y for lines in among for line in lines.values() for y in line.values() if y]

    for (title, lines), y_label in zip(panels.items(), cycle(y_labels)):
        with _panel(made, 1.6, title) as axes:
            for name, line in lines.items():
                xs, (colour, marker) = sorted(line), looks[name]
                ys, every = np.array([line[x] for x in xs], float), math.ceil(len(xs) / 8) or 1
                axes.plot(xs, ys, color=colour, marker=marker, markevery=every, ms=4, lw=1.2)
            if is_logarithmic:
                _log_axis(axes, sorted({x for line in lines.values() for x in line}))
            else:
                axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
            shown = heights(*panels.values()) if one_scale else heights(lines)
            axes.set_ylim(*_spanning(shown, LEAST_SPAN) if shown and "mIoU" in y_label else (0,))
            axes.yaxis.set_major_locator(MaxNLocator(4))
            axes.set(xlabel=x_label, ylabel=y_label)
    labels, svg = [_wrapped(name, LONGEST_TITLE - 4) for name in names], io.StringIO()
    height = 0.3 + sum(0.06 + LINE * len(label.splitlines()) for label in labels)
    with svg_figure(WIDTH, height, svg, layout=None) as figure:
        handles = [Line2D([], [], color=c, marker=marker, ms=4) for c, marker in looks.values()]
        figure.legend(handles, labels, loc="center left", frameon=False)
    return [svg.getvalue(), *made] if len(made) > 2 else [*made, svg.getvalue()]


def _log_axis(axes: Axes, ticks: Sequence[float]) -> None:
    def label(x: float) -> str:
        return np.format_float_scientific(x, 2, trim="-", exp_digits=1) if x < 0.02 else f"{x:,g}"

    axes.set_xscale("log")
    axes.set_xticks(ticks, list(map(label, ticks)))
    axes.xaxis.set_minor_locator(NullLocator())
