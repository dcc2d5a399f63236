"""Commands about datasets: list them and fetch them."""

from pathlib import Path
from typing import Annotated

import typer

from cryobench.cli.options import DEFAULT_PARAMS, Name, ParamsOption, settings_if_any
from cryobench.errors import SettingsError, unknown


def list_datasets(params: ParamsOption = None) -> None:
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
        for dataset in available_datasets(settings_if_any(params)).values()
    ]
    print_table("Datasets", ["name", "bands", "classes", "about"], rows, numbers=False)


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

    settings_if_any(params)
    card = BUILT_IN[name].card if name in BUILT_IN else None
    if card is None:
        raise SettingsError(unknown("built-in dataset", name, BUILT_IN))
    folder = (params or DEFAULT_PARAMS).parent / "data" / name
    acquire(card, folder, source)
    print(f"{name} is in {folder}, and matches its checksums.")
    print(f"{card.credit}.\nSource: {card.source}\nLicence: {card.licence}")
