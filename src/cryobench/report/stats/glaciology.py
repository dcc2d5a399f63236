"""The glaciological scores of each result and of each model's seeds, with their intervals."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cryobench.datasets.manifest import Manifest
from cryobench.evaluation.criteria import Measured, class_areas
from cryobench.evaluation.results import Result
from cryobench.experiment.data import Data
from cryobench.experiment.evaluations import MeasuresByScene, MeasuresRecord
from cryobench.metrics.area_bias import area_bias
from cryobench.metrics.confusion import scores
from cryobench.metrics.intervals import Interval, by_group, pooled_mean, pooled_score, pooled_share
from cryobench.metrics.objects import (
    LIMITS,
    boundary_f1_of_rows,
    counted,
    counted_size,
    size_classes,
)
from cryobench.report.stats.analysis import Analysis
from cryobench.report.stats.leaderboard import Entry

MOST_GROUPS = 24


class Key(NamedTuple):
    """`part` is a class or a size class. `by` and `subset` name scenes, as in sensor and ERS."""

    measure: str
    part: str = ""
    by: str = ""
    subset: str = ""


Measures = dict[Key, Interval | None]
Found = Iterator[tuple[Key, Interval | None]]
Subsets = dict[tuple[str, str], set[str]]


def scene_subsets(manifest: Manifest) -> Subsets:
    """The test scenes under each value of each tag, or with no tags those of each group."""
    sources, tiles = manifest.sources_of("test"), manifest.split("test")
    found: Subsets = defaultdict(set)
    for tile in tiles:
        for tag in sources[tile.sample].tags.items():
            found[tag].add(tile.scene)
    groups, scenes = {tile.group for tile in tiles}, {tile.scene for tile in tiles}
    if not found and 1 < len(groups) < min(len(scenes), MOST_GROUPS + 1):
        for tile in tiles:
            found["group", tile.group].add(tile.scene)
    return dict(sorted(found.items()))


class Glaciology:
    """`subsets` are each dataset's scenes by tag, for which some scores are also given."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self.subsets = {name: scene_subsets(data.manifest) for name, data in analysis.data.items()}
        self._places: dict[tuple[str, tuple[str, ...]], dict[tuple[str, str], list[int]]] = {}
        self._pixel_areas = {
            name: analysis.data[name].pixel_areas(scenes)
            for name, scenes in analysis.resampled.scenes.items()
        }
        self._known: dict[tuple[str, ...], Measures] = {}
        self._totals: dict[tuple[str, ...], MeasuresRecord] = {}
        # A model's seeds are taken together, since a grid's records would not fit in memory.
        for row in (row for board in analysis.boards for row in board.rows.values()):
            for entry in row.entries.values():
                tested = [result for result in entry.results if result.evaluation]
                if tested and _named(tested) not in self._known:
                    self._take_in(tested)

    def of(self, result: Result) -> Measures:
        return self._known.get(_named([result]), {}) if result.evaluation else {}

    def over_seeds(self, entry: Entry) -> Measures:
        """Each value is the mean over the seeds. Empty if one of them has no score."""
        return self._known[_named(entry.results)] if entry.values else {}

    def measured(self, result: Result) -> Measured | None:
        """Its totals on the test split, for ordering models by a criterion."""
        record = self._totals.get(_named([result]))
        return [record] if record and result.evaluation else None

    def _take_in(self, seeds: Sequence[Result]) -> None:
        store = self._analysis.ledger.store
        records = [store.read(result.measures_file, MeasuresRecord) for result in seeds]
        for result, record in zip(seeds, records, strict=True):
            self._known[_named([result])] = dict(self._measure([result], [record]))
            if record:
                dataset, counts = result.cell.dataset, self._analysis.resampled.counts(result)
                data = self._analysis.data[dataset]
                areas = class_areas(data, counts, self._pixel_areas[dataset])
                update = {"scenes": None, "class_areas": areas}
                self._totals[_named([result])] = record.model_copy(update=update)
        if len(seeds) > 1:
            self._known[_named(seeds)] = dict(self._measure(seeds, records))

    def _measure(self, seeds: Sequence[Result], stored: Sequence[MeasuresRecord | None]) -> Found:
        dataset, resampled = seeds[0].cell.dataset, self._analysis.resampled
        data, scenes = self._analysis.data[dataset], resampled.scenes[dataset]
        counts = np.stack([resampled.counts(result) for result in seeds])
        for tag, places in self._places_in(dataset, scenes).items():
            # A class may well be absent from one region.
            found = [scores(own, True).miou for own in counts[:, places].sum(axis=1)]
            yield Key("miou", "", *tag), _mean(found)
        if len(records := [record for record in stored if record]) == len(seeds):
            yield Key("boundary_f1"), _boundaries(data, records)
            yield from self._fronts(dataset, records)
            yield from _areas(data.manifest.classes, records)
            yield from _lakes(data, records)
        areas = counts * self._pixel_areas[dataset][:, None, None]
        labelled, mapped = areas[0].sum(axis=2), areas.sum(axis=2)
        for index, name in enumerate(data.manifest.classes):
            bias = area_bias(labelled[:, index], mapped[..., index], resampled.groups[dataset])
            yield Key("area_bias_percent", name), bias

    def _fronts(self, dataset: str, records: Sequence[MeasuresRecord]) -> Found:
        if not (scenes := tuple(records[0].fronts)):
            return
        rows = np.array([[record.fronts[scene] for scene in scenes] for record in records])
        subsets = {("", ""): list(range(len(scenes))), **self._places_in(dataset, scenes)}
        groups = self._analysis.data[dataset].groups_of(scenes)
        for tag, places in subsets.items():
            *_, labelled, missed = rows[:, places].sum(axis=1).T.astype(int).tolist()
            yield (
                Key("front_error_m", "", *tag),
                pooled_mean(_by_group(rows[:, places, :2], groups[places])),
            )
            yield Key("missed_fronts", "", *tag), _mean(missed)
            yield Key("fronts", "", *tag), Interval(labelled[0])

    def _places_in(self, dataset: str, scenes: tuple[str, ...]) -> dict[tuple[str, str], list[int]]:
        if (dataset, scenes) not in self._places:
            self._places[dataset, scenes] = {
                tag: [place for place, scene in enumerate(scenes) if scene in own]
                for tag, own in self.subsets[dataset].items()
            }
        return self._places[dataset, scenes]


