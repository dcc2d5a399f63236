"""Where each cell stands: its chosen model, its score and its warnings, or why it has none."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

from cryobench.config.protocols import EXTERNAL
from cryobench.core.errors import DataError, bullets
from cryobench.core.hashing import content_key
from cryobench.core.labels import UndeclaredValuesError
from cryobench.datasets.manifest import Tile
from cryobench.datasets.patches import Patches
from cryobench.experiment.data import Data
from cryobench.experiment.evaluations import EvaluationRecord
from cryobench.experiment.grid import Cell, Training, candidates
from cryobench.experiment.heartbeats import HeartbeatRecord, Stage
from cryobench.experiment.jobs import Job
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.selection import Choice, choose
from cryobench.experiment.study import NOT_FROZEN, Study
from cryobench.metrics.confusion import Scores, predicts_one_class
from cryobench.storage import Record, Store
from cryobench.storage.failures import failure_reason

SUFFIXES = (".png", ".tif", ".tiff")

ONE_CLASS = "predicts one class for every test pixel"
NO_BETTER = "scores no better than answering with one class everywhere"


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


def read_predictions(
    store: Store, data: Data, folder: Path
) -> Iterator[tuple[Tile, np.ndarray, np.ndarray]]:
    """Each test tile with its labels and its mask. Raises at the end if any file was unusable."""
    from cryobench.datasets.pairs import open_prediction

    patches, sources = Patches(store, data.manifest, "test"), data.manifest.sources_of("test")
    tiles: dict[str, list[Tile]] = {}
    for tile in patches.tiles:
        tiles.setdefault(tile.sample, []).append(tile)
    files, problems = _find_files(folder, list(tiles))
    classes = len(data.dataset.classes)
    for sample, path in files.items():
        try:
            with open_prediction(path, sources[sample], data.dataset.legend) as prediction:
                for tile in tiles[sample]:
                    labels, mask = patches.read(tile).labels, prediction.read(tile.box)
                    if gaps := np.count_nonzero((mask >= classes) & (labels < classes)):
                        raise DataError(
                            f"{path} gives no class to {gaps:,} labelled pixels. Leaving them out "
                            "would flatter its score: give each a class, and check its nodata tag"
                        )
                    yield tile, labels, mask
        except UndeclaredValuesError as error:
            problems.append(f"{error.fact}. Save the mask with those values")
        except DataError as error:
            problems.append(str(error))
    if problems:
        raise DataError(bullets(f"the masks in {folder} cannot be scored", problems))


def _find_files(folder: Path, stems: list[str]) -> tuple[dict[str, Path], list[str]]:
    if not folder.is_dir():
        raise DataError(f"--predictions: {folder} is not a folder")
    found: dict[str, list[Path]] = {}
    for path in sorted(folder.rglob("*")):
        if path.suffix.lower() in SUFFIXES:
            found.setdefault(path.relative_to(folder).with_suffix("").as_posix(), []).append(path)
    problems = [
        f"{stem} has two masks, {' and '.join(path.name for path in found[stem])}; keep one"
        if stem in found
        else f"{stem}.png or {stem}.tif is absent. Every test image needs a mask"
        for stem in stems
        if len(found.get(stem, ())) != 1
    ]
    return {stem: found[stem][0] for stem in stems if stem in found}, problems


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
    activity: HeartbeatRecord | None = None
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


def training_doubts(
    study: Study, cell: Cell, choice: Choice, candidates: Iterable[Job | None]
) -> Iterator[str]:
    for job in candidates:
        if job and job.ending and not job.is_done:
            rate, ending = job.training.lr, job.record
            yield f"{_where(job)}lr {rate:g} {ending.status} and was left out: {ending.reason}"
    for job in choice.jobs:
        if job.record.history.best.epoch == 0:
            inherited = job.spec.model.inherits == "encoder and head"
            first = "the model that it started from" if inherited else "the untrained model"
            yield f"{_where(job)}training never improved on validation, so this is {first}"
    chosen = choice.jobs[0]
    setup = study.setups[cell.dataset, cell.encoder]
    if setup.is_bare_function and cell.protocol.trained != "all":
        yield NOT_FROZEN
    if setup.awaits_resolution and not chosen.data.pixel_metres:
        yield "the pixel size is not known, so the encoder kept its default resolution"
    if chosen.weights and (ancestor := chosen.weights.ancestor):
        source = chosen.weights.source
        same_data = all(job.data.version == ancestor.data_version for job in choice.jobs)
        if same_data and chosen.training.fraction < 1:
            yield f"it starts from {source}, which has seen more of these labels than this share"
        elif not same_data and ancestor.dataset == chosen.training.dataset:
            yield (
                f"it starts from {source}, which was trained on another version or split of "
                f"{ancestor.dataset}, and may have seen these test scenes"
            )


def _where(job: Job) -> str:
    part = job.training.part
    return f"in fold {part + 1}, " if isinstance(part, int) else ""


def unfit_reasons(results: Sequence[Result]) -> list[str]:
    """Why a cell's model should not be used, given its result under each seed that is meant.

    Empty if it is fit, or has no test score.
    """
    return [
        f"with seed {result.cell.seed}, " * (len(results) > 1)
        + f"it {result.failing} (test mIoU {result.scores.miou:.1f}, against {result.baseline:.1f})"
        for result in results
        if result.failing and result.scores
    ]
