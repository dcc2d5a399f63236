"""Make a series from a folder of maps, say what its reader should know, and write its files."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import date
from functools import partial
from itertools import chain, compress, product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cryobench.analysis.timeseries import tables
from cryobench.analysis.timeseries.areas import WHOLE, AreasThroughTime, tally_areas
from cryobench.analysis.timeseries.change import write_change
from cryobench.analysis.timeseries.cloud import CLOUDY, Screen
from cryobench.analysis.timeseries.grouping import JOINED, Dated, places_of
from cryobench.analysis.timeseries.methods import of_series
from cryobench.analysis.timeseries.page import page, page_of_places
from cryobench.analysis.timeseries.stack import Folder, Stack
from cryobench.analysis.timeseries.tables import Row, Series, write_table
from cryobench.analysis.timeseries.termini import Terminus, read_gauges, terminus, write_lines
from cryobench.core.diagnostics import Diagnostic
from cryobench.core.errors import DataError, File, SettingsError, unknown
from cryobench.core.labels import classes_of_interest
from cryobench.core.progress import log
from cryobench.core.text import count, few
from cryobench.geo.objects import Shapes, as_file, naming_objects
from cryobench.inference.distribution import WARN_SHARE
from cryobench.predict.map_files import OBSERVED, UNFAMILIAR, staging
from cryobench.predict.records import update_tables
from cryobench.predict.zonal import Zones, Zoning, as_zones, kept_zones
from cryobench.render.words import percent
from cryobench.storage.guard import OverwriteGuard
from cryobench.storage.migrations import unrecorded_series

PAGE, AREA_TABLE, TREND_TABLE = "series.html", "series.csv", "series.trends.csv"
FRONT_TABLE, FRONT_LINES = "series.fronts.csv", "series.fronts.gpkg"
METHODS = "series.methods.md"
# The folder that has one for each separate place.
PLACES = "series"
LEAST_OBSERVED, MOST_UNFAMILIAR = 0.8, 0.03
LONGEST_SEASON_MONTHS = 3


@naming_objects()
def series(
    folder: File,
    *,
    zones: "Zones | Shapes | None" = None,
    zone_field: str | None = None,
    of_class: str | None = None,
    centre_line: "Shapes | None" = None,
    box: "Shapes | None" = None,
    front: Sequence[str] | None = None,
    change: Sequence[date | str] | None = None,
    skip: Sequence[date | str] = (),
    keep: Sequence[date | str] = (),
    min_observed: float = LEAST_OBSERVED,
    max_unfamiliar: float = MOST_UNFAMILIAR,
    passes: str | None = None,
    date_format: str | None = None,
    pixel_size: float | None = None,
    force: bool = False,
) -> Series:
    """Follow the dated maps in a folder through time: their areas, trends, fronts and change.

    This is what `cryobench series` does. It writes series.html, the tables and a map of change
    in `folder`. docs/series.md describes them, and says which dates are used. A GeoDataFrame
    may stand for any file of shapes.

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
        passes: A regular expression that picks each map's sensor or orbit from its name, or
            "none" to take all dates as alike. By default, the maps tell their passes.
        date_format: Where the date stands in a name that allows several, such as "lake_%d-%m-%Y".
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
    centre_line = None if centre_line is None else as_file(centre_line, "centre_line")
    box = None if box is None else as_file(box, "box")
    if not (0 <= min_observed <= 1 and 0 <= max_unfamiliar <= 1):
        raise SettingsError("--min-observed and --max-unfamiliar are shares, from 0 to 1")
    with ExitStack() as resources:
        source = Folder(folder, resources, pixel_size, date_format)
        kept = [keep] if isinstance(keep, str | date) else keep
        wanted = _Wanted(
            *(as_zones(zones, zone_field) or kept_zones(folder), of_class, centre_line, box, front),
            source.check_dates(change or (), "--change"),
            source.check_dates(skip, "--skip"),
            None if "all" in kept else source.check_dates(kept, "--keep"),
            *(min_observed, max_unfamiliar, force),
        )
        if change and len({*wanted.change}) != 2:
            raise SettingsError("--change takes two different dates")
        places = _with_two_dates(source)
        if len(places) == 1:
            [maps] = places.values()
            found = _of_one_place(Stack(folder, source, maps, passes), wanted, False)
        else:
            found = _of_several_places(source, places, passes, wanted)
    # She may have corrected a map since, and the folder's tables must not disagree.
    update_tables(folder, ())
    for warning in found.warnings:
        log.warning("%s", warning)
    return found


