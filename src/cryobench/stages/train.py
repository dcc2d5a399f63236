"""Train: one model for each distinct training, its checkpoint chosen on validation."""

from collections.abc import Iterator, Sequence

from cryobench.core.progress import count, log, task
from cryobench.experiment.grid import Training, cells, trainings
from cryobench.experiment.hardware import remember_hardware
from cryobench.experiment.jobs import Job, stored_ending
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.results import standing
from cryobench.experiment.study import Study
from cryobench.experiment.weights import provide_weights
from cryobench.integrations.tracking.mirror import Mirror
from cryobench.models.encoders.weights import has_weights, weights_key
from cryobench.stages.guards import isolated, with_patches


def train(
    study: Study, dataset: str | None = None, shard: str | None = None, keep_going: bool = False
) -> bool:
    """Run each training that the cells still need. Returns whether every cell has a model."""
    selected = cells(study, dataset, shard)
    for note in study.notes:
        log.warning("%s", note)
    ledger = Ledger(study)
    left = [t for t in trainings(study, selected) if not ledger.has_ended(t)]
    ready = with_patches(ledger, (t.dataset for t in left), ["train", "val"], keep_going)
    left = [training for training in left if training.dataset in ready]
    usable = _with_weights(study, left, keep_going)

    # Fetching may have changed keys. Two trainings can also prove to be the same work.
    ledger.refresh()
    jobs = {job.key: job for job in map(ledger.job, reversed(usable)) if job and not job.ending}
    with Mirror(study) as mirror:
        for job in _run_jobs(study, list(reversed(jobs.values())), keep_going):
            mirror.catch_up(cells(study, shard=f"{job.training.dataset}/{job.training.encoder}"))

    ledger.refresh()
    return all(standing(ledger, cell).chosen for cell in selected)


def _with_weights(study: Study, left: Sequence[Training], keep_going: bool) -> list[Training]:
    """Fetch what is lacking before any training, and return the trainings that can go on."""
    needs = {training: study.encoder_of(training.dataset, training.encoder) for training in left}
    pretrained = {weights_key(encoder): encoder for encoder in needs.values() if encoder.weights}
    for key, encoder in pretrained.items():
        with isolated(study.store, "weights", key, encoder.title, keep_going):
            provide_weights(study.store, encoder)
    ready = {key for key, encoder in pretrained.items() if has_weights(study.store, encoder)}
    return [
        t for t, encoder in needs.items() if not encoder.weights or weights_key(encoder) in ready
    ]


def _run_jobs(study: Study, jobs: Sequence[Job], keep_going: bool) -> Iterator[Job]:
    """Yields each job once it has run."""
    if not jobs:
        log.info("train: nothing to train")
        return
    from cryobench.experiment.fitting import train_job
    from cryobench.inference.devices import choose_device

    log.info("train: %s to run", count(len(jobs), "training"))
    with task("all trainings", sum(job.steps for job in jobs)) as advance:
        for number, job in enumerate(jobs, 1):
            label = f"[{number}/{len(jobs)}] {job.training}"
            with isolated(study.store, "train", job.key, label, keep_going):
                # A rival run may have finished it in the meantime.
                if not stored_ending(study.store, job):
                    device = choose_device(study.settings.device)
                    if job.decisions:
                        remember_hardware(study.settings, study.store, study.hardware)
                    train_job(study.store, job, device, study.settings.speed, label)
            advance(job.steps)
            yield job
