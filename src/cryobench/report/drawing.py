"""Figures as SVG. These functions know numbers and names, and nothing of a study."""

import io
import math
from collections.abc import Mapping, Sequence
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullLocator
from scipy.optimize import isotonic_regression

from cryobench.metrics.intervals import Interval
from cryobench.render.colours import COLOURS
from cryobench.render.figures import BLUE, GREY, svg_figure

WIDTH = 9.6
# Yellow is left for last, because a yellow line is hard to see on white.
LINES = (COLOURS[1], COLOURS[0], COLOURS[2], *COLOURS[4:], "#000000", COLOURS[3])
MARKERS = "os^Dv<PX"


def heat_map(scores: Mapping[str, Sequence[float | None]], columns: Sequence[str]) -> str:
    """The colour is the distance from a column's best, since datasets differ more than models."""
    values = np.ma.masked_invalid(np.array(list(scores.values()), float))
    behind = values.max(axis=0) - values
    worst = max(float(behind.max()), 1.0)
    svg = io.StringIO()
    with svg_figure(min(WIDTH, 3.4 + 1.25 * len(columns)), 0.9 + 0.26 * len(scores), svg) as figure:
        axes = figure.subplots()
        mesh = axes.pcolormesh(behind, cmap="Blues_r", vmin=0, vmax=worst, edgecolor="white")
        for (row, col), value in np.ndenumerate(values.filled(np.nan)):
            is_dark = not math.isnan(value) and behind[row, col] < 0.4 * worst
            text = "no score" if math.isnan(value) else f"{value:.1f}"
            colour = "white" if is_dark else "black"
            axes.text(col + 0.5, row + 0.5, text, ha="center", va="center", color=colour)
        axes.set_xticks(np.arange(len(columns)) + 0.5, columns)
        axes.set_yticks(np.arange(len(scores)) + 0.5, list(scores))
        axes.tick_params(length=0, labeltop=True, labelbottom=False)
        axes.spines[:].set_visible(False)
        axes.invert_yaxis()
        figure.colorbar(mesh, label="behind the best", aspect=4 + len(scores)).ax.invert_yaxis()
    return svg.getvalue()


def forest(
    panels: Mapping[str, Mapping[str, tuple[Interval, bool]]], names: Sequence[str], label: str
) -> str:
    """A marker is filled where the flag is true."""
    svg = io.StringIO()
    with svg_figure(min(WIDTH, 2.5 + 2.3 * len(panels)), 1.1 + 0.24 * len(names), svg) as figure:
        row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, (title, found) in zip(row, panels.items(), strict=True):
            axes.axvline(0, color=GREY, linewidth=0.8)
            for name, ((value, low, high, *_), is_filled) in found.items():
                place, face = names.index(name), BLUE if is_filled else "white"
                if low is not None:
                    axes.plot([low, high], [place, place], color=BLUE)
                axes.plot(value, place, "x" if low is None else "o", color=BLUE, mfc=face, ms=5)
            axes.set_title(title)
            axes.xaxis.set_major_locator(MaxNLocator(3))
            axes.grid(axis="y", color="#eef2f5")
            axes.tick_params(axis="y", length=0)
            axes.margins(x=0.12)
        row[0].set_yticks(range(len(names)), names)
        row[0].set_ylim(len(names) - 0.4, -0.6)
        figure.supxlabel(label, fontsize=9)
    return svg.getvalue()


def scatter(points: Mapping[str, tuple[float, float]], x_label: str, y_label: str) -> str:
    """On a logarithmic x axis, with the names in a column at the right so that none overlap."""
    svg = io.StringIO()
    with svg_figure(7.5, max(2.8, 1 + 0.2 * len(points)), svg) as figure:
        axes = figure.subplots()
        ranked = sorted(points, key=lambda name: points[name][1])
        for place, name in zip(_spread([points[name][1] for name in ranked]), ranked, strict=True):
            axes.plot(*points[name], "o", color=BLUE, zorder=3)
            axes.annotate(
                name,
                points[name],
                (1.02, place),
                textcoords="axes fraction",
                va="center",
                arrowprops={"arrowstyle": "-", "color": "#c5ced6", "relpos": (0, 0.5), "lw": 0.7},
            )
        low, high = (limit(x for x, _ in points.values()) for limit in (min, max))
        decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        steps = (1, 2, 5) if high < 100 * low else (1,)
        _log_axis(axes, [step * 10.0**decade for decade in decades for step in steps])
        axes.set(xlim=(low / 1.6, high * 1.6), xlabel=x_label, ylabel=y_label)
        axes.margins(y=0.125)
    return svg.getvalue()


def _spread(rising: Sequence[float]) -> np.ndarray:
    """Heights from 0 to 1, as near to those of the values as leaves room for a line of text."""
    room = min(0.08, 0.9 / len(rising)) * np.arange(len(rising))
    wanted = 0.1 + 0.8 * (np.array(rising) - rising[0]) / (np.ptp(rising) or 1)
    return np.clip(isotonic_regression(wanted - room).x, 0.03, 0.97 - room[-1]) + room


def curves(
    panels: Mapping[str, Mapping[str, Mapping[float, float | None]]],
    x_label: str,
    y_label: str,
    one_scale: bool = False,
) -> str:
    """Each panel's lines by name, on a logarithmic x axis. None leaves a gap in a line."""
    names = list(dict.fromkeys(name for lines in panels.values() for name in lines))
    looks = dict(zip(names, zip(cycle(LINES), cycle(MARKERS)), strict=False))
    across = min(len(panels), 5 if len(panels) > 8 else 4)
    down, svg = math.ceil(len(panels) / across), io.StringIO()
    with svg_figure(min(WIDTH, 2 + 3 * across), 0.9 + 1.9 * down, svg) as figure:
        handles = {}
        for number, (title, lines) in enumerate(panels.items(), 1):
            first = figure.axes[0] if one_scale and figure.axes else None
            axes = figure.add_subplot(down, across, number, title=title, sharey=first)
            for name, line in lines.items():
                xs, (colour, marker) = sorted(line), looks[name]
                ys = np.array([line[x] for x in xs], float)
                [handles[name]] = axes.plot(xs, ys, color=colour, marker=marker, ms=4, lw=1.2)
            _log_axis(axes, sorted({x for line in lines.values() for x in line}))
            axes.yaxis.set_major_locator(MaxNLocator(4))
            axes.tick_params(labelsize=7.5)
        figure.legend(
            list(handles.values()),
            list(handles),
            loc="outside upper center",
            ncols=6,
            frameon=False,
        )
        figure.supxlabel(x_label, fontsize=9)
        figure.supylabel(y_label, fontsize=9)
    return svg.getvalue()


def _log_axis(axes: Axes, ticks: Sequence[float]) -> None:
    def label(x: float) -> str:
        return np.format_float_scientific(x, 2, trim="-", exp_digits=1) if x < 0.02 else f"{x:,g}"

    axes.set_xscale("log")
    axes.set_xticks(ticks, list(map(label, ticks)))
    axes.xaxis.set_minor_locator(NullLocator())