class _Wanted(NamedTuple):
    """The options of `series`, checked. `keep` is None for every date."""

    zones: Zones | None
    of_class: str | None
    centre_line: File | None
    box: File | None
    front: Sequence[str] | None
    change: list[date]
    skip: list[date]
    keep: list[date] | None
    min_observed: float
    max_unfamiliar: float
    force: bool


def _with_two_dates(source: Folder) -> dict[str, list[Dated]]:
    places = places_of(source.maps)
    found = {name: maps for name, maps in places.items() if len({own.date for own in maps}) > 1}
    if not found:
        raise DataError(
            f"no two dates in {source.path} show the same ground, so there is nothing to compare. "
            "Check the maps' georeferencing"
        )
    if alone := [own.file.path.name for name in places.keys() - found for own in places[name]]:
        message = f"left out, since no other date shows their ground: {few(sorted(alone))}"
        source.diagnostics.append(Diagnostic("left out", message))
    return found


def _guard(folder: Path, force: bool, *others: str) -> OverwriteGuard:
    guard = OverwriteGuard(folder, "series", force, unrecorded=lambda: unrecorded_series(folder))
    guard.check([PAGE, METHODS, AREA_TABLE, TREND_TABLE, *others])
    return guard


def _write_tables(folder: Path, found: Series, maps: Sequence[Dated], wanted: _Wanted) -> None:
    limits = wanted.min_observed, wanted.max_unfamiliar, wanted.keep
    (folder / METHODS).write_bytes(of_series(maps, found, *limits))
    write_table(folder / AREA_TABLE, tables.AREA_COLUMNS, found._area_rows())
    write_table(folder / TREND_TABLE, tables.TREND_COLUMNS, found.trends)
    if found.fronts:
        write_table(folder / FRONT_TABLE, tables.FRONT_COLUMNS, found.fronts)


def _files_in(folder: Path) -> list[str]:
    """Those that the page links to."""
    names = AREA_TABLE, TREND_TABLE, FRONT_TABLE, FRONT_LINES, METHODS
    return [name for name in names if (folder / name).exists()]


def _of_one_place(stack: Stack, wanted: _Wanted, has_neighbours: bool) -> Series:
    least, lines_given = wanted.min_observed, (wanted.centre_line, wanted.box)
    sides = _front(stack, wanted.front, is_needed=any(lines_given))
    pair_of_names = [stack.classes[side] for side in sides or ()]
    name = wanted.of_class or classes_of_interest(stack.classes, pair_of_names)[0]
    if name not in stack.classes:
        raise SettingsError(f"--class: {unknown('name', name, stack.classes)}")
    gauges = [
        gauge
        for path, are_boxes in zip(lines_given, (False, True), strict=True)
        for gauge in (
            read_gauges(Path(path), stack.surface, are_boxes, has_neighbours) if path else ()
        )
    ]
    set_aside = _set_aside(stack, wanted.skip, wanted.max_unfamiliar)
    zoning = Zoning(wanted.zones, stack.surface) if wanted.zones else None
    believed = np.array([wanted.keep is None or day in wanted.keep for day in stack.dates])
    screen, others = (
        Screen(stack.days, believed),
        [FRONT_TABLE] * bool(gauges) + [FRONT_LINES] * bool(sides),
    )
    with staging(_guard(stack.folder, wanted.force, *others)) as (_, made):
        areas, thumbnails, compared = tally_areas(stack, zoning, set_aside, least, screen)
        if has_neighbours:
            areas = {
                zone: own for zone, own in areas.items() if zone == WHOLE or own.observed.any()
            }
        termini = [terminus(stack, g, sides, set_aside, least, screen) for g in gauges if sides]
        whole = areas[WHOLE]
        # From here on, a date on which the whole is cloudy is not believed at all.
        set_aside = [a if a == CLOUDY else b for a, b in zip(whole.reasons, set_aside, strict=True)]
        pair = _asked_for(stack, wanted.change) or _change_dates(stack, whole, set_aside, least)
        of_trends = [*stack.differences, *_of_the_passes(stack), *_of_the_seasons(stack, whole)]
        of_change = list(_of_the_change(stack, pair, areas, set_aside))
        diagnostics = [
            *stack.diagnostics,
            *_of_the_ground(stack, compared, whole),
            *of_trends,
            *_of_cloud(stack, areas, termini),
            *stack.map_diagnostics(range(len(stack.dates))),
            *of_change,
        ]
        found = Series(
            stack.folder / PAGE,
            name,
            list(tables.trend_rows(stack, areas, termini, of_trends)),
            list(tables.front_rows(stack, termini)),
            write_change(stack, pair, name, zoning, areas, of_change, wanted.force)
            if pair
            else None,
            {day: why for day, why in zip(stack.dates, whole.reasons, strict=True) if why},
            stack.first.bias,
            diagnostics,
            partial(tables.area_rows, stack, areas),
        )
        _write_tables(made, found, stack.maps, wanted)
        lines = write_lines(made / FRONT_LINES, stack, sides, termini, set_aside) if sides else []
        html = page(found, stack, areas, termini, lines, thumbnails, least, _files_in(made))
        (made / PAGE).write_bytes(html.encode())
    return found


