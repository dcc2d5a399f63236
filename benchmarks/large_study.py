"""A finished study of the paper's size, in which every number is synthetic: no model is trained.

It has the shapes that real ones have: a built-in dataset, folds, a leak for the audit to find, a
failed shard, and rates that halving pruned.
"""

import json
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from cryobench import stages
from cryobench.core.hashing import content_key
from cryobench.datasets.patches import Patches, training_normalisation
from cryobench.evaluation.measuring import measure as measure_masks
from cryobench.evaluation.results import result_of
from cryobench.experiment.data import IngestedDataset
from cryobench.experiment.evaluations import (
    EvaluationRecord,
    MeasuresRecord,
    SceneCounts,
    write_predictions,
)
from cryobench.experiment.grid import cells, trainings
from cryobench.experiment.jobs import Job
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.selection import rungs
from cryobench.experiment.study import Study
from cryobench.inference.records import Profile
from cryobench.metrics.confusion import scores
from cryobench.models.encoders.catalogue import BUILT_IN
from cryobench.models.weights import StoredWeights, weights_key
from cryobench.storage.store import record_failure
from cryobench.training import records

CLASSES = {
    "debris": ["other", "debris"],
    "glid": ["background", "lake"],
    "lakes": ["land", "lake"],
    "sea_ice": ["water", "new", "young", "thin", "thick", "old"],
    "fronts": ["ocean", "glacier", "rock", "none"],
    "shelves": ["sea", "ice"],
}
FAILING = ("debris", "terramind")
PROTOCOLS = ["frozen", "few_shot", "finetune", "lr_search"]
MACHINE = records.Machine(device="synthetic", threads=0, versions={})


def write_scenes(folder: Path, name: str, scenes: dict[str, int], side: int) -> None:
    rng, classes = np.random.default_rng(int(content_key(name), 16)), len(CLASSES[name])
    for split, number in scenes.items():
        field = gaussian_filter(rng.normal(size=(number, side, side)), (0, side / 12, side / 12))
        masks = np.digitize(field, np.quantile(field, np.arange(1, classes) / classes)).astype("u1")
        images = (60 + 25 * (masks[..., None] + rng.random((*masks.shape, 3)))).astype("u1")
        if name == "shelves":
            # One scene is in every split.
            images[0], masks[0] = 60 + 25 * np.tri(side)[..., None], np.tri(side)
        for kind, values in (("images", images), ("masks", masks)):
            (folder / split / kind).mkdir(parents=True)
            for index, scene in enumerate(values):
                Image.fromarray(scene).save(folder / split / kind / f"{split}{index:04d}.png")


def write_study(folder: Path, scenes: dict[str, int], side: int) -> Study:
    datasets: dict[str, dict[str, object]] = {}
    for name, classes in CLASSES.items():
        write_scenes(folder / "data" / name, name, scenes, side)
        datasets[name] = {
            "images": f"data/{name}/{{split}}/images/*.png",
            "masks": f"data/{name}/{{split}}/masks/*.png",
            "bands": ["B4", "B3", "B2"],
            "classes": {label: value for value, label in enumerate(classes)},
            "tags": {"region": r"(\d)$"},
            "pixel_size": 100,
        }
    del datasets["glid"]
    datasets["lakes"]["split"] = {"folds": 3}
    # The paper's fifteen come first.
    encoders = list(BUILT_IN)[:15]
    grid = {"datasets": list(CLASSES), "encoders": encoders, "protocols": PROTOCOLS}
    settings = {"grid": grid | {"seeds": [0, 1, 2]}, "datasets": datasets}
    settings |= {"lr_search": {"halving": True}, "report": {"synthetic": True}}
    (folder / "params.yaml").write_text(json.dumps(settings))
    study = Study.from_file(folder / "params.yaml")
    stages.ingest(study)
    stages.patch(study)
    return study


def noise(*about: object) -> float:
    return np.random.default_rng(int(content_key(about), 16)).normal()


def accuracy(job: Job) -> float:
    t = job.training
    odds = 2 + 0.25 * noise(t.encoder) + 0.2 * noise(t.encoder, t.dataset) + 0.06 * noise(job.key)
    odds -= 0.1 * (np.log10(t.lr) + 3.5 - 0.5 * noise(t.encoder, "lr")) ** 2 + 0.4 * (
        t.fraction < 1
    )
    return 1 / (1 + np.exp(-odds))


