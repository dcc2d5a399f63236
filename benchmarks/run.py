"""cryobench against the baseline in baseline.py, at the real sizes: a frozen ViT-B at 224 px, a
512-channel UPerNet, and batches of 8. The data is synthetic and the weights are random.

python benchmarks/run.py [--json] [--device cuda] [--precision bf16] [--compile]

Each figure is the baseline's time over ours.
"""

import argparse
import json
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from baseline import Baseline, Files
from rasterio.transform import from_origin
from safetensors.torch import save_file
from scipy.ndimage import gaussian_filter
from torch.utils.flop_counter import FlopCounterMode

from cryobench import stages
from cryobench.config import Settings
from cryobench.core.errors import SettingsError
from cryobench.datasets.patches import Patches, training_normalisation
from cryobench.datasets.synthetic.drawing import write_raster
from cryobench.experiment.fitting import make_trainer
from cryobench.experiment.grid import cells, trainings
from cryobench.experiment.jobs import Job
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.results import result_of
from cryobench.experiment.study import Study
from cryobench.inference.devices import Arithmetic, choose_device, describe_machine
from cryobench.inference.inputs import Inputs
from cryobench.models.encoders.weights import fetch_weights
from cryobench.storage.tensors import read_tensors
from cryobench.training.batches import Batches

ENCODER = "timm:vit_base_patch16_224.augreg_in21k"
SIDE, WINDOW, BATCH = 512, 224, 8
RGB = ["B4", "B3", "B2"]
TEN_BANDS = ["B2", "B3", "B4", "B5", "B6", "B7", "B8", "B8A", "B11", "B12"]

# What torch's counter does not know: a product in Winograd's gradient, and attention on a CPU.
FORMULAS = {
    torch.ops.aten.baddbmm_: lambda _, a, b, **__: 2 * math.prod(a) * b[-1],
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: (
        lambda query, key, *_, **__: 4 * math.prod(query) * key[-2]
    ),
}

Times = dict[str, float]


def make_study(folder: Path, bands: list[str], tiles: Mapping[str, int], **settings: Any) -> Study:
    rng = np.random.default_rng(0)
    for number, split in enumerate(s for s, n in tiles.items() for _ in range(n)):
        labels = (gaussian_filter(rng.normal(size=(1, SIDE, SIDE)), 16) > 0).astype(np.uint8)
        image = labels + rng.standard_normal((len(bands), SIDE, SIDE), np.float32)
        place = {"crs": "EPSG:3031", "transform": from_origin(1e4 * number, 1e6, 10, 10)}
        write_raster(folder / split / "images" / f"{number}.tif", image, **place)
        write_raster(folder / split / "masks" / f"{number}.tif", labels, **place)
    declaration = {"images": "{split}/images/*.tif", "masks": "{split}/masks/*.tif", "bands": bands}
    settings["datasets"] = {"synthetic": declaration | {"classes": {"land": 0, "ice": 1}}}
    settings["grid"] |= {"datasets": ["synthetic"]}
    study = Study.from_settings(Settings.model_validate(settings), folder)
    stages.ingest(study)
    return study


def only_job(study: Study) -> Job:
    [training] = trainings(study, cells(study))
    job = Ledger(study).job(training)
    assert job
    return job


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - started


def in_turn(baseline: Callable[[], object], ours: Callable[[], object], rounds: int) -> Times:
    """Medians, after one round that is not timed."""
    found = [(seconds(baseline), seconds(ours)) for _ in range(rounds + 1)][1:]
    return dict(
        zip(("baseline", "ours"), map(statistics.median, zip(*found, strict=True)), strict=True)
    )


def loader(folder: Path) -> Times:
    """Seconds for an epoch of 32 crops, with the files in the system's cache on both sides."""
    tiles = {"train": 32, "val": 1, "test": 1}
    study = make_study(folder, TEN_BANDS, tiles, grid={"encoders": ["vit"]})
    stages.patch(study)
    job = only_job(study)
    normalisation = training_normalisation(study.store, job.data.manifest)
    inputs = Inputs(job.spec.model.encoder.channels, normalisation, job.spec.model.window)
    batches = Batches(Patches(study.store, job.data.manifest, "train"), job.tiles, inputs, job.spec)
    files, epochs = Files(folder / "train", normalisation.mean, normalisation.std), iter(range(99))
    return in_turn(
        lambda: sum(1 for _ in files.epoch(BATCH, WINDOW)),
        lambda: sum(1 for _ in batches.epoch(next(epochs))),
        rounds=15,
    )


