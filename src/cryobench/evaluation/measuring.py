"""From a model's masks to its metrics: tally each scene, store the sums, and make the figures."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain, groupby
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cryobench.core.errors import DataError, StoreError
from cryobench.core.hashing import content_key
from cryobench.datasets.declaration import Dataset, Split
from cryobench.datasets.manifest import Manifest
from cryobench.datasets.patches import Patches, is_patched
from cryobench.evaluation.metrics import (
    AREAS_KM2,
    BOUNDARIES,
    CLASS_AREAS,
    COUNTS,
    FRONTS,
    LAKES,
    METRICS,
    MeasureId,
    Measures,
    Metric,
)
from cryobench.evaluation.stitching import StitchedScene, bounds, tiles_to_stitch
from cryobench.experiment.data import IngestedDataset
from cryobench.experiment.evaluations import (
    MeasuresByScene,
    MeasuresRecord,
    SceneCounts,
    measures_key,
    reading_masks,
)
from cryobench.experiment.jobs import Job
from cryobench.experiment.study import Study
from cryobench.metrics.confusion import class_totals
from cryobench.metrics.intervals import Interval, by_group
from cryobench.metrics.shapes import size_classes
from cryobench.storage import Store
from cryobench.storage.folder import FolderStore

# A tag and its value, which name some scenes.
Subset = tuple[str, str]
ALL_SCENES: Subset = ("", "")
# The tallies for which a record has fields of their own. Any other is stored under its name.
_WITH_FIELDS = {tally.name for tally in (BOUNDARIES, FRONTS, LAKES, AREAS_KM2)}


class Sums(NamedTuple):
    """One model's tally: a row for each of `scenes`, or with no names one row for all.

    `parts` name the entries of a row, if they are classes or sizes that get a figure each.
    """

    rows: np.ndarray
    scenes: Sequence[str] = ()
    parts: Sequence[str] = ()


def measure(
    store: Store,
    dataset: Dataset,
    manifest: Manifest,
    masks_file: str,
    split: Split = "test",
    masks_store: Store | None = None,
) -> MeasuresRecord:
    """Every tally that applies, from the masks in a store, which is by default the study's."""
    patches, sources = Patches(store, manifest, split), manifest.sources_of(split)
    together = list(tiles_to_stitch(patches.tiles))
    sizes = [sources[tiles[0].sample].pixel_size(bounds(tiles)) for tiles in together]
    # A total over just some of the scenes would pass for that of all.
    in_metres = all(sizes)
    adders = {
        tally.name: tally.of_mask
        for tally in (metric.tally for metric in METRICS)
        if tally.of_mask and not tally.why_not(dataset) and (in_metres or not tally.in_metres)
    }
    found: dict[str, dict[str, np.ndarray]] = {name: {} for name in adders}
    with reading_masks(masks_store or store, masks_file) as read_mask:
        for tiles, size in zip(together, sizes, strict=True):
            source = sources[tiles[0].sample]
            scene = StitchedScene(dataset, source, patches, tiles, size if in_metres else None)
            mask = scene.stitch(lambda tile: read_mask(tile.name))
            for name, of_mask in adders.items():
                sums = found[name]
                sums[tiles[0].scene] = np.add(sums.get(tiles[0].scene, 0), of_mask(scene, mask))
    return _record(found, in_metres)


def is_complete(record: MeasuresRecord, metrics: Sequence[Metric] = METRICS) -> bool:
    """If not, measuring again would add one of these metrics, or the intervals."""
    return bool(record.scenes.names) and set(_further(metrics)) <= set(record.scenes.further)


def _further(metrics: Sequence[Metric]) -> list[str]:
    return [m.tally.name for m in metrics if m.tally.of_mask and m.tally.name not in _WITH_FIELDS]


