"""Pretrained weights: fetched once from their publisher, checked in full, and kept in the store."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import cast
from urllib.parse import quote

from pydantic import BaseModel

from cryobench.core.errors import WeightsError
from cryobench.core.hashing import KEY_LENGTH, file_sha256
from cryobench.core.progress import log
from cryobench.models.encoders.declaration import Encoder, Weights
from cryobench.models.encoders.hugging_face import from_hub
from cryobench.models.spec import ModelSpec
from cryobench.storage import Record, Store
from cryobench.storage.downloads import DownloadError, discard, download
from cryobench.storage.folder import cache_folder
from cryobench.storage.store import clear_failure

# The tensors in an exported model's folder.
EXPORTED_TENSORS = "model.safetensors"


class Ancestor(BaseModel, frozen=True):
    """The exported model that some weights are from, and the data that it was trained on."""

    model: ModelSpec
    classes: tuple[str, ...]
    dataset: str
    data_version: str


class StoredWeights(Record):
    """An encoder's first weights, as the store has them.

    `declared` is where the encoder said they were, when they were fetched. With an `ancestor`, the
    file holds that whole model, head included.
    """

    declared: Weights
    was_given: bool
    source: str
    source_sha256: str
    file: str
    size: int
    ancestor: Ancestor | None = None


def weights_key(form: Encoder) -> str:
    given = form.weights.sha256[:KEY_LENGTH] if form.weights else ""
    return quote(".".join(filter(None, (form.name, form.variant, given))), safe="")


def weights_record_name(form: Encoder) -> str:
    return f"weights/{weights_key(form)}/weights.json"


def given_sha256(path: Path) -> str | None:
    """Of the checkpoint or exported model that a study names. None if there is neither."""
    file = path / EXPORTED_TENSORS if path.is_dir() else path
    return file_sha256(file) if file.is_file() else None


def stored_weights(store: Store, form: Encoder) -> StoredWeights | None:
    """None also if the encoder has since come to declare another checkpoint."""
    stored = store.read(weights_record_name(form), StoredWeights)
    if form.weights and form.weights.sha256:
        return stored
    if stored is None or form.weights is None or stored.declared.file != form.weights.file:
        return None
    same_place = (stored.declared.hub, stored.declared.url) == (form.weights.hub, form.weights.url)
    return stored if same_place or stored.was_given else None


def has_weights(store: Store, form: Encoder) -> bool:
    stored = stored_weights(store, form)
    return stored is not None and store.size(stored.file) == stored.size


def fetch_weights(
    store: Store, forms: Sequence[Encoder], file: Path | None = None
) -> dict[str, StoredWeights]:
    """Convert `file`, or else the published checkpoints, for these variants of one encoder.

    Returns them by title. Nothing from a file is put to use unless all that it holds is sound.
    """
    if any(form.weights is None for form in forms):
        raise WeightsError(f"{forms[0].name} is trained from scratch and has no weights to fetch")
    if file is not None:
        return _convert(store, forms, file, was_given=True)
    fetched: dict[str, StoredWeights] = {}
    for weights in dict.fromkeys(form.weights for form in forms if form.weights):
        sharing = [form for form in forms if form.weights == weights]
        with published(forms[0].name, weights) as path:
            fetched |= _convert(store, sharing, path, was_given=False)
    if absent := [form.title for form in forms if form.title not in fetched]:
        raise WeightsError(f"the published checkpoint does not hold {', '.join(absent)}")
    return fetched


def _convert(
    store: Store, forms: Sequence[Encoder], path: Path, was_given: bool
) -> dict[str, StoredWeights]:
    from cryobench.models.encoders.checkpoints import load_variants
    from cryobench.storage.tensors import write_tensors

    written = [
        (form, *write_tensors(store, f"weights/{weights_key(form)}", model.state_dict()))
        for form, model in load_variants(forms, path)
    ]
    sha256, fetched = file_sha256(path), {}
    for form, name, size in written:
        weights = cast(Weights, form.weights)
        fetched[form.title] = StoredWeights(
            declared=weights,
            was_given=was_given,
            source=path.name if was_given else f"{weights.file} from {weights.source}",
            source_sha256=sha256,
            file=name,
            size=size,
        )
        keep_record(store, form, fetched[form.title])
    return fetched


def keep_record(store: Store, form: Encoder, stored: StoredWeights) -> None:
    store.write(weights_record_name(form), stored)
    clear_failure(store, "weights", weights_key(form))


@contextmanager
def published(name: str, weights: Weights) -> Iterator[Path]:
    """The file, for as long as the block runs. Every failure says how to get it by hand."""
    by_hand = (
        f"get {weights.file} from {weights.source} and run "
        f"`cryobench weights fetch {name} --from FILE`"
    )
    if not (weights.hub or weights.url):
        raise WeightsError(f"the weights of {name} can only be downloaded by hand: {by_hand}")
    log.info("fetching the weights of %s from %s", name, weights.source)
    try:
        if weights.hub:
            path = from_hub(weights)
        else:
            path = download(weights.url, cache_folder() / "downloads", weights.file)
    except DownloadError as error:
        raise WeightsError(
            f"the weights of {name} could not be downloaded: {error}. Run again later, or {by_hand}"
        ) from error

    try:
        yield path
    except WeightsError as error:
        _release(weights, path)
        raise WeightsError(f"{error}. Otherwise, {by_hand}") from error
    _release(weights, path)


def _release(weights: Weights, path: Path) -> None:
    # The Hub's cache is shared with other programs, and is theirs to keep.
    if not weights.hub:
        discard(path)
