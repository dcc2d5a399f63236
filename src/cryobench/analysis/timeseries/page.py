"""A series as one page that opens offline, with its figures."""

import base64
import io
from collections.abc import Sequence
from datetime import date
from functools import cache
from itertools import count, cycle

import numpy as np
import PIL.Image
import shapely
from jinja2 import Template
from markupsafe import Markup
from matplotlib import colormaps
from matplotlib import dates as date_axis
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize, to_rgb

from cryobench.analysis.timeseries import tables
from cryobench.analysis.timeseries.areas import WHOLE, AreasThroughTime
from cryobench.analysis.timeseries.change import KINDS
from cryobench.analysis.timeseries.stack import Stack
from cryobench.analysis.timeseries.tables import FRONT, Row, Series
from cryobench.analysis.timeseries.termini import Terminus
from cryobench.core import __version__
from cryobench.core.labels import NOT_PREDICTED
from cryobench.geo.surface import Surface
from cryobench.metrics.trends import DAYS_A_YEAR
from cryobench.predict.map_files import Thumbnail
from cryobench.predict.zonal import NEGLIGIBLE
from cryobench.render import figures
from cryobench.render.figures import BLUE, GREY, inline_svg, page_templates, svg_figure
from cryobench.render.pictures import class_colours
from cryobench.render.words import amount, bias_in_words, percent

# So that a flat series does not look like a steep one.
LEAST_SPAN = 0.02
INK = "#1b2530"
PASS_MARKS = ((BLUE, "o"), ("#d55e00", "s"), ("#009e73", "^"), ("#cc79a7", "D"), ("#e69f00", "v"))
MOST_CHARTS, MOST_ZONES_LISTED, MOST_THUMBNAILS = 100, 2000, 400


