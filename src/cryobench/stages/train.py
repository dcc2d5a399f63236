"""Train: one model for each distinct training, its checkpoint chosen on validation."""

from collections.abc import Sequence

from cryobench.encoders.weights import fetch_weights, has_weights, weights_key
from cryobench.grid import Training, cells, trainings
from cryobench.jobs import Job
from cryobench.ledger import Ledger
from cryobench.progress import count, log, task
from cryobench.stages.guards import isolated, with_patches
from cryobench.study import Study


def train(
    study: Study, dataset: str | None = None, shard: str | None = None, keep_going: bool = False
) -> bool:
    """Whether every cell now has a model."""
    selected = cells(study, dataset, shard)
    ledger = Ledger(study)
    left = [t for t in trainings(study, selected) if not ledger.state(t).settled]
    ready = with_patches(ledger, (t.dataset for t in left), ["train", "val"], keep_going)
    left = [training for training in left if training.dataset in ready]
    usable = _with_weights(study, left, keep_going)

    # Fetching may have changed keys. Two trainings can also prove to be the same work.
    ledger = Ledger(study)
    states = [ledger.state(training) for training in left if training.encoder in usable]
    jobs = {s.job.key: s.job for s in reversed(states) if s.job and not s.settled}
    _run_jobs(study, list(reversed(jobs.values())), keep_going)

    ledger = Ledger(study)
    return all(ledger.result(cell).chosen for cell in selected)


def _with_weights(study: Study, left: Sequence[Training], keep_going: bool) -> set[str]:
    """Fetch what is lacking before any training, and return the encoders that can go on."""
    usable = set()
    for name in dict.fromkeys(training.encoder for training in left):
        encoder = study.encoders[name]
        if encoder.weights is None or has_weights(study.store, encoder):
            usable.add(name)
            continue
        with isolated(study.store, "weights", weights_key(encoder), name, keep_going):
            fetch_weights(study.store, encoder)
            usable.add(name)
    return usable


def _run_jobs(study: Study, jobs: Sequence[Job], keep_going: bool) -> None:
    if not jobs:
        log.info("train: nothing to train")
        return
    from cryobench.training.devices import choose_device
    from cryobench.training.fitting import train_job

    log.info("train: %s to run", count(len(jobs), "training"))
    with task("all trainings", sum(job.steps for job in jobs)) as advance:
        for number, job in enumerate(jobs, 1):
            label = f"[{number}/{len(jobs)}] {job.training}"
            with isolated(study.store, "train", job.key, label, keep_going):
                train_job(study.store, job, choose_device(study.settings.device), label)
            advance(job.steps)
