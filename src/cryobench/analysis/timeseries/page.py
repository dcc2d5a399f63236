"""A series as one page that opens offline, with its figures."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import date
from functools import cache
from itertools import cycle
from typing import NamedTuple

import numpy as np
import shapely
from jinja2 import Template
from markupsafe import Markup

from cryobench.analysis.timeseries import tables
from cryobench.analysis.timeseries.areas import WHOLE, AreasThroughTime
from cryobench.analysis.timeseries.change import KINDS
from cryobench.analysis.timeseries.stack import Stack
from cryobench.analysis.timeseries.tables import FRONT, Row, Series
from cryobench.analysis.timeseries.termini import Terminus
from cryobench.core import __version__
from cryobench.core.text import few
from cryobench.metrics.trends import DAYS_A_YEAR
from cryobench.predict.map_files import Thumbnail
from cryobench.predict.zonal import NEGLIGIBLE
from cryobench.render import charts
from cryobench.render.charts import CHARACTER, INK, Chart
from cryobench.render.frames import frame_of
from cryobench.render.pages import page_templates
from cryobench.render.pictures import class_colours, classes_url
from cryobench.render.words import amount, bias_in_words, percent

# So that a flat series does not look like a steep one.
LEAST_SPAN = 0.02
MOST_CHARTS, MOST_ZONES_LISTED, MOST_THUMBNAILS = 100, 2000, 400
# Fronts take these colours from the first date to the last.
EARLY_TO_LATE = (13, 8, 135), (156, 23, 158), (225, 100, 98), (250, 170, 30)


class _Record(NamedTuple):
    """One area or front through time. `reasons` say why a date is not used."""

    dates: Sequence[date]
    passes: np.ndarray
    values: np.ndarray
    reasons: Sequence[str]
    doubtful: np.ndarray
    trend: Row
    label: str

    @property
    def left_out(self) -> dict[str, list[str]]:
        """The dates that are not in its trend, by the reason."""
        found, counted = defaultdict(list), self.trend["passes"].split("; ")
        times = Counter(self.dates)
        for day, name, reason in zip(self.dates, self.passes, self.reasons, strict=True):
            if reason or (self.trend["passes"] and name not in counted):
                own = f"{day} ({name})" if times[day] > 1 else str(day)
                found[reason or "their pass has too few dates for a trend"].append(own)
        return found

    @property
    def looks(self) -> dict[str, tuple[str, str]]:
        return dict(zip(sorted({*self.passes.tolist()}), cycle(charts.LOOKS[:6])))

    def chart(self, width: int = charts.WIDTH) -> Markup:
        """A date that is not used is a cross on the axis, and a doubtful one is hollow. Each pass
        has its own mark, and its own level for the one trend."""
        days = np.array([day.toordinal() for day in self.dates], float)
        values, trend, used = self.values, self.trend, np.isfinite(self.values)
        low, high = (values[used].min(), values[used].max()) if used.any() else (0, 0)
        room, margin = max(0.25 * (high - low), LEAST_SPAN * abs(high)) or 1, 0.03 * np.ptp(days)
        times, heights = (days[0] - margin, days[-1] + margin), (low - room, high + room)
        ticks = charts.round_ticks(*heights, 6) if used.any() else {}
        left = 28 + CHARACTER * max(map(len, ticks.values()), default=0)
        chart = Chart(times, heights, 100 + width // 6, "", (left, 12, 8, 22), width)

        def line(shown: np.ndarray, rate: float) -> tuple[np.ndarray, np.ndarray]:
            span = np.array([days[shown][0], days[shown].mean(), days[shown][-1]])
            return span, values[shown].mean() + rate * (span - span[1]) / DAYS_A_YEAR

        for name, (colour, mark) in self.looks.items():
            own = used & (self.passes == name)
            sure, odd = own & ~self.doubtful, own & self.doubtful
            if own.sum() > 1 and (not trend["passes"] or name in trend["passes"].split("; ")):
                if trend["low"] is not None:
                    least, most = (np.array(line(own, trend[end])) for end in ("low", "high"))
                    along, up = np.hstack([least, most[:, ::-1]])
                    chart.area(along, up, colour, opacity=0.15)
                if trend["rate"] is not None:
                    ink = colour if len(self.looks) > 1 else INK
                    chart.line(*line(own, trend["rate"]), ink, stroke_width=1.5)
                if trend["rate_without"] is not None and sure.sum() > 1:
                    chart.line(*line(sure, trend["rate_without"]), INK, stroke_dasharray="5 3")
            chart.marks(days[sure], values[sure], colour, mark)
            chart.marks(days[odd], values[odd], colour, mark, is_filled=False)
        chart.marks(days[~used], [heights[0]] * (~used).sum(), INK, "cross")
        chart.x_axis(charts.date_ticks(*times, width // 75))
        chart.y_axis(ticks, self.label)
        return chart.svg()


def page(
    found: Series,
    stack: Stack,
    areas: dict[str, AreasThroughTime],
    termini: Sequence[Terminus],
    lines: Sequence[np.ndarray],
    thumbnails: Sequence[Thumbnail],
    least_observed: float,
    files: Sequence[str],
) -> str:
    """`lines` and `thumbnails` are by date. `files` are the others that lie beside the page."""
    whole, surface = areas[WHOLE], stack.surface
    number, colours = stack.classes.index(found.of_class), class_colours(stack.classes)
    trends = {(row["zone"], row["class"]): row for row in found.trends}

    def of_area(zone: str, name: str = found.of_class) -> _Record:
        own, label = areas[zone], stack.area_unit
        label += ", where observed" * bool(own.known.min() < 1 - NEGLIGIBLE)
        values = own.areas[:, stack.classes.index(name)] / stack.area_scale
        measured = values, own.reasons, own.doubtful
        return _Record(stack.dates, stack.passes, *measured, trends[zone, name], label)

    def of_front(own: Terminus) -> _Record:
        measured = own.positions, own.reasons, own.doubtful, trends[own.gauge.name, FRONT]
        return _Record(stack.dates, stack.passes, *measured, f"position, {stack.length_unit}")

    def area(value: float) -> str:
        return "–" if np.isnan(value) else amount(surface.km2(value), value)

    def size(zone: str) -> str:
        """The mean area that its rate is of, or how little of it any date saw."""
        own = areas[zone]
        if not own.used.any():
            return f"at most {percent(own.observed.max())} observed"
        is_part = np.isnan(own.whole_areas[own.used, number]).any()
        return area(own.areas[own.used, number].mean()) + " seen" * bool(is_part)

    zones = [name for name in areas if name != WHOLE]
    zones.sort(key=lambda n: (-min(areas[n].used.sum(), 2), -areas[n].seen[:, number].max()))
    every = -(-len(thumbnails) // MOST_THUMBNAILS)
    return _template("series.html").render(
        title=stack.folder.resolve().name,
        found=found,
        stack=stack,
        areas=areas,
        whole=whole,
        termini=termini,
        number=number,
        rate=lambda zone, name: tables.rate_in_words(trends[zone, name]),
        area=area,
        size=size,
        directions=tables.directions(found.trends, found.of_class),
        of_area=of_area,
        of_front=of_front,
        frame=frame_of(surface),
        fronts=list(_fronts(stack, lines)),
        gauges=[shapely.get_coordinates(own.gauge.shape) for own in termini],
        clearest=thumbnails[int(whole.observed.argmax())],
        colours=colours,
        zones=[name for name in zones if areas[name].observed.any()],
        unseen=[name for name in zones if not areas[name].observed.any()],
        thumbnails=dict(list(enumerate(thumbnails))[::every]),
        bias=bias_in_words(found.bias, stack.classes),
        least_observed=least_observed,
        files=[*files, *([found.change.path.name] if found.change else [])],
        maps="" if stack.first.path.parent == stack.folder else "../../",
    )


def page_of_places(found: Series, files: Sequence[str]) -> str:
    """Each place's answer and chart, with a link to its own page."""

    def record(own: Series) -> _Record:
        rows, [trend] = (
            [row for row in table if (row["zone"], row["class"]) == (WHOLE, own.of_class)]
            for table in (own.areas, own.trends)
        )
        dates, passes, reasons, doubtful = (
            [row[key] for row in rows] for key in ("date", "pass", "why_not_used", "doubtful")
        )
        whole = [row["seen_km2"] + row["filled_km2"] if row["used"] else np.nan for row in rows]
        measured = np.array(whole), reasons, np.array(doubtful)
        return _Record(dates, np.array(passes), *measured, trend, "km2")

    return _template("places.html").render(
        title=found.page.resolve().parent.name,
        found=found,
        bias=bias_in_words(found.bias, [found.of_class]),
        records={name: record(own) for name, own in found.places.items()},
        link=lambda name: found.places[name].page.relative_to(found.page.parent).as_posix(),
        files=files,
    )


@cache
def _template(name: str) -> Template:
    environment = page_templates()
    environment.filters.update(percent=percent, url=classes_url, key=charts.key, points=_points)
    environment.filters.update(in_words=tables.rate_in_words, few=few)
    environment.globals.update(version=__version__, all=WHOLE, front=FRONT, kinds=KINDS)
    environment.globals.update(most_charts=MOST_CHARTS, most_listed=MOST_ZONES_LISTED)
    return environment.get_template(name, globals={"early_to_late": EARLY_TO_LATE})


def _points(line: np.ndarray) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in line.tolist())


def _fronts(stack: Stack, lines: Sequence[np.ndarray]) -> Iterator[tuple[np.ndarray, str]]:
    """Each line, with its date's colour."""
    stops = np.linspace(stack.days[0], stack.days[-1], len(EARLY_TO_LATE))
    for day, own in zip(stack.days, lines, strict=False):
        colour = bytes(round(np.interp(day, stops, part)) for part in np.transpose(EARLY_TO_LATE))
        for line in shapely.simplify(own, max(stack.surface.shape) / 700):
            yield shapely.get_coordinates(line), f"#{colour.hex()}"
