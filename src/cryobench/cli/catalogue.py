"""Commands that list and fetch datasets and encoders."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cryobench.cli.options import DEFAULT_PARAMS, ParamsOption
from cryobench.errors import SettingsError, unknown

if TYPE_CHECKING:
    from cryobench.config import Settings

listing = typer.Typer(
    help="Show the encoders or datasets that are available.", no_args_is_help=True
)
data = typer.Typer(help="Get a built-in dataset.", no_args_is_help=True)
weights = typer.Typer(help="Get an encoder's pretrained weights.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(metavar="NAME")]


def _settings_if_any(params: Path | None) -> "Settings | None":
    from cryobench.config import load_settings

    if params is None and not DEFAULT_PARAMS.exists():
        return None
    return load_settings(params or DEFAULT_PARAMS)


@listing.command()
def encoders() -> None:
    """The encoders that grid.encoders can name."""
    from cryobench.cli.output import print_table
    from cryobench.encoders.registry import BUILT_IN

    rows = [
        [e.name, e.summary, " ".join(e.bands or ["all"]), str(e.input_size or "whole tile")]
        for e in BUILT_IN.values()
    ]
    rows.append(["timm:<name>", "any pretrained timm backbone", "B4 B3 B2", "its own"])
    print_table("Encoders", ["name", "model", "bands", "input"], rows, numbers=False)


@listing.command()
def datasets(params: ParamsOption = None) -> None:
    """The built-in datasets, and those that your settings declare."""
    from cryobench.cli.output import print_table
    from cryobench.datasets.registry import available_datasets

    rows = [
        [
            dataset.name,
            " ".join(dataset.bands),
            ", ".join(dataset.classes),
            f"{card.summary}. Licence: {card.licence}" if (card := dataset.card) else "your own",
        ]
        for dataset in available_datasets(_settings_if_any(params)).values()
    ]
    print_table("Datasets", ["name", "bands", "classes", "about"], rows, numbers=False)


@data.command()
def add(
    name: Name,
    source: Annotated[
        Path | None, typer.Option("--from", help="A folder with the publisher's files.")
    ] = None,
    params: ParamsOption = None,
) -> None:
    """Download a built-in dataset into the study's data/ folder, and verify it."""
    from cryobench.datasets.acquire import acquire
    from cryobench.datasets.registry import BUILT_IN

    _settings_if_any(params)
    card = BUILT_IN[name].card if name in BUILT_IN else None
    if card is None:
        raise SettingsError(unknown("built-in dataset", name, BUILT_IN))
    folder = (params or DEFAULT_PARAMS).parent / "data" / name
    acquire(card, folder, source)
    print(f"{name} is in {folder}, and matches its checksums.")
    print(f"{card.credit}.\nSource: {card.source}\nLicence: {card.licence}")


@weights.command()
def fetch(
    name: Name,
    source: Annotated[Path | None, typer.Option("--from", help="The checkpoint file.")] = None,
    params: ParamsOption = None,
) -> None:
    """Put an encoder's weights in the store. `run` does this for those that it lacks."""
    from cryobench.config import Settings
    from cryobench.encoders.registry import find_encoder
    from cryobench.encoders.weights import fetch_weights
    from cryobench.store import open_store

    settings = _settings_if_any(params)
    location = settings.store if settings else Settings.model_fields["store"].default
    store = open_store(location, (params or DEFAULT_PARAMS).parent)
    stored = fetch_weights(store, find_encoder(name), source)
    print(f"{name}: {stored.source} (SHA-256 {stored.source_sha256})")
    print(f"Stored as {store.address(stored.file)}")
