"""Pretrained weights in the store: fetched once, checked in full, and kept as safetensors."""

from pathlib import Path
from urllib.parse import quote

from cryobench.encoders.declaration import Encoder, EncoderConfig, Weights
from cryobench.errors import WeightsError
from cryobench.hashing import file_sha256
from cryobench.progress import log
from cryobench.store import Record, Store
from cryobench.store.failures import clear_failure


class StoredWeights(Record):
    source: str
    source_sha256: str
    file: str
    size: int


def weights_key(encoder: Encoder) -> str:
    return quote(encoder.name, safe="")


def stored_weights(store: Store, encoder: Encoder) -> StoredWeights | None:
    return store.read(f"weights/{weights_key(encoder)}/weights.json", StoredWeights)


def has_weights(store: Store, encoder: Encoder) -> bool:
    stored = stored_weights(store, encoder)
    return stored is not None and store.size(stored.file) == stored.size


def fetch_weights(store: Store, encoder: Encoder, file: Path | None = None) -> StoredWeights:
    """Convert `file`, or else the published checkpoint. Nothing is stored unless all of it fits."""
    from cryobench.encoders.checkpoints import load_strictly, read_checkpoint
    from cryobench.store.tensors import write_tensors

    if encoder.weights is None or encoder.convert is None:
        raise WeightsError(f"{encoder.name} is trained from scratch and has no weights to fetch")
    path, source = (file, file.name) if file else _download(encoder.name, encoder.weights)
    config = EncoderConfig(encoder.name, encoder.bands or (), encoder.taps, width=0)
    checkpoint = read_checkpoint(path)
    model = encoder.build(config)
    try:
        load_strictly(model, encoder.convert(checkpoint, config))
    except WeightsError as error:
        raise WeightsError(f"{path} is not a checkpoint of {encoder.name}: {error}") from error
    folder = f"weights/{weights_key(encoder)}"
    name, size = write_tensors(store, folder, model.state_dict())
    stored = StoredWeights(source=source, source_sha256=file_sha256(path), file=name, size=size)
    store.write(f"{folder}/weights.json", stored)
    clear_failure(store, "weights", weights_key(encoder))
    return stored


def _download(name: str, weights: Weights) -> tuple[Path, str]:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    page = f"https://huggingface.co/{weights.repository}"
    log.info("fetching the weights of %s from %s", name, page)
    cause = f"it has no {' or '.join(weights.files)}"
    for file in weights.files:
        try:
            return Path(hf_hub_download(weights.repository, file)), f"{page}/{file}"
        except RemoteEntryNotFoundError:
            continue
        # The Hub's client lets the errors of its HTTP library through.
        except Exception as error:
            cause = str(error).strip().split("\n")[0].split(". ")[0] or type(error).__name__
            break
    raise WeightsError(
        f"the weights of {name} could not be downloaded from {page} ({cause}). Run again when "
        f"it can be reached, or get {weights.files[0]} from there and run "
        f"`cryobench weights fetch {name} --from FILE`"
    )
