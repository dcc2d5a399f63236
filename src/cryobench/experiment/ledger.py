"""Where each training and cell stands, read from the store. Every stage and `plan` ask here."""

from dataclasses import dataclass, replace
from typing import Literal

from cryobench.datasets.manifest import Ingested
from cryobench.experiment.evaluations import EvaluationRecord
from cryobench.experiment.external import external_records
from cryobench.experiment.grid import EXTERNAL, Cell, Training, candidates
from cryobench.experiment.jobs import Data, Job, finished_record, make_job
from cryobench.experiment.manifests import read_ingested
from cryobench.experiment.study import Study
from cryobench.metrics.confusion import Scores, predicts_one_class, scores
from cryobench.models.encoders.declaration import Encoder
from cryobench.models.encoders.weights import StoredWeights, stored_weights, weights_key
from cryobench.storage.failures import failure_reason
from cryobench.training.records import TrainingRecord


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
    """Masks made by another tool have no candidates and no chosen model. `folder` is the
    evaluation's, and `measured` says that it holds the glaciological scores too."""

    cell: Cell
    candidates: list[TrainingState]
    status: Literal["done", "failed", "pending"]
    reason: str = ""
    chosen: Chosen | None = None
    data: Data | None = None
    folder: str = ""
    evaluation: EvaluationRecord | None = None
    scores: Scores | None = None
    measured: bool = False
    warnings: tuple[str, ...] = ()

    @property
    def settled(self) -> bool:
        """Another run would add nothing."""
        trained = all(state.settled for state in self.candidates)
        return trained and (self.measured or self.chosen is None)

    @property
    def measures_file(self) -> str:
        return f"{self.folder}/measures-{self.data.measures_key if self.data else ''}.json"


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
        self._evaluations: dict[str, EvaluationRecord | None] = {}
        self._weights: dict[str, tuple[StoredWeights | None, str | None]] = {}
        self.skip_absent = study.settings.rules_in_force.skip_absent_classes

    def ingested(self, dataset: str) -> Ingested:
        if dataset not in self._ingested:
            declared = self.study.datasets[dataset]
            self._ingested[dataset] = read_ingested(self.study, declared, self.store)
        return self._ingested[dataset]

    def data(self, dataset: str) -> Data | None:
        if dataset not in self._data and (manifest := self.ingested(dataset).manifest):
            declared = self.study.datasets[dataset]
            self._data[dataset] = Data(declared, manifest, self.ingested(dataset).pin)
        return self._data.get(dataset)

    def state(self, training: Training) -> TrainingState:
        if training not in self._states:
            self._states[training] = self._read_state(training)
        return self._states[training]

    def result(self, cell: Cell) -> Result:
        result = self._trained(cell)
        doubts = self._doubts(result.candidates, result.chosen) if result.chosen else []
        return (result.chosen and self._evaluated(result, doubts)) or result

    def _trained(self, cell: Cell) -> Result:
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
        data, folder = chosen.job.data, chosen.evaluation_folder
        result = Result(cell, states, "pending", "not evaluated yet", chosen, data, folder)
        if reason := failure_reason(self.store, "evaluate", chosen.evaluation_key):
            return replace(result, status="failed", reason=reason)
        return result

    def external_results(self) -> list[Result]:
        """The masks that `score` entered for the test splits as they are now."""
        found = [
            self._evaluated(Result(cell, [], "done", data=data, folder=record.folder), [])
            for record in external_records(self.store)
            if record.dataset in self.study.datasets
            and (data := self.data(record.dataset))
            and data.test_key == record.test_key
            for cell in [Cell(record.dataset, record.name, EXTERNAL, seed=0)]
        ]
        return [result for result in found if result]

    def standing(self, cell: Cell) -> Result:
        """Its status without its scores, which are slow to read for a whole grid."""
        result = self._trained(cell)
        is_done = result.chosen and self.store.size(f"{result.folder}/evaluation.json")
        return replace(result, status="done", reason="") if is_done else result

    def _evaluated(self, result: Result, doubts: list[str]) -> Result | None:
        if result.folder not in self._evaluations:
            record = self.store.read(f"{result.folder}/evaluation.json", EvaluationRecord)
            is_whole = record and self.store.size(record.masks_file)
            self._evaluations[result.folder] = record if is_whole else None
        if (evaluation := self._evaluations[result.folder]) is None:
            return None
        one_class = ["predicts one class for every test pixel"]
        return replace(
            result,
            status="done",
            reason="",
            evaluation=evaluation,
            scores=scores(evaluation.counts, self.skip_absent),
            measured=bool(self.store.size(result.measures_file)),
            warnings=(*(one_class if predicts_one_class(evaluation.counts) else []), *doubts),
        )

    def _doubts(self, states: list[TrainingState], chosen: Chosen) -> list[str]:
        """Reasons to distrust the score. They do not change the status."""
        job = chosen.job
        found = [
            f"lr {state.training.lr:g} {state.status} and was left out: {state.reason}"
            for state in states
            if state.status != "done"
        ]
        if chosen.record.history.best.epoch == 0:
            found.append("training never improved on validation, so this is the untrained model")
        setup = self.study.setups[job.training.dataset, job.training.encoder]
        if setup.awaits_resolution and not job.data.pixel_metres:
            found.append("the pixel size is not known, so the encoder kept its default resolution")
        return found

    def _weights_of(self, encoder: Encoder) -> tuple[StoredWeights | None, str | None]:
        """Their record, and why their file is lacking if a fetch has failed."""
        if encoder.weights is None:
            return None, None
        if (key := weights_key(encoder)) not in self._weights:
            stored = stored_weights(self.store, encoder)
            is_whole = stored and self.store.size(stored.file) == stored.size
            failure = None if is_whole else failure_reason(self.store, "weights", key)
            self._weights[key] = stored, failure
        return self._weights[key]

    def _read_state(self, training: Training) -> TrainingState:
        def unfinished(failure: str | None, waiting: str, job: Job | None = None) -> TrainingState:
            return TrainingState(
                training, "failed" if failure else "pending", failure or waiting, job
            )

        data = self.data(training.dataset)
        if data is None:
            return unfinished(self.ingested(training.dataset).failure, "not ingested yet")
        encoder = self.study.setups[training.dataset, training.encoder].encoder
        weights, weights_failure = self._weights_of(encoder)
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
