"""A user's folder of images and masks, read as the stages read it."""

import numpy as np

from cryobench import stages
from cryobench.config import Settings
from cryobench.datasets.declaration import SPLITS
from cryobench.datasets.patches import Patches, training_normalisation
from cryobench.datasets.synthetic import write_raster
from cryobench.experiment.grid import cells, trainings
from cryobench.experiment.jobs import make_job
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.study import Study

DECLARATION = {
    "images": "images/*.tif",
    "masks": "masks/{stem}.tif",
    "bands": ["x"],
    "classes": {"ice": 0, "lake": 1},
}


def patched(study):
    """The manifest of the study's one dataset, after ingest and patch."""
    stages.ingest(study)
    stages.patch(study)
    [name] = study.datasets
    return Ledger(study).data(name).manifest


def jobs_of(tiny, *overrides):
    """The study, and a job for each encoder, with no weights."""
    study = Study.from_file(tiny.params, overrides)
    patched(study)
    ledger = Ledger(study)
    found = trainings(study, cells(study))
    return study, {t.encoder: make_job(study, t, ledger.data(t.dataset), None) for t in found}


def all_pixels(study):
    manifest = patched(study)
    splits = [Patches(study.store, manifest, split) for split in SPLITS]
    return {tile.name: patches.read(tile) for patches in splits for tile in patches.tiles}


def study_of(root, name, declaration=None):
    settings = {
        "grid": {"datasets": [name], "encoders": ["unet"]},
        "datasets": {name: declaration} if declaration else {},
    }
    return Study.from_settings(Settings.model_validate(settings), root)


class UserFolder:
    def __init__(self, root):
        self.root = root
        self.rng = np.random.default_rng(0)

    def write(self, name, values, **profile):
        write_raster(self.root / name, values.reshape(-1, *values.shape[-2:]), **profile)

    def scenes(self, names, image=None, mask=None, prefix="", suffix="tif", **profile):
        written = {}
        for name in names:
            written[name] = (
                self.rng.integers(0, 255, (8, 8), np.uint8) if image is None else image,
                self.rng.integers(0, 2, (8, 8), np.uint8) if mask is None else mask,
            )
            for kind, values in zip(("images", "masks"), written[name], strict=True):
                self.write(f"{prefix}{kind}/{name}.{suffix}", values, **profile)
        return written

    def study(self, **declaration):
        return study_of(self.root, "own", DECLARATION | declaration)

    def manifest(self, **declaration):
        return patched(self.study(**declaration))

    def pixels(self, **declaration):
        return all_pixels(self.study(**declaration))

    def normalisation(self, **declaration):
        study = self.study(**declaration)
        return training_normalisation(study.store, patched(study))
