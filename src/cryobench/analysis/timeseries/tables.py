"""The rows of a series' CSV files, and the GeoPackage of its fronts."""

import csv
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import compress, product
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from cryobench.analysis.timeseries.areas import AreasThroughTime
from cryobench.analysis.timeseries.cloud import CLOUDY
from cryobench.analysis.timeseries.stack import Stack
from cryobench.analysis.timeseries.termini import Terminus
from cryobench.core.progress import count, few
from cryobench.geo.vectors.writing import writing_geopackage
from cryobench.metrics.trends import Trend, trends
from cryobench.predict.vectors import front_lines
from cryobench.predict.zonal import NEGLIGIBLE
from cryobench.render.areas import BIAS_COLUMNS, bias_columns, percent, significant_places
from cryobench.render.tables import inert

Row = dict[str, Any]

AREA_COLUMNS = (
    *("date", "zone", "class", "area_km2", "observed", "used"),
    *("filled_km2", "pixels", "why_not_used", *BIAS_COLUMNS),
    *("seen_km2", "seen_pixels", "doubtful", "warnings"),
)
FRONT_COLUMNS = (
    *("date", "front", "position_m", "position_px", "observed", "used", "why_not_used"),
    *("doubtful", "warnings"),
)
RATE_COLUMNS = ("rate", "low", "high", "direction")
WITHOUT_COLUMNS = tuple(f"{name}_without" for name in RATE_COLUMNS)
TREND_COLUMNS = (
    *("zone", "class", "unit", "rate", "low", "high", "dates", "first", "last"),
    *("direction", "shape", "doubtful_dates", *WITHOUT_COLUMNS),
    *("unused_dates", "cloudy_dates", "observed", "warnings"),
)
# The zone that is all of the ground, and the class of a front's trend.
WHOLE, FRONT = "all", "front position"
UNTOLD, UNCHANGED, BENT = "cannot be told", "unchanged", "not straight"

FRONT_LINES = "series.fronts.gpkg"


def area_rows(stack: Stack, zones: Mapping[str, AreasThroughTime]) -> Iterator[Row]:
    surface, wholes = stack.surface, [own.whole_areas for own in zones.values()]

    def km2(area: float) -> float | None:
        return None if math.isnan(area) else surface.km2(area)

    def pixels(area: float) -> float | None:
        return None if math.isnan(area) or surface.has_size else area

    for index, day in enumerate(stack.dates):
        bias, warnings = stack.files[index][0].bias, "; ".join(stack.warnings_of(index))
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
                }


def front_rows(stack: Stack, termini: Sequence[Terminus]) -> Iterator[Row]:
    key = "position_m" if stack.surface.has_size else "position_px"
    for found in termini:
        for index, day in enumerate(stack.dates):
            reason = found.reasons[index]
            yield dict.fromkeys(FRONT_COLUMNS) | {
                "date": day,
                "front": found.gauge.name,
                key: None if reason else round(float(found.positions[index]), 2),
                "observed": float(found.observed[index]),
                "used": not reason,
                "why_not_used": reason,
                "doubtful": bool(found.doubtful[index]),
                "warnings": "; ".join(stack.warnings_of(index)),
            }


