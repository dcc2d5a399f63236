"""How often a study's held-out scenes would be called unlike those of training. Nothing is trained.

python benchmarks/unfamiliar.py examples/caffe_256/params.yaml
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np

from cryobench import stages
from cryobench.core.labels import NO_DATA
from cryobench.datasets.manifest import Manifest
from cryobench.datasets.patches import Patches, training_normalisation
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.study import Study
from cryobench.exporting.writing import sample_pixels
from cryobench.inference.distribution import WARN_SHARE, TrainingDistribution, judged_bands


def held_out_shares(study: Study, manifest: Manifest) -> list[float]:
    sample = sample_pixels(study.store, manifest, manifest.split("train"))
    assert sample is not None
    deviations = training_normalisation(study.store, manifest).std
    bands = judged_bands(manifest.bands, range(len(manifest.bands)))
    familiar = TrainingDistribution.of(sample, bands, deviations)
    scenes = defaultdict(list)
    for patches in (Patches(study.store, manifest, split) for split in ("val", "test")):
        for tile in patches.tiles:
            image, labels = patches.read(tile)
            scenes[tile.split, tile.scene].append(image[:, labels != NO_DATA])
    return [familiar.share_outside(np.hstack(parts)) for parts in scenes.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("params", type=Path)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    study = Study.from_file(options.params, options.set)
    stages.ingest(study)
    stages.patch(study)
    for data in filter(None, map(Ledger(study).data, study.datasets)):
        shares = held_out_shares(study, data.manifest)
        warned = sum(share > WARN_SHARE for share in shares)
        print(f"{data.dataset.name}: {warned} of {len(shares)} warn; at most {max(shares):.1%}")


if __name__ == "__main__":
    main()
