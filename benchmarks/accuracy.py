"""Test mIoU and time of `recipe: best` against a short script, on six sets of real imagery.

python benchmarks/accuracy.py DATA WORK

DATA holds the sets. Each finished run is kept in WORK, and is not run again: ours under its key,
so that a change to the recipe cannot leave an old score standing.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
from held_out_places import CUTS, SETS, write_cut
from real_sets import BATCH, CROP, STEPS

from cryobench import stages
from cryobench.cli.output import print_table
from cryobench.config.loading import settings_from_dict
from cryobench.core.labels import Pixels
from cryobench.datasets.declaration import Split
from cryobench.datasets.patches import Patches
from cryobench.evaluation.running import ensemble_scenes
from cryobench.experiment.grid import cells, trainings
from cryobench.experiment.jobs import Job
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.study import Study
from cryobench.experiment.weights import provide_weights

OURS = {
    "best": [],
    "short": [f"train.steps={STEPS // 4}"],
    "forest": ["grid.encoders=forest"],
    "threshold": ["grid.encoders=threshold"],
}
SCRIPTS = {"script": False, "script+encoder": True}


def study_of(name: str, cut: str, data: Path, work: Path, overrides: list[str]) -> Study:
    """The default model of `best`, held to the script's steps, batch and crop."""
    folder = work / f"{name}-{cut}"
    typed = {
        "recipe": "best",
        "device": "cpu",
        "grid": {"datasets": [name]},
        "train": {"steps": STEPS, "batch_size": BATCH, "crop": CROP},
        "datasets": {name: write_cut(name, cut, data, folder)},
    }
    default = Study.from_settings(settings_from_dict(typed), folder).encoders[0]
    settings = settings_from_dict(typed, [f"grid.encoders={default}", *overrides])
    study = Study.from_settings(settings, folder)
    stages.ingest(study)
    stages.patch(study)
    return study


def job_of(study: Study) -> Job:
    [training] = trainings(study, cells(study))
    provide_weights(study.store, study.encoder_of(training.dataset, training.encoder))
    job = Ledger(study).job(training)
    assert job
    return job


def ours(study: Study) -> np.ndarray:
    stages.train(study)
    return ensemble_scenes(study.store, [job_of(study)], torch.device("cpu")).counts.sum(axis=0)


def the_scripts(study: Study, with_our_encoder: bool) -> np.ndarray:
    """It gets the very tiles that we do."""
    import peer

    [data] = filter(None, map(Ledger(study).data, study.datasets))

    def tiles(split: Split) -> list[Pixels]:
        patches = Patches(study.store, data.manifest, split)
        return list(map(patches.read, patches.tiles))

    classes, [seed] = len(data.manifest.classes), study.settings.grid.seeds
    return peer.trained(tiles("train"), classes, seed, with_our_encoder)(tiles("test"))


def measured(study: Study, who: str) -> dict[str, float]:
    """From tiles on disk to the test's counts."""
    run: Callable[[], np.ndarray]
    if who in SCRIPTS:
        name, run = str(study.settings.grid.seeds[0]), partial(the_scripts, study, SCRIPTS[who])
    else:
        name, run = job_of(study).key, partial(ours, study)
    if not (file := study.root / f"{who}-{name}.json").exists():
        # Processor time, on which other work on the machine has less effect.
        started = time.process_time()
        miou = study.scores(run()).miou
        file.write_text(json.dumps({"miou": miou, "seconds": time.process_time() - started}))
    return json.loads(file.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--cuts", nargs="+", choices=CUTS, default=CUTS[:2])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--only", nargs="+", choices=[*SCRIPTS, *OURS], default=[*SCRIPTS, *OURS])
    parser.add_argument("--set", action="append", default=[], help="change one of our settings")
    options = parser.parse_args()
    torch.set_num_threads(1)

    def runs(name: str, cut: str, who: str) -> list[dict[str, float]]:
        changes = ([*OURS.get(who, ()), *options.set, f"grid.seeds={n}"] for n in options.seeds)
        studies = (study_of(name, cut, options.data, options.work, own) for own in changes)
        return [measured(study, who) for study in studies]

    found = {
        f"{name}, {cut}": [runs(name, cut, who) for who in options.only]
        for name, cut in product(options.sets, options.cuts)
    }
    everything = [
        [run for own in column for run in own] for column in zip(*found.values(), strict=True)
    ]

    def means(row: list[list[dict[str, float]]], key: str = "miou") -> list[str]:
        return [f"{statistics.mean(run[key] for run in own):.1f}" for own in row]

    rows = [[title, *means(row)] for title, row in (found | {"mean": everything}).items()]
    rows.append(["seconds", *means(everything, "seconds")])
    print_table("Test mIoU", ["set and cut", *options.only], rows)


if __name__ == "__main__":
    main()
