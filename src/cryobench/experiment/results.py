"""Where each cell stands: its chosen model, its score, or the reason that it has none."""

from dataclasses import dataclass, field, replace
from typing import Literal

from cryobench.config.protocols import EXTERNAL
from cryobench.experiment.activity import ActivityRecord, Stage
from cryobench.experiment.data import Data
from cryobench.experiment.doubts import training_doubts
from cryobench.experiment.evaluations import EvaluationRecord
from cryobench.experiment.external import external_records
from cryobench.experiment.grid import Cell, Training, candidates
from cryobench.experiment.jobs import Job
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.selection import Choice, choose
from cryobench.metrics.confusion import Scores, predicts_one_class
from cryobench.storage.failures import failure_reason

ONE_CLASS = "predicts one class for every test pixel"
NO_BETTER = "scores no better than answering with one class everywhere"


@dataclass(frozen=True)
class Result:
    """A cell, as far as it has come.

    `choice` is what validation picked among its `candidates`; masks made by another tool have
    neither. `folder` is the evaluation's, and `measured` says that it holds the glaciological
    scores too. `pruned` are the candidates that halving stopped, each with where it did.
    `activity` is the process that has a pending one in hand, or had it when it died.
    """

    cell: Cell
    candidates: dict[Training, Job | None]
    status: Literal["done", "failed", "pending"]
    reason: str = ""
    choice: Choice | None = None
    data: Data | None = None
    folder: str = ""
    evaluation: EvaluationRecord | None = None
    scores: Scores | None = None
    measured: bool = False
    warnings: tuple[str, ...] = ()
    pruned: dict[Training, str] = field(default_factory=dict)
    activity: ActivityRecord | None = None
    baseline: float | None = None

    @property
    def failing(self) -> str:
        """How it fails on test, or empty if it beats `baseline`, the best constant's mIoU."""
        if ONE_CLASS in self.warnings:
            return ONE_CLASS
        is_weak = self.scores and self.baseline is not None and self.scores.miou <= self.baseline
        return NO_BETTER if is_weak else ""

    @property
    def cautions(self) -> tuple[str, ...]:
        """Its warnings, after its failing if it has one."""
        return tuple(dict.fromkeys(filter(None, (self.failing, *self.warnings))))

    @property
    def train_seconds(self) -> float | None:
        """Of the chosen model, or of all its folds' models. A search's other rates are left out."""
        return sum(job.record.history.seconds for job in self.choice.jobs) if self.choice else None

    @property
    def chosen(self) -> Job | None:
        """With folds, that of the first: all have the same encoder, head and window."""
        return self.choice.jobs[0] if self.choice else None

    @property
    def settled(self) -> bool:
        """Another run would add nothing."""
        have_ended = all(
            t in self.pruned or (job and job.ending) for t, job in self.candidates.items()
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
    if result.choice is None:
        return result
    doubts = training_doubts(ledger.study, cell, result.choice, result.candidates.values())
    return _evaluated(ledger, result, *doubts) or result


def standing(ledger: Ledger, cell: Cell) -> Result:
    """Its status without its scores, which are slow to read for a whole grid."""
    result = _trained(ledger, cell)
    files = ledger.store.sizes(result.folder) if result.chosen else {}
    is_done = f"{result.folder}/evaluation.json" in files and any(n.endswith(".zip") for n in files)
    return replace(result, status="done", reason="") if is_done else result


def external_results(ledger: Ledger) -> list[Result]:
    """The masks that `score` entered for the test splits as they are now."""
    found = [
        _evaluated(ledger, Result(cell, {}, "done", data=data, folder=record.folder))
        for record in external_records(ledger.store)
        if record.dataset in ledger.study.datasets
        and (data := ledger.data(record.dataset))
        and data.test_key == record.test_key
        for cell in [Cell(record.dataset, record.name, EXTERNAL, seed=0)]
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

    choice = choose(done)
    failure = failure_reason(ledger.store, "evaluate", choice.evaluation_key)
    data, folder = done[0].data.whole, choice.evaluation_folder
    pruned = {t: why for t, (status, why) in zip(jobs, statuses, strict=True) if status == "pruned"}
    result = Result(cell, jobs, "pending", "not evaluated yet", choice, data, folder, pruned=pruned)
    if failure:
        return replace(result, status="failed", reason=failure)
    return _waiting(ledger, result, "evaluate")


def _waiting(ledger: Ledger, result: Result, *stages: Stage) -> Result:
    if (activity := ledger.activity(result.cell, stages)) is None:
        return result
    reason = result.reason if activity.is_alive else activity.obituary
    return replace(result, reason=reason, activity=activity)


def _evaluated(ledger: Ledger, result: Result, *doubts: str) -> Result | None:
    if not (result.data and (evaluation := ledger.evaluation(result.folder, result.data))):
        return None
    if predicts_one_class(evaluation.counts):
        doubts = (ONE_CLASS, *doubts)
    measured = bool(ledger.store.size(result.measures_file))
    if not measured and (failure := failure_reason(ledger.store, "measure", result.evaluation_key)):
        doubts = (*doubts, f"its glaciological scores could not be worked out: {failure}")
    return replace(
        result,
        status="done",
        reason="",
        evaluation=evaluation,
        scores=ledger.study.scores(evaluation.counts),
        measured=measured,
        warnings=doubts,
        baseline=ledger.study.scores(result.data.constant_counts).miou,
    )
