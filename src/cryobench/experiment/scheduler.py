"""What the train stage has left to run, in the order in which to start it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from cryobench.experiment.grid import Training
from cryobench.experiment.jobs import Job, as_stored
from cryobench.experiment.ledger import Ledger


class Scheduler:
    """Hands out jobs, each to be run to its end or to its pause. That run is a task. In a race, the
    outcome of one task decides which come next."""

    def __init__(self, ledger: Ledger, among: Sequence[Training]) -> None:
        self._store, self._races = ledger.study.store, ledger.races
        rivals = (rival for training in among for rival in self._races.rivals(training))
        self._jobs = {t: job for t in (*among, *rivals) if (job := ledger.job(t))}
        # Two trainings can prove to be the same work.
        self._sharing: dict[str, list[Training]] = defaultdict(list)
        for training, job in self._jobs.items():
            self._sharing[job.key].append(training)
        keys = dict.fromkeys(job.key for job in self._jobs.values() if self._is_open(job))
        self._numbers = {key: number for number, key in enumerate(keys, 1)}
        self._failed: set[str] = set()

    def __len__(self) -> int:
        return len(self._numbers)

    @property
    def steps_left(self) -> int:
        """At most: pruning makes it less."""
        jobs = (j for j in self._jobs.values() if not (j.is_pruned or j.key in self._failed))
        return sum({job.key: job.steps_left for job in jobs}.values())

    def ready(self) -> list[Job]:
        """Those that could start now."""
        found: dict[str, Job] = {}
        for job in self._jobs.values():
            if job.status == "pending" and job.key not in self._failed:
                found.setdefault(job.key, job)
        return list(found.values())

    def label(self, job: Job) -> str:
        """What the log calls it."""
        number = self._numbers.setdefault(job.key, len(self) + 1)
        return f"[{number}/{len(self)}] {job.training}"

    def give_up(self, job: Job) -> None:
        self._failed.add(job.key)

    def settle(self, job: Job) -> list[Job]:
        """Read what a task left in the store. Returns those that it has led to be pruned."""
        after = as_stored(self._store, job, with_rungs=bool(self._races))
        if after.status == "pending":
            self.give_up(job)
        jobs, twins, pruned = self._jobs, self._sharing[job.key], []
        for training in twins:
            jobs[training] = replace(
                jobs[training], stored_record=after.stored_record, rungs=after.rungs
            )
        for rival in dict.fromkeys(r for training in twins for r in self._races.rivals(training)):
            was_pruned, jobs[rival] = (
                jobs[rival].is_pruned,
                self._races.placed(jobs[rival], jobs.get),
            )
            if jobs[rival].is_pruned and not was_pruned:
                pruned.append(jobs[rival])
        return pruned

    def _is_open(self, job: Job) -> bool:
        """A pruned one is open too, as long as the leader may yet diverge."""
        rivals = filter(None, map(self._jobs.get, self._races.rivals(job.training)))
        return not job.stored_record and any(one.status == "pending" for one in (job, *rivals))
