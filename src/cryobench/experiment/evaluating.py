"""Run a chosen model over the test split, and store each scene's counts and masks."""

from collections.abc import Iterator

import numpy as np
import torch

from cryobench.core.errors import WeightsError
from cryobench.core.hashing import content_key
from cryobench.core.progress import task
from cryobench.datasets.manifest import Tile
from cryobench.datasets.patches import Patches
from cryobench.experiment.evaluations import EvaluationRecord, write_predictions
from cryobench.experiment.jobs import Job
from cryobench.experiment.weights import provide_weights
from cryobench.inference.committee import together
from cryobench.inference.devices import Arithmetic, describe_machine, explaining_memory
from cryobench.inference.inputs import Inputs
from cryobench.inference.profile import profile_model
from cryobench.inference.streaming import blended_mask
from cryobench.inference.windows import Predictor
from cryobench.models.adapters import merge_adapters
from cryobench.models.encoders.weights import stored_weights
from cryobench.models.segmenter import Segmenter, build_model
from cryobench.storage import Store
from cryobench.storage.tensors import read_tensors


def trained_model(store: Store, job: Job) -> Segmenter:
    """The model that a job left, with any adapters merged into its encoder."""
    spec, first_weights = job.spec, None
    if job.weights and spec.model.borrows_encoder:
        provide_weights(store, job.encoder)
        if (stored := stored_weights(store, job.encoder)) and stored.file != job.weights.file:
            raise WeightsError(f"the weights of {job.encoder.title} have changed. Run again")
        first_weights = read_tensors(store, job.weights.file, keep_copy=True)
    model = build_model(job.encoder, spec.model, spec.optimisation.seed, first_weights)
    model.load_learned(read_tensors(store, job.record.model_file))
    merge_adapters(model.encoder)
    return model


def evaluate_model(store: Store, job: Job, device: torch.device) -> EvaluationRecord:
    arithmetic = Arithmetic(device, job.spec.optimisation.precision)
    with arithmetic.in_force(), explaining_memory(device, "Evaluate on another device"):
        return _evaluate(store, job, arithmetic)


def _evaluate(store: Store, job: Job, arithmetic: Arithmetic) -> EvaluationRecord:
    device = arithmetic.device
    spec, machine = job.spec, describe_machine(device)
    model, patches = trained_model(store, job).to(device), Patches(store, job.data.manifest, "test")
    inputs = Inputs(spec.model.encoder.channels, job.record.normalisation, spec.model.window)
    alone = Predictor(model, inputs, spec.optimisation.batch_size, arithmetic)
    predictor, overlap = together([alone], job.inference.flips), job.inference.overlap
    if store.size(profile := job.profile_names(machine.device)[0]) is None:
        store.write(profile, profile_model(model, job.encoder, spec.model, arithmetic))

    def predictions() -> Iterator[tuple[Tile, np.ndarray, np.ndarray]]:
        tiles = map(patches.read, patches.tiles)
        blended = ((pixels, blended_mask(predictor, pixels, overlap)) for pixels in tiles)
        masks = blended if overlap else predictor.masks(tiles)
        with task(f"evaluate {job.training}", len(patches.tiles)) as advance:
            for tile, (pixels, mask) in zip(patches.tiles, masks, strict=True):
                yield tile, pixels.labels, mask
                advance(1)

    # Named by the machine, so that rival writers never pair one's masks with the other's counts.
    masks_file = f"{job.evaluation_folder}/masks-{content_key(machine.model_dump())[:8]}.zip"
    record = EvaluationRecord(
        training=job.key,
        data_version=job.data.version,
        data_pin=job.data.pin,
        scenes=write_predictions(store, masks_file, predictions(), spec.model.head.classes),
        masks_file=masks_file,
        machine=machine,
    )
    store.write(f"{job.evaluation_folder}/evaluation.json", record)
    return record