def trend_rows(
    stack: Stack,
    zones: Mapping[str, AreasThroughTime],
    termini: Sequence[Terminus],
    warnings: Sequence[str],
) -> Iterator[Row]:
    """`warnings` go with every trend, beside those of the maps that it rests on."""

    @cache
    def of_dates(reasons: tuple[str, ...]) -> Row:
        used = [n for n, why in enumerate(reasons) if not why]
        dated = zip(stack.dates, reasons, strict=True)
        cloudy = ", ".join(str(day) for day, why in dated if why == CLOUDY)
        told = [f"left out as {CLOUDY}: {cloudy}"] if cloudy else []
        return {
            "dates": len(used),
            "first": stack.dates[used[0]] if used else None,
            "last": stack.dates[used[-1]] if used else None,
            "unused_dates": len(reasons) - len(used),
            "cloudy_dates": cloudy,
            "warnings": "; ".join([*told, *warnings, *stack.map_warnings(used)]),
        }

    def rows(
        values: np.ndarray, doubtful: np.ndarray, step: float, words: tuple[str, str]
    ) -> Iterator[Row]:
        has_doubts = doubtful.max(axis=1)
        others = iter(trends(stack.days, np.where(doubtful, np.nan, values)[has_doubts], step))
        for n, found in enumerate(trends(stack.days, values, step)):
            without = _rate(next(others), words) if has_doubts[n] else (None,) * 4
            yield {
                **dict(zip(RATE_COLUMNS, _rate(found, words), strict=True)),
                "shape": BENT if found and found.is_bent else "",
                "doubtful_dates": ", ".join(map(str, compress(stack.dates, doubtful[n].tolist()))),
                **dict(zip(WITHOUT_COLUMNS, without, strict=True)),
            }

    (area, scale), empty = area_unit(stack), dict.fromkeys(TREND_COLUMNS)
    areas = np.concatenate([own.areas.T for own in zones.values()]) / scale
    doubtful = np.repeat([own.doubtful for own in zones.values()], len(stack.classes), axis=0)
    of_areas = rows(areas, doubtful, stack.surface.central_size[2] / scale, ("shrinks", "grows"))
    for (zone, name), row in zip(product(zones, stack.classes), of_areas, strict=True):
        known = round(zones[zone].known, 6)
        row.update(of_dates(tuple(zones[zone].reasons)))
        yield (
            empty | row | {"zone": zone, "class": name, "unit": f"{area} a year", "observed": known}
        )
    for own in termini:
        [row] = rows(
            own.positions[None], own.doubtful[None], own.resolution, ("retreats", "advances")
        )
        unit = f"{length_unit(stack)} a year"
        row.update(of_dates(tuple(own.reasons)))
        yield empty | row | {"zone": own.gauge.name, "class": FRONT, "unit": unit}


def _rate(
    found: Trend | None, words: tuple[str, str]
) -> tuple[float | None, float | None, float | None, str]:
    """With the direction that its interval shows: the first of the words for a fall."""
    rate, low, high = found.rate[:3] if found else (None, None, None)
    if low is None or high is None:
        return rate, low, high, UNTOLD
    if low <= 0 <= high:
        return rate, low, high, UNCHANGED if low == high else UNTOLD
    return rate, low, high, words[low > 0]


def area_unit(stack: Stack) -> tuple[str, float]:
    """With its size in the unit of `pixel_areas`."""
    return ("km2", 1e6) if stack.surface.has_size else ("px", 1.0)


def length_unit(stack: Stack) -> str:
    return "m" if stack.surface.has_size else "px"


def rate_in_words(row: Row) -> str:
    """Of a row of the trends."""
    if row["rate"] is None:
        words = f"no trend, since {row['dates']} of the dates can be used"
    elif row["low"] is None:
        words = f"{_figures(row)}, from two dates, which give no interval and no direction"
    else:
        words = f"{_figures(row)}, from {row['dates']} dates"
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
    return {UNTOLD: f"its direction {UNTOLD}", UNCHANGED: f"it is {UNCHANGED}"}.get(
        direction, f"it {direction}"
    )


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


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Row]) -> None:
    @cache
    def spelt(value: str | bool) -> object:
        return str(value).lower() if isinstance(value, bool) else inert(value)

    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        for row in rows:
            cells = map(row.get, columns)
            writer.writerow([spelt(c) if isinstance(c, (str, bool)) else c for c in cells])


def write_lines(
    stack: Stack,
    sides: tuple[int, int],
    termini: Sequence[Terminus],
    set_aside: Sequence[str],
    made: Path,
) -> list[np.ndarray]:
    """Returns each date's fronts, in columns and rows."""
    surface, dates, found = stack.surface, np.array(stack.dates, "datetime64[D]"), []
    with writing_geopackage(made / FRONT_LINES, surface.where.map_crs) as package:
        lengths = []
        for index, reason in enumerate(set_aside):
            lines, km = front_lines(partial(stack.read, index), surface, *sides)
            found.append(lines[: 0 if reason else None])
            lengths.append(km[: len(found[-1])])
        fields = {"date": dates.repeat(list(map(len, found))), "length_km": np.concatenate(lengths)}
        package.add("fronts", "LineString", surface.on_map(np.concatenate(found)), fields)
        for own in termini:
            used = np.isfinite(own.positions)
            fields = {
                "date": dates[used],
                "front": np.full(used.sum(), own.gauge.name, object),
                f"position_{length_unit(stack)}": own.positions[used],
            }
            points = surface.on_map(shapely.points(own.points[used]))
            package.add("positions", "Point", points, fields)
    return found
