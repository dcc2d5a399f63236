"""Test mIoU and time of `recipe: best` against the peer, on three sets of real imagery.

python benchmarks/accuracy.py DATA WORK

DATA holds the sets. Each finished run is kept in WORK, and is not run again.
"""

import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from real_sets import arguments, kept, study_of, trained

from cryobench import stages
from cryobench.cli.output import print_table
from cryobench.core.labels import Pixels
from cryobench.datasets.declaration import Split
from cryobench.datasets.patches import Patches
from cryobench.evaluation.running import ensemble_scenes
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.study import Study

CPU = torch.device("cpu")
# A trained model, as what gives its confusion matrix on a split.
Counter = Callable[[Split], np.ndarray]


def ours(study: Study, seed: int) -> Counter:
    jobs = trained(study)
    return lambda split: ensemble_scenes(study.store, jobs, CPU, split).counts.sum(axis=0)


def the_peers(study: Study, seed: int) -> Counter:
    """It gets the very tiles that we do."""
    import peer

    [data] = filter(None, map(Ledger(study).data, study.datasets))

    def tiles(split: Split) -> list[Pixels]:
        patches = Patches(study.store, data.manifest, split)
        return list(map(patches.read, patches.tiles))

    counts = peer.trained(tiles("train"), len(data.manifest.classes), seed)
    return lambda split: counts(tiles(split))


def timed(train: Callable[[Study, int], Counter], study: Study, seed: int) -> dict[str, float]:
    """From tiles on disk to the test's counts."""
    stages.ingest(study)
    stages.patch(study)
    # Processor time, on which other work on the machine has less effect.
    started = time.process_time()
    counts = train(study, seed)
    miou = study.scores(counts("test")).miou
    seconds = time.process_time() - started
    return {"miou": miou, "seconds": seconds, "val_miou": study.scores(counts("val")).miou}


def of_ensemble(study: Study) -> dict[str, float]:
    counts = ensemble_scenes(study.store, trained(study), CPU).counts.sum(axis=0)
    return {"miou": study.scores(counts).miou}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--only", choices=["peer", "best"])
    options = parser.parse_args()
    work: Path = options.work
    rows, found = [], {}
    for name in options.sets:
        for who, run in ("peer", the_peers), ("best", ours):
            if options.only not in (None, who):
                continue
            runs = found[f"{name}/{who}"] = [
                kept(work / f"{name}-{who}-{seed}.json", partial(timed, run, study, seed))
                for seed in options.seeds
                for study in [study_of(name, options.data, work, [seed])]
            ]
            mious, seconds = ([run[key] for run in runs] for key in ("miou", "seconds"))
            by_seed = ", ".join(f"{miou:.1f}" for miou in mious)
            means = f"{statistics.mean(mious):.1f}", f"{statistics.mean(seconds):.0f}"
            rows.append([name, who, by_seed, *means])
        if options.only != "peer":
            study = study_of(name, options.data, work, options.seeds)
            together = of_ensemble(study)
            found[f"{name}/ensemble"] = [together]
            rows.append([name, "ensemble", "", f"{together['miou']:.1f}", ""])
    print_table("Test mIoU", ["set", "model", "by seed", "mean", "seconds"], rows, labels=3)
    (work / "accuracy.json").write_text(json.dumps(found, indent=2))


if __name__ == "__main__":
    main()
