"""Figures as SVG panels. These functions know numbers and names, and nothing of a study.

A panel fits a phone at its own size, and a wider page puts several in a row.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle

import numpy as np
from markupsafe import Markup

from cryobench.metrics.intervals import Interval
from cryobench.render import charts
from cryobench.render.charts import BLUE, CHARACTER, GREY, LINE, WIDTH, Chart, round_ticks
from cryobench.render.words import wrapped

LONGEST_NAME = 21
# In points of mIoU. An axis or a colour scale spans at least this, or else a gap that is only
# chance would fill the plot.
LEAST_SPAN = 10.0
PALEST, DARKEST = np.array([247, 251, 255]), np.array([8, 64, 130])

Lines = Mapping[str, Mapping[float, float | None]]


def _names(names: Iterable[str]) -> tuple[dict[float, str], float, float]:
    """Wrapped, by their places in a column. Then the column's width, and the height of each."""
    lines = [wrapped(name, LONGEST_NAME) for name in names]
    width = 14 + CHARACTER * max(len(line) for own in lines for line in own)
    return dict(enumerate(map("\n".join, lines))), width, 7 + LINE * max(map(len, lines))


def _spanning(values: Sequence[float]) -> tuple[float, float]:
    """Limits for an axis of mIoU that hold these values."""
    span = min(max(1.15 * (max(values) - min(values)), LEAST_SPAN), 104)
    low = min(max((max(values) + min(values) - span) / 2, -2), 102 - span)
    return min(low, *values), max(low + span, *values)


def heat_map(
    scores: Mapping[str, Sequence[float | None]], columns: Sequence[str], darkest: float
) -> list[Markup]:
    """The colour is the distance from a column's best, since datasets differ more than models. It
    fades to nothing over `darkest` points."""
    values = np.array(list(scores.values()), float)
    closeness = 1 - np.clip((np.fmax.reduce(values) - values) / darkest, 0, 1)
    names, left, row = _names(scores)
    margins = left, 3, 19 + CHARACTER * min(max(map(len, columns)), 16), 5
    limits = (-0.5, len(columns) - 0.5), (len(scores) - 0.5, -0.5)
    chart = Chart(*limits, row * len(scores), "", margins, max(WIDTH, left + 35 * len(columns)))
    for (y, x), value in np.ndenumerate(values):
        if math.isnan(value):
            chart.text(x, y, ["none"], fill=GREY)
            continue
        shade = (PALEST + closeness[y, x] * (DARKEST - PALEST)).astype(np.uint8).tobytes().hex()
        chart.area(x + np.r_[-1, 1, 1, -1] / 2.04, y + np.r_[-1, -1, 1, 1] / 2.08, f"#{shade}")
        chart.text(x, y, [f"{value:.1f}"], fill="white" if closeness[y, x] > 0.6 else "black")
    for x, name in enumerate(columns):
        chart.column_name(x, wrapped(name, 16))
    chart.y_axis(names)
    return [chart.svg()]


def forest(
    panels: Mapping[str, Mapping[str, tuple[Interval, bool, Interval | None]]],
    names: Sequence[str],
    label: str,
) -> list[Markup]:
    """A marker is filled where the flag is true. A second interval is dotted, below the first."""
    made, (rows, left, row), heights = [], _names(names), (len(names) - 0.4, -0.6)
    for title, found in panels.items():
        shown = (own for first, _, second in found.values() for own in (first, second) if own)
        ends = [-LEAST_SPAN / 2, LEAST_SPAN / 2, *(end for own in shown for end in own[:3] if end)]
        limits = 1.1 * min(ends), 1.1 * max(ends)
        chart = Chart(limits, heights, row * len(names) + 10, title, (left, 19, 12, 43))
        chart.line([0, 0], heights, GREY)
        for name, ((value, low, high, *_), is_filled, second) in found.items():
            y = names.index(name)
            chart.line(limits, [y, y], GREY, opacity=0.2)
            if low is not None and high is not None:
                chart.line([low, high], [y, y], BLUE, stroke_width=2)
            if second and second.low is not None and second.high is not None:
                dots = {"stroke_width": 2, "stroke_dasharray": 2}
                chart.line([second.low, second.high], [y + 0.25] * 2, GREY, **dots)
            chart.marks(value, y, BLUE, "cross" if low is None else "circle", is_filled)
        chart.x_axis(round_ticks(*limits, 5), label)
        chart.y_axis(rows)
        made.append(chart.svg())
    return made