def matrix_peak(arithmetic: Arithmetic) -> float:
    """FLOP a second, at the best of several sizes and tries."""
    speeds = []
    for side in (1024, 2048, 4096):
        matrix = torch.randn(side, side, device=arithmetic.device)
        matrix = matrix.bfloat16() if arithmetic.precision == "bf16" else matrix
        speeds += [2 * side**3 / seconds(partial(torch.mm, matrix, matrix)) for _ in range(4)]
    return max(speeds)


def with_model(folder: Path, options: argparse.Namespace) -> tuple[dict[str, Times], Times]:
    import timm

    study = make_study(
        folder,
        RGB,
        {"train": 8, "val": 2, "test": 1},
        grid={"encoders": [ENCODER]},
        train={"epochs": 5, "eval_interval": 1, "precision": options.precision},
        speed={"compile": options.compile},
        device=options.device,
    )
    encoder, device = study.setups["synthetic", ENCODER].encoder, choose_device(options.device)
    save_file(
        timm.create_model(ENCODER.removeprefix("timm:")).state_dict(), folder / "vit.safetensors"
    )
    [stored] = fetch_weights(study.store, [encoder], folder / "vit.safetensors").values()
    torch.save(read_tensors(study.store, stored.file), folder / "vit.pt")
    job = only_job(study)

    # First, so that no patch and no feature has been kept yet.
    ours = sum(seconds(partial(s, study)) for s in (stages.patch, stages.train, stages.evaluate))
    assert result_of(Ledger(study), cells(study)[0]).status == "done"
    moments = training_normalisation(study.store, job.data.manifest)
    train, val, test = (
        Files(folder / s, moments.mean, moments.std) for s in ("train", "val", "test")
    )

    def new_baseline() -> Baseline:
        return Baseline(encoder, job.spec, folder / "vit.pt", options.device)

    def plainly(work: Callable[[], object]) -> Callable[[], object]:
        def run() -> None:
            with Arithmetic(device, "fp32").in_force():
                work()

        return run

    cell = seconds(plainly(lambda: new_baseline().cell(train, val, test, folder / "best.pt")))
    times = {"few_shot_cell": {"baseline": cell, "ours": ours}}
    baseline, trainer = new_baseline(), make_trainer(study.store, job, device, study.settings.speed)
    theirs, batch = next(train.epoch(BATCH, WINDOW)), next(trainer.batches.epoch(0))
    times["frozen_step"] = in_turn(
        plainly(lambda: baseline.step(*theirs)), lambda: trainer.step(batch), rounds=3
    )
    with FlopCounterMode(display=False, custom_mapping=FORMULAS) as counter:
        trainer.step(batch)
    times["validation"] = in_turn(
        plainly(lambda: baseline.counts(val)), lambda: trainer.validate(0), rounds=2
    )
    flop, peak = counter.get_total_flops(), matrix_peak(trainer.arithmetic)
    share = flop / times["frozen_step"]["ours"] / peak
    return times, {"step_gflop": flop / 1e9, "matmul_peak_gflops": peak / 1e9, "share": share}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="fp32", help="ours; the baseline is always fp32")
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    try:
        device = choose_device(options.device)
    except SettingsError as error:
        sys.exit(str(error))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CRYOBENCH_CACHE"] = f"{scratch}/cache"
        loading = loader(Path(scratch) / "loader")
        with Arithmetic(device, options.precision).in_force():
            times, work = with_model(Path(scratch) / "model", options)
    times["loader"] = loading
    ratios = {name: round(t["baseline"] / t["ours"], 2) for name, t in times.items()}
    if options.json:
        machine = describe_machine(device).model_dump() | {"precision": options.precision}
        print(json.dumps(ratios | {"seconds": times, "peak": work, "machine": machine}, indent=2))
        return
    for name, found in times.items():
        print(f"{name:<14}{ratios[name]:>7.2f}  ({found['baseline']:.3g} s, {found['ours']:.3g} s)")
    print(f"Our step runs at {work['share']:.0%} of {work['matmul_peak_gflops']:.0f} GFLOP/s.")


if __name__ == "__main__":
    main()
