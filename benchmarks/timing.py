"""Synthetic studies with random weights, and the clock by which run.py compares two ways."""

import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from baseline import Baseline, Files
from rasterio.transform import from_origin
from safetensors.torch import save_file
from scipy.ndimage import gaussian_filter

from cryobench import stages
from cryobench.config import Settings
from cryobench.datasets.patches import training_normalisation
from cryobench.datasets.synthetic import write_raster
from cryobench.evaluation.results import result_of
from cryobench.experiment.fitting import on_crops
from cryobench.experiment.grid import cells, trainings
from cryobench.experiment.jobs import Job
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.study import Study
from cryobench.inference.devices import Arithmetic, choose_device
from cryobench.models.weights import fetch_weights
from cryobench.storage.tensors import read_tensors
from cryobench.training.trainer import Trainer

SIDE, WARM_UP = 512, 2
RGB = ["B4", "B3", "B2"]

Times = dict[str, float]


class Bench:
    """One encoder on synthetic tiles, ingested and with its weights stored, to be run both ways."""

    def __init__(
        self,
        folder: Path,
        encoder: str,
        protocol: str,
        tiles: Mapping[str, int],
        settings: dict[str, Any],
        bands: list[str] = RGB,
    ) -> None:
        self.folder = folder
        _write_tiles(folder, len(bands), tiles)
        files = {"images": "{split}/images/*.tif", "masks": "{split}/masks/*.tif", "bands": bands}
        settings = settings | {
            "datasets": {"synthetic": files | {"classes": {"land": 0, "ice": 1}}},
            "grid": {"datasets": ["synthetic"], "encoders": [encoder], "protocols": [protocol]},
        }
        self.study = Study.from_settings(Settings.model_validate(settings), folder)
        self.device = choose_device(self.study.settings.device)
        stages.ingest(self.study)
        self._weights = self._random_weights(encoder) if encoder.startswith("timm:") else None

    def _random_weights(self, name: str) -> Path:
        import timm

        published, plain = self.folder / "weights.safetensors", self.folder / "weights.pt"
        torch.manual_seed(0)
        save_file(timm.create_model(name.removeprefix("timm:")).state_dict(), published)
        encoder, store = self.study.encoder_of("synthetic", name), self.study.store
        [stored] = fetch_weights(store, [encoder], published).values()
        torch.save(read_tensors(store, stored.file), plain)
        return plain

    @property
    def jobs(self) -> list[Job]:
        ledger = Ledger(self.study)
        return list(filter(None, map(ledger.job, trainings(self.study, cells(self.study)))))

    def our_cell(self) -> float:
        """Seconds from nothing kept: it includes our patch stage."""
        work = (stages.patch, stages.train, stages.evaluate)
        taken = seconds(lambda: [stage(self.study) for stage in work])
        if (result := result_of(Ledger(self.study), cells(self.study)[0])).status != "done":
            raise RuntimeError(result.reason)
        return taken

    def trainer(self) -> Trainer:
        stages.patch(self.study)
        return on_crops(self.study.store, self.jobs[0], self.device, self.study.settings.speed)

    def baseline(self, job: Job | None = None) -> Baseline:
        job = job or self.jobs[0]
        return Baseline(job.encoder, job.spec, self._weights, self.device)

    def files(self, split: str) -> Files:
        moments = training_normalisation(self.study.store, self.jobs[0].data.manifest)
        return Files(self.folder / split, moments.mean, moments.std)


def _write_tiles(folder: Path, bands: int, tiles: Mapping[str, int]) -> None:
    rng = np.random.default_rng(0)
    for number, split in enumerate(s for s, n in tiles.items() for _ in range(n)):
        labels = (gaussian_filter(rng.normal(size=(1, SIDE, SIDE)), 16) > 0).astype(np.uint8)
        image = labels + rng.standard_normal((bands, SIDE, SIDE), np.float32)
        place = {"crs": "EPSG:3031", "transform": from_origin(1e4 * number, 1e6, 10, 10)}
        write_raster(folder / split / "images" / f"{number}.tif", image, **place)
        write_raster(folder / split / "masks" / f"{number}.tif", labels, **place)


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - started


def both_ways(
    baseline: Callable[[], object], ours: Callable[[], object], arithmetic: Arithmetic, rounds: int
) -> Times:
    """Medians, after rounds that are not timed. The baseline has torch's own defaults."""

    def median(work: Callable[[], object]) -> float:
        return statistics.median([seconds(work) for _ in range(WARM_UP + rounds)][WARM_UP:])

    theirs = median(baseline)
    with arithmetic.in_force():
        return {"baseline": theirs, "ours": median(ours)}
