"""Make a series from a folder of maps, and write its files."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from pathlib import Path

import numpy as np

from cryobench.core.errors import DataError, SettingsError, unknown
from cryobench.core.progress import few, log
from cryobench.datasets.familiar import WARN_SHARE
from cryobench.experiment.exports import AreaBias, File
from cryobench.geo.products.names import date_in
from cryobench.mapping.caveats import percent
from cryobench.mapping.series import tables
from cryobench.mapping.series.areas import AreasThroughTime, AreaTally
from cryobench.mapping.series.change import Change, write_change
from cryobench.mapping.series.doubts import doubts
from cryobench.mapping.series.lines import keep_edits, write_lines
from cryobench.mapping.series.page import THUMBNAIL_SIDE, WHOLE, Contents, page
from cryobench.mapping.series.stack import Stack
from cryobench.mapping.series.tables import Row
from cryobench.mapping.series.termini import read_gauges, terminus
from cryobench.mapping.staging import staging
from cryobench.mapping.survey import Thumbnail
from cryobench.mapping.zones import Zones, as_zones, kept_zones
from cryobench.mapping.zoning import Zoning
from cryobench.storage.guard import Guard

LEAST_OBSERVED, MOST_UNFAMILIAR = 0.8, 0.03
# The sum of the areas that are held for each zone, date and class.
MOST_ROWS = 20_000_000
PAGE, FRONT_TABLE = "series.html", "series.fronts.csv"


@dataclass(frozen=True)
class Series:
    """Areas, trends and front positions through time, as `series` returns them.

    A row is a dict by column, with None for what is not known. docs/series.md lists the columns.

    Attributes:
        page: The path of series.html.
        of_class: The class that the page and the map of change show.
        areas: The rows of series.csv. Compare only those whose `used` is true.
        trends: The rows of series.trends.csv, one for each zone and class, and for each front.
        fronts: The rows of series.fronts.csv. Empty with no centre line or box.
        change: The map of change: its `path` and `dates`, and the `pixels` and `area_km2` of
            "gain", "loss", "both" and "neither". None if there are not two dates to compare.
        unused: Each date that the whole area leaves out, with the reason.
        bias: The area bias of the model that made the first map, or None if it was not measured.
        warnings: What to know before believing a trend, such as dates of different seasons.

    Example:
        found = cryobench.series("maps")
        used = [row for row in found.areas if row["zone"] == "all" and row["used"]]
        print(found.unused, found.warnings)
    """

    page: Path
    of_class: str
    trends: list[Row]
    fronts: list[Row]
    change: Change | None
    unused: dict[date, str]
    bias: AreaBias | None
    warnings: list[str]
    _stack: Stack
    _zones: dict[str, AreasThroughTime]

    @cached_property
    def areas(self) -> list[Row]:
        """The rows of series.csv, one for each date, zone and class."""
        return list(tables.area_rows(self._stack, self._zones))


def series(
    folder: File,
    *,
    zones: "Zones | File | None" = None,
    zone_field: str | None = None,
    of_class: str | None = None,
    centre_line: File | None = None,
    box: File | None = None,
    front: Sequence[str] | None = None,
    change: Sequence[date | str] | None = None,
    skip: Sequence[date | str] = (),
    min_observed: float = LEAST_OBSERVED,
    max_unfamiliar: float = MOST_UNFAMILIAR,
    pixel_size: float | None = None,
) -> Series:
    """Follow the dated maps in a folder through time: their areas, trends, fronts and change.

    This is what `cryobench series` does. It writes series.html, the tables and a map of change
    in `folder`. docs/series.md describes them, and says which dates are used.

    Args:
        folder: Where `cryobench predict` or `Model.write_map` wrote maps of two or more dates.
        zones: A file of polygons, or what `read_zones` gives. By default, the zones that were
            last used to make maps in this folder.
        zone_field: The field that names the zones, if `zones` is a file.
        of_class: The class that the page and the map of change show. By default the ice of a
            front, or else the last class.
        centre_line: A file of lines along the flow, on which to follow calving fronts.
        box: A file of rectangles along the flow, in which to follow fronts over their width.
        front: The class of the ice and then that of the water, if the maps do not name them.
        change: The two dates of the map of change. By default, the first and the last that are
            used. A date may be text, such as "2021-08-30".
        skip: Dates not to use.
        min_observed: The share of the ground, and of the outlines between classes, that a date
            must have observed to be used.
        max_unfamiliar: How far a date's share of unfamiliar pixels may lie above that of the
            clearest quarter of the dates.
        pixel_size: In metres, for maps with no georeferencing.

    Returns:
        A `Series`, with the rows of the tables and the path of the page.

    Raises:
        CryobenchError: If the folder has maps of under two dates, or maps whose classes differ or
            whose ground cannot be matched. Also if an option is invalid, such as a date that no
            map has, or if series.fronts.gpkg was edited.

    Example:
        found = cryobench.series("maps", centre_line="flowline.gpkg")
        print(found.trends[-1]["rate"], found.page)
    """
    folder = Path(folder)
    if not (0 <= min_observed <= 1 and 0 <= max_unfamiliar <= 1):
        raise SettingsError("--min-observed and --max-unfamiliar are shares, from 0 to 1")
    with ExitStack() as resources:
        stack = Stack(folder, resources, pixel_size)
        sides = _front(stack, front, is_needed=bool(centre_line or box))
        name = of_class or stack.classes[sides[0] if sides else -1]
        if name not in stack.classes:
            raise SettingsError(f"--class: {unknown('name', name, stack.classes)}")
        gauges = [
            gauge
            for path, are_boxes in ((centre_line, False), (box, True))
            for gauge in (read_gauges(Path(path), stack.surface, are_boxes) if path else ())
        ]
        if change and len({_index(stack, day, "--change") for day in change}) != 2:
            raise SettingsError("--change takes two different dates")
        set_aside = _set_aside(stack, skip, max_unfamiliar)
        zones = as_zones(zones, zone_field) or kept_zones(folder)
        zoning = Zoning(zones, stack.surface) if zones else None
        keep_edits(folder)

        scratch, made = resources.enter_context(staging(Guard(folder, "series")))
        areas, thumbnails = _areas(stack, zoning, set_aside, min_observed)
        termini = [terminus(stack, g, sides, set_aside, min_observed) for g in gauges if sides]
        pair = _change_dates(stack, change, areas[WHOLE], set_aside, min_observed)
        changed, picture = None, None
        if len(pair) > 1:
            changed, picture = write_change(stack, (pair[0], pair[-1]), name, folder, scratch, made)
        found = Series(
            folder / PAGE,
            name,
            list(tables.trend_rows(stack, areas, termini)),
            list(tables.front_rows(stack, termini)),
            changed,
            {day: why for day, why in zip(stack.dates, areas[WHOLE].reasons, strict=True) if why},
            stack.first.bias,
            stack.warnings,
            stack,
            areas,
        )
        tables.write_csv(made / "series.csv", tables.AREA_COLUMNS, tables.area_rows(stack, areas))
        tables.write_csv(made / "series.trends.csv", tables.TREND_COLUMNS, found.trends)
        if termini:
            tables.write_csv(made / FRONT_TABLE, tables.FRONT_COLUMNS, found.fronts)
        lines = write_lines(stack, sides, termini, set_aside, made) if sides else []
        if not termini and (folder / FRONT_TABLE).exists():
            stack.warnings.append(f"{FRONT_TABLE} is left from an earlier series")
        shown = Contents(
            stack, name, areas, termini, lines, found.trends, thumbnails, changed, picture
        )
        (made / PAGE).write_bytes(page(shown, folder.resolve().name, min_observed).encode())
    for warning in found.warnings:
        log.warning("%s", warning)
    return found


def _areas(
    stack: Stack, zoning: Zoning | None, set_aside: Sequence[str], least: float
) -> tuple[dict[str, AreasThroughTime], list[np.ndarray]]:
    names = zoning.zones.names if zoning else []
    if (rows := len(names) * len(stack.dates) * len(stack.classes)) > MOST_ROWS:
        raise DataError(
            f"the series would have {rows:,} rows, and the limit is {MOST_ROWS:,}. Choose fewer "
            "zones, with --zones and --zone-where"
        )
    tally = AreaTally(stack, zoning, set_aside)
    thumbnails = [Thumbnail(stack.surface.shape, 0, THUMBNAIL_SIDE) for _ in stack.dates]
    for box, by_date in tally.add_all():
        for thumbnail, classes in zip(thumbnails, by_date, strict=True):
            thumbnail.add_classes(box, classes)
    areas = {WHOLE: tally.of_zone(-1, least)}
    for number, name in enumerate(names):
        areas[f"{name} (zone)" if name == WHOLE else name] = tally.of_zone(number, least)
    stack.warnings += doubts(stack, tally, areas[WHOLE], [own.classes for own in thumbnails])
    return areas, [thumbnail.classes for thumbnail in thumbnails]


def _change_dates(
    stack: Stack,
    wanted: Sequence[date | str] | None,
    whole: AreasThroughTime,
    set_aside: Sequence[str],
    least: float,
) -> list[int]:
    """The first and the last count. A map of change fills no gap, so it can take more dates."""
    if not wanted:
        is_clear = (whole.observed >= least) & [not reason for reason in set_aside]
        return np.flatnonzero(whole.used if whole.used.sum() > 1 else is_clear).tolist()
    pair = sorted(_index(stack, day, "--change") for day in wanted)
    for index in filter(set_aside.__getitem__, pair):
        stack.warnings.append(
            f"the map of change rests on {stack.dates[index]}: {set_aside[index]}"
        )
    return pair


def _front(stack: Stack, given: Sequence[str] | None, is_needed: bool) -> tuple[int, int] | None:
    """The indices of the ice and the water."""
    tagged = next((file.front for own in stack.files for file in own if file.front), None)
    names = list(given or (tagged[:2] if tagged else ()))
    if not (names or is_needed):
        return None
    if len(names) != 2 or len(set(names) & set(stack.classes)) != 2:
        raise SettingsError(
            "a front lies between two classes, ice and then water. Name them as in --front "
            f"ice,water, from: {', '.join(stack.classes)}"
        )
    return stack.classes.index(names[0]), stack.classes.index(names[1])


def _index(stack: Stack, day: date | str, flag: str) -> int:
    if (wanted := date_in(str(day))) is None:
        raise SettingsError(f"{flag}: '{day}' is not a date such as {stack.dates[0]}")
    if wanted not in stack.dates:
        nearest = min(stack.dates, key=lambda other: abs(other - wanted))
        raise SettingsError(f"{flag}: no map is of {wanted}. The nearest is of {nearest}")
    return stack.dates.index(wanted)


def _set_aside(stack: Stack, skip: Sequence[date | str], most: float) -> list[str]:
    """Cloud that no mask hid has a class like any ground, and shows only as unfamiliar pixels."""
    shares = [stack.unfamiliar(index) for index in range(len(stack.dates))]
    usual = np.quantile(shares, 0.25, method="lower")
    reasons = [
        f"{percent(share)} unlike any pixel in training" if share > usual + most else ""
        for share in shares
    ]
    for day in [skip] if isinstance(skip, str | date) else skip:
        reasons[_index(stack, day, "--skip")] = "skipped as asked"
    dated = zip(stack.dates, shares, reasons, strict=True)
    if odd := [
        f"{day} ({percent(share)})" for day, share, why in dated if share > WARN_SHARE and not why
    ]:
        stack.warnings.append(
            f"these dates count, though some of their pixels are unlike training's: {few(odd)}"
        )
    if all(reasons):
        raise SettingsError("--skip leaves no date to use")
    return reasons
