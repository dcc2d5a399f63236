"""`assess`: compare a map with the truth, at random points or at every pixel, and estimate its
areas from that. metrics/stratified.py has the estimator."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from itertools import compress, product
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import shapely

from cryobench.analysis.methods import of_assessment
from cryobench.analysis.reference import Reference, Truth, open_reference
from cryobench.analysis.sampling import REFERENCE, Points, read_strata
from cryobench.core.diagnostics import Diagnosed, Diagnostic
from cryobench.core.errors import DataError, File, SettingsError
from cryobench.core.hashing import content_key
from cryobench.core.progress import log
from cryobench.core.text import count, few
from cryobench.core.tiling import Box
from cryobench.geo.objects import Raster, Shapes, as_file, is_temporary, naming_objects
from cryobench.geo.vectors.features import Features
from cryobench.geo.vectors.placing import read_overlay
from cryobench.geo.vectors.sources import VECTOR_SUFFIXES
from cryobench.inference.trained_ground import trained_ground
from cryobench.metrics.stratified import FEWEST_IN_PART, FEWEST_POINTS, Estimates, Stratified
from cryobench.predict import map_files, zonal
from cryobench.predict.map_files import MapFile, open_map
from cryobench.predict.zonal import WHOLE, Areas, ZoneArea, Zones, Zoning
from cryobench.render.notebooks import Tabular
from cryobench.render.tables import csv_text
from cryobench.render.words import percent
from cryobench.storage.folder import FolderStore
from cryobench.storage.guard import OverwriteGuard, keep
from cryobench.storage.migrations import unrecorded_assessment

TABLE, FACTS, BY_ZONE = "assessment.csv", "assessment.json", "assessment.zones.csv"
METHODS = "assessment.methods.md"
_KM2 = ("mapped_km2", "area_km2", "low_km2", "high_km2")
_SEEN_KM2 = ("seen_mapped_km2", "seen_km2", "seen_low_km2", "seen_high_km2")
_AREA = ("class", *_KM2, "observed", "points")
_SHARE = ("share", "share_low", "share_high")
_ACCURACY = [
    f"{kind}_{end}" for kind in ("users", "producers") for end in ("accuracy", "low", "high")
]
_UNTRAINED = [f"untrained_{column}" for column in ("points", *_ACCURACY)]
_WORDS = ("note", "warnings")
COLUMNS = (*_AREA, "standard_error_km2", *_SHARE, *_ACCURACY, "trained_on", *_UNTRAINED, *_WORDS)
ZONE_COLUMNS = ("zone", *_AREA, *_SHARE, *_SEEN_KM2, *_WORDS)
# The row of a tally for the ground that was not trained on.
UNTRAINED = zonal.PART

Row = dict[str, Any]


@dataclass(frozen=True)
class Assessment(Diagnosed, Tabular):
    """A map's corrected areas and its accuracy, as `assess` returns them.

    A row is a dict by column, with None for what is not known. docs/areas.md lists the columns.
    `to_pandas` gives `classes` or `zones` as a DataFrame.

    Attributes:
        classes: The rows of assessment.csv, one for each class.
        zones: The rows of assessment.zones.csv, one for each zone and class. Empty with no zones.
        counts: The number of points, by mapped class and then by true class.
        overall: The share of the map that is right, then the two ends of its 95 % interval.
        observed: The share of the scene that these figures are about, from 0 to 1.
        is_census: True if every pixel was compared. `counts` are then pixels, and the intervals
            have no width.
        warnings: What to know before using the figures: the map's own warnings, and such as
            points that were left out.
        trained_on: The share of the assessed ground whose labels the model was trained or
            validated on, from 0 to 1. None if that is not known.
        untrained_overall: As `overall`, on the rest of the ground. None with too few points there.

    Example:
        found = cryobench.assess("maps/scene.tif", "points.gpkg")
        accuracy, low, high = found.overall
        missed = found.counts["other"]["glacier"]  # mapped as other, but truly glacier
    """

    _TABLES: ClassVar = {
        "classes": (*_AREA, "share", "users_accuracy", "producers_accuracy"),
        "zones": ("zone", *_AREA, "note"),
    }

    classes: list[Row]
    zones: list[Row]
    counts: dict[str, dict[str, int]]
    overall: tuple[float, float, float]
    observed: float
    is_census: bool
    diagnostics: list[Diagnostic]
    trained_on: float | None
    untrained_overall: tuple[float, float, float] | None

    def _sentences(self) -> list[str]:
        right, low, high = map(percent, self.overall)
        interval = "" if self.is_census else f" (95 % interval: {low} to {high})"
        return [
            f"{right} of the map is right{interval}. {self.classes[0]['note']}.",
            *super()._sentences(),
        ]


@naming_objects()
def assess(
    map_file: Raster,
    points: "Shapes | Raster | Reference",
    out: File | None = None,
    *,
    reference: "Shapes | Raster | Reference | None" = None,
    zones: "Zones | Shapes | None" = None,
    zone_field: str | None = None,
    skip_unlabelled: bool = False,
    classes: Sequence[str] = (),
    pixel_size: float | None = None,
    force: bool = False,
) -> Assessment:
    """Correct a map's areas by the true classes at random points, and give them 95 % intervals.

    This is what `cryobench assess` does, and docs/areas.md gives the method. The intervals cover
    the choice of points, and not errors in their labels. A GeoDataFrame may stand for any file of
    shapes, and a DataArray for the map or a raster.

    Args:
        map_file: The map that the points were drawn from.
        points: The file that `sample` wrote, labelled by eye unless `reference` is given. Polygons
            or a raster in its place are compared with every pixel, with no sampling error.
        out: A folder for assessment.csv, assessment.json, assessment.methods.md and, with zones,
            assessment.zones.csv. Without it, nothing is written.
        reference: Polygons or a raster that label the points, as a path or a `Reference`.
        zones: A file of polygons, or what `read_zones` gives, for the areas of each zone.
        zone_field: The field that names the zones, if `zones` is a file.
        skip_unlabelled: Go on without the points that have no label or were deleted. That biases
            the areas if they are the ones that were hard to tell.
        classes: The names of the map's values, in order, if the map has lost them.
        pixel_size: In metres, for a map with no georeferencing.
        force: Replace files in `out` that you edited, or that are the assessment of another map or
            by other points or another reference. They go to its folder kept/.

    Returns:
        An `Assessment`, with the corrected areas and the map's accuracy.

    Raises:
        CryobenchError: If a file cannot be read, if a point is unlabelled, misspelt, moved,
            deleted or from another map, or if a mapped class has under two labelled points. Also
            if `reference` is given and `points` holds no points, or if `out` holds files that only
            `force` replaces.

    Example:
        found = cryobench.assess("maps/scene.tif", "points.gpkg", "assessment")
        for row in found.classes:
            print(row["class"], row["area_km2"], row["low_km2"], row["high_km2"])
    """
    points = _in_a_file(points, "points")
    features = _points_in(Path(points.file), points.layer)
    if features is None and reference is not None:
        raise SettingsError(
            f"--reference gives points their classes, and {points.file} holds no points"
        )
    source, zones = points if features is None else reference, zonal.as_zones(zones, zone_field)
    with ExitStack() as stack:
        file = stack.enter_context(open_map(as_file(map_file, "map"), classes, pixel_size))
        tally = _Tally(file, Zoning(zones, file.surface) if zones else None)
        given = None if source is None else _in_a_file(source, "reference")
        truth = stack.enter_context(open_reference(given, file)) if given else None
        if features is not None:
            found = tally.of_sample(features, points.field or REFERENCE, truth, skip_unlabelled)
        else:
            assert truth
            found = tally.of_every_pixel(truth)
    for warning in found.warnings:
        log.warning("%s", warning)
    if out is not None:
        named = {"points": features and features.path, "reference": given and given.file}
        paths = {kind: Path(path) for kind, path in named.items() if path}
        facts: dict[str, Any] = {"map": file.path.name, "settings": file.settings}
        facts |= {kind: path.name for kind, path in paths.items()}
        facts["zones_key"] = zones and zones.key
        # Two people's labels of one draw are often in files of one name.
        places = [_place(path, file.path) for path in paths.values()]
        options = given and asdict(given) | {"file": None, "values": dict(given.values or {})}
        key = content_key(file.path.name, tally.key, places, options)
        how = paths.get("reference"), found.is_census, bool(found.zones), found.warnings
        _write(Path(out), found, facts, of_assessment(file, found.classes, *how), key, force)
    return found


def _in_a_file(given: Any, name: str) -> Reference:
    reference = given if isinstance(given, Reference) else Reference(given)
    return replace(reference, file=as_file(reference.file, name))


def _place(path: Path, map_path: Path) -> str:
    """What tells it from another file of its name, in this process and the next."""
    if is_temporary(path):
        return path.parent.name
    return os.path.relpath(path.resolve(), None if is_temporary(map_path) else map_path.resolve())


def _points_in(path: Path, layer: str | None) -> Features | None:
    """None if it holds polygons, or is a raster."""
    if not path.is_file():
        raise DataError(f"{path} is absent")
    if path.suffix.lower() not in VECTOR_SUFFIXES:
        return None
    features = read_overlay(path, layer, "Point")
    if not len(features.ids):
        raise DataError(f"{path} is empty. Draw points with `cryobench sample`")
    return None if (shapely.get_dimensions(features.shapes) == 2).any() else features


class _Tally:
    """Counts points by part, mapped class and true class. The parts are the zones, the ground that
    was not trained on, and the whole.

    `key` tells the map and the draw of points from others, once they have been read.
    """

    def __init__(self, file: MapFile, zoning: Zoning | None) -> None:
        self._file, self._diagnostics, self.key = file, list(file.diagnostics), ""
        self._trained = trained_ground(file.tags.get(map_files.TRAINED_ON), file.surface)
        self._mapped = Areas(file.surface, file.classes, zoning, self._is_untrained)
        self._counts = np.zeros((len(self._mapped.pixels), *[len(file.classes)] * 2), np.int64)

    def of_sample(
        self, features: Features, field: str, truth: Truth | None, skip: bool
    ) -> Assessment:
        file, classes, counts = self._file, self._file.classes, self._counts
        points = Points(features, file, key := read_strata(file, self._mapped), field)
        self.key, rows, cols = f"{key} {points.first}", points.rows, points.cols
        if truth and points.has_labels:
            self._warn("labels", f"the labels in {features.path} are not used, but --reference")
        labels = map_files.values_at(truth, rows, cols) if truth else points.labels(classes)
        known = labels < len(classes)
        self._mind_missing(points, ~known, bool(truth), skip)
        rows, cols, mapped, labels = (own[known] for own in (rows, cols, points.mapped, labels))
        np.add.at(counts[WHOLE], (mapped, labels), 1)
        for box, own in map_files.by_tile(rows, cols):
            for part, slices, mask in self._mapped.members(box):
                is_inside = np.zeros((box.height, box.width), bool)
                is_inside[slices] = mask
                inside = own[is_inside[rows[own] - box.row, cols[own] - box.col]]
                np.add.at(counts[part], (mapped[inside], labels[inside]), 1)
        sizes, pixels = self._mapped.sizes[:, :-1], self._mapped.pixels[:, :-1]
        is_thin = counts[WHOLE].sum(axis=1) < np.minimum(pixels[WHOLE], FEWEST_POINTS)
        if thin := few(list(compress(classes, is_thin))):
            raise DataError(
                f"{features.path} has under {FEWEST_POINTS} labelled points where the map has "
                f"{thin}, so the errors there are unknown. Label or draw more"
            )
        parts = zip(counts, sizes, counts.sum(axis=2) == pixels, strict=True)
        return self._assessment([Stratified(*part, counts[WHOLE]) for part in parts], False)

    def of_every_pixel(self, truth: Truth) -> Assessment:
        file, number = self._file, len(self._file.classes)
        names = [f"{mapped} {true}" for mapped, true in product(file.classes, repeat=2)]
        pairs = Areas(file.surface, names, self._mapped.zoning, self._is_untrained)

        def add(box: Box, mapped: np.ndarray) -> None:
            known = np.maximum(mapped, labels := truth(box)) < number
            pairs.add(box, np.where(known, mapped.astype(int) * number + labels, number**2))

        self.key = read_strata(file, self._mapped, add)
        self._counts[:] = pairs.pixels[:, :-1].reshape(-1, number, number)
        if not self._counts[WHOLE].any():
            raise DataError(f"the reference has no class anywhere that {file.path} has one")
        if (lacking := 1 - self._counts[WHOLE].sum() / self._mapped.pixels[WHOLE, :-1].sum()) > 0:
            where = f"on {100 * lacking:.3g} % of the map, which is left out of every area"
            self._warn("left out", f"the reference has no class {where}")
        sizes = pairs.sizes[:, :-1].reshape(-1, number, number)
        return self._assessment([Stratified(own, own.sum(axis=1), True) for own in sizes], True)

    def _is_untrained(self, box: Box) -> np.ndarray:
        """None is, if the ground that was trained on is not known."""
        if self._trained is None:
            return np.zeros((box.height, box.width), bool)
        return ~zonal.covered(self._trained, box)

    def _warn(self, code: str, message: str) -> None:
        self._diagnostics.append(Diagnostic(code, message, self._file.path.name))

    def _mind_missing(self, points: Points, blank: np.ndarray, by_file: bool, skip: bool) -> None:
        lack = "no class in the reference" if by_file else f"no label in `{points.field}`"
        missing = [f"{points.named(blank)} with {lack}"] if blank.any() else []
        if deleted := points.deleted:
            missing.append(f"{count(len(deleted), 'deleted point')} ({few(deleted, 12)})")
        risk = "That biases the areas if they are the ones that were hard to tell"
        if missing and not skip:
            raise DataError(
                f"the sample has {' and '.join(missing)}. Label them, or leave them out with "
                f"--skip-unlabelled. {risk}"
            )
        if missing:
            self._warn("left out", f"left out: {' and '.join(missing)}. {risk}")

    def _assessment(self, estimates: list[Stratified], is_census: bool) -> Assessment:
        file, whole, rest, mapped = self._file, estimates[WHOLE], estimates[UNTRAINED], self._mapped
        if (overall := _overall(whole))[0] < 0.5:
            self._warn("swapped", "most of the map is called wrong. Check that no class is swapped")
        if not file.surface.has_size:
            message = "the map has no pixel size, so it has only shares. Give --pixel-size"
            self._warn("no pixel size", message)

        def compared(part: int) -> float:
            """The share of its observed ground that has a class in the reference."""
            return round(estimates[part].mapped.sum() / (mapped.sizes[part, :-1].sum() or 1), 9)

        observed = float(file.observed(int(mapped.pixels[WHOLE, :-1].sum())) * compared(WHOLE))
        trained_on = None
        if self._trained is not None:
            trained_on = round(float(1 - rest.mapped.sum() / whole.mapped.sum()), 9)
        has_rest = bool(rest.mapped.any() and not rest.is_thin.any())
        rows = self._rows(WHOLE, whole, whole.areas, observed)
        on_rest = np.array([*rest.users, *rest.producers])
        on_rest[:3, rest.is_thin], on_rest[3:, :] = np.nan, on_rest[3:] if has_rest else np.nan
        accuracies = np.array([*whole.users, *whole.producers])
        for index, row in enumerate(rows):
            points = None if trained_on is None else int(self._counts[UNTRAINED, index].sum())
            row |= dict(zip(_ACCURACY, map(_known, accuracies[:, index]), strict=True))
            row |= dict(zip(_UNTRAINED, (points, *map(_known, on_rest[:, index])), strict=True))
            row["standard_error_km2"] = file.surface.km2(whole.standard_errors[index])
            row |= {"trained_on": trained_on, "note": _trained_in_words(trained_on, has_rest)}
        zones = [
            {"zone": name} | row
            for part, (name, zone) in enumerate(mapped.by_zone.items())
            for row in self._zone_rows(part, estimates[part], zone.observed * compared(part))
        ]
        counts = {
            name: dict(zip(file.classes, row, strict=True))
            for name, row in zip(file.classes, self._counts[WHOLE].tolist(), strict=True)
        }
        of_rest = trained_on, _overall(rest) if has_rest else None
        return Assessment(
            rows, zones, counts, overall, observed, is_census, self._diagnostics, *of_rest
        )

    def _zone_rows(self, part: int, found: Stratified, observed: float) -> Iterator[Row]:
        classes, areas = self._file.classes, found.better_areas
        seen = ZoneArea({}, dict(zip(classes, found.mapped, strict=True)), observed)
        thin = few(list(compress(classes, found.is_thin)))
        for index, row in enumerate(self._rows(part, found, areas, float(observed))):
            row |= dict(zip(_SEEN_KM2, [row[column] for column in _KM2], strict=True))
            notes = []
            if not observed or seen.whole_km2(row["class"]) is None:
                row |= dict.fromkeys(_KM2)
                notes.append(f"only {percent(observed)} observed" if observed else "not observed")
            if observed and np.isnan(areas.value[index]):
                notes.append(
                    "not corrected: the points do not show the mapped area to be wrong"
                    if found.has_enough[index]
                    else f"not corrected: under {FEWEST_IN_PART} points where the map has {thin}"
                )
            yield row | {"note": "; ".join(notes) or None}

    def _rows(self, part: int, found: Stratified, areas: Estimates, observed: float) -> list[Row]:
        total, rows = found.mapped.sum() or np.nan, []
        for index, name in enumerate(self._file.classes):
            own = [ends[index] if observed else np.nan for ends in (found.mapped, *areas)]
            points = int(self._counts[part, index].sum())
            values = name, *map(self._file.surface.km2, own), observed, points
            rows.append(
                dict(zip(_AREA, values, strict=True))
                | {key: _known(area / total) for key, area in zip(_SHARE, own[1:], strict=True)}
                | {"warnings": map_files.in_one_line(self._diagnostics) or None}
            )
        return rows


def _trained_in_words(share: float | None, has_rest: bool) -> str:
    if share is None:
        return "How much of this ground the model was trained on is not known"
    if not share:
        return "The model was trained on none of this ground"
    lacking = "" if has_rest or share >= 1 else ". The rest has too few points for its own accuracy"
    meaning = "says little of" if share > 0.5 else "may be higher than on"
    return (
        f"The model was trained or validated on {percent(share)} of this ground, so its accuracy "
        f"here {meaning} other ground{lacking}"
    )


def _overall(found: Stratified) -> tuple[float, float, float]:
    right, low, high = (float(end[0]) for end in found.overall)
    return right, low, high


def _known(value: float) -> float | None:
    return None if np.isnan(value) else float(value)


def _write(
    folder: Path, found: Assessment, facts: dict[str, Any], methods: bytes, key: str, force: bool
) -> None:
    """`facts` and `key` are of what it was made from. An earlier table by zone stays while it is
    true. Otherwise it goes to kept/, unless the new one is of the same zones."""
    facts |= {
        "counts": found.counts,
        "overall_accuracy": found.overall,
        "trained_on": found.trained_on,
        "untrained_overall_accuracy": found.untrained_overall,
        "note": found.classes[0]["note"],
        "warnings": found.warnings,
    }
    guard = OverwriteGuard(
        folder,
        "assessment",
        force,
        source=key,
        of_another="the assessment of another map, or by other points or another reference",
        unrecorded=lambda: unrecorded_assessment(_earlier_facts(folder), facts, key),
    )
    files, earlier_zones = FolderStore(folder), _earlier_facts(folder).get("zones_key")
    contents = {TABLE: csv_text(COLUMNS, found.classes).encode(), METHODS: methods}
    if found.zones:
        contents[BY_ZONE] = csv_text(ZONE_COLUMNS, found.zones).encode()
    kept, is_ours = guard.check([FACTS, *contents]), guard.is_intact(BY_ZONE)
    if is_ours and found.zones and facts["zones_key"] != earlier_zones:
        keep(files, {BY_ZONE} - {*kept})
    elif is_ours and not (found.zones or kept) and contents[TABLE] == files.read_bytes(TABLE):
        contents[BY_ZONE], facts["zones_key"] = files.read_bytes(BY_ZONE) or b"", earlier_zones
    with guard.replacing() as (_, made):
        for name, content in (contents | {FACTS: json.dumps(facts, indent=2).encode()}).items():
            (made / name).write_bytes(content)


def _earlier_facts(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        facts = dict(json.loads((folder / FACTS).read_bytes()))
        return facts if {"map", "counts", "overall_accuracy"} <= facts.keys() else {}
    return {}
