"""Which study uses which work in a store, so that cleaning one study spares the others.

A stage adds a claim before it does its work. Claims are never edited, so any number of pods and
colleagues can add theirs at once.
"""

import os
import platform
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from cryobench.config.cluster import PIPELINE
from cryobench.core.errors import StoreError
from cryobench.core.hashing import KEY_LENGTH, content_key
from cryobench.datasets.packs import packs
from cryobench.experiment.grid import Cell
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.refitting import refit_job
from cryobench.experiment.results import standing
from cryobench.experiment.study import Study
from cryobench.models.encoders.declaration import Encoder
from cryobench.models.encoders.weights import StoredWeights, weights_record_name
from cryobench.storage import Record, Store

FOLDER = "studies"
# What was in the store before its first claim, and so may be anyone's.
EARLIER = f"{FOLDER}/earlier.json"
KINDS = ("patches", "weights", "trainings", "evaluations")
# They say where and how fast a study runs, and make it no other study.
CIRCUMSTANCES = {"device", "workers", "speed", "store", "s3", "wandb", "cluster", "pin"}

_KEY = rf"[0-9a-f]{{{KEY_LENGTH}}}"
_TENSORS = r"[0-9a-f]{64}\.safetensors"
_WORK = re.compile(
    rf"patches/{_KEY}/(images\.npy|labels\.npy|pack\.json)"
    rf"|trainings/{_KEY}/({_TENSORS}|checkpoint\.safetensors|(training|rungs|validation-{_KEY})\.json)"
    rf"|evaluations/{_KEY}/(masks(-[0-9a-f]{{8}})?\.zip|(evaluation|measures-{_KEY})\.json)"
    rf"|weights/[^/]+/(weights\.json|{_TENSORS})"
)
_SCRATCH = re.compile(r"/\.([^/]+)\.[0-9a-f]{12}\.partial$")


class Owner(NamedTuple):
    """A study as its store knows it. It stays the same when its settings file is edited."""

    id: str
    title: str

    @classmethod
    def of_file(cls, store: Store, params: Path, overrides: Sequence[str] = ()) -> Self:
        folder = params.parent.resolve()
        changes = [own for own in overrides if re.split("[.=]", own)[0] not in CIRCUMSTANCES]
        title = " --set ".join([f"{folder / params.name} on {platform.node()}", *changes])
        return cls(content_key(_place(store, folder), params.name, sorted(changes)), title)

    @classmethod
    def of_pipeline(cls, name: str) -> Self:
        return cls(name, "a Kubeflow run")

    @classmethod
    def of(cls, study: Study) -> Self:
        if pipeline := os.environ.get(PIPELINE):
            return cls.of_pipeline(pipeline)
        if study.params:
            return cls.of_file(study.store, study.root / study.params.name, study.overrides)
        settings = study.settings.model_dump(mode="json", exclude=CIRCUMSTANCES)
        title = f"settings that were given without a file, in {study.root} on {platform.node()}"
        return cls(content_key(_place(study.store, study.root), settings), title)


def _place(store: Store, folder: Path) -> str:
    """From the store if that is a folder, so that the two can be moved together."""
    return store.relative(folder) or f"{platform.node()}:{folder}"


class Claim(Record):
    """Pieces of work that a study uses or is about to make.

    With a `pipeline`, the study submitted that run, and what its pods claim is the study's.
    """

    study: str = ""
    title: str = ""
    work: list[str]
    pipeline: str = ""


def piece_of(name: str) -> str | None:
    """The piece of work that a stored file is part of: its folder, or for weights the file.

    None for any file that cryobench did not write, since a store may hold the user's own.
    """
    if not _WORK.fullmatch(name := _SCRATCH.sub(r"/\1", name)):
        return None
    return name if name.startswith("weights/") else name.rpartition("/")[0]


def patches_used(ledger: Ledger, datasets: Iterable[str]) -> Iterator[str]:
    for data in filter(None, map(ledger.data, datasets)):
        yield from (pack.folder for pack in packs(data.manifest))


def weights_used(encoder: Encoder, stored: StoredWeights | None) -> list[str]:
    if encoder.weights is None:
        return []
    return [weights_record_name(encoder), *([stored.file] if stored else [])]


def work_used(ledger: Ledger, cells: Sequence[Cell]) -> set[str]:
    """As far as its keys are known yet, and whether or not it has been done."""
    used = set(patches_used(ledger, {cell.dataset for cell in cells}))
    for result in (standing(ledger, cell) for cell in cells):
        encoder = ledger.study.encoder_of(result.cell.dataset, result.cell.encoder)
        refit = refit_job(ledger, result.choice) if result.choice else None
        used.update(job.folder for job in (*result.candidates.values(), refit) if job)
        used.update([result.folder], weights_used(encoder, ledger.weights(encoder)))
    return used - {""}


def add_claim(store: Store, owner: Owner, work: Iterable[str], pipeline: str = "") -> str:
    """Returns its file."""
    record = Claim(study=owner.id, title=owner.title, work=sorted({*work}), pipeline=pipeline)
    name = f"{FOLDER}/{owner.id}-{content_key(record.work, pipeline)}.json"
    if store.size(EARLIER) is None:
        pieces = {piece_of(file) for kind in KINDS for file in store.sizes(kind)}
        store.write(EARLIER, Claim(work=sorted(filter(None, pieces))))
    if store.size(name) is None:
        store.write(name, record)
    return name


def claim(study: Study, work: Iterable[str]) -> None:
    # Finished work can be read from a store that takes no writes.
    with suppress(StoreError):
        add_claim(study.store, Owner.of(study), work)


def claims(store: Store) -> dict[str, Claim]:
    """By file. A damaged one raises, since the work in it would pass for unused."""
    names = [n for n in store.sizes(FOLDER) if re.fullmatch(rf"{FOLDER}/.+-{_KEY}\.json", n)]
    return {name: found for name in names if (found := store.read(name, Claim))}
