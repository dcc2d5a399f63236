"""Put the weights that a model starts from in the store: published, or named by the study."""

from pathlib import Path

from cryobench.core.bands import canonical
from cryobench.core.errors import WeightsError
from cryobench.inference.exports import open_export, read_export_tensors
from cryobench.models.encoders.declaration import Encoder, Weights
from cryobench.models.spec import ModelSpec
from cryobench.models.weights import (
    Ancestor,
    StoredWeights,
    fetch_weights,
    given_sha256,
    has_weights,
    keep_record,
    weights_key,
)
from cryobench.storage import Store


def provide_weights(store: Store, encoder: Encoder) -> None:
    """Does nothing if the store has them, or if the encoder trains from scratch."""
    if (weights := encoder.weights) is None or has_weights(store, encoder):
        return
    path = Path(weights.path) if weights.path else None
    if path and given_sha256(path) != weights.sha256:
        raise WeightsError(
            f"{weights.file} is not in the store, and is absent here or has changed. For pods, run "
            "`cryobench weights fetch` with the encoder's name where the file is"
        )
    if path and path.is_dir():
        keep_record(store, encoder, _from_export(store, encoder, weights))
    else:
        fetch_weights(store, [encoder], path)


def _from_export(store: Store, encoder: Encoder, weights: Weights) -> StoredWeights:
    from cryobench.storage.tensors import write_tensors

    files, record = open_export(weights.path)
    theirs = record.spec.model.encoder
    if not record.spec.optimisation.lr:
        raise WeightsError(f"{weights.path} is a {theirs.name}: only a network can be trained on")
    if (theirs.name, theirs.variant) != (encoder.name, encoder.variant):
        variant = f" and `variant: {theirs.variant}`" if theirs.variant else ""
        raise WeightsError(
            f"{weights.path} is a model of {theirs.name}, not of {encoder.title}. To start from "
            f'it, set `base: "{theirs.name}"`{variant}'
        )
    if record.other_members:
        raise WeightsError(
            f"{weights.path} is an ensemble, and a training starts from one model. Export it "
            "without --ensemble"
        )
    tensors = read_export_tensors(files, record)
    file, size = write_tensors(store, f"weights/{weights_key(encoder)}", tensors)
    return StoredWeights(
        declared=weights,
        was_given=True,
        source=weights.file,
        source_sha256=weights.sha256,
        file=file,
        size=size,
        ancestor=Ancestor(
            model=record.spec.model,
            classes=record.classes,
            dataset=record.provenance["dataset"],
            data_version=record.provenance["data version"],
        ),
    )


def check_inheritance(encoder: Encoder, spec: ModelSpec, stored: StoredWeights) -> None:
    """Weights for other bands of the same number would load, and give a poor, plausible score."""
    if stored.ancestor is None or encoder.by_wavelength or encoder.groups:
        return
    then, now = (
        [c.name for c in model.encoder.channels] for model in (stored.ancestor.model, spec)
    )
    if list(map(canonical, then)) != list(map(canonical, now)):
        raise WeightsError(
            f"{stored.source} takes the bands {', '.join(then)}, and this study would give it "
            f"{', '.join(now)}. Use the same bands in the same order, and the same `bands` setting"
        )
