"""The arguments and options that several commands share, and the study that they name."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cryobench.core.errors import SettingsError

if TYPE_CHECKING:
    from cryobench.config import Settings
    from cryobench.experiment.study import Study
    from cryobench.predict.zonal import Zones
    from cryobench.storage import Store

DEFAULT_PARAMS = Path("params.yaml")

Name = Annotated[str, typer.Argument(metavar="NAME", help="As `cryobench list` shows it.")]
Params = Annotated[Path, typer.Argument(metavar="[PARAMS]", help="The study's settings.")]
ParamsOption = Annotated[
    Path | None,
    typer.Option("--params", metavar="FILE", help="The study's settings, if not ./params.yaml."),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Change a setting, as in train.epochs=5. Repeat it for more.",
    ),
]
OneDataset = Annotated[str | None, typer.Option("--dataset", help="Only this dataset.")]
OneShard = Annotated[
    str | None,
    typer.Option(
        "--shard",
        metavar="DATASET/ENCODER",
        help="Only this encoder on this dataset. Commas separate several.",
    ),
]
KeepGoing = Annotated[
    bool,
    typer.Option("--keep-going", help="Record failures and go on; only aggregate then exits 1."),
]
SettingsJson = Annotated[
    str | None,
    typer.Option("--settings-json", metavar="JSON", help="Settings in place of PARAMS, for pods."),
]
Root = Annotated[
    Path | None,
    typer.Option(
        "--root", metavar="DIR", help="Where relative paths start, if not at the folder of PARAMS."
    ),
]

Folder = Annotated[Path, typer.Option("-o", "--out", metavar="DIR", help="The folder to write in.")]
Force = Annotated[
    bool, typer.Option("--force", help="Replace files that you made or edited. They go to kept/.")
]
PixelSize = Annotated[
    float | None,
    typer.Option(
        metavar="METRES", help="A pixel's size, for the areas of files with no georeferencing."
    ),
]
DateFormat = Annotated[
    str | None,
    typer.Option(
        metavar="FORMAT",
        help="Where the date is in a name that allows several, as in lake_%d-%m-%Y.",
    ),
]
ZonesFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Polygons by which to split the areas.")
]
ZoneField = Annotated[
    str | None,
    typer.Option(
        metavar="F",
        help="The field that names the zones. By default, the first id or name that is unique.",
    ),
]
ZoneLayer = Annotated[
    str | None, typer.Option(metavar="L", help="The zones' layer, if their file has several.")
]
ZoneWhere = Annotated[
    str | None, typer.Option(metavar="SQL", help='Only some zones, as in "Area > 1".')
]
Buffer = Annotated[
    float,
    typer.Option(
        metavar="METRES",
        help="Widen each zone onto ground that is in no other, for a glacier that has grown.",
    ),
]


def open_study(
    params: Path,
    overrides: list[str] | None = None,
    settings_json: str | None = None,
    root: Path | None = None,
) -> "Study":
    from cryobench.config import load_settings, settings_from_json
    from cryobench.experiment.study import Study

    if settings_json is None and root is None:
        return Study.from_file(params, overrides or ())
    if settings_json is None:
        settings = load_settings(params, overrides or ())
    else:
        settings = settings_from_json(settings_json, overrides or ())
    return Study.from_settings(settings, root or params.parent)


def settings_if_any(params: Path | None) -> "Settings | None":
    """For commands that also work outside a study. A file that was named must exist."""
    from cryobench.config import load_settings

    if params is None and not DEFAULT_PARAMS.exists():
        return None
    return load_settings(params or DEFAULT_PARAMS)


def store_of(params: Path | None) -> "Store":
    from cryobench.config import S3Settings, Settings
    from cryobench.storage import open_store

    settings = settings_if_any(params)
    root = (params or DEFAULT_PARAMS).parent
    if settings is None:
        return open_store(Settings.model_fields["store"].default, root, S3Settings())
    return open_store(settings.store, root, settings.s3)


def flag(name: str, text: str) -> typer.models.OptionInfo:
    return typer.Option(f"--{name}", help=text)


def text_option(metavar: str, text: str) -> typer.models.OptionInfo:
    return typer.Option(metavar=metavar, help=text)


def names_in(text: str | None) -> list[str]:
    return [name.strip() for name in text.split(",")] if text else []


def open_zones(
    file: Path | None, field: str | None, layer: str | None, where: str | None, buffer: float
) -> "Zones | None":
    from cryobench.predict.zonal import read_zones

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