def page(
    found: Series,
    stack: Stack,
    areas: dict[str, AreasThroughTime],
    termini: Sequence[Terminus],
    lines: Sequence[np.ndarray],
    thumbnails: Sequence[Thumbnail],
    least_observed: float,
) -> str:
    """`lines` and `thumbnails` are by date."""
    whole, surface, figure_numbers = areas[WHOLE], stack.surface, count()
    number, colours = stack.classes.index(found.of_class), class_colours(len(stack.classes))
    trends = {(row["zone"], row["class"]): row for row in found.trends}

    def inline(svg: str) -> Markup:
        return inline_svg(svg, f"f{next(figure_numbers)}")

    def chart(zone: str, index: int, is_small: bool) -> Markup:
        own, label = areas[zone], f"{stack.classes[index]}, {stack.area_unit}"
        values, trend = own.areas[:, index] / stack.area_scale, trends[zone, stack.classes[index]]
        label += ", where observed" * bool(own.known.min() < 1 - NEGLIGIBLE)
        return inline(
            _through_time(stack.dates, stack.passes, values, own.doubtful, trend, label, is_small)
        )

    def front_chart(own: Terminus) -> Markup:
        trend, label = trends[own.gauge.name, FRONT], f"position, {stack.length_unit}"
        return inline(
            _through_time(stack.dates, stack.passes, own.positions, own.doubtful, trend, label)
        )

    zones = [name for name, own in areas.items() if name != WHOLE and own.observed.any()]
    zones.sort(key=lambda n: (-min(areas[n].used.sum(), 2), -areas[n].seen[:, number].max()))
    pictures = [_coloured(thumbnail.classes, colours) for thumbnail in thumbnails]
    clearest, every = pictures[whole.observed.argmax()], -(-len(pictures) // MOST_THUMBNAILS)
    return _template("series.html").render(
        title=stack.folder.resolve().name,
        found=found,
        stack=stack,
        areas=areas,
        whole=whole,
        termini=termini,
        number=number,
        rate=lambda zone, name: tables.rate_in_words(trends[zone, name]),
        area=lambda value: "–" if np.isnan(value) else amount(surface.km2(value), value),
        directions=tables.directions(found.trends, found.of_class),
        chart=chart,
        front_chart=front_chart,
        front_map=any(map(len, lines)) and inline(_front_map(clearest, stack, lines, termini)),
        change_map=found.change and inline(_change_map(found.change.picture, surface)),
        colours=colours,
        zones=zones,
        thumbnails={n: _data_url(pictures[n]) for n in range(0, len(pictures), every)},
        bias=bias_in_words(found.bias, stack.classes),
        least_observed=least_observed,
    )


def page_of_places(found: Series) -> str:
    """Each place's answer and chart, with a link to its own page."""
    charts, words = {}, {}
    for number, (name, own) in enumerate(found.places.items()):
        rows, [trend] = (
            [row for row in table if (row["zone"], row["class"]) == (WHOLE, own.of_class)]
            for table in (own.areas, own.trends)
        )
        words[name] = tables.rate_in_words(trend)
        if number < MOST_CHARTS:
            dates, passes, doubtful = (
                np.array([r[k] for r in rows]) for k in ("date", "pass", "doubtful")
            )
            whole = [row["seen_km2"] + row["filled_km2"] if row["used"] else np.nan for row in rows]
            svg = _through_time(
                dates.tolist(), passes, np.array(whole), doubtful, trend, f"{own.of_class}, km2"
            )
            charts[name] = inline_svg(svg, f"f{number}")
    links = {
        n: own.page.relative_to(found.page.parent).as_posix() for n, own in found.places.items()
    }
    return _template("places.html").render(
        title=found.page.resolve().parent.name,
        found=found,
        bias=bias_in_words(found.bias, [found.of_class]),
        words=words,
        charts=charts,
        links=links,
    )


@cache
def _template(name: str) -> Template:
    environment = page_templates()
    environment.filters["percent"] = percent
    names = {"version": __version__, "all": WHOLE, "front": FRONT, "kinds": KINDS}
    limits = {"most_charts": MOST_CHARTS, "most_listed": MOST_ZONES_LISTED}
    return environment.get_template(name, globals=names | limits)


def _through_time(
    dates: Sequence[date],
    passes: np.ndarray,
    values: np.ndarray,
    doubtful: np.ndarray,
    trend: Row,
    label: str,
    is_small: bool = False,
) -> str:
    """A date that is not used is NaN, and a cross on the axis. A doubtful one is a ring. Each
    pass has its own mark, and its own level for the one trend."""
    svg, times, used = io.StringIO(), date_axis.date2num(dates), np.isfinite(values)
    # A page has up to a hundred small charts, and to fit their margins would draw each twice.
    drawing = svg_figure(3.6, 2.0, svg, None) if is_small else svg_figure(7.5, 3.0, svg)
    with drawing as figure:
        if is_small:
            figure.subplots_adjust(left=0.22, right=0.96, bottom=0.2, top=0.96)
        axes, size = figure.subplots(), 3 if used.sum() > 40 else 5

        def line(shown: np.ndarray, rate: float) -> tuple[np.ndarray, np.ndarray]:
            span = np.array([times[shown][0], times[shown].mean(), times[shown][-1]])
            return span, values[shown].mean() + rate * (span - span[1]) / DAYS_A_YEAR

        names = np.unique(passes)
        for name, (colour, mark) in zip(names, cycle(PASS_MARKS)):
            own = used & (passes == name)
            sure, odd = own & ~doubtful, own & doubtful
            # A name is the user's text, and no formula.
            shown = " " + name.replace("$", r"\$")
            axes.plot(times[sure], values[sure], mark, color=colour, ms=size, label=shown)
            axes.plot(times[odd], values[odd], mark, color=colour, ms=size + 1, mfc="white")
            if own.sum() < 2 or (trend["passes"] and name not in trend["passes"].split("; ")):
                continue
            if trend["rate"] is not None:
                axes.plot(
                    *line(own, trend["rate"]), color=colour if names[1:].size else INK, lw=1.2
                )
            if trend["low"] is not None:
                upper = line(own, trend["high"])[1]
                axes.fill_between(*line(own, trend["low"]), upper, color=colour, alpha=0.12, lw=0)
            if trend["rate_without"] is not None and sure.sum() > 1:
                axes.plot(*line(sure, trend["rate_without"]), "--", color=INK, lw=1)
        if len(names) > 1 and not is_small:
            figure.legend(loc="outside upper left", ncols=min(len(names), 4), frameon=False)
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


def _coloured(classes: np.ndarray, colours: Sequence[str]) -> np.ndarray:
    table = np.zeros((256, 3))
    table[: len(colours)] = [to_rgb(colour) for colour in colours]
    return figures.hatched(255 * table[classes], classes == NOT_PREDICTED)


def _data_url(picture: np.ndarray) -> str:
    """As an address that needs no network."""
    PIL.Image.fromarray(picture).quantize(256).save(png := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


def _change_map(kinds: np.ndarray, surface: Surface) -> str:
    picture = _coloured(kinds, list(KINDS.values()))
    with svg_figure(6.5, _height(surface), svg := io.StringIO()) as figure:
        figures.draw_map(figure.subplots(), picture, surface, interpolation="none")
    return svg.getvalue()


def _front_map(
    picture: np.ndarray, stack: Stack, lines: Sequence[np.ndarray], termini: Sequence[Terminus]
) -> str:
    """Each date's fronts over one date's map, which is pale."""
    times, surface = date_axis.date2num(stack.dates), stack.surface
    scale = ScalarMappable(Normalize(times[0], times[-1]), colormaps["plasma"])
    with svg_figure(7.2, _height(surface), svg := io.StringIO()) as figure:
        axes, pale = figure.subplots(), (0.3 * picture + 0.7 * 255).astype(np.uint8)
        figures.draw_map(axes, pale, surface, interpolation="none")
        simple = shapely.simplify(np.concatenate(lines), max(surface.shape) / 700)
        colours = scale.to_rgba(times.repeat(list(map(len, lines))))
        paths = list(map(shapely.get_coordinates, simple))
        axes.add_collection(LineCollection(paths, colors=colours, linewidths=0.9), autolim=False)
        for own in termini:
            axes.plot(*shapely.get_coordinates(own.gauge.shape).T, "--", color="black", lw=1.2)
        _date_ticks(figure.colorbar(scale, ax=axes, shrink=0.7).ax.yaxis, 7)
    return svg.getvalue()


def _height(surface: Surface) -> float:
    return 0.6 + 5.5 * figures.map_shape(surface)
