"""What the train stage has left to run, in the order in which to start it."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from cryobench.experiment.grid import Training
from cryobench.experiment.jobs import Job, as_stored, make_job, stored_ending
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.selection import Choice


class Task(NamedTuple):
    """A job's run to its end, or up to the step `pause`. `label` names it in the log."""

    job: Job
    pause: int | None
    label: str


class Scheduler:
    """Hands out turns. In a race, the outcome of one decides which come next."""

    def __init__(self, ledger: Ledger, among: Sequence[Training]) -> None:
        self._store, self._races = ledger.study.store, ledger.races
        rivals = (rival for training in among for rival in self._races.rivals(training))
        self._jobs = {t: job for t in (*among, *rivals) if (job := ledger.job(t))}
        # Two trainings can prove to be the same work.
        self._sharing: dict[str, list[Training]] = defaultdict(list)
        for training, job in self._jobs.items():
            self._sharing[job.key].append(training)
        self._courses = {
            training: self._races.course(job, self._jobs.get)
            for training, job in self._jobs.items()
            if not job.ending
        }
        # A pruned one is left too, as long as the leader may yet diverge.
        keys = {self._jobs[t].key: t for t in reversed(self._courses) if self._is_open(t)}
        self._numbers = {key: number for number, key in enumerate(reversed(keys), 1)}
        self._failed: set[str] = set()

    def __len__(self) -> int:
        return len(self._numbers)

    @property
    def steps_left(self) -> int:
        """At most: pruning makes it less."""
        jobs = (self._jobs[t] for t, course in self._courses.items() if course.state != "pruned")
        return sum({j.key: j.steps_left for j in jobs if j.key not in self._failed}.values())

    def turns(self) -> Iterator[Task]:
        """Those that could start now."""
        offered = set(self._failed)
        for training, course in list(self._courses.items()):
            job = self._jobs[training]
            if course.state == "run" and job.key not in offered:
                offered.add(job.key)
                number = self._numbers.setdefault(job.key, len(self) + 1)
                pause = course.step if course.step < job.steps else None
                yield Task(job, pause, f"[{number}/{len(self)}] {training}")

    def give_up(self, turn: Task) -> None:
        """Hand out no turn of its job."""
        self._failed.add(turn.job.key)

    def settle(self, turn: Task) -> list[tuple[Training, int]]:
        """Read what a turn left in the store. Returns those that are pruned now, with the step."""
        after = as_stored(self._store, turn.job, with_rungs=bool(self._races))
        if not after.ending and turn.pause not in after.rungs:
            self._failed.add(after.key)
        twins = self._sharing[after.key]
        for training in twins:
            self._jobs[training] = self._jobs[training].like(after)
        pruned = []
        for training in dict.fromkeys(r for t in twins for r in (t, *self._races.rivals(t))):
            if (job := self._jobs[training]).ending:
                self._courses.pop(training, None)
                continue
            course = self._races.course(job, self._jobs.get)
            if course.state == "pruned" and self._courses[training].state != "pruned":
                pruned.append((training, course.step))
            self._courses[training] = course
        return pruned

    def _is_open(self, training: Training) -> bool:
        rivals = (self._courses.get(rival) for rival in (training, *self._races.rivals(training)))
        return any(course and course.state == "run" for course in rivals)


def refit_job(ledger: Ledger, choice: Choice) -> Job | None:
    """None if validation preferred the untrained model.

    It has nothing to validate on, so it stops at the share of its schedule at which the chosen
    model was best. With folds, that is the median among those that chose the commonest rate.
    """
    rate = statistics.mode(job.training.lr for job in choice.jobs)
    alike = [job for job in choice.jobs if job.training.lr == rate]
    if not (share := statistics.median_high(map(_best_share, alike))):
        return None
    like = alike[0]
    training = replace(like.training, part="all")
    job = make_job(ledger.study, training, like.data.whole, like.weights, like.decisions)
    if (steps := max(1, round(share * job.steps))) < job.steps:
        shorter = job.spec.optimisation.model_copy(update={"stop_after": steps})
        job = replace(job, spec=job.spec.model_copy(update={"optimisation": shorter}))
    return replace(job, ending=stored_ending(ledger.store, job))


def _best_share(job: Job) -> float:
    steps = job.record.history.best.epoch * job.spec.steps_per_epoch(len(job.tiles))
    return min(1, steps / job.steps)
