"""Choose among trained models, and race the rates of a search. Only validation has a say.

Every rate keeps its full schedule and is only paused, so the one that wins is the very training
that a full search would have run. Nothing here is stored but the scores: who leads is worked out
from them anew, so a kill at any moment changes nothing.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cryobench.datasets.manifest import ENOUGH_TO_CHOOSE
from cryobench.experiment.grid import Cell, Training, candidates, cells
from cryobench.experiment.jobs import Job, make_job
from cryobench.experiment.study import Study
from cryobench.metrics.confusion import predicts_one_class, scores

K = TypeVar("K")

# Of the schedule. A low rate starts slowly, so the first comes late and always spares two.
RUNG_SHARES = (0.25, 0.5)


def merit(val_counts: np.ndarray) -> tuple[bool, float]:
    """Higher is better. A model that gives one class for everything comes after all others."""
    return not predicts_one_class(val_counts), scores(val_counts).miou


def default_model(study: Study, jobs: Mapping[Cell, Job]) -> Cell | None:
    """The cell that has the recipe's head start, with all its seeds, among some of one dataset.

    Only where validation has too few places to choose by. It is the pretrained network that is
    likeliest to be the best: with the most labels, trained in full, and else first in the grid. A
    probe is only for screening.
    """
    pretrained = [
        cell for cell, job in jobs.items() if job.weights and not job.spec.data.fixed_windows
    ]
    if not (pretrained and study.settings.recipe_in_force.head_start):
        return None
    if jobs[pretrained[0]].data.whole.validation_places >= ENOUGH_TO_CHOOSE:
        return None
    return max(pretrained, key=lambda cell: (cell.fraction, cell.protocol.trained == "all"))


def best_of_each_fold(done: Sequence[Job]) -> tuple[Job, ...]:
    """The best on validation, and the first listed in a tie. Without folds, that is one job.

    Each fold chooses for itself, since another fold may validate on the scenes that it tests.
    """
    by_fold = defaultdict(list)
    for job in sorted(done, key=lambda job: job.training.part or 0):
        by_fold[job.training.part].append(job)
    return tuple(
        max(own, key=lambda job: merit(np.array(job.record.history.best.counts)))
        for own in by_fold.values()
    )


def refit_job(study: Study, chosen: Sequence[Job]) -> Job | None:
    """The chosen training again, on all labels. None if validation preferred the untrained model.

    It has nothing to validate on, so it stops at the share of its schedule at which the chosen
    model was best. With folds, that is the median among those that chose the commonest rate.
    """
    rate = statistics.mode(job.training.lr for job in chosen)
    alike = [job for job in chosen if job.training.lr == rate]
    if not (share := statistics.median_high(map(_best_share, alike))):
        return None
    like = alike[0]
    training = replace(like.training, part="all")
    job = make_job(study, training, like.data.whole, like.weights, like.decisions)
    if (steps := max(1, round(share * job.steps))) < job.steps:
        return replace(job, spec=job.spec.changed(optimisation={"stop_after": steps}))
    return job


def _best_share(job: Job) -> float:
    steps = job.record.history.best.epoch * job.spec.steps_per_epoch(len(job.tiles))
    return min(1, steps / job.steps)


class Entrant(NamedTuple):
    """`scores` are by rung, and None for one that it passed before there was a race. One that
    `finishes` runs to its end whatever the race says, so no other waits for it."""

    scores: Mapping[int, Any]
    finishes: bool = False


def rungs(steps: int) -> list[int]:
    return sorted({round(share * steps) for share in RUNG_SHARES} - {0, steps})


def rung_scores(job: Job) -> dict[int, Any]:
    """Ordered as the final choice orders them."""
    return {step: counts and merit(np.array(counts)) for step, counts in job.rungs.items()}


def _places(entrants: int, is_last: bool) -> int:
    """How many go on from a rung."""
    return max(math.ceil(entrants / 2), 1 if is_last else 2)


def race(entrants: Mapping[K, Entrant], steps: int) -> tuple[dict[K, int], set[K]]:
    """The step at which each must pause, unless it may run to its end, and which of those are
    pruned there. Those who tie with the last to go on, go on too."""
    pruned: dict[K, int] = {}
    alive, stops = dict(entrants), rungs(steps)
    for rung in stops:
        scores = {k: e.scores[rung] for k, e in alive.items() if e.scores.get(rung) is not None}
        stoppable = [key for key, entrant in alive.items() if not entrant.finishes]
        late = [key for key in stoppable if rung not in alive[key].scores]
        kept = _places(len(scores) + len(late), rung == stops[-1])
        if len(scores) + len(late) <= kept:
            continue
        if late:
            return pruned | dict.fromkeys(stoppable, rung), set(pruned)
        bar = sorted(scores.values(), reverse=True)[kept - 1]
        for key in (key for key, score in scores.items() if score < bar):
            if not (loser := alive.pop(key)).finishes:
                pruned[key] = max(loser.scores)
    return pruned, set(pruned)


def outlook(stood: Sequence[int], steps: int) -> tuple[int, int]:
    """For a race whose entrants stand at these steps: the steps that it has yet to take, and how
    many will finish. That is with no tie and no divergence."""
    ends, stops = [steps] * len(stood), rungs(steps)
    alive = len(stood)
    for rung in stops:
        kept = min(alive, _places(alive, rung == stops[-1]))
        ends[kept:alive], alive = [rung] * (alive - kept), kept
    furthest = sorted(stood, reverse=True)
    return sum(max(end - step, 0) for end, step in zip(ends, furthest, strict=True)), alive


class Races:
    """Which of a study's trainings race each other. Without `lr_search.halving`, none do."""

    def __init__(self, study: Study) -> None:
        self._rivals: dict[Training, list[Training]] = {}
        self._needed_whole: set[Training] = set()
        for cell in cells(study) if study.settings.lr_search.halving else ():
            if not cell.protocol.searches_rate:
                self._needed_whole.update(candidates(study, cell))
                continue
            by_fold = defaultdict(list)
            for training in candidates(study, cell):
                by_fold[training.part].append(training)
                self._rivals[training] = by_fold[training.part]

    def __bool__(self) -> bool:
        return bool(self._rivals)

    def rivals(self, training: Training) -> Sequence[Training]:
        """With itself. Empty if it is in no race."""
        return self._rivals.get(training, ())

    def placed(self, job: Job, job_of: Callable[[Training], Job | None]) -> Job:
        """With its `pause` as the race stands. One that diverged has left the race."""
        if job.stored_record or not self.rivals(job.training):
            return job
        entrants = {
            rival.training: Entrant(
                rung_scores(rival), rival.is_done or rival.training in self._needed_whole
            )
            for rival in map(job_of, self.rivals(job.training))
            if rival and rival.status != "diverged"
        }
        pauses, pruned = race(entrants, job.steps)
        return replace(job, pause=pauses.get(job.training), is_pruned=job.training in pruned)

    def expected(self, job: Job, job_of: Callable[[Training], Job | None]) -> tuple[float, float]:
        """Of a job that is left: the share of its steps that it has yet to take, and the chance
        that it finishes, as the means over those who are left in its race."""
        whole = self._needed_whole
        racing = [job_of(t) or job for t in self.rivals(job.training) if t not in whole]
        racing = [j for j in racing if not j.stored_record or (j.is_done and j.rungs)]
        left = sum(not j.stored_record and not j.is_pruned for j in racing)
        if job.training in whole or not left:
            return 1.0, 1.0
        steps, finishers = outlook([j.steps - j.steps_left for j in racing], job.steps)
        return steps / left / job.steps, min(finishers / left, 1)