def _of_several_places(
    source: Folder, places: Mapping[str, list[Dated]], passes: str | None, wanted: _Wanted
) -> Series:
    """Each has its series in a folder of its own, and the tables beside the maps gather them."""
    guard, each = _guard(source.path, wanted.force), {}
    of_folder, source.diagnostics = source.diagnostics, []
    for name, maps in places.items():
        stack = Stack(source.path / PLACES / name, source, maps, passes)
        each[name] = _of_one_place(stack, wanted, has_neighbours=True)
    days = [{own.date for own in maps} for maps in places.values()]
    if 2 * len(set.intersection(*days)) > len(set.union(*days)):
        # On the same dates they also have a sum, unless no one grid can hold them.
        plain = wanted._replace(zones=None, centre_line=None, box=None)
        with suppress(DataError):
            every = sorted(chain(*places.values()), key=lambda own: own.file.path)
            stack = Stack(source.path / PLACES / WHOLE, source, every, passes)
            each[WHOLE] = _of_one_place(stack, plain, has_neighbours=True)

    def renamed(rows_of: Callable[[Series], Iterable[Row]]) -> Iterator[Row]:
        for name, own in each.items():
            yield from (
                row | {"zone": name} if row["zone"] == WHOLE else row for row in rows_of(own)
            )

    told: dict[Diagnostic, list[str]] = defaultdict(list)
    for name, own in each.items():
        for one in own.diagnostics:
            told[one].append(name)
    first = next(iter(each.values()))
    found = Series(
        source.path / PAGE,
        first.of_class,
        list(renamed(lambda own: own.trends)),
        [row for own in each.values() for row in own.fronts],
        None,
        {},
        first.bias,
        of_folder + [replace(d, message=f"{few(names)}: {d.message}") for d, names in told.items()],
        partial(renamed, lambda own: own._area_rows()),
        each,
    )
    with staging(guard) as (_, made):
        _write_tables(made, found, list(chain(*places.values())), wanted)
        (made / PAGE).write_bytes(page_of_places(found, _files_in(made)).encode())
    return found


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


def _set_aside(stack: Stack, skip: Sequence[date], most: float) -> list[str]:
    """By date, a reason not to believe any of it: it is out of distribution, or she says so."""
    shares = [max(float(file.tags.get(UNFAMILIAR, 0)) for file in own) for own in stack.files]
    usual = np.quantile(shares, 0.25, method="lower")
    reasons = [
        f"{percent(share)} unlike any pixel in training" if share > usual + most else ""
        for share in shares
    ]
    for index in stack.indices(skip):
        reasons[index] = "skipped as asked"
    if all(reasons):
        raise SettingsError("--skip leaves no date to use")
    used = compress(zip(stack.dates, shares, strict=True), [not reason for reason in reasons])
    if odd := few([f"{day} ({percent(share)})" for day, share in used if share > WARN_SHARE]):
        message = f"these dates count, though some of their pixels are unlike training's: {odd}"
        stack.warn("out of distribution", message)
    return reasons


def _asked_for(stack: Stack, days: Sequence[date]) -> list[int]:
    """Of one pass, if the two days have one in common. Empty unless this place has both."""
    pairs = list(product(*(stack.indices([day]) for day in sorted(days)))) if days else []
    return list(max(pairs, key=lambda pair: len({*stack.passes[[*pair]]}) == 1, default=[]))