def counts_at(labelled: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Confusion matrices in which each class is mistaken for the next."""
    hits, same = np.rint(labelled * right).astype(int), np.eye(labelled.shape[-1], dtype=int)
    return hits[..., None] * same + (labelled - hits)[..., None] * np.roll(same, 1, axis=1)


def write_trainings(study: Study) -> None:
    store = study.store
    for form in {weights_key(s.encoder): s.encoder for s in study.setups.values()}.values():
        if form.weights:
            file = f"weights/{weights_key(form)}/{content_key(form.title)}.safetensors"
            store.write_bytes(file, b"0")
            stored = StoredWeights(
                declared=form.weights,
                was_given=True,
                source=form.weights.file,
                source_sha256="0",
                file=file,
                size=1,
            )
            store.write(f"weights/{weights_key(form)}/weights.json", stored)
    ledger = Ledger(study)
    jobs = [job for t in trainings(study, cells(study)) if (job := ledger.job(t))]
    manifests = {job.data.version: job.data.manifest for job in jobs}
    normalisation = {key: training_normalisation(store, m) for key, m in manifests.items()}
    for job in jobs:
        training, labelled = job.training, np.full(job.spec.model.head.classes, 10_000)
        if (training.dataset, training.encoder) == FAILING:
            record_failure(store, "train", job.key, MemoryError("the GPU ran out of memory"))
            continue
        right = accuracy(job)
        by_epoch = {
            epoch: counts_at(labelled, np.array(right * (1 - 0.5 * 0.9**epoch))).tolist()
            for epoch in range(0, 81, 5)
        }
        if training.trained == "all":
            # The lowest rate loses every race.
            early = dict.fromkeys(rungs(job.steps), by_epoch[0 if training.lr < 1e-4 else 80])
            store.write(job.rungs_file, records.RungRecord(counts=early))
            if training.lr < 1e-4:
                continue
        history = records.History(
            seconds=3000 * np.exp(noise(training.encoder, "size")),
            losses=[1.01 - right * (1 - 0.93**epoch) for epoch in range(80)],
            validations=[
                records.Validation(epoch=epoch, miou=scores(counts).miou, counts=counts)
                for epoch, counts in by_epoch.items()
            ],
        )
        store.write_bytes(f"{job.folder}/model", b"0")
        size = float(np.exp(noise(job.training.encoder, "size")))
        record = records.TrainingRecord(
            precision="fp32",
            spec=job.spec,
            status="done",
            history=history,
            normalisation=normalisation[job.data.version],
            subset=None,
            parameters=int(1e8 * size),
            model_file=f"{job.folder}/model",
            model_size=1,
            machine=MACHINE,
        )
        store.write(f"{job.folder}/training.json", record)
        operations = int(1e6 * size * np.prod(job.spec.model.window))
        profile = Profile(multiply_adds=operations, seconds=size, peak_bytes=int(5e8 * size))
        store.write(job.profile_file(MACHINE.device), profile)


def write_masks(study: Study, data: IngestedDataset) -> tuple[str, SceneCounts, MeasuresRecord]:
    """One set for the whole dataset: aggregate opens it as often as it would open each one's."""
    patches, name = Patches(study.store, data.manifest, "test"), f"masks/{data.test_key}.zip"
    labels = ((tile, patches.read(tile).labels) for tile in patches.tiles)
    masks = ((tile, truth, np.roll(truth, 1, axis=1)) for tile, truth in labels)
    scenes = write_predictions(study.store, name, masks, len(data.manifest.classes))
    return name, scenes, measure_masks(study.store, data.dataset, data.manifest, name)


def write_evaluations(study: Study) -> None:
    ledger, rng = Ledger(study), np.random.default_rng(0)
    shared = {n: write_masks(study, data) for n in study.datasets if (data := ledger.data(n))}
    for result in {r.folder: r for r in (result_of(ledger, c) for c in cells(study))}.values():
        if result.chosen and result.data:
            masks_file, scenes, measures = shared[result.cell.dataset]
            spread = 1 / accuracy(result.chosen) - 1
            right = 1 / (1 + spread * rng.lognormal(size=(len(scenes), 1)))
            counts = counts_at(scenes.counts.sum(axis=2), right)
            record = EvaluationRecord(
                training=result.chosen.key,
                data_version=result.data.version,
                data_pin=None,
                scenes=SceneCounts(scenes.names, counts),
                masks_file=masks_file,
                machine=MACHINE,
            )
            study.store.write(f"{result.folder}/evaluation.json", record)
            study.store.write(result.measures_file, measures)


def write_finished(folder: Path, test_scenes: int, side: int) -> Study:
    study = write_study(folder, {"train": 20, "val": 5, "test": test_scenes}, side)
    write_trainings(study)
    write_evaluations(study)
    return study
