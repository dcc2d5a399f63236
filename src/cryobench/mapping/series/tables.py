"""The rows of a series' CSV files."""

import csv
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from cryobench.mapping.caveats import BIAS_COLUMNS, bias_columns, significant_places
from cryobench.mapping.series.areas import AreasThroughTime
from cryobench.mapping.series.stack import Stack
from cryobench.mapping.series.termini import Terminus
from cryobench.metrics.trends import trend
from cryobench.render.tables import inert

Row = dict[str, Any]

AREA_COLUMNS = (
    *("date", "zone", "class", "area_km2", "observed", "used"),
    *("filled_km2", "pixels", "why_not_used", *BIAS_COLUMNS),
)
FRONT_COLUMNS = ("date", "front", "position_m", "position_px", "observed", "used", "why_not_used")
TREND_COLUMNS = ("zone", "class", "unit", "rate", "low", "high", "dates", "first", "last")
FRONT = "front position"


def area_rows(stack: Stack, zones: Mapping[str, AreasThroughTime]) -> Iterator[Row]:
    surface = stack.surface
    for index, day in enumerate(stack.dates):
        bias = stack.files[index][0].bias
        biases = [bias_columns(bias, name) for name in stack.classes]
        for zone, found in zones.items():
            for number, name in enumerate(stack.classes):
                area = float(found.areas[index, number])
                yield {
                    "date": day,
                    "zone": zone,
                    "class": name,
                    "area_km2": surface.km2(area),
                    "observed": float(found.observed[index]),
                    "used": not found.reasons[index],
                    "filled_km2": surface.km2(found.filled[index, number]),
                    "pixels": None if surface.has_size else area,
                    "why_not_used": found.reasons[index],
                    **biases[number],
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
            }


def trend_rows(
    stack: Stack, zones: Mapping[str, AreasThroughTime], termini: Sequence[Terminus]
) -> Iterator[Row]:
    def row(zone: str, name: str, unit: str, values: np.ndarray, used: np.ndarray) -> Row:
        found = trend(stack.days[used], values[used])
        dates = list(compress(stack.dates, used))
        ends = min(dates, default=None), max(dates, default=None)
        rate = found.rate[:3] if found else (None,) * 3
        facts = zone, name, f"{unit} a year", *rate, len(dates), *ends
        return dict(zip(TREND_COLUMNS, facts, strict=True))

    (area, scale), length = area_unit(stack), length_unit(stack)
    for zone, own in zones.items():
        for name, values in zip(stack.classes, own.areas.T, strict=True):
            yield row(zone, name, area, values / scale, own.used)
    for found in termini:
        yield row(found.gauge.name, FRONT, length, found.positions, np.isfinite(found.positions))


def area_unit(stack: Stack) -> tuple[str, float]:
    """With its size in the unit of `pixel_areas`."""
    return ("km2", 1e6) if stack.surface.has_size else ("px", 1.0)


def length_unit(stack: Stack) -> str:
    return "m" if stack.surface.has_size else "px"


def rate_in_words(row: Row) -> str:
    """Of a row of the trends."""
    if row["rate"] is None:
        return f"no trend, since {row['dates']} of the dates can be used"
    digits = significant_places(max(abs(row["rate"]), abs(row["high"] or 0), abs(row["low"] or 0)))
    rate = f"{row['rate']:+z,.{digits}f} {row['unit']}"
    if row["low"] is None:
        return f"{rate}, from two dates, which give no interval"
    ends = f"{row['low']:+z,.{digits}f} to {row['high']:+z,.{digits}f}"
    return f"{rate} (95 % interval {ends}), from {row['dates']} dates"


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Row]) -> None:
    def spelt(value: object) -> object:
        return str(value).lower() if isinstance(value, bool) else inert(value)

    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows([spelt(row.get(column)) for column in columns] for row in rows)