def _named(results: Sequence[Result]) -> tuple[str, ...]:
    return results[0].cell.dataset, *(result.folder for result in results)


def _mean(values: Sequence[float]) -> Interval:
    """One seed's count stays a whole number."""
    return Interval(values[0] if len(values) == 1 else float(np.mean(values)))


def _by_group(rows: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each seed's rows."""
    return np.array([by_group(own, groups) for own in rows])


def _rows(data: Data, records: Sequence[MeasuresRecord], field: str) -> np.ndarray:
    """By seed and group. A record with only totals counts as one group, and gets no interval."""
    by_scene: list[MeasuresByScene] = [record.scenes for record in records if record.scenes]
    if len(by_scene) < len(records):
        return np.array([[np.ravel(getattr(record, field))] for record in records])
    return np.array(
        [by_group(np.array(getattr(own, field)), data.groups_of(own.names)) for own in by_scene]
    )


def _boundaries(data: Data, records: Sequence[MeasuresRecord]) -> Interval | None:
    rows = _rows(data, records, "boundaries")
    return pooled_score(rows, boundary_f1_of_rows) if rows[..., ::4].any() else None


def _areas(classes: Sequence[str], records: Sequence[MeasuresRecord]) -> Found:
    if areas := [record.areas for record in records if record.areas]:
        for index, name in enumerate(classes):
            yield Key("labelled_km2", name), Interval(areas[0][index][0])
            yield (
                Key("area_bias_km2", name),
                _mean([own[index][1] - own[index][0] for own in areas]),
            )


def _lakes(data: Data, records: Sequence[MeasuresRecord]) -> Found:
    if not records[0].lakes:
        return
    rows = _rows(data, records, "lakes")
    rows = rows.reshape(*rows.shape[:2], -1, 3)
    for index, size in enumerate(size_classes(records[0].lake_unit)):
        labelled, found, false = rows[:, :, index].sum(axis=1).T.tolist()
        yield Key("lakes", size), Interval(labelled[0])
        yield Key("lakes_found", size), _mean(found)
        yield Key("false_lakes", size), _mean(false)
        yield Key("lakes_found_percent", size), pooled_share(rows[:, :, index, 1::-1])
    yield Key("lakes_found_percent"), pooled_share(counted(rows)[..., 1::-1])


def lakes_counted(measures: Measures, measure: str = "lakes") -> tuple[float, str]:
    """A count over the lakes that the share found is of, and their size in words."""
    by_size = {key.part: found for key, found in measures.items() if key.measure == measure}
    unit = next(unit for unit in LIMITS if list(by_size) in ([], size_classes(unit)))
    values = np.array([[found.value if found else 0] for found in by_size.values()], ndmin=2)
    return float(counted(values).sum()), counted_size(unit)


def note_on(key: Key, measures: Measures) -> str:
    """What a figure must not be given without: a front error's misses, or the lakes' size."""
    if key == Key("lakes_found_percent"):
        return "of {:,.0f} lakes of {}".format(*lakes_counted(measures))
    missed, fronts = (measures.get(key._replace(measure=m)) for m in ("missed_fronts", "fronts"))
    if key.measure == "front_error_m" and missed and fronts:
        return f"{round(missed.value, 1):g} of {fronts.value:,.0f} fronts missed"
    return ""
