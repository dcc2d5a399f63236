"""Run a chosen model over the test split, and store each scene's counts and masks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain

import numpy as np
import torch

from cryobench.config.schema import SpeedSettings
from cryobench.core.errors import DataError, WeightsError
from cryobench.core.hashing import content_key
from cryobench.core.progress import progress_bar
from cryobench.datasets.declaration import Split
from cryobench.datasets.manifest import Tile
from cryobench.datasets.patches import Patches, training_normalisation
from cryobench.evaluation.results import Result
from cryobench.experiment.evaluations import EvaluationRecord, SceneCounts, write_predictions
from cryobench.experiment.fitting import window_recall
from cryobench.experiment.jobs import Job
from cryobench.experiment.study import Study
from cryobench.experiment.weights import provide_weights
from cryobench.inference.devices import (
    Arithmetic,
    choose_device,
    describe_machine,
    explaining_memory,
)
from cryobench.inference.profile import profile_model
from cryobench.inference.windows import Predictor, ensemble_of
from cryobench.models.adapters import merge_adapters
from cryobench.models.segmenter import Segmenter, build_model
from cryobench.models.weights import stored_weights
from cryobench.storage import Store
from cryobench.storage.tensors import read_tensors
from cryobench.training.records import TrainingRecord

MOST_PIXELS_RUN, MOST_PIXELS_KEPT, FEWEST_TILES_RUN = 2**22, 2**18, 16


def trained_model(store: Store, job: Job) -> Segmenter:
    """The model that a job left, with any adapters merged into its encoder."""
    spec, first_weights = job.spec, None
    store.read(job.record_file, TrainingRecord, partial(_other_statistics, store, job))
    if job.weights and spec.model.borrows_encoder:
        provide_weights(store, job.encoder)
        if (stored := stored_weights(store, job.encoder)) and stored.file != job.weights.file:
            raise WeightsError(f"the weights of {job.encoder.title} have changed. Run again")
        first_weights = read_tensors(store, job.weights.file, keep_copy=True)
    model = build_model(job.encoder, spec.model, spec.optimisation.seed, first_weights)
    model.load_learned(read_tensors(store, job.record.model_file))
    merge_adapters(model.encoder)
    return model


def _other_statistics(store: Store, job: Job, record: TrainingRecord) -> str:
    """Empty unless the training patches are here, and have other statistics than the record."""
    try:
        ours = training_normalisation(store, job.data.manifest)
    except DataError:
        return ""
    theirs = record.normalisation
    are_same = np.allclose([ours.mean, ours.std], [theirs.mean, theirs.std], rtol=1e-7, atol=1e-12)
    return "" if are_same else "its band statistics are not those of the training patches"


def device_for(study: Study, job: Job) -> torch.device:
    return choose_device(job.training.device(study.settings.device))


def evaluate_chosen(study: Study, result: Result) -> EvaluationRecord:
    """Each job predicts the tiles that it was kept from, and their counts are stored as one."""
    store, speed, first = study.store, study.settings.speed, result.jobs[0]
    device, data = device_for(study, first), first.data.whole
    machine = describe_machine(device)
    # Named by the machine, so that rival writers never pair one's masks with the other's counts.
    masks_file = f"{result.folder}/masks-{content_key(machine.model_dump())[:8]}.zip"
    with _running(first, device) as arithmetic:
        predictions = chain.from_iterable(
            _tested(store, [job], arithmetic, speed=speed) for job in result.jobs
        )
        scenes = write_predictions(store, masks_file, predictions, len(data.manifest.classes))
    record = EvaluationRecord(
        training=" ".join(job.key for job in result.jobs),
        data_version=data.version,
        data_pin=data.pin,
        scenes=scenes,
        masks_file=masks_file,
        machine=machine,
    )
    store.write(f"{result.folder}/evaluation.json", record)
    return record


def write_masks(study: Study, job: Job, split: Split, target: Store, name: str) -> SceneCounts:
    with _running(job, device_for(study, job)) as arithmetic:
        predictions = _tested(study.store, [job], arithmetic, split)
        return write_predictions(target, name, predictions, job.spec.model.head.classes)


def ensemble_scenes(
    store: Store, jobs: Sequence[Job], device: torch.device, split: Split = "test"
) -> SceneCounts:
    """Each scene's confusion matrix, for the average of models that share a split."""
    with _running(jobs[0], device) as arithmetic:
        tested = _tested(store, jobs, arithmetic, split)
        return SceneCounts.of(tested, jobs[0].spec.model.head.classes)


