"""Commands about datasets and encoders: list them, get them, and check one."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cryobench.cli.options import DEFAULT_PARAMS, Name, ParamsOption, settings_if_any, store_of
from cryobench.core.errors import DataError, SettingsError, unknown
from cryobench.models.encoders.declaration import Encoder

if TYPE_CHECKING:
    from torch import nn

CHECK_FAILED = 1

OneVariant = Annotated[str | None, typer.Option(help="Only this variant, such as sar.")]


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
        Path | None,
        typer.Option(
            "--from", metavar="PATH", help="An archive or folder with the publisher's files."
        ),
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


def list_encoders() -> None:
    """The encoders that grid.encoders can name, as the paper recipe uses them."""
    from cryobench.models.encoders.facts import facts
    from cryobench.models.encoders.registry import FAMILIES, encoder_names, find_encoder

    for name in encoder_names():
        try:
            forms = {form.variant: facts(form) for form in find_encoder(name).forms()}
        except SettingsError as error:
            print(f"{name}  cannot be used: {error}\n")
            continue
        shared = next(iter(forms.values()))
        print(f"{name}  {shared['model']}")
        for fact in [fact for fact in shared if fact != "model"]:
            if all(found[fact] == shared[fact] for found in forms.values()):
                print(f"    {fact:<9} {shared[fact]}")
            else:
                lines = [f"{variant}: {found[fact]}" for variant, found in forms.items()]
                print(f"    {fact:<9} " + f"\n{'':14}".join(lines))
        print()
    for name, meaning in FAMILIES.items():
        print(f"{name}  {meaning}")


def fetch(
    name: Name,
    source: Annotated[
        Path | None,
        typer.Option(
            "--from", metavar="FILE", help="The checkpoint, if you have downloaded it yourself."
        ),
    ] = None,
    variant: OneVariant = None,
    params: ParamsOption = None,
) -> None:
    """Put an encoder's weights in the store. `run` does this for those that it lacks."""
    from cryobench.experiment.weights import provide_weights
    from cryobench.models.encoders.registry import select_forms
    from cryobench.models.weights import fetch_weights, stored_weights
    from cryobench.runtime.cleaning import Owner, add_claim, weights_used

    store, encoder = store_of(params), _named(name, params)
    forms = select_forms(encoder, variant)
    owner = Owner.of_file(store, params or DEFAULT_PARAMS)
    # Beforehand, or the first weights of a store would pass for someone else's.
    add_claim(store, owner, [])
    if source is None and encoder.weights and encoder.weights.path:
        provide_weights(store, encoder)
        fetched = {encoder.title: stored_weights(store, encoder)}
    elif encoder.source_files or (encoder.weights and encoder.weights.path):
        raise SettingsError(f"name the checkpoint of {name} in its block, as in weights: FILE")
    else:
        fetched = dict(fetch_weights(store, forms, source))
    for form in forms:
        if stored := fetched.get(form.title):
            add_claim(store, owner, weights_used(form, stored))
            print(f"{form.title}: {stored.source}, SHA-256 {stored.source_sha256}")
            print(f"    stored as {store.address(stored.file)}")
        else:
            print(f"{form.title}: not in this file")
    print(f"Licence: {encoder.licence or 'not stated'}")


def check_encoder(
    name: Name,
    weights: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A checkpoint; else the store's weights.")
    ] = None,
    variant: OneVariant = None,
    params: ParamsOption = None,
) -> None:
    """Load an encoder strictly and test its contract. Downloads nothing."""
    from cryobench.models.encoders.contract import check_contract
    from cryobench.models.encoders.registry import select_forms

    passed = True
    forms = select_forms(_named(name, params), variant)
    for form, model, loading in _models(forms, weights, params):
        print(f"{form.title}\n  {loading}")
        for check in check_contract(form, model):
            print(
                f"  {'ok  ' if check.passed else 'FAIL'}  {check.name}: {check.detail}", flush=True
            )
            passed &= check.passed
    if not passed:
        raise typer.Exit(CHECK_FAILED)


def _named(name: str, params: Path | None) -> Encoder:
    """A user's function, or weights that the study names, are for the study's own bands."""
    from cryobench.config import EncoderSettings
    from cryobench.experiment.setups import WEIGHT_WORDS
    from cryobench.experiment.study import Study
    from cryobench.models.encoders import plugins
    from cryobench.models.encoders.registry import find_encoder

    settings, root = settings_if_any(params), (params or DEFAULT_PARAMS).parent
    block = settings.encoders.get(name, EncoderSettings()) if settings else EncoderSettings()
    base = block.base or name
    if settings and (base.startswith(plugins.PREFIX) or block.weights not in WEIGHT_WORDS):
        grid = settings.grid.model_copy(update={"encoders": [name], "protocols": []})
        study = Study.from_settings(settings.model_copy(update={"grid": grid}), root)
        return next(iter(study.setups.values())).encoder
    return find_encoder(base, root)


def _models(
    forms: list[Encoder], file: Path | None, params: Path | None
) -> Iterator[tuple[Encoder, "nn.Module", str]]:
    """Each variant to check, with a line on how its weights were loaded."""
    import torch

    from cryobench.models.encoders.checkpoints import load_strictly, load_variants
    from cryobench.models.weights import stored_weights
    from cryobench.storage.tensors import read_tensors

    torch.manual_seed(0)
    given = forms[0].weights and Path(forms[0].weights.path)
    if file := file or (given if given and given.is_file() else None):
        for form, model in load_variants(forms, file):
            yield form, model, f"ok    complete loading: every tensor, from {file}"
        return
    store = store_of(params)
    for form in forms:
        model = form.build(form.trial_config())
        if (stored := stored_weights(store, form)) and not stored.ancestor:
            load_strictly(model, read_tensors(store, stored.file))
            yield form, model, f"ok    complete loading: every tensor, from {stored.source}"
        else:
            why = "the store has none; pass --weights FILE" if form.weights else "it has none"
            yield form, model, f"skip  complete loading: random weights, because {why}"
