"""A series as one page that opens offline, with its figures."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date

import numpy as np
import PIL.Image
import shapely
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib import colormaps
from matplotlib import dates as date_axis
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize, to_rgb

from cryobench.analysis.timeseries import tables
from cryobench.analysis.timeseries.areas import AreasThroughTime
from cryobench.analysis.timeseries.change import KINDS, Change
from cryobench.analysis.timeseries.stack import Stack
from cryobench.analysis.timeseries.tables import WHOLE, Row
from cryobench.analysis.timeseries.termini import Terminus
from cryobench.core import __version__
from cryobench.core.labels import NOT_PREDICTED
from cryobench.geo.surface import Surface
from cryobench.metrics.trends import DAYS_A_YEAR
from cryobench.predict import map_files
from cryobench.predict.zonal import NEGLIGIBLE
from cryobench.render import figures
from cryobench.render.areas import amount, bias_in_words, percent
from cryobench.render.figures import BLUE, GREY, inline_svg, svg_figure
from cryobench.render.pictures import class_colours

# So that a flat series does not look like a steep one.
LEAST_SPAN = 0.02
INK = "#1b2530"

THUMBNAIL_SIDE = 256
MOST_CHARTS, MOST_ZONES_LISTED, MOST_THUMBNAILS = 100, 2000, 400


def through_time(
    dates: Sequence[date],
    values: np.ndarray,
    doubtful: np.ndarray,
    trend: Row,
    label: str,
    is_small: bool = False,
) -> str:
    """A date that is not used is NaN, and a cross on the axis. A doubtful one is a ring."""
    svg, times, used = io.StringIO(), date_axis.date2num(dates), np.isfinite(values)
    # A page has up to a hundred small charts, and to fit their margins would draw each twice.
    drawing = svg_figure(3.6, 2.0, svg, None) if is_small else svg_figure(7.5, 3.0, svg)
    with drawing as figure:
        if is_small:
            figure.subplots_adjust(left=0.22, right=0.96, bottom=0.2, top=0.96)
        axes, size = figure.subplots(), 3 if used.sum() > 40 else 5
        axes.plot(times[~doubtful], values[~doubtful], "o", color=BLUE, ms=size)
        axes.plot(times[doubtful], values[doubtful], "o", color=BLUE, ms=size + 1, mfc="white")

        def line(shown: np.ndarray, rate: float) -> tuple[np.ndarray, np.ndarray]:
            span = np.array([times[shown][0], times[shown].mean(), times[shown][-1]])
            return span, values[shown].mean() + rate * (span - span[1]) / DAYS_A_YEAR

        if trend["rate"] is not None:
            axes.plot(*line(used, trend["rate"]), color=INK, lw=1.2)
        if trend["low"] is not None:
            upper = line(used, trend["high"])[1]
            axes.fill_between(*line(used, trend["low"]), upper, color=BLUE, alpha=0.12, lw=0)
        if trend["rate_without"] is not None:
            axes.plot(*line(used & ~doubtful, trend["rate_without"]), "--", color=INK, lw=1)
        foot, heights = axes.get_xaxis_transform(), np.full((~used).sum(), 0.03)
        axes.plot(times[~used], heights, "x", color=GREY, ms=5, transform=foot)
        if used.any():
            low, high = values[used].min(), values[used].max()
            room = max(0.25 * (high - low), LEAST_SPAN * abs(high)) or 1
            axes.set_ylim(low - room, high + room)
        else:
            axes.set_yticks([])
        margin = 0.03 * np.ptp(times)
        axes.set(xlim=(times[0] - margin, times[-1] + margin), ylabel=label)
        _date_ticks(axes.xaxis, 5 if is_small else 9)
        axes.yaxis.get_major_formatter().set_useOffset(False)  # type: ignore[attr-defined]
    return svg.getvalue()


def _date_ticks(axis: Axis, most: int) -> None:
    locator = date_axis.AutoDateLocator(minticks=2, maxticks=most)
    axis.set_major_locator(locator)
    axis.set_major_formatter(date_axis.ConciseDateFormatter(locator))


def coloured(classes: np.ndarray, colours: Sequence[str]) -> np.ndarray:
    table = np.zeros((256, 3))
    table[: len(colours)] = [to_rgb(colour) for colour in colours]
    return figures.hatched(255 * table[classes], classes == NOT_PREDICTED)


def thumbnail(picture: np.ndarray) -> str:
    """As an address that needs no network."""
    PIL.Image.fromarray(picture).quantize(256).save(png := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


def draw_change(picture: np.ndarray, surface: Surface) -> str:
    with svg_figure(6.5, _height(surface), svg := io.StringIO()) as figure:
        _draw_map(figure.subplots(), picture, surface)
    return svg.getvalue()


def draw_fronts(
    picture: np.ndarray,
    surface: Surface,
    dates: Sequence[date],
    lines: Sequence[np.ndarray],
    gauges: Sequence[shapely.Geometry],
) -> str:
    """Each date's fronts over one date's map, which is pale."""
    times, (height, width) = date_axis.date2num(dates), surface.shape
    scale = ScalarMappable(Normalize(times[0], times[-1]), colormaps["plasma"])
    with svg_figure(7.2, _height(surface), svg := io.StringIO()) as figure:
        axes = figure.subplots()
        _draw_map(axes, (0.3 * picture + 0.7 * 255).astype(np.uint8), surface)
        simple = shapely.simplify(np.concatenate(lines), max(height, width) / 700)
        colours = scale.to_rgba(times.repeat(list(map(len, lines))))
        paths = list(map(shapely.get_coordinates, simple))
        axes.add_collection(LineCollection(paths, colors=colours, linewidths=0.9), autolim=False)
        for gauge in gauges:
            axes.plot(*shapely.get_coordinates(gauge).T, "--", color="black", lw=1.2)
        axes.set(xlim=(0, width), ylim=(height, 0))
        _date_ticks(figure.colorbar(scale, ax=axes, shrink=0.7).ax.yaxis, 7)
    return svg.getvalue()


def _height(surface: Surface) -> float:
    (height, width), (tall, wide, _) = surface.shape, surface.central_size
    return 0.6 + 5.5 * float(np.clip(height * tall / (width * wide), 0.25, 1))


def _draw_map(axes: Axes, picture: np.ndarray, surface: Surface) -> None:
    (height, width), (tall, wide, _) = surface.shape, surface.central_size
    axes.imshow(picture, extent=(0, width, height, 0), aspect=tall / wide, interpolation="none")
    figures.draw_coordinates(axes, surface)
    figures.draw_scale(axes, surface)
    axes.spines[:].set_visible(True)
    axes.set(xlim=(0, width), ylim=(height, 0))


@dataclass(frozen=True)
class Contents:
    """What the page shows. `lines` and `thumbnails` are by date."""

    stack: Stack
    of_class: str
    areas: dict[str, AreasThroughTime]
    termini: list[Terminus]
    lines: list[np.ndarray]
    trends: list[tables.Row]
    thumbnails: list[np.ndarray]
    change: Change | None
    change_picture: np.ndarray | None
    warnings: list[str]


def page(shown: Contents, title: str, least_observed: float) -> str:
    stack, whole, surface = shown.stack, shown.areas[WHOLE], shown.stack.surface
    number, colours = stack.classes.index(shown.of_class), class_colours(len(stack.classes))
    (unit, scale), figure_count = tables.area_unit(stack), iter(range(10**6))
    trends = {(row["zone"], row["class"]): row for row in shown.trends}

    def inline(svg: str) -> Markup:
        return inline_svg(svg, f"f{next(figure_count)}")

    def chart(zone: str, index: int, is_small: bool) -> Markup:
        own, label = shown.areas[zone], f"{stack.classes[index]}, {unit}"
        values, trend = own.areas[:, index] / scale, trends[zone, stack.classes[index]]
        label += ", where observed" * (own.known < 1 - NEGLIGIBLE)
        svg = through_time(stack.dates, values, own.doubtful, trend, label, is_small)
        return inline(svg)

    def front_chart(own: Terminus) -> Markup:
        label, trend = (
            f"position, {tables.length_unit(stack)}",
            trends[own.gauge.name, tables.FRONT],
        )
        return inline(through_time(stack.dates, own.positions, own.doubtful, trend, label))

    def area(value: float) -> str:
        return "–" if np.isnan(value) else amount(surface.km2(value), value)

    zones = [name for name, own in shown.areas.items() if name != WHOLE and own.observed.any()]
    zones.sort(
        key=lambda name: (
            -min(shown.areas[name].used.sum(), 2),
            -shown.areas[name].seen[:, number].max(),
        )
    )
    pictures = [coloured(classes, colours) for classes in shown.thumbnails]
    front_map = change_map = None
    if any(map(len, shown.lines)):
        clearest, gauges = pictures[whole.observed.argmax()], [t.gauge.shape for t in shown.termini]
        front_map = inline(draw_fronts(clearest, surface, stack.dates, shown.lines, gauges))
    if shown.change_picture is not None:
        picture = coloured(shown.change_picture, list(KINDS.values()))
        change_map = inline(draw_change(picture, surface))
    every = -(-len(pictures) // MOST_THUMBNAILS)

    environment = Environment(
        loader=PackageLoader("cryobench"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": percent, "area": area}
    return environment.get_template("series.html").render(
        title=title,
        version=__version__,
        shown=shown,
        stack=stack,
        whole=whole,
        all=WHOLE,
        front=tables.FRONT,
        number=number,
        rate=lambda zone, name: tables.rate_in_words(trends[zone, name]),
        directions=tables.directions(shown.trends, shown.of_class),
        chart=chart,
        front_chart=front_chart,
        front_map=front_map,
        change_map=change_map,
        kinds=KINDS,
        colours=colours,
        zones=zones,
        most_charts=MOST_CHARTS,
        most_listed=MOST_ZONES_LISTED,
        thumbnails={n: thumbnail(pictures[n]) for n in range(0, len(pictures), every)},
        bias=bias_in_words(stack.first.bias, stack.classes),
        least_observed=least_observed,
        warnings_tag=map_files.WARNINGS,
    )
