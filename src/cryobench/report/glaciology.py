"""The glaciological scores of each result, and their tables."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cryobench.datasets.manifest import Manifest
from cryobench.experiment.measures import MeasuresRecord
from cryobench.experiment.results import Result
from cryobench.metrics.boundaries import TOLERANCE_PIXELS, boundary_f1
from cryobench.metrics.confusion import scores
from cryobench.metrics.lakes import size_classes
from cryobench.render.tables import Table, Value, formatted
from cryobench.report.analysis import Analysis

MOST_GROUPS = 24
BROKEN_DOWN = {"miou": "mIoU", "front_error_m": "front error, m,", "missed_fronts": "missed fronts"}


class Key(NamedTuple):
    """`part` is a class or a size class. `by` and `subset` name scenes, as in sensor and ERS."""

    measure: str
    part: str = ""
    by: str = ""
    subset: str = ""


Measures = dict[Key, float | None]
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
    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._subsets = {name: scene_subsets(d.manifest) for name, d in analysis.data.items()}
        self._places: dict[tuple[str, tuple[str, ...]], dict[tuple[str, str], list[int]]] = {}
        self._known: dict[tuple[str, str], Measures] = {}

    def of(self, result: Result) -> Measures:
        key = result.cell.dataset, result.folder
        if key not in self._known:
            self._known[key] = dict(self._measure(result))
        return self._known[key]

    def _measure(self, result: Result) -> Iterator[tuple[Key, float | None]]:
        if not (result.evaluation and result.data):
            return
        dataset, scenes = result.cell.dataset, result.evaluation.scenes
        for tag, places in self._places_in(dataset, scenes.names).items():
            # A class may well be absent from one region.
            yield Key("miou", "", *tag), scores(scenes.counts[places].sum(axis=0), True).miou
        record = self._analysis.ledger.store.read(result.measures_file, MeasuresRecord)
        if record is None:
            return
        yield Key("boundary_f1"), boundary_f1(np.array(record.boundaries))
        if record.fronts:
            fronts = np.array(list(record.fronts.values()))
            subsets = self._places_in(dataset, tuple(record.fronts))
            for tag, places in {("", ""): list(range(len(fronts))), **subsets}.items():
                metres, distances, labelled, missed = fronts[places].sum(axis=0).tolist()
                yield Key("front_error_m", "", *tag), metres / distances if distances else None
                yield Key("missed_fronts", "", *tag), int(missed)
                yield Key("fronts", "", *tag), int(labelled)
        if record.areas:
            for name, (true, predicted) in zip(
                result.data.manifest.classes, record.areas, strict=True
            ):
                yield Key("labelled_km2", name), true
                yield Key("area_bias_km2", name), predicted - true
        if record.lakes:
            for size, counts in zip(size_classes(record.lake_unit), record.lakes, strict=True):
                for name, n in zip(("lakes", "lakes_found", "false_lakes"), counts, strict=True):
                    yield Key(name, size), n

    def _places_in(self, dataset: str, scenes: tuple[str, ...]) -> dict[tuple[str, str], list[int]]:
        if (dataset, scenes) not in self._places:
            self._places[dataset, scenes] = {
                tag: [place for place, scene in enumerate(scenes) if scene in own]
                for tag, own in self._subsets[dataset].items()
            }
        return self._places[dataset, scenes]

    def tables(self, dataset: str) -> list[Table]:
        """Each value is the mean over the seeds."""
        means = {
            (board.title, name): _mean([self.of(r) for r in row.entries[dataset].results])
            for board in self._analysis.boards
            for name, row in board.rows.items()
            if row.entries[dataset].values
        }
        known = {key: value for found in means.values() for key, value in found.items()}
        tables = []
        for name, title, note, columns in self._layouts(dataset, known):
            shown = {header: key for header, key in columns.items() if key in known}
            rows: list[list[Value]] = [
                [*labels, *(_number(key, found.get(key)) for key in shown.values())]
                for labels, found in means.items()
            ]
            if shown:
                header = ["protocol", "encoder", *shown]
                tables.append(
                    Table(f"{dataset}-{name}", f"{dataset}: {title}", header, rows, note, 2)
                )
        return tables

    def _layouts(
        self, dataset: str, known: Measures
    ) -> Iterator[tuple[str, str, str, dict[str, Key]]]:
        """Each table's name, title, note and columns."""

        def totals(measure: str) -> dict[str, float]:
            return {k.part: v or 0 for k, v in known.items() if k.measure == measure and not k.by}

        fronts = known.get(Key("fronts")) or 0
        yield (
            "edges",
            "boundaries, fronts and areas",
            f"Boundary F1 allows {TOLERANCE_PIXELS} px. {self._front_note(dataset, known)}"
            + ("Area bias is predicted less labelled." if totals("labelled_km2") else ""),
            {
                "boundary F1": Key("boundary_f1"),
                "front error, m": Key("front_error_m"),
                f"missed fronts, of {fronts:.0f}": Key("missed_fronts"),
            }
            | {
                f"bias in {name}, km2 (of {area:,.4g})": Key("area_bias_km2", name)
                for name, area in totals("labelled_km2").items()
            },
        )
        yield (
            "lakes",
            "lakes found, by size",
            "A lake is found if a predicted one overlaps it with an IoU over a half. A predicted "
            "lake that matches none is false. A lake that lies in two files counts in each.",
            {f"{s}: found, of {n:,.0f}": Key("lakes_found", s) for s, n in totals("lakes").items()}
            | {f"{size}: false": Key("false_lakes", size) for size in totals("lakes")},
        )
        for number, tag in enumerate(dict.fromkeys(by for by, _ in self._subsets[dataset]), 1):
            own = {
                v: len(scenes) for (by, v), scenes in self._subsets[dataset].items() if by == tag
            }
            name = tag if re.fullmatch("[a-z_]{1,32}", tag) else number
            for measure, title in BROKEN_DOWN.items():
                yield (
                    f"{measure}-by-{name}",
                    f"{title} by {tag}",
                    "The number of scenes is in brackets."
                    + " Each mean is over the classes that its scenes have." * (measure == "miou"),
                    {f"{value} ({n})": Key(measure, "", tag, value) for value, n in own.items()},
                )

    def _front_note(self, dataset: str, known: Measures) -> str:
        data = self._analysis.data[dataset]
        if Key("boundary_f1") in known and not any(k.measure == "labelled_km2" for k in known):
            return "The pixel size is not known, so nothing is given in metres or km2."
        if Key("fronts") not in known:
            return ""
        drawn = all(source.front for source in data.manifest.sources_of("test").values())
        derived = "" if drawn else "Where no front line was drawn, it is taken from the labels. "
        return f"The front error leaves out missed fronts, so read the two together. {derived}"


def _mean(seeds: Sequence[Measures]) -> Measures:
    values = {key: [seed.get(key) for seed in seeds] for key in seeds[0]}
    return {
        key: None if None in own else statistics.fmean(value or 0 for value in own)
        for key, own in values.items()
    }


def _number(key: Key, value: float | None) -> Value:
    forms = {"miou": ".2f", "boundary_f1": ".2f", "front_error_m": ",.0f", "area_bias_km2": "+,.3g"}
    whole = value is not None and float(value).is_integer()
    if key.measure == "area_bias_km2" and abs(value or 0) >= 100:
        return formatted(value, "+,.0f")
    return formatted(value, forms.get(key.measure, ",.0f" if whole else ",.1f"))
