"""The commands that give a map's areas their intervals, and follow dated maps through time."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cryobench.cli.options import (
    Buffer,
    DateFormat,
    Folder,
    Force,
    PixelSize,
    ZoneField,
    ZoneLayer,
    ZonesFile,
    ZoneWhere,
    flag,
    names_in,
    open_zones,
    text_option,
)
from cryobench.core.errors import SettingsError
from cryobench.core.text import count, few

if TYPE_CHECKING:
    from cryobench.analysis.assessment import Assessment

MapPath = Annotated[Path, typer.Argument(metavar="MAP", help="A map, such as `predict` writes.")]
Classes = Annotated[
    str,
    typer.Option(
        metavar="A,B", help="The names of the map's values in order, if it has lost them."
    ),
]

MOST_PRINTED = 6


def sample(
    map_file: MapPath,
    points: Annotated[int, typer.Option("-n", "--points", help="How many. 300 is a fair start.")],
    out: Annotated[Path, typer.Option("-o", "--out", metavar="POINTS.gpkg", help="A new file.")],
    seed: Annotated[int, typer.Option(help="Another seed gives other points.")] = 0,
    classes: Classes = "",
) -> None:
    """Draw random points in each class of a map, to label in a GIS and give to `assess`."""
    from cryobench.analysis import sampling

    sampling.sample(map_file, points, out, seed=seed, classes=names_in(classes))
    print(f"Open {out} over the imagery, with the map hidden, and set `reference` at each point.")
    again = ["--classes", classes] if classes else []
    command = "cryobench", "assess", str(map_file), str(out), *again, "-o", "assessment"
    print(f"Then run: {shlex.join(command)}")


def assess(
    map_file: MapPath,
    points: Annotated[
        Path, typer.Argument(metavar="POINTS", help="The file that `sample` wrote, or a reference.")
    ],
    out: Folder,
    reference: Annotated[
        Path | None, text_option("FILE", "Polygons or a raster that label the points.")
    ] = None,
    field: Annotated[str | None, text_option("F", "The field that holds the true class.")] = None,
    inside: Annotated[
        str | None, text_option("CLASS", "The class of all the polygons, if not the map's last.")
    ] = None,
    outside: Annotated[
        str | None,
        text_option(
            "CLASS",
            "The class around the polygons, or `ignore` if they cover only a part of the map.",
        ),
    ] = None,
    layer: Annotated[
        str | None, text_option("L", "The layer to read, if the file has several.")
    ] = None,
    where: Annotated[str | None, text_option("SQL", "Only some of the polygons.")] = None,
    values: Annotated[
        str | None,
        text_option(
            "A=0,B=255",
            "Each class's value in a raster, if not as in the map. ignore=V leaves one out.",
        ),
    ] = None,
    skip_unlabelled: Annotated[
        bool,
        flag(
            "skip-unlabelled",
            "Leave out the points with no label. That biases the areas if they were the hard ones.",
        ),
    ] = False,
    zones: ZonesFile = None,
    zone_field: ZoneField = None,
    zone_layer: ZoneLayer = None,
    zone_where: ZoneWhere = None,
    buffer: Buffer = 0,
    classes: Classes = "",
    pixel_size: PixelSize = None,
    force: Force = False,
) -> None:
    """Correct a map's areas by labelled points, with 95 % intervals. POINTS may also be reference
    polygons or a raster, which are compared with every pixel."""
    from cryobench.analysis import assessment

    options = field, inside, outside, layer, where, _codes(values)
    described = assessment.Reference(reference or points, *options)
    found = assessment.assess(
        map_file,
        points if reference else described,
        out,
        reference=described if reference else None,
        zones=open_zones(zones, zone_field, zone_layer, zone_where, buffer),
        skip_unlabelled=skip_unlabelled,
        classes=names_in(classes),
        pixel_size=pixel_size,
        force=force,
    )
    _print_assessment(found)
    print(f"Table: {out / assessment.TABLE}. For a paper: {out / assessment.METHODS}")
    if found.zones:
        corrected = {row["zone"] for row in found.zones if row["share"] is not None}
        print(
            f"By zone: {out / 'assessment.zones.csv'}. Zones with a corrected area: "
            f"{len(corrected):,} of {len(found.zones) // len(found.classes):,}. Its column `note` "
            "says why an area is empty."
        )


def _codes(text: str | None) -> dict[str, int] | None:
    pairs = (pair.rpartition("=") for pair in names_in(text))
    try:
        return {name.strip(): int(value) for name, _, value in pairs} or None
    except ValueError as error:
        raise SettingsError(f"--values is like land=0,lake=255, and not '{text}'") from error


def _print_assessment(found: "Assessment") -> None:
    from cryobench.cli.output import print_table
    from cryobench.render.words import percent, significant_places

    def ranged(numbers: Any, scale: float, places: int) -> str:
        if numbers[0] is None:
            return "–"
        value, *ends = (f"{scale * number:,.{places}f}" for number in numbers)
        return value if found.is_census or not ends else f"{value} ({' to '.join(ends)})"

    def accuracies(row: dict[str, Any], of: str = "") -> list[str]:
        return [
            ranged([row[f"{of}{kind}_{end}"] for end in ("accuracy", "low", "high")], 100, 1)
            for kind in ("users", "producers")
        ]

    def line(row: dict[str, Any]) -> list[str]:
        km2 = [row[key] for key in ("area_km2", "low_km2", "high_km2")]
        places = max(significant_places(km2[-1] or 0), 1)
        share = ranged([row[key] for key in ("share", "share_low", "share_high")], 100, 1)
        areas = ranged([row["mapped_km2"]], 1, places), ranged(km2, 1, places)
        return [row["class"], f"{row['points']:,}", *areas, share, *accuracies(row)]

    counted = "pixels" if found.is_census else "points"
    naming, accuracy = ["class", counted], ["user's, %", "producer's, %"]
    header = [*naming, "mapped, km2", "area, km2", "share, %", *accuracy]
    title = f"Areas on the observed ground, which is {percent(found.observed)} of the scene"
    print_table(title, header, map(line, found.classes))
    print(
        f"\nOverall accuracy: {ranged(found.overall, 100, 1)} %. User's accuracy is the share of a "
        "mapped class that is right, and producer's the share of a true class that was found."
    )
    print(f"{found.classes[0]['note']}.")
    if found.trained_on and any(row["untrained_users_high"] is not None for row in found.classes):
        lines = (
            [row["class"], f"{row['untrained_points']:,}", *accuracies(row, "untrained_")]
            for row in found.classes
        )
        print_table("On the ground that was not trained on", [*naming, *accuracy], lines)
        if found.untrained_overall:
            print(f"\nOverall accuracy there: {ranged(found.untrained_overall, 100, 1)} %.")
    if found.is_census:
        sampling = "Every pixel was compared, so there is no sampling error"
    else:
        sampling = "Brackets are 95 % intervals for the choice of points"
    print(f"{sampling}. Errors in the reference itself are not counted.")


def series(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The folder of maps. The results go there too.")
    ],
    zones: Annotated[
        Path | None,
        text_option("FILE", "The zones to follow, if not those that `predict` last used."),
    ] = None,
    zone_field: ZoneField = None,
    zone_layer: ZoneLayer = None,
    zone_where: ZoneWhere = None,
    buffer: Buffer = 0,
    of_class: Annotated[
        str | None,
        typer.Option(
            "--class", metavar="NAME", help="The class to show, if not the ice or the lakes."
        ),
    ] = None,
    centre_line: Annotated[
        Path | None,
        text_option("FILE", "Follow the front along these lines, from their upstream ends."),
    ] = None,
    box: Annotated[
        Path | None,
        text_option("FILE", "Follow the whole front in these rectangles, laid along the flow."),
    ] = None,
    front: Annotated[
        str | None,
        text_option("ICE,WATER", "The classes that meet at the front, if the maps do not say."),
    ] = None,
    change: Annotated[
        tuple[str, str] | None,
        text_option(
            "DATE DATE",
            "The dates of the map of change. By default, the two of one pass that are furthest "
            "apart.",
        ),
    ] = None,
    skip: Annotated[
        list[str] | None, text_option("DATE", "A date not to use. Repeat it for more.")
    ] = None,
    keep: Annotated[
        list[str] | None,
        text_option("DATE", "A date to use though it looks cloudy, or `all`. Repeat it for more."),
    ] = None,
    min_observed: Annotated[
        float,
        text_option("SHARE", "How much of the ground, and of the outlines, a date must have seen."),
    ] = 0.8,
    max_unfamiliar: Annotated[
        float, text_option("SHARE", "How much more of a date than usual may be unlike training.")
    ] = 0.03,
    passes: Annotated[
        str | None,
        text_option(
            "REGEX", "Picks a map's sensor or orbit from its name. `none` takes all as alike."
        ),
    ] = None,
    date_format: DateFormat = None,
    pixel_size: PixelSize = None,
    force: Force = False,
) -> None:
    """Turn the dated maps in DIR into a table and a page of areas and fronts through time."""
    from cryobench.analysis.timeseries import areas, building, tables
    from cryobench.render.words import bias_in_words

    found = building.series(
        folder,
        zones=open_zones(zones, zone_field, zone_layer, zone_where, buffer),
        of_class=of_class,
        centre_line=centre_line,
        box=box,
        front=names_in(front),
        change=change,
        skip=skip or (),
        keep=keep or (),
        min_observed=min_observed,
        max_unfamiliar=max_unfamiliar,
        passes=passes,
        date_format=date_format,
        pixel_size=pixel_size,
        force=force,
    )
    wholes = (r for r in found.trends if (r["zone"], r["class"]) == (areas.WHOLE, found.of_class))
    several = f"the maps show {len(found.places)} separate places"
    print(f"Area of {found.of_class}: {next(map(tables.rate_in_words, wholes), several)}.")
    zoned = tables.of_zones(found.trends, found.of_class)
    # Those first that need a look, and then those that change.
    zoned.sort(
        key=lambda row: (row["direction"] in (tables.UNTOLD, tables.UNCHANGED), not row["rate"])
    )
    zoned.sort(key=lambda row: not (row["doubtful_dates"] or row["cloudy_dates"]))
    alike: dict[str, list[str]] = {}
    for row in zoned:
        alike.setdefault(tables.rate_in_words(row), []).append(row["zone"])
    for words, names in list(alike.items())[:MOST_PRINTED]:
        print(f"  {few(names, 3)}: {words}.")
    if len(zoned) > MOST_PRINTED:
        told = tables.directions(zoned, found.of_class)
        print(f"  Of all {len(zoned):,} zones: {told}. {building.TREND_TABLE} has each.")
    for row in [row for row in found.trends if row["class"] == tables.FRONT][:MOST_PRINTED]:
        print(f"Front at {row['zone']}: {tables.rate_in_words(row)}.")
    if unused := [f"{day} ({reason})" for day, reason in found.unused.items()]:
        print(f"{count(len(unused), 'date')} not used for the whole area: {few(unused)}.")
    if changed := found.change:
        print(f"{changed.path}: {changed.in_words()}")
    print(bias_in_words(found.bias, [found.of_class]))
    print(f"Page: {found.page}. For a paper: {found.page.with_name(building.METHODS)}")
