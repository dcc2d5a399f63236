"""Make a series from a folder of maps, say what its reader should know, and write its files."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from itertools import compress
from pathlib import Path

import numpy as np

from cryobench.analysis.timeseries import tables
from cryobench.analysis.timeseries.areas import AreasThroughTime, AreaTally
from cryobench.analysis.timeseries.change import Change, change_name, write_change
from cryobench.analysis.timeseries.cloud import CLOUDY, Screen
from cryobench.analysis.timeseries.page import THUMBNAIL_SIDE, Contents, page
from cryobench.analysis.timeseries.stack import Stack
from cryobench.analysis.timeseries.tables import FRONT_LINES, WHOLE, Row, write_lines
from cryobench.analysis.timeseries.termini import Terminus, read_gauges, terminus
from cryobench.core.errors import DataError, File, SettingsError, unknown
from cryobench.core.hashing import file_sha256
from cryobench.core.labels import classes_of_interest
from cryobench.core.progress import few, log
from cryobench.core.tiling import Box
from cryobench.geo.products.names import date_in
from cryobench.inference.distribution import WARN_SHARE
from cryobench.inference.exports import AreaBias
from cryobench.predict.checks import Thumbnail
from cryobench.predict.map_files import OBSERVED, staging
from cryobench.predict.records import update_tables
from cryobench.predict.zonal import Zones, Zoning, as_zones, kept_zones
from cryobench.render.areas import percent
from cryobench.storage.guard import NOT_NOTED, Guard, Written

LEAST_OBSERVED, MOST_UNFAMILIAR = 0.8, 0.03
# The sum of the areas that are held for each zone, date and class.
MOST_ROWS = 20_000_000
PAGE, AREA_TABLE = "series.html", "series.csv"
TREND_TABLE, FRONT_TABLE = "series.trends.csv", "series.fronts.csv"

LONGEST_SEASON_MONTHS = 3


@dataclass(frozen=True)
class Series:
    """Areas, trends and front positions through time, as `series` returns them.

    A row is a dict by column, with None for what is not known. docs/series.md lists the columns.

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
    keep: Sequence[date | str] = (),
    min_observed: float = LEAST_OBSERVED,
    max_unfamiliar: float = MOST_UNFAMILIAR,
    pixel_size: float | None = None,
    force: bool = False,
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
            front, or else the lakes or the ice by their name.
        centre_line: A file of lines along the flow, on which to follow calving fronts.
        box: A file of rectangles along the flow, in which to follow fronts over their width.
        front: The class of the ice and then that of the water, if the maps do not name them.
        change: The two dates of the map of change. By default, the first and the last that are
            used. A date may be text, such as "2021-08-30".
        skip: Dates not to use.
        keep: Dates to use though they stand out from the others as if under cloud, or "all".
        min_observed: The share of the ground, and of the outlines between classes, that a date
            must have observed to be used.
        max_unfamiliar: How far a date's share of unfamiliar pixels may lie above that of the
            clearest quarter of the dates.
        pixel_size: In metres, for maps with no georeferencing.
        force: Replace outputs that you made or edited. They go to the folder kept/.

    Returns:
        A `Series`, with the rows of the tables and the path of the page.

    Raises:
        CryobenchError: If the folder has maps of under two dates, or maps whose classes differ or
            whose ground cannot be matched. Also if an option is invalid, such as a date that no
            map has, or if an output was edited and `force` is not given.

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
        pair_of_names = [stack.classes[side] for side in sides or ()]
        name = of_class or classes_of_interest(stack.classes, pair_of_names)[0]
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
        screen = Screen(stack.days, _believed(stack, keep))
        guard = Guard(folder, "series", force, unrecorded=lambda: _of_a_release(folder))
        guard.check([PAGE, AREA_TABLE, TREND_TABLE])
        guard.check([FRONT_TABLE] * bool(gauges) + [FRONT_LINES] * bool(sides))

        _, made = resources.enter_context(staging(guard))
        areas, thumbnails = _areas(stack, zoning, set_aside, min_observed, screen)
        termini = [
            terminus(stack, g, sides, set_aside, min_observed, screen) for g in gauges if sides
        ]
        whole = areas[WHOLE]
        # From here on, a date on which the whole is cloudy is not believed at all.
        set_aside = [
            CLOUDY if a == CLOUDY else b for a, b in zip(whole.reasons, set_aside, strict=True)
        ]
        of_trends = [*stack.differences, *of_the_seasons(stack, whole)]
        followed = {"the whole" if key == WHOLE else key: own for key, own in areas.items()}
        warnings = [
            *stack.warnings,
            *of_trends,
            *of_cloud(stack, followed | {f"front {t.gauge.name}": t for t in termini}),
            *stack.map_warnings(range(len(stack.dates))),
        ]
        changed, picture = None, None
        if pair := _change_dates(stack, change, whole, set_aside, min_observed):
            told = _change_warnings(stack, pair, list(areas.values()), set_aside)
            warnings += told
            changed, picture = _change(stack, zoning, areas, pair, name, told, folder, force)
        found = Series(
            folder / PAGE,
            name,
            list(tables.trend_rows(stack, areas, termini, of_trends)),
            list(tables.front_rows(stack, termini)),
            changed,
            {day: why for day, why in zip(stack.dates, whole.reasons, strict=True) if why},
            stack.first.bias,
            warnings,
            stack,
            areas,
        )
        tables.write_csv(made / AREA_TABLE, tables.AREA_COLUMNS, tables.area_rows(stack, areas))
        tables.write_csv(made / TREND_TABLE, tables.TREND_COLUMNS, found.trends)
        if termini:
            tables.write_csv(made / FRONT_TABLE, tables.FRONT_COLUMNS, found.fronts)
        lines = write_lines(stack, sides, termini, set_aside, made) if sides else []
        shown = Contents(
            stack, name, areas, termini, lines, found.trends, thumbnails, changed, picture, warnings
        )
        (made / PAGE).write_bytes(page(shown, folder.resolve().name, min_observed).encode())
    # She may have corrected a map since, and the folder's tables must not disagree.
    update_tables(folder, ())
    for warning in found.warnings:
        log.warning("%s", warning)
    return found


