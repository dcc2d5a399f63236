"""Where each cell stands: its chosen model, its score and its warnings, or why it has none."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from cryobench.config.protocols import EXTERNAL
from cryobench.core.bands import linear_for_decibels
from cryobench.core.diagnostics import Diagnostic
from cryobench.core.hashing import content_key
from cryobench.experiment.data import IngestedDataset
from cryobench.experiment.evaluations import EvaluationRecord
from cryobench.experiment.grid import Cell, Training, candidates
from cryobench.experiment.heartbeats import HeartbeatRecord, Stage
from cryobench.experiment.jobs import Job
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.selection import best_of_each_fold
from cryobench.experiment.study import NOT_FROZEN, Study
from cryobench.metrics.confusion import Scores, predicts_one_class
from cryobench.storage import Record, Store
from cryobench.storage.store import failure_reason
from cryobench.training.records import AtPoints

# The codes of the diagnostics that make a model unfit for use.
ONE_CLASS, NO_BETTER = "one class", "no better"

# With fewer points of the other classes in the test, missing them all may be chance.
FEWEST_MISSED = 10


@dataclass(frozen=True)
class Result:
    """A cell, as far as it has come.

    `jobs` are what validation picked among its `candidates`: one, or one for each fold, and they
    are tested as one. Masks made by another tool have neither. `folder` is the evaluation's, and
    `measured` says that it holds the tallies of the masks too. `pruned` are the candidates that
    halving stopped, each with where it did. `heartbeat` is that of the process which has a pending
    one in hand, or had it when it died.
    `baseline` is the mIoU of the best constant answer. One that `is_at_points` has no `scores`,
    and `at_points` instead.
    """

    cell: Cell
    candidates: dict[Training, Job | None]
    status: Literal["done", "failed", "pending"]
    reason: str = ""
    jobs: tuple[Job, ...] = ()
    data: IngestedDataset | None = None
    folder: str = ""
    evaluation: EvaluationRecord | None = None
    scores: Scores | None = None
    measured: bool = False
    diagnostics: tuple[Diagnostic, ...] = ()
    pruned: dict[Training, str] = field(default_factory=dict)
    heartbeat: HeartbeatRecord | None = None
    baseline: float | None = None

    @property
    def is_at_points(self) -> bool:
        return bool(self.data and self.data.is_tested_at_points)

    @property
    def is_cross_validated(self) -> bool:
        """Its model learnt from all labels, and its training has scored it."""
        return bool(self.chosen and self.chosen.training.part == "all")

    @property
    def curve(self) -> tuple[AtPoints, ...]:
        """Its score by the number of labels. Empty unless it is cross-validated."""
        return self.jobs[0].record.curve if self.is_cross_validated else ()

    @property
    def at_points(self) -> np.ndarray | None:
        """The confusion matrix of the chosen labels that were held out, if two classes were. One
        alone would be all right in a map of nothing else."""
        held = self.curve[-1:] if self.is_cross_validated else [self.evaluation]
        found = (np.array(own.counts) for own in held if own and self.is_at_points)
        return next((own for own in found if np.count_nonzero(own.sum(axis=1)) > 1), None)

    @property
    def flagged(self) -> bool:
        """Its score may mislead, and is marked wherever it is shown."""
        return any(own.severity == "misleading" for own in self.diagnostics)

    @property
    def unfit(self) -> str:
        """How it fails on test, or empty."""
        return next((d.message for d in self.diagnostics if d.code in (ONE_CLASS, NO_BETTER)), "")

    @property
    def warnings(self) -> list[str]:
        """The column of results.csv, and of W&B's table."""
        return [own.message for own in self.diagnostics if own.code != NO_BETTER]

    @property
    def train_seconds(self) -> float | None:
        """Of the chosen model, or of all its folds' models. A search's other rates are left out."""
        return sum(job.record.history.seconds for job in self.jobs) if self.jobs else None

    @property
    def chosen(self) -> Job | None:
        """With folds, that of the first: all have the same encoder, head and window."""
        return self.jobs[0] if self.jobs else None

    @property
    def val_counts(self) -> np.ndarray:
        return np.sum([job.record.history.best.counts for job in self.jobs], axis=0)

    @property
    def rate(self) -> float | None:
        """None if the folds chose different ones, or if it is no network."""
        rates = {job.training.lr or None for job in self.jobs}
        return rates.pop() if len(rates) == 1 else None

    @property
    def epoch(self) -> int | None:
        """Likewise."""
        networks = (job for job in self.jobs if not job.training.fitting.on_pixels)
        epochs = {job.record.history.best.epoch for job in networks}
        return epochs.pop() if len(epochs) == 1 else None

    @property
    def title(self) -> str:
        """What a log calls the chosen training."""
        training = self.jobs[0].training
        if training.fold is None:
            return str(training)
        return f"{replace(training, part=None, lr=self.rate or 0)}, {len(self.jobs)} folds"

    @property
    def settled(self) -> bool:
        """Another run would add nothing."""
        have_ended = all(
            t in self.pruned or (job and job.stored_record) for t, job in self.candidates.items()
        )
        return have_ended and (self.measured or self.chosen is None)

    @property
    def evaluation_key(self) -> str:
        return self.folder.rpartition("/")[2]

    @property
    def measures_file(self) -> str:
        return f"{self.folder}/measures-{self.data.measures_key if self.data else ''}.json"


