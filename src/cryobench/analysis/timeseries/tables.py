"""A series as the rows of its tables, and its trends in words."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cache, cached_property, partial
from itertools import chain, compress, product
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from cryobench.analysis.timeseries.areas import WHOLE, AreasThroughTime
from cryobench.analysis.timeseries.change import Change
from cryobench.analysis.timeseries.cloud import CLOUDY
from cryobench.analysis.timeseries.stack import Stack
from cryobench.analysis.timeseries.termini import Terminus
from cryobench.core.diagnostics import Diagnosed, Diagnostic
from cryobench.core.text import count, few
from cryobench.inference.exports import AreaBias
from cryobench.metrics.trends import Trend, trends_within
from cryobench.predict.map_files import in_one_line
from cryobench.predict.zonal import NEGLIGIBLE
from cryobench.render.notebooks import Tabular
from cryobench.render.tables import write_csv
from cryobench.render.words import (
    BIAS_COLUMNS,
    bias_columns,
    bias_in_words,
    percent,
    significant_places,
)

Row = dict[str, Any]

AREA_COLUMNS = (
    *("date", "zone", "class", "area_km2", "observed", "used"),
    *("filled_km2", "pixels", "why_not_used", *BIAS_COLUMNS),
    *("seen_km2", "seen_pixels", "doubtful", "warnings", "pass"),
)
FRONT_COLUMNS = (
    *("date", "front", "position_m", "position_px", "observed", "used", "why_not_used"),
    *("doubtful", "warnings", "pass"),
)
RATE_COLUMNS = ("rate", "low", "high", "direction")
WITHOUT_COLUMNS = tuple(f"{name}_without" for name in RATE_COLUMNS)
TREND_COLUMNS = (
    *("zone", "class", "unit", "rate", "low", "high", "dates", "first", "last"),
    *("direction", "shape", "doubtful_dates", *WITHOUT_COLUMNS),
    *("unused_dates", "cloudy_dates", "observed", "warnings", "passes"),
)
# The class of a front's trend.
FRONT = "front position"
UNTOLD, UNCHANGED, BENT = "cannot be told", "unchanged", "not straight"


@dataclass(frozen=True)
class Series(Diagnosed, Tabular):
    """Areas, trends and front positions through time, as `series` returns them.

    A row is a dict by column, with None for what is not known. docs/series.md lists the columns.
    `to_pandas` gives `trends`, `areas` or `fronts` as a DataFrame.

    Attributes:
        page: The path of series.html.
        of_class: The class that the page and the map of change show.
        areas: The rows of series.csv. `area_km2` is None unless it is of the whole zone, on a date
            that is used.
        trends: The rows of series.trends.csv, one for each zone and class, and for each front.
            `direction` and `shape` say in words what the interval and the dates show.
        fronts: The rows of series.fronts.csv. Empty with no centre line or box.
        change: The map of change: its `path` and `dates`, and the `pixels` and `area_km2` of
            "gain", "loss", "both" and "neither", on the share of the ground that both dates
            `observed`. None if there are not two dates to compare.
        unused: Each date that the whole area leaves out, with the reason.
        bias: The area bias of the model that made the first map, or None if it was not measured.
        warnings: What to know before believing a trend, such as dates of different seasons,
            dates that may be cloudy, and the maps' own warnings.
        places: If the maps show separate places, each one's own series by its name. The rows
            above then have that name as their zone. Their sum is "all", if they share their dates.

    Example:
        found = cryobench.series("maps")
        used = [row for row in found.areas if row["zone"] == "all" and row["used"]]
        print(found.unused, found.warnings)
    """

    _TABLES: ClassVar = {
        "trends": ("zone", "class", "unit", *RATE_COLUMNS, "dates", "doubtful_dates"),
        "areas": ("date", "zone", "class", "area_km2", "observed", "why_not_used"),
        "fronts": ("date", "front", "position_m", "position_px", "why_not_used"),
    }

    page: Path
    of_class: str
    trends: list[Row]
    fronts: list[Row]
    change: Change | None
    unused: dict[date, str]
    bias: AreaBias | None
    diagnostics: list[Diagnostic]
    _area_rows: Callable[[], Iterator[Row]] = field(repr=False)
    places: dict[str, "Series"] = field(default_factory=dict)

    @cached_property
    def areas(self) -> list[Row]:
        """The rows of series.csv, one for each date, zone and class."""
        return list(self._area_rows())

    def _sentences(self) -> Iterator[str]:
        yield f"{bias_in_words(self.bias, [self.of_class])} The areas are not corrected for that."
        yield from super()._sentences()


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Row]) -> None:
    cells = (map(row.get, columns) for row in rows)
    spelt = (["true" if c is True else "false" if c is False else c for c in row] for row in cells)
    with path.open("w", encoding="utf-8", newline="") as file:
        write_csv(file, chain([columns], spelt))


def area_rows(stack: Stack, zones: Mapping[str, AreasThroughTime]) -> Iterator[Row]:
    surface, wholes = stack.surface, [own.whole_areas for own in zones.values()]

    def km2(area: float) -> float | None:
        return None if math.isnan(area) else surface.km2(area)

    def pixels(area: float) -> float | None:
        return None if math.isnan(area) or surface.has_size else area

    for index, day in enumerate(stack.dates):
        bias, warnings = stack.files[index][0].bias, "; ".join(stack.told[index])
        biases = [dict.fromkeys(BIAS_COLUMNS) | bias_columns(bias, name) for name in stack.classes]
        for (zone, found), whole in zip(zones.items(), wholes, strict=True):
            observed, reason = float(found.observed[index]), found.reasons[index]
            for number, name in enumerate(stack.classes):
                area = float(whole[index, number])
                seen = float(found.seen[index, number]) if observed else math.nan
                yield {
                    "date": day,
                    "zone": zone,
                    "class": name,
                    "area_km2": km2(area),
                    "observed": observed,
                    "used": not reason,
                    "filled_km2": None if reason else km2(float(found.filled[index, number])),
                    "pixels": pixels(area),
                    "why_not_used": reason,
                    **biases[number],
                    "seen_km2": km2(seen),
                    "seen_pixels": pixels(seen),
                    "doubtful": bool(found.doubtful[index]),
                    "warnings": warnings,
                    "pass": str(stack.passes[index]),
                }


def front_rows(stack: Stack, termini: Sequence[Terminus]) -> Iterator[Row]:
    for found in termini:
        for index, day in enumerate(stack.dates):
            reason = found.reasons[index]
            position = None if reason else round(float(found.positions[index]), 2)
            yield dict.fromkeys(FRONT_COLUMNS) | {
                "date": day,
                "front": found.gauge.name,
                f"position_{stack.length_unit}": position,
                "observed": float(found.observed[index]),
                "used": not reason,
                "why_not_used": reason,
                "doubtful": bool(found.doubtful[index]),
                "warnings": "; ".join(stack.told[index]),
                "pass": str(stack.passes[index]),
            }


def trend_rows(
    stack: Stack,
    zones: Mapping[str, AreasThroughTime],
    termini: Sequence[Terminus],
    diagnostics: Sequence[Diagnostic],
) -> Iterator[Row]:
    """`diagnostics` go with every trend, beside those of the maps that it rests on."""

    @cache
    def of_dates(reasons: tuple[str, ...]) -> Row:
        used = [n for n, why in enumerate(reasons) if not why]
        # As in `trends_within`, a pass needs three dates, or two if none has more.
        sizes = Counter(stack.passes[used].tolist())
        counted = {name for name, size in sizes.items() if size >= min(max(sizes.values()), 3)}
        used = [n for n in used if stack.passes[n] in counted]
        dated = zip(stack.dates, reasons, strict=True)
        cloudy = ", ".join(str(day) for day, why in dated if why == CLOUDY)
        told = [Diagnostic("cloud", f"left out as {CLOUDY}: {cloudy}")] if cloudy else []
        return {
            "dates": len(used),
            "first": stack.dates[used[0]] if used else None,
            "last": stack.dates[used[-1]] if used else None,
            "unused_dates": len(reasons) - len(used),
            "cloudy_dates": cloudy,
            "passes": "; ".join(sorted(counted)) * (len(sizes) > 1),
            "warnings": in_one_line([*told, *diagnostics, *stack.map_diagnostics(used)]),
        }

    def rows(
        values: np.ndarray, doubtful: np.ndarray, step: float, unit: str, *words: str
    ) -> Iterator[Row]:
        is_doubted = doubtful.max(axis=1)
        lines = partial(trends_within, stack.days, passes=stack.passes, resolution=step)
        others = iter(lines(np.where(doubtful, np.nan, values)[is_doubted]))
        for n, found in enumerate(lines(values)):
            without = _rate(next(others), words) if is_doubted[n] else (None,) * 4
            yield dict.fromkeys(TREND_COLUMNS) | {
                "unit": f"{unit} a year",
                **dict(zip(RATE_COLUMNS, _rate(found, words), strict=True)),
                "shape": BENT if found and found.is_bent else "",
                "doubtful_dates": ", ".join(map(str, compress(stack.dates, doubtful[n].tolist()))),
                **dict(zip(WITHOUT_COLUMNS, without, strict=True)),
            }

    areas = np.concatenate([own.areas.T for own in zones.values()]) / stack.area_scale
    doubtful = np.repeat([own.doubtful for own in zones.values()], len(stack.classes), axis=0)
    pixel = stack.surface.central_size[2] / stack.area_scale
    of_areas = rows(areas, doubtful, pixel, stack.area_unit, "shrinks", "grows")
    for (zone, name), row in zip(product(zones, stack.classes), of_areas, strict=True):
        row |= {"zone": zone, "class": name, "observed": round(float(zones[zone].known.min()), 6)}
        yield row | of_dates(tuple(zones[zone].reasons))
    for own in termini:
        measured = own.positions[None], own.doubtful[None], own.resolution, stack.length_unit
        [row] = rows(*measured, "retreats", "advances")
        yield row | {"zone": own.gauge.name, "class": FRONT} | of_dates(tuple(own.reasons))


def _rate(found: Trend | None, words: Sequence[str]) -> tuple[float | str | None, ...]:
    """With the direction that its interval shows: the first of the words for a fall."""
    rate, low, high = found.rate[:3] if found else (None, None, None)
    if low is None or high is None:
        return rate, low, high, UNTOLD
    if low <= 0 <= high:
        return rate, low, high, UNCHANGED if low == high else UNTOLD
    return rate, low, high, words[low > 0]


def rate_in_words(row: Row) -> str:
    """Of a row of the trends."""
    passes = row["passes"].split("; ") if row["passes"] else []
    if row["rate"] is None and passes:
        words = "no trend, since no two dates that can be used are of one pass"
    elif row["rate"] is None:
        words = f"no trend, since {row['dates']} of the dates can be used"
    elif row["low"] is None:
        dates = "two dates" + " of each pass" * (len(passes) > 1)
        words = f"{_figures(row)}, from {dates}, which give no interval and no direction"
    else:
        words = f"{_figures(row)}, from {row['dates']} dates"
        if passes:
            words += f", within {len(passes)} passes" if passes[1:] else f" of {passes[0]}"
        if (row["observed"] or 1) < 1 - NEGLIGIBLE:
            words += f", on the {percent(row['observed'])} of it that was ever observed"
        words += f". {_verdict(row['direction']).capitalize()}"
        if row["direction"] == UNCHANGED and row["unused_dates"]:
            words += f" on those, with {count(row['unused_dates'], 'date')} left out"
    if row["shape"]:
        words += f". The change is {BENT}, so the rate is an average"
    if row["cloudy_dates"]:
        words += f". Left out as cloud: {few(row['cloudy_dates'].split(', '))}"
    if row["doubtful_dates"]:
        without = row | {name: row[f"{name}_without"] for name in RATE_COLUMNS}
        words += f". Without {few(row['doubtful_dates'].split(', '))}, which may be cloud: "
        if without["rate"] is None:
            return f"{words}too few dates for a trend"
        words += f"{_figures(without)}, and {_verdict(without['direction'])}"
    return words


def of_zones(trends: Iterable[Row], name: str) -> list[Row]:
    return [row for row in trends if row["class"] == name and row["zone"] != WHOLE]


def directions(trends: Iterable[Row], name: str) -> str:
    """How many zones go each way, such as "grows in 3, cannot be told in 9"."""
    rows = of_zones(trends, name)
    found = Counter(row["direction"] for row in rows)
    words = ", ".join(f"{word} in {zones:,}" for word, zones in found.most_common())
    lacking = sum(bool(row["unused_dates"]) for row in rows)
    return f"{words}; dates were left out in {lacking:,}" if lacking else words


def _verdict(direction: str) -> str:
    told = {UNTOLD: f"its direction {UNTOLD}", UNCHANGED: f"it is {UNCHANGED}"}
    return told.get(direction, f"it {direction}")


def _figures(row: Row) -> str:
    sizes = [abs(row[name]) for name in ("rate", "low", "high") if row[name] is not None]
    if not any(sizes):
        return f"0 {row['unit']}"
    digits = significant_places(max(sizes))
    if row["direction"] not in (UNTOLD, UNCHANGED):
        # An interval that leaves out zero must not be rounded to it.
        digits = max(digits, -math.floor(math.log10(min(sizes))))
    rate = f"{row['rate']:+z,.{digits}f} {row['unit']}"
    if row["low"] is None:
        return rate
    return f"{rate} (95 % interval {row['low']:+z,.{digits}f} to {row['high']:+z,.{digits}f})"