def _of_a_release(folder: Path) -> Written | None:
    """The first release kept no record, and a checksum of the front lines alone."""
    marks = {PAGE: b"Made by cryobench", AREA_TABLE: b"date,zone,class,area_km2,observed,used,"}
    if not any((folder / n).is_file() and m in (folder / n).read_bytes() for n, m in marks.items()):
        return None
    names, noted = [PAGE, AREA_TABLE, TREND_TABLE, FRONT_TABLE], folder / f".{FRONT_LINES}.sha256"
    with suppress(FileNotFoundError):
        names += [FRONT_LINES] * (noted.read_text() == file_sha256(folder / FRONT_LINES))
    return Written(checksums=dict.fromkeys(names, NOT_NOTED))


def _areas(
    stack: Stack, zoning: Zoning | None, set_aside: Sequence[str], least: float, screen: Screen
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
    *zones, whole = tally.screened(least, screen)
    areas = {WHOLE: whole}
    for name, own in zip(names, zones, strict=True):
        areas[f"{name} (zone)" if name == WHOLE else name] = own
    stack.warnings += of_the_ground(stack, tally, whole)
    return areas, [thumbnail.classes for thumbnail in thumbnails]


def _change_dates(
    stack: Stack,
    wanted: Sequence[date | str] | None,
    whole: AreasThroughTime,
    set_aside: Sequence[str],
    least: float,
) -> list[int]:
    """Two, or none. A map of change fills no gap, so it can take dates that a trend cannot."""
    if wanted:
        return sorted(_index(stack, day, "--change") for day in wanted)
    is_clear = (whole.observed >= least) & [not reason for reason in set_aside]
    found = np.flatnonzero(whole.used if whole.used.sum() > 1 else is_clear).tolist()
    return [found[0], found[-1]] if len(found) > 1 else []


def _change_warnings(
    stack: Stack, pair: Sequence[int], areas: Sequence[AreasThroughTime], set_aside: Sequence[str]
) -> list[str]:
    told = [f"{stack.dates[n]}: {set_aside[n]}" for n in pair if set_aside[n]]
    doubted = (n for n in pair if not set_aside[n] and any(own.doubtful[n] for own in areas))
    if days := " and ".join(str(stack.dates[n]) for n in doubted):
        told.append(f"{days}, which may show cloud. Choose other dates with --change")
    return [f"the map of change rests on {', and on '.join(told)}"] if told else []


def _change(
    stack: Stack,
    zoning: Zoning | None,
    areas: dict[str, AreasThroughTime],
    pair: Sequence[int],
    name: str,
    warnings: Sequence[str],
    folder: Path,
    force: bool,
) -> tuple[Change, np.ndarray]:
    """Each map of change is a set of its own, so that those of other dates stay."""
    whole, *zones = areas.values()
    # She may ask for a date on which the whole is cloudy, and then gets all of it with a warning.
    dates = [index for index in pair if whole.reasons[index] != CLOUDY]
    cloudy = [any(own.reasons[n] == CLOUDY for n in dates) for own in zones]

    def cloud(box: Box) -> np.ndarray:
        found = np.zeros((box.height, box.width), bool)
        for zone, slices, mask in zoning.members(box) if zoning and any(cloudy) else ():
            found[slices] |= mask & cloudy[zone]
        return found

    own = change_name(stack, pair)
    earlier = Written(checksums={own: NOT_NOTED}) if own in stack.changes else None
    return write_change(
        stack,
        pair,
        name,
        cloud,
        float(whole.observed[pair].min()),
        [*warnings, *stack.differences, *stack.map_warnings(pair)],
        Guard(folder, own, force, unrecorded=lambda: earlier),
    )


def _believed(stack: Stack, keep: Sequence[date | str]) -> np.ndarray:
    believed = np.zeros(len(stack.dates), bool)
    for day in [keep] if isinstance(keep, str | date) else keep:
        believed[slice(None) if day == "all" else _index(stack, day, "--keep")] = True
    return believed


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
    """By date, a reason not to believe any of it: unfamiliar pixels, or her word."""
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


def of_the_ground(stack: Stack, tally: AreaTally, whole: AreasThroughTime) -> Iterator[str]:
    if (share := tally.compared / (tally.ever_seen or 1)) < 0.999:
        yield (
            f"the maps cover different ground. The whole area is the {percent(share)} of it that "
            "the maps of most dates share"
        )
    tagged = [float(own[0].tags.get(OBSERVED, 1)) for own in stack.files]
    if (whole.observed > np.add(tagged, 0.02)).any():
        yield (
            "`observed` is a share of the ground that is compared, which leaves out what no date "
            "saw. So it is higher than in areas.csv"
        )
    if whole.used.sum() < 2:
        yield (
            "the whole area has no trend, since under two dates saw enough of it. Follow smaller "
            "--zones, or lower --min-observed"
        )


def of_the_seasons(stack: Stack, whole: AreasThroughTime) -> Iterator[str]:
    months = {day.month for day in compress(stack.dates, whole.used)}
    spans = (max((month - start) % 12 for month in months) for start in months)
    if min(spans, default=0) > LONGEST_SEASON_MONTHS:
        yield (
            "the dates are of different seasons, and a trend does not tell a season from lasting "
            "change. For that, keep to one part of the year"
        )


def of_cloud(stack: Stack, followed: Mapping[str, AreasThroughTime | Terminus]) -> Iterator[str]:
    """`followed` has each zone and front, by what it is called in a sentence."""

    def where(marks: Sequence[Sequence[bool] | np.ndarray]) -> str:
        dated = zip(stack.dates, np.array(marks).T, strict=True)
        places = ((day, list(compress(followed, own))) for day, own in dated)
        return few([f"{day} ({few(names, 3)})" for day, names in places if names], 10)

    if cloudy := where([[why == CLOUDY for why in own.reasons] for own in followed.values()]):
        yield (
            f"left out as {CLOUDY}: {cloudy}. If the change was real, put a date back with --keep"
        )
    if doubtful := where([own.doubtful for own in followed.values()]):
        yield (
            f"these dates are used, and may show real change or cloud that no mask hid: {doubtful}."
            " The trend is given with and without them. Look at the maps, and --skip or --keep them"
        )