def result_of(ledger: Ledger, cell: Cell) -> Result:
    result = _trained(ledger, cell)
    return _evaluated(ledger, result) or result


def standing(ledger: Ledger, cell: Cell) -> Result:
    """Its status without its scores, which are slow to read for a whole grid."""
    result = _trained(ledger, cell)
    files = ledger.store.sizes(result.folder) if result.folder else {}
    is_done = f"{result.folder}/evaluation.json" in files and any(n.endswith(".zip") for n in files)
    return replace(result, status="done", reason="") if is_done else result


class ExternalRecord(Record):
    """The name under which `score` entered some masks, and where their evaluation is."""

    name: str
    dataset: str
    test_key: str
    folder: str


def record_name(dataset: str, name: str, test_key: str) -> str:
    return f"external/{content_key(dataset, name, test_key)}.json"


def external_records(store: Store) -> list[ExternalRecord]:
    names = [name for name in store.sizes("external") if name.endswith(".json")]
    records = filter(None, (store.read(name, ExternalRecord) for name in names))
    return sorted(records, key=lambda record: record.name)


def external_results(ledger: Ledger) -> list[Result]:
    """The masks that `score` entered for the test splits as they are now."""
    found = [
        _evaluated(ledger, Result(cell, {}, "done", data=data, folder=record.folder))
        for record in external_records(ledger.store)
        if record.dataset in ledger.study.datasets
        and (data := ledger.data(record.dataset))
        and data.test_key == record.test_key
        for cell in [Cell(record.dataset, record.name, EXTERNAL, 0, 1.0, f"{record.name} (masks)")]
    ]
    return [result for result in found if result]


def _trained(ledger: Ledger, cell: Cell) -> Result:
    jobs = {training: ledger.job(training) for training in candidates(ledger.study, cell)}
    statuses = list(map(ledger.status, jobs))
    if waiting := [reason for status, reason in statuses if status == "pending"]:
        first: list[Stage] = [] if ledger.data(cell.dataset) else ["ingest"]
        return _waiting(ledger, Result(cell, jobs, "pending", waiting[0]), *first, "patch", "train")
    done = [job for job in jobs.values() if job and job.is_done]
    # A search that lacks a rate is not the search, unless that rate's answer is divergence.
    failures = [reason for status, reason in statuses if status == "failed"]
    if failures or {job.training.part for job in done} != {training.part for training in jobs}:
        reasons = failures or [
            f"diverged: {reason}" for status, reason in statuses if status == "diverged"
        ]
        return Result(cell, jobs, "failed", "; ".join(dict.fromkeys(reasons)))

    chosen = best_of_each_fold(done)
    keys = [job.evaluation_key for job in chosen]
    key = content_key(keys) if len(keys) > 1 else keys[0]
    data, folder = done[0].data.whole, f"evaluations/{key}"
    pruned = {t: why for t, (status, why) in zip(jobs, statuses, strict=True) if status == "pruned"}
    result = Result(cell, jobs, "pending", "not evaluated yet", chosen, data, folder, pruned=pruned)
    if result.is_cross_validated:
        return replace(result, status="done", reason="", folder="", measured=True)
    if failure := failure_reason(ledger.store, "evaluate", key):
        return replace(result, status="failed", reason=failure)
    return _waiting(ledger, result, "evaluate")


