"""Commands about encoders: list them, fetch their weights, check their contract."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cryobench.cli.options import DEFAULT_PARAMS, Name, ParamsOption, store_of
from cryobench.core.errors import SettingsError
from cryobench.models.encoders.declaration import Encoder

if TYPE_CHECKING:
    from torch import nn

CHECK_FAILED = 1

OneVariant = Annotated[str | None, typer.Option(help="Only this variant, such as sar.")]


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
    source: Annotated[Path | None, typer.Option("--from", help="The checkpoint file.")] = None,
    variant: OneVariant = None,
    params: ParamsOption = None,
) -> None:
    """Put an encoder's weights in the store. `run` does this for those that it lacks."""
    from cryobench.models.encoders.registry import select_forms
    from cryobench.models.encoders.weights import fetch_weights

    store, encoder = store_of(params), _named(name, params)
    forms = select_forms(encoder, variant)
    fetched = fetch_weights(store, forms, source)
    for form in forms:
        if stored := fetched.get(form.title):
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
    from cryobench.models.encoders.registry import find_encoder

    return find_encoder(name, (params or DEFAULT_PARAMS).parent)


def _models(
    forms: list[Encoder], file: Path | None, params: Path | None
) -> Iterator[tuple[Encoder, "nn.Module", str]]:
    """Each variant to check, with a line on how its weights were loaded."""
    import torch

    from cryobench.models.encoders.checkpoints import load_strictly, load_variants
    from cryobench.models.encoders.weights import stored_weights
    from cryobench.storage.tensors import read_tensors

    torch.manual_seed(0)
    if file is not None:
        for form, model in load_variants(forms, file):
            yield form, model, f"ok    complete loading: every tensor, from {file}"
        return
    store = store_of(params)
    for form in forms:
        model = form.build(form.trial_config())
        if stored := stored_weights(store, form):
            load_strictly(model, read_tensors(store, stored.file))
            yield form, model, f"ok    complete loading: every tensor, from {stored.source}"
        else:
            why = "the store has none; pass --weights FILE" if form.weights else "it has none"
            yield form, model, f"skip  complete loading: random weights, because {why}"