def _change_dates(
    stack: Stack, whole: AreasThroughTime, set_aside: Sequence[str], least: float
) -> list[int]:
    """The two of one pass that are furthest apart, or none. A map of change fills no gap, so it
    can take dates that a trend cannot."""
    is_clear = (whole.observed >= least) & [not reason for reason in set_aside]
    for usable in (whole.used, is_clear):
        spans = [
            own[usable[own]][[0, -1]] for own in stack.by_pass.values() if usable[own].sum() > 1
        ]
        if spans:
            return max(spans, key=lambda pair: np.ptp(stack.days[pair])).tolist()
    return []


def _of_the_passes(stack: Stack) -> Iterator[Diagnostic]:
    sizes = [f"{name} ({count(len(own), 'date')})" for name, own in stack.by_pass.items()]
    if len(sizes) > 1:
        yield Diagnostic(
            "passes",
            f"the dates are of {len(sizes)} passes, which may see the same ground differently: "
            f"{few(sizes)}. Trends are taken within each, and --passes none takes them as alike",
        )
    if joined := few([name for name in stack.by_pass if JOINED in name]):
        message = f"taken as alike, since one has under three dates: {joined}"
        yield Diagnostic("passes", f"{message}. A difference between them can pass for change")


def _of_the_ground(stack: Stack, compared: float, whole: AreasThroughTime) -> Iterator[Diagnostic]:
    if compared < 0.999:
        yield Diagnostic(
            "common ground",
            f"the maps cover different ground. The whole area is the {percent(compared)} of it "
            "that the maps of most dates share",
        )
    tagged = [float(own[0].tags.get(OBSERVED, 1)) for own in stack.files]
    if (whole.observed > np.add(tagged, 0.02)).any():
        yield Diagnostic(
            "common ground",
            "`observed` is a share of the ground that is compared, which leaves out what no date "
            "saw. So it is higher than in areas.csv",
        )
    if whole.used.sum() < 2:
        yield Diagnostic(
            "no trend",
            "the whole area has no trend, since under two dates saw enough of it. Follow smaller "
            "--zones, or lower --min-observed",
        )


def _of_the_seasons(stack: Stack, whole: AreasThroughTime) -> Iterator[Diagnostic]:
    months = {day.month for day in compress(stack.dates, whole.used)}
    spans = (max((month - start) % 12 for month in months) for start in months)
    if min(spans, default=0) > LONGEST_SEASON_MONTHS:
        yield Diagnostic(
            "seasons",
            "the dates are of different seasons, and a trend does not tell a season from lasting "
            "change. For that, keep to one part of the year",
        )


def _of_cloud(
    stack: Stack, areas: Mapping[str, AreasThroughTime], termini: Sequence[Terminus]
) -> Iterator[Diagnostic]:
    followed: dict[str, AreasThroughTime | Terminus]
    followed = {"the whole" if zone == WHOLE else zone: own for zone, own in areas.items()}
    followed |= {f"front {own.gauge.name}": own for own in termini}

    def where(marks: Sequence[Sequence[bool] | np.ndarray]) -> str:
        dated = zip(stack.dates, np.array(marks).T, strict=True)
        places = ((day, list(compress(followed, own))) for day, own in dated)
        return few([f"{day} ({few(names, 3)})" for day, names in places if names], 10)

    if cloudy := where([[why == CLOUDY for why in own.reasons] for own in followed.values()]):
        advice = "If the change was real, put a date back with --keep"
        yield Diagnostic("cloud", f"left out as {CLOUDY}: {cloudy}. {advice}")
    if doubtful := where([own.doubtful for own in followed.values()]):
        yield Diagnostic(
            "doubtful dates",
            f"these dates are used, and may show real change or cloud that no mask hid: {doubtful}."
            " The trend is given with and without them. Look at the maps, and --skip or --keep "
            "them",
        )


def _of_the_change(
    stack: Stack, pair: list[int], areas: Mapping[str, AreasThroughTime], set_aside: Sequence[str]
) -> Iterator[Diagnostic]:
    told = [f"{stack.dates[n]}: {set_aside[n]}" for n in pair if set_aside[n]]
    doubted = (n for n in pair if not set_aside[n] and any(x.doubtful[n] for x in areas.values()))
    if days := " and ".join(str(stack.dates[n]) for n in doubted):
        told.append(f"{days}, which may show cloud. Choose other dates with --change")
    if len(names := list(dict.fromkeys(stack.passes[pair]))) > 1:
        told.append(f"two passes, {' and '.join(names)}, whose difference shows as change")
    if told:
        yield Diagnostic("doubtful dates", f"the map of change rests on {', and on '.join(told)}")
