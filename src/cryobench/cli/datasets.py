"""Commands about datasets: list them; get, pin and push them."""

from pathlib import Path
from typing import Annotated

import typer

from cryobench.cli.options import DEFAULT_PARAMS, Name, ParamsOption, settings_if_any
from cryobench.core.errors import DataError, SettingsError, unknown


def list_datasets(params: ParamsOption = None) -> None:
    """The built-in datasets, and those that your settings declare."""
    from cryobench.datasets.registry import available_datasets

    for dataset in available_datasets(settings_if_any(params)).values():
        facts = {"bands": " ".join(dataset.bands), "classes": ", ".join(dataset.classes)}
        if card := dataset.card:
            download = f"{card.gigabytes:g} GB" if card.downloads else "none; use --from"
            facts |= {"scenes": card.grouping, "download": download, "source": card.source}
            facts |= {"licence": card.licence, "credit": card.credit}
        print(f"{dataset.name}  {card.summary if card else 'your own'}")
        print("".join(f"    {fact:<9} {text}\n" for fact, text in facts.items()))


def add(
    name: Name,
    source: Annotated[
        Path | None, typer.Option("--from", help="An archive or folder with the publisher's files.")
    ] = None,
    push: Annotated[
        bool, typer.Option(help="Push to DVC's default remote, if there is one.")
    ] = True,
    params: ParamsOption = None,
) -> None:
    """Get and verify a built-in dataset, or take one of yours under data/; then pin and push it."""
    from cryobench.datasets.acquire import acquire
    from cryobench.datasets.registry import available_datasets
    from cryobench.datasets.survey import listed, refusal
    from cryobench.integrations.versioning import project

    available = available_datasets(settings_if_any(params))
    root = (params or DEFAULT_PARAMS).parent.resolve()
    if name not in available:
        raise SettingsError(unknown("dataset", name, available))
    dataset = available[name]
    if card := dataset.card:
        if source is None and not (root / "data" / name).exists():
            project.pull_if_pinned(root, dataset.folders)
        acquire(dataset, card, root, source)
        print(f"{name} is in {root / 'data' / name}.")
        print(f"{card.credit}.\nSource: {card.source}\nLicence: {card.licence}")
        if not (root / ".dvc").is_dir():
            print(f"Not pinned, because {root} is no DVC project.")
            return
    elif source or not dataset.under_data:
        raise DataError(
            f"{name} is your own dataset: put its files under {root / 'data'}, point its patterns "
            "there, and run this without --from"
        )
    elif problems := listed(dataset, root).problems:
        raise refusal(dataset, problems)

    project.init_project(root)
    entries = project.pin_folders(root, dataset.folders)
    print(f"Pinned {len(entries):,} files in {root / 'data.dvc'}. Commit that file.")
    if push:
        remote = project.push(root, entries)
        print(f"Pushed to {remote}." if remote else "Not pushed: DVC has no default remote.")
