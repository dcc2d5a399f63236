"""What the store holds of a study. Every stage and `plan` ask here, so they cannot disagree.

Pods and laptops share a bucket, and may hold different data under one declaration. So there a
manifest is filed under the pin whose files it was made from, or else under the machine's folder.
"""

import platform
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from cryobench.core.diagnostics import Diagnostic
from cryobench.core.errors import DataError, StoreError
from cryobench.core.hashing import content_key
from cryobench.core.progress import log
from cryobench.core.text import few
from cryobench.datasets.declaration import Dataset
from cryobench.datasets.inspection import InspectionCache, read_cache
from cryobench.datasets.manifest import READER_VERSION, Ingested, Manifest, pinned_md5
from cryobench.datasets.snapshot import Snapshot
from cryobench.datasets.survey import survey
from cryobench.experiment.data import IngestedDataset
from cryobench.experiment.earlier import EarlierChoices
from cryobench.experiment.evaluations import EvaluationRecord, measures_key
from cryobench.experiment.grid import Cell, Training
from cryobench.experiment.heartbeats import HeartbeatRecord, Stage, read_heartbeats
from cryobench.experiment.jobs import Job, Status, as_stored
from cryobench.experiment.selection import Races, refit_job
from cryobench.experiment.study import Study
from cryobench.models.encoders.declaration import Encoder
from cryobench.models.weights import StoredWeights, stored_weights, weights_key
from cryobench.storage import Store, in_bucket
from cryobench.storage.folder import FolderStore, cache_folder
from cryobench.storage.migrations import miscount
from cryobench.storage.store import failure_reason


class _Names(NamedTuple):
    """In the order in which they are read. `latest` serves a folder that has ingested nothing."""

    own: str | None
    pinned: str | None = None
    latest: str | None = None


def _name(dataset: Dataset, *scope: str) -> str:
    return f"manifests/{content_key(dataset.name, dataset.reading, *scope)}.json"


def _names(study: Study, dataset: Dataset) -> _Names:
    if study.settings.pin:
        return _Names(None, _name(dataset, "pin", study.settings.pin.md5))
    if in_bucket(study.settings.store) and (md5 := pinned_md5(study.root)):
        own = _name(dataset, md5, platform.node(), str(study.root))
        return _Names(own, _name(dataset, "pin", md5))
    usual = _name(dataset, study.store.relative(study.root))
    if in_bucket(study.settings.store):
        return _Names(_name(dataset, "folder", str(study.root)), latest=usual)
    return _Names(usual)


def read_ingested(study: Study, dataset: Dataset, store: Store) -> Ingested:
    for name in filter(None, _names(study, dataset)):
        if found := store.read(name, Ingested):
            return found
    return Ingested()


def write_ingested(study: Study, dataset: Dataset, ingested: Ingested) -> None:
    own, pinned, latest = _names(study, dataset)
    if pinned and (ingested.pin or not own):
        study.store.write(pinned, ingested)
        if ingested.pin:
            study.store.write(_name(dataset, "files", ingested.pin), ingested)
        forget_own(study, dataset)
    else:
        for name in filter(None, (own, latest)):
            study.store.write(name, ingested)


def forget_own(study: Study, dataset: Dataset) -> None:
    """Once this machine's files are the pinned ones, its earlier edits must not hide the pin."""
    own, pinned, _ = _names(study, dataset)
    if own and pinned:
        study.store.delete(own)


def pinned_ingested(study: Study) -> dict[str, Ingested]:
    """By dataset: what pods see, where that may differ from what this machine does."""
    names = {name: _names(study, dataset).pinned for name, dataset in study.datasets.items()}
    found = {name: file and study.store.read(file, Ingested) for name, file in names.items()}
    return {name: ingested for name, ingested in found.items() if ingested and ingested.manifest}


