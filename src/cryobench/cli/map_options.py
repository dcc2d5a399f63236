"""The options that the commands on maps share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cryobench.core.errors import SettingsError

if TYPE_CHECKING:
    from cryobench.mapping.zones import Zones

Folder = Annotated[Path, typer.Option("-o", "--out", metavar="DIR", help="The folder to write in.")]
Force = Annotated[
    bool, typer.Option("--force", help="Replace files that you made or edited. They go to kept/.")
]
PixelSize = Annotated[
    float | None, typer.Option(metavar="METRES", help="For areas without georeferencing.")
]
ZonesFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Polygons by which to split the areas.")
]
ZoneField = Annotated[str | None, typer.Option(metavar="F", help="The field that names the zones.")]
ZoneLayer = Annotated[str | None, typer.Option(metavar="L", help="Their layer, if it has several.")]
ZoneWhere = Annotated[
    str | None, typer.Option(metavar="SQL", help='Only some zones, as in "Area > 1".')
]
Buffer = Annotated[
    float, typer.Option(metavar="METRES", help="Widen each zone onto ground that is in no other.")
]


def flag(name: str, text: str) -> typer.models.OptionInfo:
    return typer.Option(f"--{name}", help=text)


def text_option(metavar: str, text: str) -> typer.models.OptionInfo:
    return typer.Option(metavar=metavar, help=text)


def names_in(text: str | None) -> list[str]:
    return [name.strip() for name in text.split(",")] if text else []


def open_zones(
    file: Path | None, field: str | None, layer: str | None, where: str | None, buffer: float
) -> "Zones | None":
    from cryobench.mapping.zones import read_zones

    if file is not None:
        return read_zones(file, field, layer=layer, where=where, buffer=buffer)
    given = {
        "--zone-field": field,
        "--zone-layer": layer,
        "--zone-where": where,
        "--buffer": buffer,
    }
    if idle := [flag for flag, value in given.items() if value]:
        raise SettingsError(f"{idle[0]} is for zones. Give --zones FILE too")
    return None