def sampled_logits(
    study: Study, jobs: Sequence[Job], split: Split, share: float
) -> tuple[np.ndarray, np.ndarray]:
    """The logits of some labelled pixels as a map would have them, and their labels. Of a large
    split, only some tiles are run. `share` is how much of a whole sample this is."""
    store, first, rng = study.store, jobs[0], np.random.default_rng(0)
    patches, classes = Patches(store, first.data.manifest, split), first.spec.model.head.classes
    tiles = [patches.tiles[index] for index in rng.permutation(len(patches.tiles))]
    run = np.cumsum([tile.box.height * tile.box.width for tile in tiles])
    tiles = tiles[: max(int(np.searchsorted(run, share * MOST_PIXELS_RUN)), FEWEST_TILES_RUN)]
    chance = share * MOST_PIXELS_KEPT / max(sum(sum(tile.class_pixels) for tile in tiles), 1)
    logits, labels = [], []
    with (
        _running(first, device_for(study, first)) as arithmetic,
        progress_bar(f"calibrate on {split}", len(tiles)) as advance,
    ):
        predictor = _ensemble(store, jobs, arithmetic)
        for (_, truth), own in predictor.mean_logits(
            map(patches.read, tiles), first.inference.overlap
        ):
            kept = (truth < classes) & (rng.random(truth.shape) < chance)
            logits.append(own.cpu().numpy()[:, kept].T)
            labels.append(truth[kept])
            advance(1)
    return np.concatenate(logits, dtype=np.float64), np.concatenate(labels)


@contextmanager
def _running(job: Job, device: torch.device) -> Iterator[Arithmetic]:
    arithmetic = Arithmetic(device, job.spec.optimisation.precision)
    with arithmetic.in_force(), explaining_memory(device, "Evaluate on another device"):
        yield arithmetic


def _tested(
    store: Store,
    jobs: Sequence[Job],
    arithmetic: Arithmetic,
    split: Split = "test",
    speed: SpeedSettings | None = None,
) -> Iterator[tuple[Tile, np.ndarray, np.ndarray]]:
    """Each tile with its labels, and the mask that the jobs' models give together."""
    first, patches = jobs[0], Patches(store, jobs[0].data.manifest, split)
    predictor = _ensemble(store, jobs, arithmetic, speed)
    masks = predictor.masks(map(patches.read, patches.tiles), first.inference.overlap)
    with progress_bar(f"evaluate {first.training}", len(patches.tiles)) as advance:
        for tile, (pixels, mask) in zip(patches.tiles, masks, strict=True):
            yield tile, pixels.labels, mask
            advance(1)


def _ensemble(
    store: Store, jobs: Sequence[Job], arithmetic: Arithmetic, speed: SpeedSettings | None = None
) -> Predictor:
    predictors = [_predictor(store, job, arithmetic, speed) for job in jobs]
    return ensemble_of(predictors, jobs[0].inference.flips)


def _predictor(
    store: Store, job: Job, arithmetic: Arithmetic, speed: SpeedSettings | None
) -> Predictor:
    """The model is profiled here too, once for each kind of device, while it is at hand. With
    `speed`, a probe keeps its features."""
    spec, model = job.spec, trained_model(store, job)
    recall = None
    if speed and spec.data.fixed_windows:
        recall = window_recall(model, job, arithmetic.device, speed)
    model.to(arithmetic.device)
    profile = job.profile_file(describe_machine(arithmetic.device).device)
    if store.size(profile) is None:
        store.write(profile, profile_model(model, job.encoder, spec.model.as_mapped, arithmetic))
    # Only now, or the profile would time the reading of kept features.
    model.recall = recall
    predictor = Predictor.of(model, spec, job.record.normalisation, arithmetic)
    predictor.keep_features(spec.model, speed.feature_cache_gb if speed else 0)
    return predictor
