"""What a run would do and cost, and how far a study has come, without doing or writing anything."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from cryobench.config.recipes import Decision
from cryobench.core.errors import DataError
from cryobench.core.parallel import cores
from cryobench.core.tiling import window_offsets
from cryobench.datasets.declaration import Dataset, Split
from cryobench.datasets.inspection import InspectionCache, cache_name
from cryobench.datasets.manifest import THIN_VALIDATION, Ingested
from cryobench.datasets.survey import listed, refusal, survey
from cryobench.evaluation.results import Result, standing
from cryobench.experiment.earlier import KEPT, earlier_rules
from cryobench.experiment.grid import Training, cells, shards, trainings
from cryobench.experiment.heartbeats import read_heartbeats
from cryobench.experiment.jobs import Job, make_job
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.study import Study
from cryobench.models.remembering import remembered

QUICKLY_READ_BYTES = 500e6

# A backward pass takes about twice the operations of a forward one.
TRAINING_PASSES = 3
# With adapters, only the attention, a third of a transformer, needs its weights' gradients.
ENCODER_PASSES = {"head": 1, "adapters": 7 / 3, "all": TRAINING_PASSES}
BYTES_A_PARAMETER = 4
# A pruned training keeps its weights, its best weights and Adam's two moments.
CHECKPOINT_MODELS = 4
VIEWS_WITH_FLIPS = 8

STATES = ("done", "running", "stalled", "failed", "waiting")


def plan(study: Study) -> dict[str, Any]:
    """As JSON-ready values. A cost is None until the data is ingested."""
    surveyed, notes = _current_data(Ledger(study))
    ledger = Ledger(study, surveyed)
    study = ledger.study
    notes += [
        f"{name}: {found.message}"
        for name in study.datasets
        if (data := ledger.data(name))
        for found in data.manifest.diagnostics
        if found.code == THIN_VALIDATION
    ]
    grid = cells(study)
    results = [standing(ledger, cell) for cell in grid]
    estimator = Estimator(ledger, trainings(study, grid))
    notes += map(str, earlier_rules(filter(None, map(ledger.job, trainings(study, grid)))))

    def part(own: list[Result]) -> dict[str, Any]:
        needed = trainings(study, [result.cell for result in own])
        costs = [estimator.cost(training) for training in needed if ledger.is_unfinished(training)]
        costs += [cost for result in own for cost in estimator.tests(result)]
        statuses = [ledger.status(training)[0] for training in needed]
        pruned = {"pruned": statuses.count("pruned")} if ledger.races else {}
        return {
            "cells": _tally(result.status for result in own),
            "trainings": _tally(statuses) | pruned,
            "steps_left": _total([cost and cost.steps for cost in costs]),
            "flop_left": _total([cost and cost.flop for cost in costs]),
            "model_bytes_left": _total([cost and cost.model_bytes for cost in costs]),
            "hours_left": _total([cost and cost.hours for cost in costs]),
        }

    return part(results) | {
        "timed_on": estimator.device,
        "patch_bytes": _total([estimator.patch_bytes(name) for name in study.datasets]),
        "shards": [
            {"shard": shard} | part([result for result in results if result.cell.shard == shard])
            for shard in shards(grid)
        ],
        "failures": [
            {"cell": str(r.cell), "reason": r.reason} for r in results if r.status == "failed"
        ],
        "choices": _choices(ledger, trainings(study, grid)),
        "notes": [*map(str, study.diagnostics), *notes],
    }


def status(study: Study) -> dict[str, Any]:
    """As JSON-ready values. A cell is running if a live process has it in hand."""
    ledger = Ledger(study)
    grid = cells(ledger.study)
    results = [standing(ledger, cell) for cell in grid]
    tallies = {shard: Counter[str]() for shard in shards(grid)}
    for result in results:
        tallies[result.cell.shard][_state_of(result)] += 1

    def by_state(tally: Counter[str]) -> dict[str, int]:
        return {state: tally[state] for state in STATES}

    return {
        "cells": by_state(sum(tallies.values(), Counter())),
        "shards": [{"shard": shard} | by_state(tally) for shard, tally in tallies.items()],
        "running": [
            {"process": record.title, "shards": record.shards, "last_heard": record.last_heard}
            for record in read_heartbeats(study.store).values()
            if record.is_alive and tallies.keys() & record.shards
        ],
        "problems": [
            {"cell": str(result.cell), "state": state, "reason": result.reason}
            for result in results
            if (state := _state_of(result)) in ("stalled", "failed")
        ],
    }


def _state_of(result: Result) -> str:
    if result.status != "pending":
        return result.status
    if result.heartbeat is None:
        return "waiting"
    return "running" if result.heartbeat.is_alive else "stalled"


def _choices(ledger: Ledger, among: Sequence[Training]) -> list[dict[str, Any]]:
    """What the recipe decides, and why. `dataset` is None where that holds for the whole study."""
    study = ledger.study
    if not study.settings.recipe_in_force.adapts:
        return []
    presets = [d.unless_given(study.settings) for d in study.settings.recipe_in_force.presets]
    hardware = Decision("hardware", *study.hardware)
    shortlist = study.shortlist * (len(study.own_shortlists) < len(study.datasets))
    has_network = any(not training.fitting.on_pixels for training in among)
    decisions = [*shortlist, *[*_protocol(study), hardware, *presets] * has_network]
    found = [{"dataset": None, "only_for": "", **own._asdict()} for own in decisions]
    for name in study.datasets:
        suited = study.own_shortlists.get(name, ())
        found += [{"dataset": name, "only_for": "", **own._asdict()} for own in suited]
        own = [t for t in among if t.dataset == name and not t.fitting.on_pixels]
        found += [{"dataset": name, **row} for row in _of_dataset(ledger, own)]
    return found


def _protocol(study: Study) -> Iterator[Decision]:
    usual, first = study.settings.recipe_in_force.protocol, study.protocols[0].name
    if usual and "protocols" not in study.settings.grid.model_fields_set:
        reason = "a network maps best once all of it has learnt" if first == usual else KEPT
        yield Decision("grid.protocols", first, reason)


def _of_dataset(ledger: Ledger, own: Sequence[Training]) -> Iterator[dict[str, Any]]:
    """Folds and shares of the labels often agree, and then share a row with the first reason."""
    takers: dict[str, dict[Any, list[tuple[Training, Decision]]]] = defaultdict(dict)
    for training in own:
        job = _job(ledger, training)
        for decision in (*(job.decisions if job else ()), *_bands(ledger.study, training)):
            takers[decision.setting].setdefault(decision.value, []).append((training, decision))
    for by_value in takers.values():
        for pairs in by_value.values():
            yield {"only_for": _in_common([t for t, _ in pairs], own), **pairs[0][1]._asdict()}


def _job(ledger: Ledger, training: Training) -> Job | None:
    """Even before its weights are fetched. None until the data is ingested."""
    if (data := ledger.data(training.dataset)) is None:
        return None
    return ledger.job(training) or make_job(ledger.study, training, data, None)


def _bands(study: Study, training: Training) -> Iterator[Decision]:
    setup = study.setups[training.dataset, training.encoder]
    if setup.is_widened:
        yield Decision("bands", "all", "an encoder of red, green and blue would miss the others")


def _in_common(some: Sequence[Training], every: Sequence[Training]) -> str:
    """What sets these trainings apart from the rest, in words."""

    def traits(training: Training) -> tuple[str, ...]:
        fold = f"fold {training.fold}" if training.fold else ""
        return training.encoder, f"{100 * training.fraction:g} % of tiles", fold

    theirs, anyones = (zip(*map(traits, group), strict=True) for group in (some, every))
    return "; ".join(
        ", ".join(dict.fromkeys(values))
        for values, all_values in zip(theirs, anyones, strict=True)
        if set(values) != set(all_values)
    )


def _current_data(stored: Ledger) -> tuple[dict[str, Ingested], list[str]]:
    """Look again at datasets that were ingested here before, so that edits show in the plan.
    That decodes only the files that have changed."""
    study, surveyed, notes = stored.study, {}, []
    undecided = ", nor the recipe's choices for it" * study.settings.recipe_in_force.adapts
    for name, dataset in study.datasets.items():
        if stored.is_as_ingested(name):
            surveyed[name] = stored.ingested(name)
            continue
        is_known = stored.ingested(name).manifest is not None
        cache = study.store.read_unless_damaged(cache_name(dataset), InspectionCache)
        try:
            if cache or is_known or _is_worth_a_look(study, dataset):
                manifest = survey(dataset, study.root, cache or InspectionCache(), audits=False)
                surveyed[name] = Ingested(manifest=manifest)
            else:
                notes.append(f"{name} is not ingested yet, so its cost is not known{undecided}")
        except DataError as error:
            last = f"{name} is planned from its last ingest. Here, " if is_known else ""
            notes.append(f"{last}{error}")
    return surveyed, notes


def _is_worth_a_look(study: Study, dataset: Dataset) -> bool:
    """Before any ingest: if the recipe decides by the data, and reading it is quick."""
    listing = listed(dataset, study.root)
    if listing.problems:
        raise refusal(dataset, listing.problems)
    if not study.settings.recipe_in_force.adapts:
        return False
    files = {path for sample in listing.samples for path in sample.files if path.exists()}
    return sum(path.stat().st_size for path in files) <= QUICKLY_READ_BYTES


def _tally(statuses: Iterable[str]) -> dict[str, int]:
    found = Counter(statuses)
    return {
        "total": found.total(),
        "done": found["done"],
        "failed": found["failed"] + found["diverged"],
        "left": found["pending"] + found["paused"],
    }


def _total(values: list[Any]) -> float | None:
    return None if None in values else sum(values)


class Estimate(NamedTuple):
    """What one training would take. `hours` is None until a training has been timed."""

    steps: int
    flop: float
    model_bytes: int
    hours: float | None


class Timed(NamedTuple):
    """A finished training, by which others are foretold."""

    training: Training
    flop: float
    seconds: float
    threads: int


class Estimator:
    """Foretells what a grid's trainings cost, with the work that halving and kept features save.

    Hours come from the speed of finished trainings on `device`, the fastest kind so far. Those
    most like the one to be foretold count, since each way of training has speed-ups of its own.
    """

    def __init__(self, ledger: Ledger, among: Sequence[Training]) -> None:
        self._ledger, self._settings = ledger, ledger.study.settings
        self._windows: dict[Hashable, int] = {}
        self._hours_a_flop: dict[Hashable, float] = {}
        self._sizes: dict[str, Sequence[int] | None] = {}
        self._timed: dict[str, list[Timed]] = defaultdict(list)
        self._sharers = Counter(training.encoding for training in among)
        for job in map(ledger.job, among) if any(map(ledger.is_unfinished, among)) else ():
            if job and job.is_done and (work := self._work(job)) and work[0]:
                machine, seconds = job.record.machine, job.record.history.seconds
                # A CPU is shared out by threads.
                seconds /= 1 if machine.device == "cpu" else job.record.sharers
                timed = Timed(job.training, work[0], seconds, machine.threads)
                self._timed[machine.device].append(timed)
        self.device = max(self._timed, key=lambda d: _speed(self._timed[d]), default=None)

    def cost(self, training: Training) -> Estimate | None:
        """None if the data is not ingested yet, or the model cannot be counted."""
        if not (job := _job(self._ledger, training)) or not (work := self._work(job)):
            return None
        share, finishes = self._ledger.races.expected(job, self._ledger.job)
        flop, size = share * work[0], work[1]
        size = round(size * (finishes + (1 - finishes) * CHECKPOINT_MODELS))
        return Estimate(round(share * job.steps), flop, size, self._hours(training, flop))

    def tests(self, result: Result) -> Iterator[Estimate | None]:
        """What is left of testing a cell: one model for each fold, whichever rate is chosen."""
        needed = trainings(self._ledger.study, [result.cell]) if result.status == "pending" else []
        for training in {own.part: own for own in needed if own.part != "all"}.values():
            if not (job := _job(self._ledger, training)) or not (size := self._model_size(job)):
                yield None
                continue
            views = VIEWS_WITH_FLIPS if job.inference.flips else 1
            flop = (size[0] + size[1]) * views * self._crops(job, "test", job.inference.overlap)
            yield Estimate(0, flop, 0, self._hours(training, flop))

    def _hours(self, training: Training, flop: float) -> float | None:
        if self.device is None:
            return None
        kind = training.fitting, training.encoder, training.trained
        if kind not in self._hours_a_flop:
            self._hours_a_flop[kind] = self._pace(training, self._timed[self.device])
        return flop * self._hours_a_flop[kind]

    def _pace(self, training: Training, among: Sequence[Timed]) -> float:
        def likeness(timed: Timed) -> tuple[bool, bool, bool]:
            other = timed.training
            same_way = other.trained == training.trained
            return other.fitting == training.fitting, other.encoder == training.encoder, same_way

        most = max(map(likeness, among))
        alike = [timed for timed in among if likeness(timed) == most]
        hours = 1 / _speed(alike) / 3600
        if self.device == "cpu" and self._settings.workers not in (None, 1):
            # Workers fill every core, however many the timed ones had.
            return hours * min(statistics.fmean(timed.threads for timed in alike) / cores(), 1)
        return hours

    def patch_bytes(self, dataset: str) -> int | None:
        if (data := self._ledger.data(dataset)) is None:
            return None
        bands, width = len(data.manifest.bands), {"uint8": 1, "int8": 1, "uint16": 2, "int16": 2}
        tiles = data.manifest.tiles
        return sum(t.box.height * t.box.width * (1 + bands * width.get(t.dtype, 4)) for t in tiles)

    def _work(self, job: Job) -> tuple[float, int] | None:
        """The operations of its steps and validations, and the size of the model that it stores."""
        if (size := self._model_size(job)) is None:
            return None
        encoder, head, encoder_parameters, head_parameters, adapter_parameters = size
        spec = job.spec
        interval = spec.optimisation.eval_interval
        validations = math.ceil(spec.optimisation.epochs / interval) + 1 if interval else 1
        crops, windows = job.steps * spec.optimisation.batch_size, self._crops(job, "val")
        # How often the encoder runs, for training and for validation.
        passes = [crops * ENCODER_PASSES[spec.model.trained], validations * windows]
        if spec.model.trained == "head" and self._settings.speed.feature_cache_gb:
            sharers = self._sharers[job.training.encoding] or 1
            passes[1] = windows / sharers
            if spec.data.fixed_windows:
                fixed = spec.steps_per_epoch(len(job.tiles)) * spec.optimisation.batch_size
                passes[0] = min(crops, fixed / sharers)
        flop = encoder * sum(passes) + head * (crops * TRAINING_PASSES + validations * windows)
        is_borrowed = spec.model.trained != "all" and job.encoder.weights is not None
        stored = head_parameters + (0 if is_borrowed else encoder_parameters)
        stored += adapter_parameters * spec.model.adapters.rank if spec.model.adapters else 0
        return flop, stored * BYTES_A_PARAMETER

    def _crops(self, job: Job, split: Split, overlap: float = 0) -> float:
        """How many crops have as many pixels as the windows over a split."""
        model, training = job.spec.model, job.training
        key = training.dataset, training.part, split, overlap, (window := model.as_mapped.window)
        if key not in self._windows:
            shapes = Counter(tile.box[2:] for tile in job.data.manifest.split(split))
            self._windows[key] = sum(
                tiles * math.prod(map(len, map(window_offsets, shape, window, [overlap] * 2)))
                for shape, tiles in shapes.items()
            )
        return self._windows[key] * math.prod(window) / math.prod(model.window)

    def _model_size(self, job: Job) -> Sequence[int] | None:
        def count() -> Sequence[int] | None:
            from cryobench.models.segmenter import model_size

            return model_size(job.encoder, job.spec.model)

        if (key := job.spec.model.architecture_key) not in self._sizes:
            self._sizes[key] = remembered(count, "size", key)
        return self._sizes[key]


def _speed(timed: Sequence[Timed]) -> float:
    return sum(one.flop for one in timed) / max(sum(one.seconds for one in timed), 1e-9)
