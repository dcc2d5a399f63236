"""Choose among trained models. Only validation has a say."""

from collections.abc import Sequence

from cryobench.experiment.jobs import Job
from cryobench.metrics.confusion import predicts_one_class


def choose(done: Sequence[Job]) -> Job:
    """The best on validation, and the first listed in a tie. A model that gives one class for
    everything is taken only if all of them do."""

    def merit(job: Job) -> tuple[bool, float]:
        best = job.record.history.best
        return not predicts_one_class(best.counts), best.miou

    return max(done, key=merit)
