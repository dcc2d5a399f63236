"""Train: one model for each distinct training, its checkpoint chosen on validation."""

import os
from collections.abc import Generator, Sequence
from contextlib import closing
from functools import partial

from cryobench.config import Settings
from cryobench.config.cluster import NEEDS_GPU
from cryobench.core.errors import SettingsError
from cryobench.core.parallel import cores
from cryobench.core.progress import log, progress_bar
from cryobench.core.text import count
from cryobench.evaluation.results import standing
from cryobench.experiment.decisions import remember_hardware
from cryobench.experiment.grid import Training, cells, trainings
from cryobench.experiment.jobs import Job
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.scheduler import Scheduler
from cryobench.experiment.study import Study
from cryobench.experiment.weights import provide_weights
from cryobench.integrations.tracking.mirror import Mirror
from cryobench.models.weights import has_weights, weights_key
from cryobench.runtime.admission import Layout, lay_out
from cryobench.runtime.cleaning import claim, work_used
from cryobench.runtime.failures import isolated
from cryobench.runtime.heartbeat import Heartbeat, Watchers
from cryobench.runtime.pool import Pool
from cryobench.runtime.worker import run_task
from cryobench.stages.patch import with_patches
from cryobench.training.sending import outlasting_trainings


def train(
    study: Study, dataset: str | None = None, shard: str | None = None, keep_going: bool = False
) -> bool:
    """Run each training that the cells still need. Returns whether every cell has a model."""
    ledger = Ledger(study)
    selected = cells(study := ledger.study, dataset, shard)
    for found in study.diagnostics:
        log.warning("%s", found)
    with Heartbeat(study, "train", selected) as heartbeat:
        left = [t for t in trainings(study, selected) if ledger.is_unfinished(t)]
        ready = with_patches(ledger, (t.dataset for t in left), ["train", "val"], keep_going)
        left = [training for training in left if training.dataset in ready]
        usable = _with_weights(study, left, keep_going)

        # Fetching may have changed keys.
        ledger.refresh()
        claim(study, work_used(ledger, selected))
        with Mirror(study) as mirror:
            watchers = Watchers(ledger, selected, heartbeat, mirror)
            _run_all(study, Scheduler(ledger, usable), watchers, keep_going)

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


def _run_all(study: Study, scheduler: Scheduler, watchers: Watchers, keep_going: bool) -> None:
    if not len(scheduler):
        log.info("train: nothing to train")
        return
    log.info("train: %s to run", count(len(scheduler), "training"))
    watchers.drop_fatal_jobs(scheduler)
    # A pod that only fits on pixels has no GPU, and must not size the networks of the others.
    has_networks = any(not job.training.fitting.on_pixels for job in scheduler.ready())
    layout = _layout(study.settings, keep_going) if len(scheduler) > 1 and has_networks else None
    if layout:
        where = f"{', '.join(layout.devices)}, with {count(layout.threads, 'thread')} each"
        log.info("train: up to %d at once on %s", layout.workers, where)
        _remember_hardware(study)
        finished = Pool(study, scheduler, layout, watchers, keep_going).run()
    else:
        finished = _one_by_one(study, scheduler, watchers, keep_going)
    left = scheduler.steps_left
    with outlasting_trainings(), closing(finished), progress_bar("all trainings", left) as advance:
        for job in finished:
            for pruned in scheduler.settle(job):
                log.info("%s: pruned at step %d", pruned.training, pruned.pause)
            before, left = left, scheduler.steps_left
            advance(before - left)
            watchers.ended(job)


def _layout(settings: Settings, keep_going: bool) -> Layout | None:
    """None for one training at a time, in this process."""
    from cryobench.inference.devices import all_devices

    try:
        devices = all_devices(settings.device)
    except SettingsError:
        if keep_going:
            # Each training then records it.
            return None
        raise
    # A pod's GPUs are all its own. Those of another machine may be someone else's.
    if not (settings.workers or os.environ.get(NEEDS_GPU)):
        devices = devices[:1]
    usual = "auto" if devices[0].startswith("cuda") else 1
    layout = lay_out(settings.workers or usual, devices, cores())
    return layout if layout.workers > 1 else None


def _one_by_one(
    study: Study, scheduler: Scheduler, watchers: Watchers, keep_going: bool
) -> Generator[Job, None, None]:
    from cryobench.inference.devices import choose_device

    while ready := scheduler.ready():
        job, label = ready[0], scheduler.label(ready[0])
        watchers.began(job)
        with isolated(study.store, "train", job.key, label, keep_going):
            if not job.training.fitting.on_pixels:
                choose_device(study.settings.device)
                _remember_hardware(study)
            run_task(study, job, label, study.settings.device, partial(watchers.learned, job))
        yield job


def _remember_hardware(study: Study) -> None:
    if study.settings.recipe_in_force.adapts:
        remember_hardware(study.settings, study.store, study.hardware)