def _record(found: Mapping[str, Mapping[str, np.ndarray]], in_metres: bool) -> MeasuresRecord:
    """`found` is by tally and scene."""
    rows = {name: np.array(list(own.values())) for name, own in found.items()}
    flat = {name: own.reshape(len(own), -1).tolist() for name, own in rows.items()}
    totals = {name: own.sum(axis=0).tolist() for name, own in rows.items()}
    return MeasuresRecord(
        boundaries=totals[BOUNDARIES.name],
        areas=totals.get(AREAS_KM2.name),
        lakes=totals.get(LAKES.name),
        lake_unit="km2" if in_metres else "px",
        fronts={scene: tuple(row) for scene, row in found.get(FRONTS.name, {}).items()},
        scenes=MeasuresByScene(
            names=list(found[BOUNDARIES.name]),
            boundaries=flat[BOUNDARIES.name],
            lakes=flat.get(LAKES.name),
            **{name: rows[name].tolist() if name in rows else None for name in _further(METRICS)},
        ),
    )


def _stored_sums(record: MeasuresRecord, classes: Sequence[str]) -> dict[str, Sums]:
    """The reverse of `_record`."""
    stored, names = record.scenes, record.scenes.names
    found = {name: Sums(np.array(own), names) for name, own in stored.further.items() if own}
    found[BOUNDARIES.name] = Sums(_joined(stored.boundaries, len(classes), 4), names)
    if stored.lakes:
        sizes = size_classes(record.lake_unit)
        found[LAKES.name] = Sums(_joined(stored.lakes, len(sizes), 3), names, sizes)
    if fronts := record.fronts:
        found[FRONTS.name] = Sums(np.array(list(fronts.values())), list(fronts))
    if record.areas:
        found[AREAS_KM2.name] = Sums(np.array([record.areas]), parts=classes)
    if areas := record.class_areas:
        found[CLASS_AREAS.name] = Sums(np.array([list(areas.values())]), parts=list(areas))
    return found


def _joined(rows: list[list[int]], *shape: int) -> np.ndarray:
    return np.fromiter(chain.from_iterable(rows), np.int64).reshape(-1, *shape)


def _class_areas(confusion: np.ndarray) -> np.ndarray:
    """Each class's labelled and mapped area, from confusion matrices of areas."""
    return np.stack(class_totals(confusion), axis=-1)


def _figures(
    metrics: Sequence[Metric], sums: np.ndarray, parts: Sequence[str], subset: Subset = ALL_SCENES
) -> Iterator[tuple[MeasureId, Interval | None]]:
    """Of some metrics that share a tally."""
    metrics = [m for m in metrics if m.scenes != ("subsets" if subset == ALL_SCENES else "all")]
    for index, part in enumerate(parts):
        yield from (
            (MeasureId(m.name, part, *subset), m.estimate(sums[:, :, index])) for m in metrics
        )
    for metric in metrics:
        if metric.over_parts or not parts:
            joined = metric.over_parts(sums) if metric.over_parts else sums
            yield MeasureId(metric.name, "", *subset), metric.estimate(joined)


