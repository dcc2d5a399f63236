"""Areas that are corrected for a map's errors, with their intervals, and the map's accuracy."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from cryobench.core.boxes import Box
from cryobench.core.errors import DataError, SettingsError
from cryobench.core.progress import count, few, log
from cryobench.datasets.pairs import VECTOR_SUFFIXES
from cryobench.experiment.exports import File
from cryobench.geo.surface import Surface
from cryobench.geo.vectors.features import Features
from cryobench.geo.vectors.overlay import read_overlay
from cryobench.mapping.accuracy.points import REFERENCE, Points
from cryobench.mapping.accuracy.reference import Reference, Truth, open_reference
from cryobench.mapping.accuracy.strata import Strata, read_strata
from cryobench.mapping.map_files import MapFile, by_tile, open_map, values_at
from cryobench.mapping.staging import staging
from cryobench.mapping.zones import Zones, as_zones
from cryobench.mapping.zoning import Zoning
from cryobench.metrics.stratified import FEWEST_POINTS, Stratified
from cryobench.render.tables import csv_text

_AREA = ("class", "mapped_km2", "area_km2", "low_km2", "high_km2", "observed", "points")
_SHARE = ("share", "share_low", "share_high")
_ACCURACY = (
    f"{kind}_{end}" for kind in ("users", "producers") for end in ("accuracy", "low", "high")
)
COLUMNS = (*_AREA, "standard_error_km2", *_SHARE, *_ACCURACY)
ZONE_COLUMNS = ("zone", *_AREA, *_SHARE)
Row = dict[str, Any]


@dataclass(frozen=True)
class Assessment:
    """`classes` are the rows of assessment.csv, and `zones` those of assessment.zones.csv, with
    None for what is not known. `counts` are points by mapped class and then true class, and
    `overall` is the share of the map that is right, with the ends of its 95 % interval."""

    classes: list[Row]
    zones: list[Row]
    counts: dict[str, dict[str, int]]
    overall: tuple[float, float, float]
    observed: float
    is_census: bool
    warnings: list[str]


def assess(
    map_file: File,
    points: "File | Reference",
    out: File | None = None,
    *,
    reference: "File | Reference | None" = None,
    zones: "Zones | File | None" = None,
    zone_field: str | None = None,
    skip_unlabelled: bool = False,
    classes: Sequence[str] = (),
    pixel_size: float | None = None,
) -> Assessment:
    """Estimate each class's true area, as `cryobench assess` does, and write it in `out` if given.

    `points` are those of `sample`, labelled by eye or else by `reference`. Polygons or a raster in
    their place are compared with every pixel.

        found = cryobench.assess("maps/scene.tif", "points.gpkg", "assessment")
        print(found.classes[1]["area_km2"], found.classes[1]["low_km2"])
    """
    features = None if isinstance(points, Reference) else points_in(Path(points))
    if features is None and reference is not None:
        raise SettingsError(f"--reference gives points their classes, and {points} holds no points")
    source, zones = points if features is None else reference, as_zones(zones, zone_field)
    with ExitStack() as stack:
        file = stack.enter_context(open_map(Path(map_file), classes, pixel_size))
        tally = _Tally(file, Zoning(zones, file.surface) if zones else None)
        given = source if source is None or isinstance(source, Reference) else Reference(source)
        truth = given and stack.enter_context(open_reference(given, file))
        if features is not None:
            found = tally.of_sample(features, truth, skip_unlabelled)
        else:
            assert truth
            found = tally.of_every_pixel(truth)
    for warning in found.warnings:
        log.warning("%s", warning)
    if out is not None:
        sources = {"points": features and features.path, "reference": given and given.file}
        made_from = {key: Path(path).name for key, path in sources.items() if path}
        _write(Path(out), found, {"map": file.path.name, "settings": file.settings, **made_from})
    return found


def points_in(path: Path) -> Features | None:
    """None if it holds polygons, or is a raster."""
    if not path.is_file():
        raise DataError(f"{path} is absent")
    if path.suffix.lower() not in VECTOR_SUFFIXES:
        return None
    features = read_overlay(path, None)
    if not len(features.ids):
        raise DataError(f"{path} is empty. Draw points with `cryobench sample`")
    return None if (shapely.get_dimensions(features.shapes) == 2).any() else features


class _Tally:
    """Points and their areas by zone, mapped class and true class. The last zone is the whole."""

    def __init__(self, file: MapFile, zoning: Zoning | None) -> None:
        self._file, self._zoning, self._warnings = file, zoning, list[str]()
        self._names = zoning.zones.names if zoning else []
        shape = len(self._names) + 1, len(file.classes), len(file.classes)
        self._counts, self._sizes = np.zeros(shape, np.int64), np.zeros(shape)

    def of_sample(self, features: Features, truth: Truth | None, skip: bool) -> Assessment:
        file, classes = self._file, self._file.classes
        strata = read_strata(file, self._zoning)
        points = Points(features, file, strata.key)
        if truth and points.has_labels:
            self._warnings.append(f"the labels in {features.path} are not used, but --reference")
        labels = values_at(truth, points.rows, points.cols) if truth else points.labels(classes)
        self._mind_missing(points, labels >= len(classes), bool(truth), skip)
        known = labels < len(classes)
        rows, cols, mapped, labels = (
            a[known] for a in (points.rows, points.cols, points.mapped, labels)
        )
        np.add.at(self._counts[-1], (mapped, labels), 1)
        for box, own in by_tile(rows, cols) if self._zoning else ():
            for zone, inside in self._in_zones(box, rows[own] - box.row, cols[own] - box.col):
                np.add.at(self._counts[zone], (mapped[own][inside], labels[own][inside]), 1)
        drawn = self._counts[-1].sum(axis=1)
        is_thin = drawn < np.minimum(strata.pixels, FEWEST_POINTS)
        if thin := [name for name, flag in zip(classes, is_thin, strict=True) if flag]:
            raise DataError(
                f"{features.path} has under {FEWEST_POINTS} labelled points where the map has "
                f"{few(thin)}, so the errors there are unknown. Label or draw more"
            )
        estimates = [
            Stratified(counts, sizes, counts.sum(axis=1) == pixels)
            for counts, sizes, pixels in zip(
                self._counts, strata.areas.sizes[:, :-1], strata.areas.pixels[:, :-1], strict=True
            )
        ]
        return self._assessment(strata, estimates, is_census=False)

    def of_every_pixel(self, truth: Truth) -> Assessment:
        number = len(self._file.classes)

        def add(box: Box, mapped: np.ndarray) -> None:
            labels, sizes = truth(box), self._file.surface.pixel_areas(box)
            pairs, known = mapped.astype(int) * number + labels, np.maximum(mapped, labels) < number
            zones = self._zoning.members(box) if self._zoning else ()
            for zone, slices, mask in ((-1, np.s_[:, :], True), *zones):
                own = known[slices] & mask
                for totals, weights in (self._counts, None), (self._sizes, sizes[slices][own]):
                    totals[zone].flat += np.bincount(pairs[slices][own], weights, number**2)

        strata = read_strata(self._file, self._zoning, add)
        if not self._counts[-1].any():
            raise DataError(f"the reference has no class anywhere that {self._file.path} has one")
        if (lacking := 1 - self._counts[-1].sum() / strata.pixels.sum()) > 0:
            self._warnings.append(
                f"the reference has no class on {100 * lacking:.3g} % of the map, which is left "
                "out of every area"
            )
        estimates = [Stratified(sizes, sizes.sum(axis=1), True) for sizes in self._sizes]
        return self._assessment(strata, estimates, is_census=True)

    def _in_zones(
        self, box: Box, rows: np.ndarray, cols: np.ndarray
    ) -> Iterator[tuple[int, np.ndarray]]:
        for zone, slices, mask in self._zoning.members(box) if self._zoning else ():
            whole = np.zeros((box.height, box.width), bool)
            whole[slices] = mask
            yield zone, whole[rows, cols]

    def _mind_missing(self, points: Points, blank: np.ndarray, by_file: bool, skip: bool) -> None:
        lack = "no class in the reference" if by_file else f"no label in `{REFERENCE}`"
        missing = [f"{points.named(blank)} with {lack}"] if blank.any() else []
        if deleted := points.deleted:
            missing.append(f"{count(len(deleted), 'deleted point')} ({few(deleted, 12)})")
        risk = "That biases the areas if they are the ones that were hard to tell"
        if missing and not skip:
            raise DataError(
                f"the sample has {' and '.join(missing)}. Label them, or leave them out with "
                f"--skip-unlabelled. {risk}"
            )
        self._warnings += [f"left out: {' and '.join(missing)}. {risk}"] if missing else []

    def _assessment(
        self, strata: Strata, estimates: list[Stratified], is_census: bool
    ) -> Assessment:
        file, whole = self._file, estimates[-1]
        shares = [zone.observed for zone in strata.areas.by_zone.values()]
        shares.append(file.observed(int(strata.pixels.sum())))
        totals = strata.areas.sizes[:, :-1].sum(axis=1).tolist()
        rows = [
            list(_rows(file.classes, file.surface, own, counts, observed))
            for own, counts, share, total in zip(
                estimates, self._counts, shares, totals, strict=True
            )
            for observed in [share * round(float(own.mapped.sum()) / (total or 1), 9)]
        ]
        for kind, ends in ("users", whole.users), ("producers", whole.producers):
            for end, values in zip(("accuracy", "low", "high"), ends, strict=True):
                for row, value in zip(rows[-1], values, strict=True):
                    row[f"{kind}_{end}"] = _known(value)
        right, low, high = (float(end[0]) for end in whole.overall)
        if right < 0.5:
            self._warnings.append("most of the map is called wrong. Check that no class is swapped")
        if not file.surface.has_size:
            self._warnings.append(
                "the map has no pixel size, so it has only shares. Give --pixel-size"
            )
        counts = (dict(zip(file.classes, row, strict=True)) for row in self._counts[-1].tolist())
        return Assessment(
            rows[-1],
            [{"zone": n} | row for n, own in zip(self._names, rows, strict=False) for row in own],
            dict(zip(file.classes, counts, strict=True)),
            (right, low, high),
            rows[-1][0]["observed"],
            is_census,
            self._warnings,
        )


def _rows(
    classes: Sequence[str], surface: Surface, found: Stratified, counts: np.ndarray, observed: float
) -> Iterator[Row]:
    total, areas, errors = found.mapped.sum() or np.nan, found.areas, found.standard_errors
    for index, name in enumerate(classes):
        own = [ends[index] if observed else np.nan for ends in areas]
        km2 = map(surface.km2, (found.mapped[index], *own))
        values = name, *km2, observed, int(counts[index].sum())
        yield {
            **dict(zip(_AREA, values, strict=True)),
            "standard_error_km2": surface.km2(errors[index]) if observed else None,
            **{key: _known(area / total) for key, area in zip(_SHARE, own, strict=True)},
        }


def _known(value: float) -> float | None:
    return None if np.isnan(value) else float(value)


def _write(folder: Path, found: Assessment, made_from: dict[str, Any]) -> None:
    facts = {"counts": found.counts, "overall_accuracy": found.overall, "warnings": found.warnings}
    texts = {
        "assessment.csv": csv_text(COLUMNS, found.classes),
        "assessment.json": json.dumps(made_from | facts, indent=2),
    } | ({"assessment.zones.csv": csv_text(ZONE_COLUMNS, found.zones)} if found.zones else {})
    with staging(folder) as (_, made):
        for name, text in texts.items():
            (made / name).write_bytes(text.encode())
    if not found.zones:
        (folder / "assessment.zones.csv").unlink(missing_ok=True)
