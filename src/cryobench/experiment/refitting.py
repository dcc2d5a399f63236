"""Refits: the settings that validation chose for a cell, trained again on every label."""

import statistics
from dataclasses import replace

from cryobench.experiment.jobs import Job, make_job, stored_ending
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.selection import Choice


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