def scatter(
    points: Mapping[str, tuple[float, Interval]], x_label: str, y_label: str
) -> list[Markup]:
    """On a logarithmic x axis, with the names in a column at the right so that none overlap."""
    ranked = sorted(points, key=lambda name: points[name][1].value)
    names, right, row = _names(ranked)
    bottom, top = _spanning([y for _, own in points.values() for y in own[:3] if y is not None])
    least, most = (math.log10(limit(x for x, _ in points.values())) for limit in (min, max))
    height, limits = max(192, row * (len(points) + 1)), (least - 0.3, most + 0.3)
    chart = Chart(limits, (bottom, top), height, "", (55, right, 12, 43))
    values = np.array([points[name][1].value for name in ranked])
    levels = _spread(values, (top - bottom) * row / height, bottom, top)
    beside = limits[1] + (limits[1] - limits[0]) * 6 / (WIDTH - 55 - right)
    for name, text, level in zip(ranked, names.values(), levels, strict=True):
        x, (value, low, high, *_) = math.log10(points[name][0]), points[name][1]
        chart.line([x, limits[1]], [value, level], GREY, opacity=0.4)
        if low is not None and high is not None:
            chart.line([x, x], [low, high], BLUE)
        chart.marks(x, value, BLUE, "circle")
        chart.text(beside, level, text.splitlines(), "start")
    decades = range(math.floor(limits[0]), math.ceil(limits[1]))
    steps = (1, 3) if most - least < 1.2 else (1,)
    chart.x_axis(_log_ticks(step * 10.0**decade for decade in decades for step in steps), x_label)
    chart.y_axis(round_ticks(bottom, top, 6), y_label)
    return [chart.svg()]


def _spread(rising: np.ndarray, gap: float, bottom: float, top: float) -> np.ndarray:
    """Heights within limits, as near to these as leaves a gap between each two."""
    room = gap * np.arange(len(rising))
    raised = np.maximum.accumulate(rising - room)
    lowered = np.minimum.accumulate((rising - room)[::-1])[::-1]
    return np.clip((raised + lowered) / 2, bottom + gap / 2, top - gap / 2 - room[-1]) + room


def curves(
    panels: Mapping[str, Lines],
    x_label: str,
    y_labels: Sequence[str],
    is_logarithmic: bool = True,
    one_scale: bool = False,
) -> list[Markup]:
    """Each panel's lines by name, with their legend. None leaves a gap in a line.

    `y_labels` are repeated over the panels. An axis of mIoU is never stretched.
    """
    names = dict.fromkeys(name for lines in panels.values() for name in lines)
    made, looks = [], dict(zip(names, cycle(charts.LOOKS), strict=False))
    placed = np.log10 if is_logarithmic else np.asarray

    def heights(*among: Lines) -> list[float]:
        every = (y for lines in among for line in lines.values() for y in line.values())
        return [y for y in every if y is not None and math.isfinite(y)]

    for (title, lines), y_label in zip(panels.items(), cycle(y_labels)):
        shown = heights(*panels.values()) if one_scale else heights(lines)
        is_score = shown and "mIoU" in y_label
        limits = _spanning(shown) if is_score else (0, 1.05 * max(shown, default=0) or 1)
        every = sorted({x for line in lines.values() for x in line}) or [1]
        first, last = placed([every[0], every[-1]])
        margin = 0.05 * (last - first) or 0.5
        chart = Chart((first - margin, last + margin), limits, 154, title)
        for name, line in lines.items():
            xs, step = sorted(line), math.ceil(len(line) / 8) or 1
            ys = np.array([line[x] for x in xs], float)
            chart.line(placed(xs), ys, looks[name][0], stroke_width=1.6)
            chart.marks(placed(xs[::step]), ys[::step], *looks[name])
        ticks = _log_ticks(every) if is_logarithmic else round_ticks(first - margin, last, 5, 1)
        chart.x_axis(ticks, x_label)
        chart.y_axis(round_ticks(limits[0], limits[1], 5), y_label)
        made.append(chart.svg())
    return [charts.key(looks), *made] if len(made) > 2 else [*made, charts.key(looks)]


def _log_ticks(values: Iterable[float]) -> dict[float, str]:
    def label(x: float) -> str:
        return np.format_float_scientific(x, 2, trim="-", exp_digits=1) if x < 0.02 else f"{x:,g}"

    return {math.log10(x): label(x) for x in values}
