"""Run a chosen model over the test split, and store each scene's counts and masks."""

from collections import defaultdict

import numpy as np
import torch

from cryobench.datasets.patches import Patches
from cryobench.hashing import content_key
from cryobench.ledger import Chosen
from cryobench.metrics.confusion import confusion
from cryobench.progress import task
from cryobench.store import Store
from cryobench.store.masks import writing_masks
from cryobench.store.tensors import read_tensors
from cryobench.training.devices import describe_machine
from cryobench.training.inference import predict_tiles
from cryobench.training.inputs import Inputs
from cryobench.training.model import Segmenter, build_model
from cryobench.training.records import EvaluationRecord, SceneCounts


def load_model(store: Store, chosen: Chosen) -> Segmenter:
    job = chosen.job
    pretrained = (
        read_tensors(store, job.weights.file, keep_copy=True)
        if job.weights and job.spec.borrows_encoder
        else None
    )
    model = build_model(job.encoder, job.spec, pretrained)
    model.learned.load_state_dict(read_tensors(store, chosen.record.model_file))
    return model


def evaluate_model(store: Store, chosen: Chosen, device: torch.device) -> EvaluationRecord:
    spec = chosen.job.spec
    patches = Patches(store, chosen.job.data.manifest, "test")
    predictions = predict_tiles(
        load_model(store, chosen).to(device),
        map(patches.read, patches.tiles),
        Inputs(spec.channels, chosen.record.normalisation, spec.window),
        spec.batch_size,
        device,
    )
    counts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((spec.classes,) * 2, np.int64))
    machine = describe_machine(device)
    # Named by the machine, so that rival writers never pair one's masks with the other's counts.
    masks_file = f"{chosen.evaluation_folder}/masks-{content_key(machine.model_dump())[:8]}.zip"
    with (
        writing_masks(store, masks_file) as add_mask,
        task(f"evaluate {chosen.job.training}", len(patches.tiles)) as advance,
    ):
        for tile, (pixels, mask) in zip(patches.tiles, predictions, strict=True):
            counts[tile.scene] += confusion(pixels.labels, mask, spec.classes)
            add_mask(tile.name, mask, pixels.labels)
            advance(1)
    record = EvaluationRecord(
        training=chosen.job.key,
        data_version=chosen.job.data.version,
        data_pin=chosen.job.data.pin,
        scenes=[SceneCounts(scene=scene, counts=c.tolist()) for scene, c in counts.items()],
        masks_file=masks_file,
        machine=machine,
    )
    store.write(f"{chosen.evaluation_folder}/evaluation.json", record)
    return record