def ingested_from(study: Study, dataset: Dataset, version: str | None) -> Ingested:
    """What these very files gave before, also under a pin that differs in other datasets."""
    found = study.store.read(_name(dataset, "files", version or ""), Ingested)
    return found if found and found.reader_version == READER_VERSION else Ingested()


class Ledger:
    """Reads each of a study's records once. Call `refresh` to see the work done since."""

    def __init__(self, study: Study, surveyed: dict[str, Ingested] | None = None) -> None:
        """`surveyed` stands in for the stored manifests of those datasets."""
        self.study = study
        self._ingested = dict(surveyed or {})
        self._data: dict[str, IngestedDataset] = {}
        self.refresh()
        self.study = study.as_ingested(lambda name: self.ingested(name).manifest)
        self.races, self._earlier = Races(self.study), EarlierChoices(self.study)

    def refresh(self) -> None:
        """Forget all but the manifests, which only ingest changes."""
        self.store = self.study.store.snapshot()
        self._heartbeats: list[HeartbeatRecord] | None = None
        self._stored_jobs: dict[Training, Job | None] = {}
        self._jobs: dict[Training, Job | None] = {}
        self._evaluations: dict[str, EvaluationRecord | None] = {}
        self._weights: dict[str, StoredWeights | None] = {}

    def ingested(self, dataset: str) -> Ingested:
        if dataset not in self._ingested:
            declared = self.study.datasets[dataset]
            self._ingested[dataset] = read_ingested(self.study, declared, self.store)
        return self._ingested[dataset]

    def data(self, dataset: str) -> IngestedDataset | None:
        if dataset not in self._data and (manifest := self.ingested(dataset).manifest):
            declared = self.study.datasets[dataset]
            self._data[dataset] = IngestedDataset(declared, manifest, self.ingested(dataset).pin)
        return self._data.get(dataset)

    def is_as_ingested(self, dataset: str) -> bool:
        """Its files surely are. If not, only a survey can tell whether they have changed."""
        study, manifest = self.study, self.ingested(dataset).manifest
        return manifest is not None and Snapshot.of(study.datasets[dataset], study.root).is_kept(
            study.store, dataset, manifest
        )

    def weights(self, encoder: Encoder) -> StoredWeights | None:
        if encoder.weights and (key := weights_key(encoder)) not in self._weights:
            self._weights[key] = stored_weights(self.store, encoder)
        return self._weights[weights_key(encoder)] if encoder.weights else None

    def job(self, training: Training) -> Job | None:
        """As it stands in its race. None until the data is ingested and the weights are fetched."""
        if training not in self._jobs:
            job = self.stored_job(training)
            self._jobs[training] = job and self.races.placed(job, self.stored_job)
        return self._jobs[training]

    def stored_job(self, training: Training) -> Job | None:
        """The same without a look at its rivals, and so with no pause."""
        if training not in self._stored_jobs:
            encoder, job = self.study.encoder_of(training.dataset, training.encoder), None
            data, weights = self.data(training.dataset), self.weights(encoder)
            if data and (weights or not encoder.weights):
                job = self._earlier.job(training, data, weights)
                job = as_stored(self.store, job, with_rungs=bool(self.races.rivals(training)))
            self._stored_jobs[training] = job
        return self._stored_jobs[training]

    def refit(self, chosen: Sequence[Job]) -> Job | None:
        """The job that trains a cell's chosen model on all labels, if there is one to repeat."""
        job = refit_job(self.study, chosen) if chosen else None
        return job and as_stored(self.store, job, with_rungs=False)

    def is_unfinished(self, training: Training) -> bool:
        """It has neither ended nor been pruned."""
        job = self.job(training)
        return job is None or job.status in ("pending", "paused")

    def status(self, training: Training) -> tuple[Status, str]:
        """With the reason, unless it is done."""
        job, data = self.job(training), self.data(training.dataset)
        if job and job.stored_record:
            return job.stored_record.status, job.stored_record.reason
        if job and job.status != "pending":
            return job.status, f"{job.status} at step {job.pause} of {job.steps}"
        if data is None:
            failure, waiting = self.ingested(training.dataset).failure, "not ingested yet"
        elif job is None:
            failure, waiting = self._weights_failure(training), "weights not fetched yet"
        else:
            waiting = "not trained yet"
            failure = (
                self._weights_failure(training)
                or failure_reason(self.store, "patch", data.version)
                or failure_reason(self.store, "train", job.key)
            )
        return ("failed", failure) if failure else ("pending", waiting)

    def heartbeat(self, cell: Cell, stages: Sequence[Stage]) -> HeartbeatRecord | None:
        """The latest process that has or had an unfinished cell in hand, if it did not end."""
        if self._heartbeats is None:
            self._heartbeats = list(read_heartbeats(self.store).values())
        own = (a for a in self._heartbeats if a.stage in stages and cell.shard in a.shards)
        return next(own, None)

    def evaluation(self, folder: str, data: IngestedDataset) -> EvaluationRecord | None:
        """None unless its masks are there too."""
        if folder not in self._evaluations:
            check = partial(miscount, data.test_pixels)
            record = self.store.read(f"{folder}/evaluation.json", EvaluationRecord, check)
            is_whole = record and self.store.size(record.masks_file)
            self._evaluations[folder] = record if is_whole else None
        return self._evaluations[folder]

    def _weights_failure(self, training: Training) -> str | None:
        encoder = self.study.encoder_of(training.dataset, training.encoder)
        stored = self.weights(encoder)
        if encoder.weights is None or (stored and self.store.size(stored.file) == stored.size):
            return None
        return failure_reason(self.store, "weights", weights_key(encoder))


