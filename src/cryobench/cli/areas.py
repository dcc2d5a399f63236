"""Commands that turn maps into figures for a paper: areas with intervals, and change."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cryobench.cli.map_options import (
    Buffer,
    Folder,
    PixelSize,
    ZoneField,
    ZoneLayer,
    ZonesFile,
    ZoneWhere,
    open_zones,
)
from cryobench.core.errors import SettingsError

if TYPE_CHECKING:
    from cryobench.mapping.accuracy.estimating import Assessment

MOST_FRONTS_PRINTED = 10

MapPath = Annotated[Path, typer.Argument(metavar="MAP")]
Classes = Annotated[
    str, typer.Option(metavar="A,B", help="The names of its values, for a map that has lost them.")
]


def _text(metavar: str, text: str) -> typer.models.OptionInfo:
    return typer.Option(metavar=metavar, help=text)


def _names(text: str | None) -> list[str]:
    return [name.strip() for name in text.split(",")] if text else []


def sample(
    map_file: MapPath,
    points: Annotated[int, typer.Option("-n", "--points", help="How many. 300 is a fair start.")],
    out: Annotated[Path, typer.Option("-o", "--out", metavar="POINTS.gpkg", help="A new file.")],
    seed: Annotated[int, typer.Option(help="Another seed gives other points.")] = 0,
    classes: Classes = "",
) -> None:
    """Draw random points in each class of a map, to label in a GIS and give to `assess`."""
    import shlex

    from cryobench.mapping.accuracy import sampling

    sampling.sample(map_file, points, out, seed=seed, classes=_names(classes))
    print(f"Open {out} over the imagery, with the map hidden, and set `reference` at each point.")
    again = ["--classes", classes] if classes else []
    command = "cryobench", "assess", str(map_file), str(out), *again, "-o", "assessment"
    print(f"Then run: {shlex.join(command)}")


def assess(
    map_file: MapPath,
    points: Annotated[Path, typer.Argument(metavar="POINTS")],
    out: Folder,
    reference: Annotated[
        Path | None, _text("FILE", "Polygons or a raster that label the points.")
    ] = None,
    field: Annotated[str | None, _text("F", "The field that holds the true class.")] = None,
    inside: Annotated[str | None, _text("CLASS", "That of all polygons, if not the last.")] = None,
    outside: Annotated[str | None, _text("CLASS", "The class around them, or ignore.")] = None,
    layer: Annotated[str | None, _text("L", "The layer that holds it.")] = None,
    where: Annotated[str | None, _text("SQL", "Only some of the polygons.")] = None,
    values: Annotated[str | None, _text("A=0,B=255", "Each class's value in the raster.")] = None,
    skip_unlabelled: Annotated[
        bool, typer.Option("--skip-unlabelled", help="Leave out the points with no label.")
    ] = False,
    zones: ZonesFile = None,
    zone_field: ZoneField = None,
    zone_layer: ZoneLayer = None,
    zone_where: ZoneWhere = None,
    buffer: Buffer = 0,
    classes: Classes = "",
    pixel_size: PixelSize = None,
) -> None:
    """Correct a map's areas by labelled points, with 95 % intervals. POINTS may also be reference
    polygons or a raster, which are compared with every pixel."""
    from cryobench.mapping.accuracy import assessing
    from cryobench.mapping.accuracy.reference import Reference

    described = Reference(reference or points, field, inside, outside, layer, where, _codes(values))
    found = assessing.assess(
        map_file,
        points if reference else described,
        out,
        reference=described if reference else None,
        zones=open_zones(zones, zone_field, zone_layer, zone_where, buffer),
        skip_unlabelled=skip_unlabelled,
        classes=_names(classes),
        pixel_size=pixel_size,
    )
    _print_assessment(found)
    print(f"Table: {out / 'assessment.csv'}")
    if found.zones:
        print(f"By zone: {out / 'assessment.zones.csv'}")


def _codes(text: str | None) -> dict[str, int] | None:
    pairs = (pair.rpartition("=") for pair in _names(text))
    try:
        return {name.strip(): int(value) for name, _, value in pairs} or None
    except ValueError as error:
        raise SettingsError(f"--values is like land=0,lake=255, and not '{text}'") from error


def _print_assessment(found: "Assessment") -> None:
    from cryobench.cli.output import print_table
    from cryobench.mapping.caveats import percent, significant_places

    def ranged(numbers: Any, scale: float, places: int) -> str:
        if numbers[0] is None:
            return "–"
        value, *ends = (f"{scale * number:,.{places}f}" for number in numbers)
        return value if found.is_census or not ends else f"{value} ({' to '.join(ends)})"

    def line(row: dict[str, Any]) -> list[str]:
        km2 = [row[key] for key in ("area_km2", "low_km2", "high_km2")]
        places = max(significant_places(km2[-1] or 0), 1)
        shares = (
            ranged([row[f"{kind}{end}"] for end in (first, "_low", "_high")], 100, 1)
            for kind, first in (("share", ""), ("users", "_accuracy"), ("producers", "_accuracy"))
        )
        areas = ranged([row["mapped_km2"]], 1, places), ranged(km2, 1, places)
        return [row["class"], f"{row['points']:,}", *areas, *shares]

    counted = "pixels" if found.is_census else "points"
    header = [
        "class",
        counted,
        "mapped, km2",
        "area, km2",
        "share, %",
        "user's, %",
        "producer's, %",
    ]
    title = f"Areas on the observed ground, which is {percent(found.observed)} of the scene"
    print_table(title, header, map(line, found.classes))
    print(
        f"\nOverall accuracy: {ranged(found.overall, 100, 1)} %. User's accuracy is the share of a "
        "mapped class that is right, and producer's the share of a true class that was found."
    )
    exact = "Every pixel was compared, so there is no sampling error"
    print(
        exact if found.is_census else "Brackets are 95 % intervals for the choice of points",
        "Errors in the reference itself are not counted.",
        sep=". ",
    )


def series(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    zones: ZonesFile = None,
    zone_field: ZoneField = None,
    zone_layer: ZoneLayer = None,
    zone_where: ZoneWhere = None,
    buffer: Buffer = 0,
    of_class: Annotated[
        str | None, typer.Option("--class", help="The one to show, if not the ice or the last.")
    ] = None,
    centre_line: Annotated[
        Path | None, _text("FILE", "Follow the front along these lines.")
    ] = None,
    box: Annotated[Path | None, _text("FILE", "Follow the front in these rectangles.")] = None,
    front: Annotated[str | None, _text("ICE,WATER", "Its classes, if the maps lack them.")] = None,
    change: Annotated[
        tuple[str, str] | None, _text("DATE DATE", "Of the map of change, if not first and last.")
    ] = None,
    skip: Annotated[
        list[str] | None, _text("DATE", "A date not to use. Repeat it for more.")
    ] = None,
    min_observed: Annotated[float, _text("SHARE", "How much a date must have seen.")] = 0.8,
    max_unfamiliar: Annotated[
        float, _text("SHARE", "How much more of a date than usual may be unlike training.")
    ] = 0.03,
    pixel_size: PixelSize = None,
) -> None:
    """Turn the dated maps in DIR into a table and a page of areas and fronts through time."""
    from cryobench.core.progress import count, few
    from cryobench.mapping.caveats import amount, bias_in_words, percent
    from cryobench.mapping.series import building, tables

    found = building.series(
        folder,
        zones=open_zones(zones, zone_field, zone_layer, zone_where, buffer),
        of_class=of_class,
        centre_line=centre_line,
        box=box,
        front=_names(front),
        change=change,
        skip=skip or (),
        min_observed=min_observed,
        max_unfamiliar=max_unfamiliar,
        pixel_size=pixel_size,
    )
    whole = next(row for row in found.trends if row["class"] == found.of_class)
    print(f"Area of {found.of_class}: {tables.rate_in_words(whole)}.")
    for row in [row for row in found.trends if row["class"] == tables.FRONT][:MOST_FRONTS_PRINTED]:
        print(f"Front at {row['zone']}: {tables.rate_in_words(row)}. Minus is retreat.")
    if unused := [f"{day} ({reason})" for day, reason in found.unused.items()]:
        print(f"{count(len(unused), 'date')} not used for the whole area: {few(unused)}.")
    if changed := found.change:
        km2 = changed.area_km2 or {}
        gain, loss = (amount(km2.get(kind), changed.pixels[kind]) for kind in ("gain", "loss"))
        print(f"{changed.path}: gain {gain}, loss {loss}; {percent(changed.observed)} observed")
    print(bias_in_words(found.bias, [found.of_class]))
    print(f"Page: {found.page}")
