"""Where each training and cell stands, read from the store. Every stage and `plan` ask here."""

from dataclasses import dataclass, replace
from typing import Literal

from cryobench.datasets.manifest import Ingested
from cryobench.encoders.weights import has_weights, stored_weights, weights_key
from cryobench.grid import Cell, Training, candidates
from cryobench.jobs import Data, Job, finished_record, make_job
from cryobench.manifests import read_ingested
from cryobench.metrics.confusion import Scores, predicts_one_class, scores
from cryobench.store.failures import failure_reason
from cryobench.study import Study
from cryobench.training.records import EvaluationRecord, TrainingRecord


@dataclass(frozen=True)
class TrainingState:
    """`job` is known once the data is ingested and the weights are fetched."""

    training: Training
    status: Literal["done", "diverged", "failed", "pending"]
    reason: str = ""
    job: Job | None = None
    record: TrainingRecord | None = None

    @property
    def settled(self) -> bool:
        """Running it again would give nothing new."""
        return self.record is not None


@dataclass(frozen=True)
class Chosen:
    """The model that validation picked for a cell."""

    job: Job
    record: TrainingRecord

    @property
    def evaluation_key(self) -> str:
        return self.job.evaluation_key(self.record)

    @property
    def evaluation_folder(self) -> str:
        return f"evaluations/{self.evaluation_key}"


@dataclass(frozen=True)
class Result:
    cell: Cell
    candidates: list[TrainingState]
    status: Literal["done", "failed", "pending"]
    reason: str = ""
    chosen: Chosen | None = None
    evaluation: EvaluationRecord | None = None

    @property
    def settled(self) -> bool:
        """Another run would add nothing."""
        trained = all(state.settled for state in self.candidates)
        return trained and (self.evaluation is not None or self.chosen is None)

    @property
    def scores(self) -> Scores | None:
        return scores(self.evaluation.counts) if self.evaluation else None

    @property
    def warnings(self) -> list[str]:
        """Reasons to distrust the score. They do not change the status."""
        if not (self.chosen and self.evaluation):
            return []
        found = [
            f"lr {state.training.lr:g} {state.status} and was left out: {state.reason}"
            for state in self.candidates
            if state.status != "done"
        ]
        if predicts_one_class(self.evaluation.counts):
            found.append("predicts one class for every test pixel")
        if self.chosen.record.history.best.epoch == 0:
            found.append("training never improved on validation, so this is the untrained model")
        return found


def choose(finished: list[Chosen]) -> Chosen:
    """The best on validation, and the first listed in a tie. A model that gives one class for
    everything is taken only if all of them do."""

    def merit(candidate: Chosen) -> tuple[bool, float]:
        best = candidate.record.history.best
        return not predicts_one_class(best.counts), best.miou

    return max(finished, key=merit)


class Ledger:
    """A snapshot: each record is read once. Make a new ledger to see later work."""

    def __init__(self, study: Study, surveyed: dict[str, Ingested] | None = None) -> None:
        """`surveyed` stands in for the stored manifests of those datasets."""
        self.study, self.store = study, study.store.snapshot()
        self._ingested = dict(surveyed or {})
        self._data: dict[str, Data] = {}
        self._states: dict[Training, TrainingState] = {}

    def ingested(self, dataset: str) -> Ingested:
        if dataset not in self._ingested:
            declared = self.study.datasets[dataset]
            self._ingested[dataset] = read_ingested(self.study, declared, self.store)
        return self._ingested[dataset]

    def data(self, dataset: str) -> Data | None:
        if dataset not in self._data and (manifest := self.ingested(dataset).manifest):
            self._data[dataset] = Data(manifest, self.ingested(dataset).pin)
        return self._data.get(dataset)

    def state(self, training: Training) -> TrainingState:
        if training not in self._states:
            self._states[training] = self._read_state(training)
        return self._states[training]

    def result(self, cell: Cell) -> Result:
        states = [self.state(training) for training in candidates(self.study, cell)]
        if waiting := [state for state in states if state.status == "pending"]:
            return Result(cell, states, "pending", waiting[0].reason)
        finished = [
            Chosen(s.job, s.record) for s in states if s.status == "done" and s.job and s.record
        ]
        # A search that lacks a rate is not the search, unless that rate's answer is divergence.
        failed = [state for state in states if not state.settled]
        if failed or not finished:
            reasons = (f"diverged: {s.reason}" if s.settled else s.reason for s in failed or states)
            return Result(cell, states, "failed", "; ".join(dict.fromkeys(reasons)))

        chosen = choose(finished)
        result = Result(cell, states, "pending", "not evaluated yet", chosen)
        evaluation = self.store.read(
            f"{chosen.evaluation_folder}/evaluation.json", EvaluationRecord
        )
        if evaluation and self.store.size(evaluation.masks_file):
            return replace(result, status="done", reason="", evaluation=evaluation)
        if reason := failure_reason(self.store, "evaluate", chosen.evaluation_key):
            return replace(result, status="failed", reason=reason)
        return result

    def _read_state(self, training: Training) -> TrainingState:
        def unfinished(failure: str | None, waiting: str, job: Job | None = None) -> TrainingState:
            return TrainingState(
                training, "failed" if failure else "pending", failure or waiting, job
            )

        data = self.data(training.dataset)
        if data is None:
            return unfinished(self.ingested(training.dataset).failure, "not ingested yet")
        encoder = self.study.setups[training.dataset, training.encoder].encoder
        weights = stored_weights(self.store, encoder) if encoder.weights else None
        lacks_weights = encoder.weights and not has_weights(self.store, encoder)
        weights_failure = (
            failure_reason(self.store, "weights", weights_key(encoder)) if lacks_weights else None
        )
        if encoder.weights and weights is None:
            return unfinished(weights_failure, "weights not fetched yet")

        job = make_job(self.study, training, data, weights)
        if record := finished_record(self.store, job):
            return TrainingState(training, record.status, record.reason, job, record)
        failure = (
            weights_failure
            or failure_reason(self.store, "patch", data.version)
            or failure_reason(self.store, "train", job.key)
        )
        return unfinished(failure, "not trained yet", job)
