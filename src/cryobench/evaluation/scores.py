"""A model's glaciological scores, from its masks and the labels, on test or on validation."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from scipy.ndimage import distance_transform_edt

from cryobench.core.errors import DataError, StoreError
from cryobench.core.hashing import content_key
from cryobench.core.labels import IGNORED, class_pixels
from cryobench.core.tiling import Box
from cryobench.datasets.declaration import Dataset, Split
from cryobench.datasets.manifest import Manifest, Source, Tile
from cryobench.datasets.patches import Patches, is_patched
from cryobench.evaluation.criteria import class_areas
from cryobench.experiment.evaluations import (
    MeasuresByScene,
    MeasuresRecord,
    SceneCounts,
    measures_key,
    reading_masks,
)
from cryobench.experiment.jobs import Job
from cryobench.experiment.study import Study
from cryobench.geo.ground import PixelSize
from cryobench.metrics.fronts import front_error, front_pixels
from cryobench.metrics.objects import boundary_counts, lake_counts
from cryobench.storage import Store
from cryobench.storage.folder import FolderStore

# Finding connected pieces takes some 20 bytes a pixel, so a larger scene is measured in parts.
LONGEST_STITCHED_SIDE = 6144


def parts(tiles: Sequence[Tile]) -> Iterator[list[Tile]]:
    """The tiles that are stitched together: those of one file and scene."""
    files = defaultdict(list)
    for tile in tiles:
        files[tile.sample, tile.scene].append(tile)
    for together in files.values():
        if max(bounds(together)[2:]) <= LONGEST_STITCHED_SIDE or _overlap(together):
            yield together
            continue
        squares = defaultdict(list)
        for tile in together:
            squares[tuple(at // LONGEST_STITCHED_SIDE for at in tile.box[:2])].append(tile)
        yield from squares.values()


def _overlap(tiles: Sequence[Tile]) -> bool:
    box = bounds(tiles)
    return sum(tile.box.height * tile.box.width for tile in tiles) > box.height * box.width


def bounds(tiles: Sequence[Tile]) -> Box:
    boxes = np.array([tile.box for tile in tiles])
    start, end = boxes[:, :2].min(axis=0), (boxes[:, :2] + boxes[:, 2:]).max(axis=0)
    return Box(*start.tolist(), *(end - start).tolist())


def stitch(tiles: Sequence[Tile], read: Callable[[Tile], np.ndarray]) -> np.ndarray:
    """Where tiles overlap, the first wins."""
    box = bounds(tiles)
    whole = np.full(box[2:], IGNORED, np.uint8)
    for tile in reversed(tiles):
        row, col, height, width = tile.box
        whole[Box(row - box.row, col - box.col, height, width).slices] = read(tile)
    return whole


def measure(store: Store, dataset: Dataset, manifest: Manifest, masks_file: str) -> MeasuresRecord:
    with reading_masks(store, masks_file) as read_mask:
        return measure_split(store, dataset, manifest, "test", read_mask)


def measure_split(
    store: Store,
    dataset: Dataset,
    manifest: Manifest,
    split: Split,
    read_mask: Callable[[str], np.ndarray],
) -> MeasuresRecord:
    patches, sources = Patches(store, manifest, split), manifest.sources_of(split)
    classes = len(manifest.classes)
    together = list(parts(patches.tiles))
    sizes = [sources[tiles[0].sample].pixel_size(bounds(tiles)) for tiles in together]
    # A total over just some of the scenes would pass for that of all.
    in_metres = all(sizes)
    found: dict[str, dict[str, np.ndarray]] = defaultdict(dict)

    def add(measure: str, scene: str, values: np.ndarray) -> None:
        found[measure][scene] = found[measure].get(scene, 0) + values

    for tiles, size in zip(together, sizes if in_metres else [None] * len(sizes), strict=True):
        truth = stitch(tiles, lambda tile: patches.read(tile).labels)
        mask, scene = stitch(tiles, lambda tile: read_mask(tile.name)), tiles[0].scene
        # As in the confusion counts, what is predicted on unscored ground does not matter.
        scored = np.where(truth < classes, mask, np.uint8(IGNORED))
        add("boundaries", scene, boundary_counts(truth, mask, classes))
        if size:
            pixels = [class_pixels(values, classes) for values in (truth, scored)]
            add("areas", scene, np.transpose(pixels) * size.area / 1e6)
        if dataset.lakes:
            lake = dataset.classes.index(dataset.lakes)
            add("lakes", scene, lake_counts(truth == lake, scored == lake, size and size.area))
        if dataset.scores_fronts and size:
            finder = FrontFinder(dataset, sources[tiles[0].sample], truth, size)
            labelled, predicted = finder.labelled(), finder.predicted(mask)
            has_front, error = bool(len(labelled)), front_error(predicted, labelled, size)
            add("fronts", scene, np.array([*error, has_front, has_front and not len(predicted)]))

    fronts = found.pop("fronts", {})
    rows = {name: [own.ravel().tolist() for own in found[name].values()] for name in found}
    return MeasuresRecord(
        **{name: np.sum(list(own.values()), axis=0).tolist() for name, own in found.items()},
        lake_unit="km2" if in_metres else "px",
        fronts={scene: tuple(values) for scene, values in fronts.items()},
        scenes=MeasuresByScene(
            names=list(found["boundaries"]), boundaries=rows["boundaries"], lakes=rows.get("lakes")
        ),
    )


class FrontFinder:
    """The calving fronts in one stitched scene, each as its pixels' (row, column)."""

    def __init__(
        self, dataset: Dataset, source: Source, truth: np.ndarray, size: PixelSize
    ) -> None:
        self._zones = [dataset.classes.index(name) for name in (dataset.front or ())[:2]]
        self._truth, self._side = truth, size.side
        self._drawn = source.front if truth.shape == source.shape else None
        self._scored = scored = truth < len(dataset.classes)
        # Taken as land, a stripe with no data would cut the sea in two and hide some of the front.
        self._nearest = (
            ...
            if scored.all()
            else tuple(distance_transform_edt(~scored, return_distances=False, return_indices=True))
        )

    def labelled(self) -> np.ndarray:
        if self._drawn:
            return np.column_stack([self._drawn.rows, self._drawn.cols])
        return self.predicted(self._truth)

    def predicted(self, mask: np.ndarray) -> np.ndarray:
        (ice, water), box = self._zones, self._drawn.box if self._drawn else None
        front = front_pixels(mask[self._nearest], ice, water, self._side, box)
        return np.argwhere(front & self._scored)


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
    from cryobench.evaluation.testing import write_masks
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
