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
from cryobench.experiment.ledger import Chosen
from cryobench.inference.devices import Arithmetic, describe_machine, explaining_memory
from cryobench.inference.inputs import Inputs
from cryobench.inference.profile import profile_model
from cryobench.inference.windows import Predictor
from cryobench.models.encoders.weights import fetch_weights, has_weights
from cryobench.models.segmenter import Segmenter, build_model
from cryobench.storage import Store
from cryobench.storage.tensors import read_tensors


def load_model(store: Store, chosen: Chosen) -> Segmenter:
    job = chosen.job
    if job.spec.borrows_encoder and not has_weights(store, job.encoder):
        fetched = fetch_weights(store, [job.encoder])[job.encoder.title]
        if job.weights and fetched.file != job.weights.file:
            raise WeightsError(
                f"the published weights of {job.encoder.title} have changed. Run again"
            )
    pretrained = (
        read_tensors(store, job.weights.file, keep_copy=True)
        if job.weights and job.spec.borrows_encoder
        else None
    )
    model = build_model(job.encoder, job.spec, pretrained)
    model.learned.load_state_dict(read_tensors(store, chosen.record.model_file))
    return model


def evaluate_model(store: Store, chosen: Chosen, device: torch.device) -> EvaluationRecord:
    arithmetic = Arithmetic(device, chosen.job.spec.precision)
    with arithmetic.in_force(), explaining_memory(device, "Evaluate on another device"):
        return _evaluate(store, chosen, arithmetic)


def _evaluate(store: Store, chosen: Chosen, arithmetic: Arithmetic) -> EvaluationRecord:
    device = arithmetic.device
    job, spec, machine = chosen.job, chosen.job.spec, describe_machine(device)
    model, patches = load_model(store, chosen).to(device), Patches(store, job.data.manifest, "test")
    inputs = Inputs(spec.channels, chosen.record.normalisation, spec.window)
    predictor = Predictor(model, inputs, spec.batch_size, arithmetic)
    if store.size(profile := job.profile_name(machine.device)) is None:
        store.write(profile, profile_model(model, job.encoder, spec, arithmetic))

    def predictions() -> Iterator[tuple[Tile, np.ndarray, np.ndarray]]:
        masks = predictor.masks(map(patches.read, patches.tiles))
        with task(f"evaluate {job.training}", len(patches.tiles)) as advance:
            for tile, (pixels, mask) in zip(patches.tiles, masks, strict=True):
                yield tile, pixels.labels, mask
                advance(1)

    # Named by the machine, so that rival writers never pair one's masks with the other's counts.
    masks_file = f"{chosen.evaluation_folder}/masks-{content_key(machine.model_dump())[:8]}.zip"
    record = EvaluationRecord(
        training=job.key,
        data_version=job.data.version,
        data_pin=job.data.pin,
        scenes=write_predictions(store, masks_file, predictions(), spec.classes),
        masks_file=masks_file,
        machine=machine,
    )
    store.write(f"{chosen.evaluation_folder}/evaluation.json", record)
    return record
