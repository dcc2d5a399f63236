"""Run one job: from the store's patches and weights to its model."""

import pkgutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from cryobench.config.schema import SpeedSettings
from cryobench.core.errors import DivergedError, SettingsError, StoreError
from cryobench.core.progress import log
from cryobench.core.text import count
from cryobench.datasets.patches import Patches, training_normalisation
from cryobench.experiment.jobs import Job, stored_record
from cryobench.experiment.weights import check_inheritance
from cryobench.inference.devices import (
    Arithmetic,
    describe_machine,
    explaining_memory,
    lack_of_compiler,
)
from cryobench.inference.features import FeatureCache, WindowFeatures, features_key
from cryobench.inference.windows import Inputs, Predictor, check_units
from cryobench.models.segmenter import Recall, Segmenter, build_model
from cryobench.storage import Store
from cryobench.storage.tensors import read_tensors, write_tensors
from cryobench.training.baselines import ForestLearner, PixelLearner, ThresholdLearner
from cryobench.training.checkpoint import Checkpoint
from cryobench.training.logistic import LogisticLearner
from cryobench.training.records import History, RungRecord, TrainingRecord, Validation
from cryobench.training.sampler import Batches
from cryobench.training.trainer import Learner, Trainer

LONGEST_WAIT_SECONDS = 1800
SECONDS_BETWEEN_TRIES = 30

_untrained: dict[tuple[str, torch.device], Validation] = {}


def train_job(
    store: Store,
    job: Job,
    device: torch.device,
    speed: SpeedSettings,
    label: str,
    watch: Callable[[History], None] = lambda _: None,
    sharers: Callable[[], int] = lambda: 1,
) -> None:
    """Train or resume, and store the best weights with the record. `label` names it in the log.

    At the job's `pause`, it stores its checkpoint and its score so far instead. `watch` is given
    the history as it grows. `sharers` gives how many trainings have had its device, on average.
    """
    checkpoint, reason = Checkpoint(store, job.folder, 60 * speed.checkpoint_minutes), ""
    with explaining_memory(device, _to_save_memory(job)):
        trainer = make_trainer(store, job, device, speed)
        try:
            with trainer.arithmetic.in_force():
                with _validating_once(store, job, trainer):
                    trainer.fit(checkpoint, label, job.pause, watch)
                if job.pause is not None and isinstance(trainer, Trainer) and not trainer.has_ended:
                    _keep_rung(store, job, trainer, job.pause, label)
                    return
        except DivergedError as error:
            reason = str(error)

    history = trainer.history
    record = TrainingRecord(
        spec=job.spec,
        status="diverged" if reason else "done",
        reason=reason,
        history=history,
        normalisation=trainer.predictor.inputs.normalisation,
        subset=[tile.name for tile in job.tiles] if job.training.fraction < 1 else None,
        parameters=trainer.model.parameter_count,
        machine=describe_machine(device),
        compiled=trainer.is_compiled,
        winograd=trainer.uses_winograd,
        precision=trainer.arithmetic.precision,
        cuts=trainer.cuts,
        curve=trainer.curve,
        sharers=sharers(),
    )
    # Waiting for the store is worth as long as the training would take again.
    deadline = time.monotonic() + min(history.seconds, LONGEST_WAIT_SECONDS)
    while True:
        try:
            _keep(store, job, record, trainer.best_weights)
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
        if history.validations and not job.data.whole.has_chosen_labels:
            outcome = f"val mIoU {history.best.miou:.1f}"
            outcome += f" after epoch {history.best.epoch}" * bool(history.losses)
        log.info("%s: %s (%.0f s on %s)", label, outcome, history.seconds, device.type)


@contextmanager
def _validating_once(store: Store, job: Job, trainer: Learner) -> Iterator[None]:
    """The rates of a search start as one model, which the first of them validates for all."""
    start = store.address(job.spec.changed(optimisation={"lr": 0}).key), trainer.arithmetic.device
    if isinstance(trainer, Trainer):
        trainer.untrained = _untrained.get(start)
    yield
    _untrained.update((start, own) for own in trainer.history.validations[:1] if not own.epoch)


def make_trainer(store: Store, job: Job, device: torch.device, speed: SpeedSettings) -> Learner:
    """By the fitter that the job's way of fitting declares."""
    return pkgutil.resolve_name(job.training.fitting.fitter)(store, job, device, speed)


