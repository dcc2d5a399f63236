"""Choose among trained models. Only validation has a say."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cryobench.core.hashing import content_key
from cryobench.experiment.jobs import Job
from cryobench.metrics.confusion import predicts_one_class, scores


@dataclass(frozen=True)
class Choice:
    """What validation picked for a cell: one job, or one for each fold. They are tested as one."""

    jobs: tuple[Job, ...]

    @property
    def val_counts(self) -> np.ndarray:
        return np.sum([job.record.history.best.counts for job in self.jobs], axis=0)

    @property
    def rate(self) -> float | None:
        """None if the folds chose different ones."""
        rates = {job.training.lr for job in self.jobs}
        return rates.pop() if len(rates) == 1 else None

    @property
    def epoch(self) -> int | None:
        """None if the folds chose different ones."""
        epochs = {job.record.history.best.epoch for job in self.jobs}
        return epochs.pop() if len(epochs) == 1 else None

    @property
    def evaluation_key(self) -> str:
        keys = [job.evaluation_key for job in self.jobs]
        return content_key(keys) if len(keys) > 1 else keys[0]

    @property
    def evaluation_folder(self) -> str:
        return f"evaluations/{self.evaluation_key}"

    def __str__(self) -> str:
        training = self.jobs[0].training
        if training.part is None:
            return str(training)
        return f"{replace(training, part=None, lr=self.rate or 0)}, {len(self.jobs)} folds"


def merit(val_counts: np.ndarray) -> tuple[bool, float]:
    """Higher is better. A model that gives one class for everything comes after all others."""
    return not predicts_one_class(val_counts), scores(val_counts).miou


def choose(done: Sequence[Job]) -> Choice:
    """The best on validation, and the first listed in a tie.

    Each fold chooses for itself, since another fold may validate on the scenes that it tests.
    """
    by_fold = defaultdict(list)
    for job in sorted(done, key=lambda job: job.training.part or 0):
        by_fold[job.training.part].append(job)
    return Choice(
        tuple(
            max(own, key=lambda job: merit(np.array(job.record.history.best.counts)))
            for own in by_fold.values()
        )
    )
