"""The glaciological scores of a trained model on its validation split."""

import tempfile
from contextlib import suppress
from pathlib import Path

from cryobench.core.errors import DataError, StoreError
from cryobench.core.hashing import content_key
from cryobench.datasets.packs import is_patched
from cryobench.datasets.patches import Patches
from cryobench.experiment.criteria import class_areas
from cryobench.experiment.evaluations import SceneCounts
from cryobench.experiment.jobs import Job
from cryobench.experiment.measures import MeasuresRecord, measures_key
from cryobench.experiment.study import Study
from cryobench.storage.folder import FolderStore
from cryobench.storage.masks import reading_masks


def validation_measures(study: Study, job: Job) -> MeasuresRecord:
    """The model is run once, and the result is kept beside it."""
    store, data = study.store, job.data
    key = content_key(
        job.record.model_file,
        job.inference.model_dump(),
        [(tile.name, tile.scene) for tile in data.manifest.split("val")],
        measures_key(data.dataset, data.manifest, "val"),
    )
    name = f"{job.folder}/validation-{key}.json"
    record = store.read_unless_damaged(name, MeasuresRecord)
    if record is None or set(record.class_areas) != set(data.classes_of_interest):
        record = _measured(study, job)
        # A colleague's store may be one that can only be read.
        with suppress(StoreError):
            store.write(name, record)
    return record


def _measured(study: Study, job: Job) -> MeasuresRecord:
    from cryobench.experiment.evaluating import write_masks
    from cryobench.experiment.measuring import measure_split
    from cryobench.inference.devices import choose_device

    store, data = study.store, job.data
    if not is_patched(store, data.manifest, ["val"]):
        raise DataError("--by needs the validation patches. Run `cryobench patch`")
    with tempfile.TemporaryDirectory() as folder:
        scratch, name = FolderStore(Path(folder)), "masks.zip"
        write_masks(store, job, choose_device(study.settings.device), "val", scratch, name)
        with reading_masks(scratch, name) as read_mask:
            record = measure_split(store, data.dataset, data.manifest, "val", read_mask)
            patches = Patches(store, data.manifest, "val")
            masks = ((t, patches.read(t).labels, read_mask(t.name)) for t in patches.tiles)
            scenes = SceneCounts.of(masks, len(data.manifest.classes))
    areas = class_areas(data, scenes.counts, data.pixel_areas(scenes.names, "val"))
    return record.model_copy(update={"class_areas": areas})
