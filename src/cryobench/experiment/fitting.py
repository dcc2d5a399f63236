"""Run one job: from the store's patches and weights to its model."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from cryobench.config.schema import SpeedSettings
from cryobench.core.errors import DivergedError, SettingsError, StoreError
from cryobench.core.progress import count, log
from cryobench.datasets.patches import Patches, training_normalisation
from cryobench.experiment.jobs import Job, stored_ending
from cryobench.experiment.weights import check_inheritance
from cryobench.inference.devices import (
    Arithmetic,
    describe_machine,
    explaining_memory,
    lack_of_compiler,
)
from cryobench.inference.features import FeatureCache, Recall, features_key
from cryobench.inference.windows import Inputs, Predictor, check_units
from cryobench.models.segmenter import Segmenter, build_model
from cryobench.storage import Store
from cryobench.storage.tensors import read_tensors, write_tensors
from cryobench.training.checkpoint import Checkpoint
from cryobench.training.records import History, RungRecord, TrainingRecord
from cryobench.training.sampler import Batches
from cryobench.training.trainer import Trainer

LONGEST_WAIT_SECONDS = 1800
SECONDS_BETWEEN_TRIES = 30


def make_trainer(store: Store, job: Job, device: torch.device, speed: SpeedSettings) -> Trainer:
    """Put together the job's model, batches and validation tiles."""
    spec, manifest = job.spec, job.data.manifest
    if speed.compile and not spec.data.fixed_windows and (lack := lack_of_compiler(device.type)):
        raise SettingsError(lack)
    normalisation = training_normalisation(store, manifest)
    if job.encoder.statistics:
        check_units(spec.model.encoder.channels, normalisation, job.encoder.statistics.units)
    inputs = Inputs(spec.model.encoder.channels, normalisation, spec.model.window)
    if job.weights:
        check_inheritance(job.encoder, spec.model, job.weights)
    first_weights = read_tensors(store, job.weights.file, keep_copy=True) if job.weights else None
    model = build_model(job.encoder, spec.model, spec.optimisation.seed, first_weights)
    features = None
    if spec.data.fixed_windows:
        model.recall = window_recall(model, job, device, speed)
    elif spec.model.trained == "head" and speed.feature_cache_gb:
        rounding = spec.optimisation.model_dump(include={"batch_size", "precision"})
        rounding |= describe_machine(device).model_dump()
        tiles = spec.data.val, normalisation.model_dump()
        key = features_key(model.encoder, spec.model, tiles, rounding)
        features = FeatureCache(key, speed.feature_cache_gb * 1e9)
    return Trainer(
        Predictor(
            model,
            inputs,
            spec.optimisation.batch_size,
            Arithmetic(device, spec.optimisation.precision),
        ),
        spec,
        Batches(Patches(store, manifest, "train"), job.tiles, inputs, spec),
        Patches(store, manifest, "val"),
        features,
        speed.compile and not spec.data.fixed_windows,
        speed.winograd and not spec.data.fixed_windows,
    )


def train_job(
    store: Store,
    job: Job,
    device: torch.device,
    speed: SpeedSettings,
    label: str,
    pause: int | None = None,
    watch: Callable[[History], None] | None = None,
) -> None:
    """Train or resume, and store the best weights with the record. `label` names it in the log.

    With `pause`, it stops at that step and stores its checkpoint and its score so far. `watch` is
    given the history after each epoch.
    """
    spec, checkpoint, reason = (
        job.spec,
        Checkpoint(store, job.folder, 60 * speed.checkpoint_minutes),
        "",
    )
    crop = (
        ""
        if job.encoder.fixed_size and job.encoder.input_size
        else f" or train.crop ({max(spec.model.window)})"
    )
    half = "" if spec.optimisation.precision == "bf16" else ", or set train.precision to bf16"
    with explaining_memory(
        device, f"Lower train.batch_size ({spec.optimisation.batch_size}){crop}{half}"
    ):
        trainer = make_trainer(store, job, device, speed)
        trainer.watch = watch
        try:
            with trainer.arithmetic.in_force():
                trainer.fit(checkpoint, label, pause)
                if pause is not None and not trainer.has_ended:
                    _keep_rung(store, job, trainer, pause, label)
                    return
        except DivergedError as error:
            reason = str(error)

    history = trainer.state.history
    record = TrainingRecord(
        spec=spec,
        status="diverged" if reason else "done",
        reason=reason,
        history=history,
        normalisation=trainer.predictor.inputs.normalisation,
        subset=[tile.name for tile in job.tiles] if job.training.fraction < 1 else None,
        parameters=trainer.state.model.parameter_count,
        machine=describe_machine(device),
        compiled=trainer.is_compiled,
        winograd=trainer.uses_winograd,
    )
    # Waiting for the store is worth as long as the training would take again.
    deadline = time.monotonic() + min(history.seconds, LONGEST_WAIT_SECONDS)
    while True:
        try:
            _keep(store, job, record, trainer.state.best_weights)
            break
        except StoreError as error:
            if time.monotonic() > deadline:
                raise
            log.warning("%s is trained, and waits to be stored: %s", label, error)
            time.sleep(min(SECONDS_BETWEEN_TRIES, history.seconds))
    checkpoint.discard()
    if reason:
        log.warning("%s: diverged: %s", label, reason)
    else:
        outcome = count(history.steps, "step")
        if history.validations:
            outcome = f"val mIoU {history.best.miou:.1f} after epoch {history.best.epoch}"
        log.info("%s: %s (%.0f s on %s)", label, outcome, history.seconds, device.type)


def _keep_rung(store: Store, job: Job, trainer: Trainer, step: int, label: str) -> None:
    best = trainer.best_so_far() if trainer.state.history.steps == step else None
    store.write(
        job.rungs_file, RungRecord(counts={**job.rungs, step: best.counts if best else None})
    )
    if best:
        log.info("%s: val mIoU %.1f by step %d of %d", label, best.miou, step, job.steps)


def _keep(store: Store, job: Job, record: TrainingRecord, weights: dict[str, Tensor]) -> None:
    # On a GPU a rival's model differs from ours, and may have been reported already.
    if stored_ending(store, job):
        return
    if record.status == "done":
        record.model_file, record.model_size = write_tensors(store, job.folder, weights)
    store.write(job.record_file, record)


def window_recall(model: Segmenter, job: Job, device: torch.device, speed: SpeedSettings) -> Recall:
    """For a model that is still on the CPU. Neither seed, rate nor share of labels is in the key,
    unless the encoder's weights are random."""
    spec, cache = job.spec, None
    if speed.feature_cache_gb:
        rounding = spec.optimisation.precision, describe_machine(device).model_dump()
        key = features_key(model.encoder, spec.model, "windows", spec.data.statistics, rounding)
        cache = FeatureCache(key, speed.feature_cache_gb * 1e9)
    return Recall(cache)
