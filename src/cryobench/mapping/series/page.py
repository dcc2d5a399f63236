"""A series as one page that opens offline."""

from dataclasses import dataclass

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from cryobench import __version__
from cryobench.mapping import map_files
from cryobench.mapping.areas import NEGLIGIBLE
from cryobench.mapping.caveats import amount, bias_in_words, percent
from cryobench.mapping.series import figures, tables
from cryobench.mapping.series.areas import AreasThroughTime
from cryobench.mapping.series.change import KINDS, Change
from cryobench.mapping.series.stack import Stack
from cryobench.mapping.series.tables import WHOLE
from cryobench.mapping.series.termini import Terminus
from cryobench.render.colours import class_colours
from cryobench.render.figures import inline_svg

THUMBNAIL_SIDE = 256
MOST_CHARTS, MOST_ZONES_LISTED, MOST_THUMBNAILS = 100, 2000, 400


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
        svg = figures.through_time(stack.dates, values, own.doubtful, trend, label, is_small)
        return inline(svg)

    def front_chart(own: Terminus) -> Markup:
        label, trend = (
            f"position, {tables.length_unit(stack)}",
            trends[own.gauge.name, tables.FRONT],
        )
        return inline(figures.through_time(stack.dates, own.positions, own.doubtful, trend, label))

    def area(value: float) -> str:
        return "–" if np.isnan(value) else amount(surface.km2(value), value)

    zones = [name for name, own in shown.areas.items() if name != WHOLE and own.observed.any()]
    zones.sort(
        key=lambda name: (
            -min(shown.areas[name].used.sum(), 2),
            -shown.areas[name].seen[:, number].max(),
        )
    )
    pictures = [figures.coloured(classes, colours) for classes in shown.thumbnails]
    front_map = change_map = None
    if any(map(len, shown.lines)):
        clearest, gauges = pictures[whole.observed.argmax()], [t.gauge.shape for t in shown.termini]
        front_map = inline(figures.front_map(clearest, surface, stack.dates, shown.lines, gauges))
    if shown.change_picture is not None:
        picture = figures.coloured(shown.change_picture, list(KINDS.values()))
        change_map = inline(figures.change_map(picture, surface))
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
        thumbnails={n: figures.thumbnail(pictures[n]) for n in range(0, len(pictures), every)},
        bias=bias_in_words(stack.first.bias, stack.classes),
        least_observed=least_observed,
        warnings_tag=map_files.WARNINGS,
    )