def on_crops(store: Store, job: Job, device: torch.device, speed: SpeedSettings) -> Trainer:
    """The whole model runs in each step. A frozen encoder keeps its features for validation."""
    if speed.compile and (lack := lack_of_compiler(device.type)):
        raise SettingsError(lack)
    spec, features = job.spec, None
    predictor, batches, validation = _model_and_data(store, job, device)
    if spec.model.trained == "head" and speed.feature_cache_gb:
        batch_size, precision = spec.optimisation.batch_size, predictor.arithmetic.precision
        rounding = describe_machine(device).model_dump()
        rounding |= {"batch_size": batch_size, "precision": precision}
        tiles = spec.data.val, predictor.inputs.normalisation.model_dump()
        key = features_key(predictor.model.encoder, spec.model.as_mapped, tiles, rounding)
        features = FeatureCache(key, speed.feature_cache_gb * 1e9)
    return Trainer(predictor, spec, batches, validation, features, speed.compile, speed.winograd)


def on_features(store: Store, job: Job, device: torch.device, speed: SpeedSettings) -> Trainer:
    """Only the head runs in each step, on features that are computed once."""
    predictor, batches, validation = _model_and_data(store, job, device)
    predictor.model.recall = window_recall(predictor.model, job, device, speed)
    return Trainer(predictor, job.spec, batches, validation)


def _on_pixels(
    learner: type[PixelLearner], store: Store, job: Job, device: torch.device, speed: SpeedSettings
) -> Learner:
    predictor, batches, validation = _model_and_data(store, job, device)
    predictor.keep_features(job.spec.model, speed.feature_cache_gb)
    return learner(predictor, job.spec, batches.patches, job.tiles, validation)


forest, threshold = partial(_on_pixels, ForestLearner), partial(_on_pixels, ThresholdLearner)
logistic = partial(_on_pixels, LogisticLearner)


def window_recall(model: Segmenter, job: Job, device: torch.device, speed: SpeedSettings) -> Recall:
    """For a model that is still on the CPU. Neither seed, rate nor share of labels is in the key,
    unless the encoder's weights are random."""
    spec, cache, arithmetic = job.spec, None, Arithmetic(device, job.spec.optimisation.precision)
    if speed.feature_cache_gb:
        rounding = arithmetic.precision, describe_machine(device).model_dump()
        key = features_key(model.encoder, spec.model, "windows", spec.data.statistics, rounding)
        cache = FeatureCache(key, speed.feature_cache_gb * 1e9)
    return WindowFeatures(cache, arithmetic)


def _model_and_data(
    store: Store, job: Job, device: torch.device
) -> tuple[Predictor, Batches, Patches]:
    """The job's untrained model, its batches and its validation tiles."""
    spec, manifest = job.spec, job.data.manifest
    normalisation = training_normalisation(store, manifest)
    if job.encoder.statistics:
        check_units(spec.model.encoder.channels, normalisation, job.encoder.statistics.units)
    inputs = Inputs(spec.model.encoder.channels, normalisation, spec.model.window)
    if job.weights:
        check_inheritance(job.encoder, spec.model, job.weights)
    first_weights = read_tensors(store, job.weights.file, keep_copy=True) if job.weights else None
    model = build_model(job.encoder, spec.model, spec.optimisation.seed, first_weights)
    arithmetic = Arithmetic(device, spec.optimisation.precision)
    return (
        Predictor.of(model, spec, normalisation, arithmetic, is_training=True),
        Batches(Patches(store, manifest, "train"), job.tiles, inputs, spec),
        Patches(store, manifest, "val"),
    )


def _to_save_memory(job: Job) -> str:
    advice = f"Lower train.batch_size ({job.spec.optimisation.batch_size})"
    if not (job.encoder.fixed_size and job.encoder.input_size):
        advice += f" or train.crop ({max(job.spec.model.window)})"
    if job.spec.optimisation.precision != "bf16":
        advice += ", or set train.precision to bf16"
    return advice


def _keep_rung(store: Store, job: Job, trainer: Trainer, step: int, label: str) -> None:
    best = trainer.best_so_far() if trainer.history.steps == step else None
    store.write(
        job.rungs_file, RungRecord(counts={**job.rungs, step: best.counts if best else None})
    )
    if best:
        log.info("%s: val mIoU %.1f by step %d of %d", label, best.miou, step, job.steps)


def _keep(store: Store, job: Job, record: TrainingRecord, weights: dict[str, Tensor]) -> None:
    # On a GPU another process's model differs from ours, and may have been reported already.
    if stored_record(store, job):
        return
    if record.status == "done":
        record.model_file, record.model_size = write_tensors(store, job.folder, weights)
    store.write(job.record_file, record)