class Scorer:
    """Makes the figures of models on one dataset's test, over its independent groups."""

    def __init__(self, data: IngestedDataset) -> None:
        self._data = data
        # A grid has thousands of models, and all on the same scenes.
        self._pixel_areas, self._layout = cache(data.pixel_areas), cache(self._layout_of)

    def sums(self, tested: SceneCounts, record: MeasuresRecord | None = None) -> dict[str, Sums]:
        """One model's, by tally."""
        classes, names = self._data.manifest.classes, tested.names
        areas = _class_areas(tested.counts * self._pixel_areas(names)[:, None, None])
        return (_stored_sums(record, classes) if record else {}) | {
            COUNTS.name: Sums(tested.counts, names),
            CLASS_AREAS.name: Sums(areas, names, classes),
        }

    def measures(self, seeds: Sequence[Mapping[str, Sums]]) -> Measures:
        """Each value is the mean over the seeds, for every metric that all of them have."""
        found: Measures = {}
        for name, (*metrics,) in groupby(METRICS, attrgetter("tally.name")):
            if all(name in seed for seed in seeds):
                own = [seed[name] for seed in seeds]
                for subset, sums in self._by_group(own, any(m.scenes != "all" for m in metrics)):
                    found.update(_figures(metrics, sums, own[0].parts, subset))
        return found

    def _by_group(self, seeds: list[Sums], subsets: bool) -> Iterator[tuple[Subset, np.ndarray]]:
        """The sums of each seed and group: for all scenes, and then for any subsets."""
        if not all(seed.scenes for seed in seeds):
            yield ALL_SCENES, np.array([seed.rows.sum(axis=0, keepdims=True) for seed in seeds])
            return
        layouts = [self._layout(tuple(seed.scenes)) for seed in seeds]
        for subset in layouts[0] if subsets else [ALL_SCENES]:
            pairs = zip(seeds, (layout[subset] for layout in layouts), strict=True)
            yield subset, np.array([by_group(s.rows[rows], groups) for s, (rows, groups) in pairs])

    def _layout_of(self, scenes: tuple[str, ...]) -> dict[Subset, tuple[np.ndarray, np.ndarray]]:
        """For each subset: the rows of its scenes, and the numbers of their groups."""
        groups, found = self._data.groups_of(scenes), {}
        for subset, own in ({ALL_SCENES: set(scenes)} | self._data.test_subsets).items():
            rows = np.flatnonzero([scene in own for scene in scenes])
            found[subset] = rows, groups[rows]
        return found


def on_validation(study: Study, metric: Metric, seeds: Sequence[Sequence[Job]]) -> Measures:
    """A metric, with the others of its tally, for a model's jobs: each seed's, one for each fold.

    The folds are pooled and the seeds averaged, as on test.
    """
    found = [[own for job in jobs if (own := _validated(study, metric, job))] for jobs in seeds]
    if not all(found):
        return {}
    totals = np.array([[sum(fold.rows.sum(axis=0) for fold in folds)] for folds in found])
    related = [other for other in METRICS if other.tally == metric.tally]
    return dict(_figures(related, totals, found[0][0].parts))


def _validated(study: Study, metric: Metric, job: Job) -> Sums | None:
    """For masks, the model is run once, and the result is kept beside it."""
    if metric.tally is COUNTS:
        return Sums(np.array([job.record.history.best.counts]))
    store, data = study.store, job.data
    key = content_key(
        job.record.model_file,
        job.inference.model_dump(),
        [(tile.name, tile.scene) for tile in data.manifest.split("val")],
        measures_key(data.dataset, data.manifest, "val"),
    )
    name = f"{job.folder}/validation-{key}.json"
    record = store.read_unless_damaged(name, MeasuresRecord)
    is_current = record and set(record.class_areas) == set(data.classes_of_interest)
    if not (record and is_current and is_complete(record, [metric])):
        record = _measure_validation(study, job)
        # A colleague's store may be one that can only be read.
        with suppress(StoreError):
            store.write(name, record)
    return _stored_sums(record, data.manifest.classes).get(metric.tally.name)


def _measure_validation(study: Study, job: Job) -> MeasuresRecord:
    from cryobench.evaluation.running import write_masks

    store, data, manifest = study.store, job.data, job.data.manifest
    if not is_patched(store, manifest, ["val"]):
        raise DataError("--by needs the validation patches. Run `cryobench patch`")
    with tempfile.TemporaryDirectory() as folder:
        scratch, name = FolderStore(Path(folder)), "masks.zip"
        scenes = write_masks(study, job, "val", scratch, name)
        record = measure(store, data.dataset, manifest, name, "val", scratch)
    areas = np.tensordot(data.pixel_areas(scenes.names, "val"), scenes.counts, 1)
    by_class = zip(manifest.classes, map(tuple, _class_areas(areas).tolist()), strict=True)
    record.class_areas = {name: own for name, own in by_class if name in data.classes_of_interest}
    return record