def _waiting(ledger: Ledger, result: Result, *stages: Stage) -> Result:
    if (heartbeat := ledger.heartbeat(result.cell, stages)) is None:
        return result
    reason = result.reason if heartbeat.is_alive else heartbeat.obituary
    return replace(result, reason=reason, heartbeat=heartbeat)


def _evaluated(ledger: Ledger, result: Result) -> Result | None:
    if not (result.data and result.folder):
        return None
    if not (evaluation := ledger.evaluation(result.folder, result.data)):
        return None
    scores = ledger.study.scores(evaluation.counts)
    baseline = ledger.study.scores(result.data.constant_counts).miou
    found = list(_of_training(ledger.study, result))
    missed = np.sum(evaluation.counts) - np.trace(evaluation.counts)
    if predicts_one_class(evaluation.counts) and (
        missed >= FEWEST_MISSED or not result.is_at_points
    ):
        found.insert(0, (ONE_CLASS, "predicts one class for every test pixel"))
    elif scores.miou <= baseline and not result.is_at_points:
        found.insert(0, (NO_BETTER, "scores no better than answering with one class everywhere"))
    measured = result.is_at_points or bool(ledger.store.size(result.measures_file))
    if not measured and (failure := failure_reason(ledger.store, "measure", result.evaluation_key)):
        found.append(("unmeasured", f"its glaciological scores could not be worked out: {failure}"))
    return replace(
        result,
        status="done",
        reason="",
        evaluation=evaluation,
        scores=None if result.is_at_points else scores,
        measured=measured,
        diagnostics=tuple(Diagnostic(*own, str(result.cell), "misleading") for own in found),
        baseline=baseline,
    )


def _of_training(study: Study, result: Result) -> Iterator[tuple[str, str]]:
    """The code and the message of each diagnostic."""
    cell, chosen = result.cell, result.chosen
    if chosen is None:
        return
    for job in result.candidates.values():
        if job and job.stored_record and not job.is_done:
            rate, end = job.training.lr, job.record
            yield "rate", f"{_where(job)}lr {rate:g} {end.status} and was left out: {end.reason}"
    for job in result.jobs:
        if job.record.history.best.epoch == 0:
            inherited = job.spec.model.inherits == "encoder and head"
            first = "the model that it started from" if inherited else "the untrained model"
            message = f"{_where(job)}training never improved on validation, so this is {first}"
            yield "no gain", message
    channels, means = chosen.spec.model.encoder.channels, chosen.record.normalisation.mean
    # Only an earlier version can have trained it.
    if chosen.encoder.statistics and (problem := linear_for_decibels(channels, means)):
        yield "units", problem
    setup = study.setups[cell.dataset, cell.encoder]
    if setup.is_bare_function and cell.protocol.trained != "all":
        yield "not frozen", NOT_FROZEN
    if setup.awaits_resolution and not chosen.data.pixel_metres:
        yield (
            "resolution",
            "the pixel size is not known, so the encoder kept its default resolution",
        )
    if chosen.weights and (ancestor := chosen.weights.ancestor):
        start = f"it starts from {chosen.weights.source}, which"
        same_data = all(job.data.version == ancestor.data_version for job in result.jobs)
        if same_data and chosen.training.fraction < 1:
            yield "seen labels", f"{start} has seen more of these labels than this share"
        elif not same_data and ancestor.dataset == chosen.training.dataset:
            other = f"was trained on another version or split of {ancestor.dataset}"
            yield "seen test", f"{start} {other}, and may have seen these test scenes"


def _where(job: Job) -> str:
    return f"in fold {job.training.fold}, " if job.training.fold else ""