def note_changes(ledger: Ledger, datasets: Iterable[str]) -> None:
    """Warn of each dataset that has changed since its ingest, and add that to its diagnostics."""
    for name in datasets:
        if (data := ledger.data(name)) and (change := change_in(ledger, data)):
            message = (
                f"its data has changed since it was ingested ({change}), and these scores are for "
                "the earlier data. Run `cryobench run`"
            )
            log.warning("%s: %s", name, message)
            data.diagnostics.append(Diagnostic("changed", message, name, "misleading"))


def change_in(ledger: Ledger, data: IngestedDataset) -> str:
    """Where it has changed since its ingest. Empty also if the files are not on this machine.

    Only files that were touched are read.
    """
    study = ledger.study
    # With a pin in the settings, the scores are the pin's whatever lies here.
    if study.is_just_ingested or study.settings.pin:
        return ""
    dataset, before = data.dataset, data.manifest
    if not any((study.root / source.file).exists() for source in before.sources):
        return ""
    if ledger.is_as_ingested(dataset.name):
        return ""
    # The store's cache may be another machine's, and the store may be one that can only be read.
    own = FolderStore(cache_folder() / "inspections")
    name = content_key(str(study.root), dataset.name)
    cache = read_cache(study.store, dataset)
    if seen := own.read_unless_damaged(name, InspectionCache):
        cache.entries |= {key: entry for key, entry in seen.entries.items() if entry.is_current}
    known = dict(cache.entries)
    is_older = read_ingested(study, dataset, study.store).reader_version < READER_VERSION
    rules = ", as the rules for reading and splitting have changed in this version" * is_older
    try:
        now = survey(dataset, study.root, cache, audits=False)
    except DataError:
        return f"it can no longer be read{rules}; `cryobench ingest` says why"
    finally:
        if cache.entries != known:
            with suppress(StoreError):
                own.write(name, cache)
    if now.version != data.version:
        differing = sorted({sample for sample, *_ in _contents(before) ^ _contents(now)})
        return (f"in {few(differing, 3)}" if differing else "its splits differ") + rules
    return "" if measures_key(dataset, now) == data.measures_key else "in a place or a front"


def _contents(manifest: Manifest) -> set[tuple[str, ...]]:
    return {(t.sample, t.found_in, t.image_hash, t.label_hash) for t in manifest.tiles}
