"""The command that follows dated maps through time."""

from pathlib import Path
from typing import Annotated

import typer

from cryobench.cli.map_options import (
    Buffer,
    PixelSize,
    ZoneField,
    ZoneLayer,
    ZonesFile,
    ZoneWhere,
    names_in,
    open_zones,
    text_option,
)

MOST_FRONTS_PRINTED = 10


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
    min_observed: Annotated[float, text_option("SHARE", "How much a date must have seen.")] = 0.8,
    max_unfamiliar: Annotated[
        float, text_option("SHARE", "How much more of a date than usual may be unlike training.")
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
        front=names_in(front),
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
