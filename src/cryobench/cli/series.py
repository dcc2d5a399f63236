"""The command that follows dated maps through time."""

from pathlib import Path
from typing import Annotated

import typer

from cryobench.cli.map_options import (
    Buffer,
    Force,
    PixelSize,
    ZoneField,
    ZoneLayer,
    ZonesFile,
    ZoneWhere,
    names_in,
    open_zones,
    text_option,
)

MOST_PRINTED = 10


def series(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    zones: ZonesFile = None,
    zone_field: ZoneField = None,
    zone_layer: ZoneLayer = None,
    zone_where: ZoneWhere = None,
    buffer: Buffer = 0,
    of_class: Annotated[
        str | None, typer.Option("--class", help="The one to show, if not the ice or the lakes.")
    ] = None,
    centre_line: Annotated[
        Path | None, text_option("FILE", "Follow the front along these lines.")
    ] = None,
    box: Annotated[
        Path | None, text_option("FILE", "Follow the front in these rectangles.")
    ] = None,
    front: Annotated[
        str | None, text_option("ICE,WATER", "Its classes, if the maps lack them.")
    ] = None,
    change: Annotated[
        tuple[str, str] | None,
        text_option("DATE DATE", "Of the map of change, if not first and last."),
    ] = None,
    skip: Annotated[
        list[str] | None, text_option("DATE", "A date not to use. Repeat it for more.")
    ] = None,
    keep: Annotated[
        list[str] | None, text_option("DATE", "A date to use though it looks cloudy, or all.")
    ] = None,
    min_observed: Annotated[float, text_option("SHARE", "How much a date must have seen.")] = 0.8,
    max_unfamiliar: Annotated[
        float, text_option("SHARE", "How much more of a date than usual may be unlike training.")
    ] = 0.03,
    pixel_size: PixelSize = None,
    force: Force = False,
) -> None:
    """Turn the dated maps in DIR into a table and a page of areas and fronts through time."""
    from cryobench.core.progress import count, few
    from cryobench.mapping.caveats import bias_in_words
    from cryobench.mapping.series import building, tables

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
        pixel_size=pixel_size,
        force=force,
    )
    whole = next(row for row in found.trends if row["class"] == found.of_class)
    print(f"Area of {found.of_class}: {tables.rate_in_words(whole)}.")
    zoned = tables.of_zones(found.trends, found.of_class)
    # Those first that need a look, and then those that change.
    still = tables.UNTOLD, tables.UNCHANGED
    zoned.sort(
        key=lambda row: (
            not (row["doubtful_dates"] or row["cloudy_dates"]),
            row["direction"] in still,
        )
    )
    for row in zoned[:MOST_PRINTED]:
        print(f"  {row['zone']}: {tables.rate_in_words(row)}.")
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
    print(f"Page: {found.page}")
