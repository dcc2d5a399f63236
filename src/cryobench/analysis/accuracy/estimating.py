"""Compare a map with the truth at points or at every pixel, and estimate its areas from that."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from cryobench.analysis.accuracy.sampling import Points, Strata, read_strata
from cryobench.core.errors import DataError, File, SettingsError, unknown
from cryobench.core.labels import IGNORED, NOT_PREDICTED, Legend, UndeclaredValuesError
from cryobench.core.progress import count, few, log
from cryobench.core.tiling import Box
from cryobench.geo.images import MASK_BAND_COUNTS, LabelRules, RasterMask, open_layer
from cryobench.geo.labels.opening import shape_mask
from cryobench.geo.vectors.features import Features
from cryobench.geo.vectors.sources import VECTOR_SUFFIXES
from cryobench.inference.trained_ground import trained_ground
from cryobench.metrics.stratified import FEWEST_IN_PART, FEWEST_POINTS, Estimates, Stratified
from cryobench.predict.map_files import TRAINED_ON, MapFile, by_tile, tagged_classes, values_at
from cryobench.predict.zonal import Areas, Member, ZoneArea, Zoning, covered
from cryobench.render.areas import percent

# Gives the map's class indices in a box, with IGNORED where the reference has none.
Truth = Callable[[Box], np.ndarray]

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
# The parts of a map that are tallied after its zones.
UNTRAINED, WHOLE = -2, -1
Row = dict[str, Any]


@dataclass(frozen=True)
class Reference:
    """A file of true classes for `assess`, with the options that say how to read it.

    The file may be in any form that labels may have. If it needs no options, `assess` takes its
    path alone. Nothing is read or checked until then.

    Args:
        file: Polygons or a raster. It may also be the points of `sample`, to name their `field`
            or `layer`.
        field: The field that holds each feature's class.
        inside: The class of all the polygons, if there is no `field`. By default, the map's last.
        outside: The class of the ground around the polygons, or "ignore" to leave it out. With no
            `field`, a map of over two classes needs both `inside` and `outside`.
        layer: The layer to read, if the file has several.
        where: A filter in OGR SQL that chooses among the polygons.
        values: Each class's value in a raster. By default, the value that the raster's own tags
            give it, or else the map's. The key "ignore" names a value to leave out.

    Example:
        outlines = cryobench.Reference("rgi.gpkg", inside="glacier")
        raster = cryobench.Reference("truth.tif", values={"land": 0, "lake": 255})
        found = cryobench.assess("maps/scene.tif", "points.gpkg", reference=outlines)
    """

    file: File
    field: str | None = None
    inside: str | None = None
    outside: str | None = None
    layer: str | None = None
    where: str | None = None
    values: Mapping[str, int] | None = None


@contextmanager
def open_reference(reference: Reference, file: MapFile) -> Iterator[Truth]:
    path = Path(reference.file)
    for name in (reference.inside, reference.outside, *(reference.values or ())):
        if name not in (None, "ignore", *file.classes):
            raise SettingsError(f"the map has an {unknown('label', name, file.classes)}")
    if path.suffix.lower() in VECTOR_SUFFIXES:
        yield _polygons(path, reference, file)
        return
    with open_layer(path, None, MASK_BAND_COUNTS) as layer:
        own = tagged_classes(layer) or file.classes
        if not reference.values and (strange := [name for name in own if name not in file.classes]):
            raise DataError(f"{path} has classes that the map lacks: {few(strange)}. Give --values")
        values = reference.values or {name: value for value, name in enumerate(own)}
        codes = {name: [values[name]] if name in values else [] for name in file.classes}
        # 255 often marks the polygons that were burnt in, so it is no data only where tagged so.
        ignored = [NOT_PREDICTED] * bool(tagged_classes(layer))
        legend = Legend(codes, [values["ignore"]] if "ignore" in values else ignored)
        mask = RasterMask(layer, file.layer, LabelRules(legend, where=reference.where))

        def read(box: Box) -> np.ndarray:
            try:
                return mask.read(box)
            except UndeclaredValuesError as error:
                example = ",".join(f"{name}={n}" for n, name in enumerate(file.classes))
                raise DataError(
                    f"{error.fact}. Give each one's, as in --values {example}"
                ) from error

        yield read


def _polygons(path: Path, reference: Reference, file: MapFile) -> Truth:
    classes, inside, outside = list(file.classes), reference.inside, reference.outside
    if reference.field is None:
        if len(classes) > 2 and not (inside and outside):
            raise SettingsError(
                f"the map has {len(classes)} classes. Name the field that holds each polygon's "
                "with --field, or give --inside and --outside"
            )
        inside = inside or next(name for name in reversed(classes) if name != outside)
        if inside in (outside, "ignore"):
            raise SettingsError("--inside is a class, and --outside another one or `ignore`")
        log.info("the polygons of %s are taken as '%s'", path.name, inside)
        # Labels without a field take the last class.
        classes.append(classes.pop(classes.index(inside)))
    legend = Legend({name: [value] for value, name in enumerate(classes)})
    rules = LabelRules(legend, reference.layer, reference.field, outside, reference.where)
    mask = shape_mask(path, file.layer, rules)
    for note in mask.notes:
        log.warning(
            "%s: %s %s: %s", path, count(note.number, note.noun), note.fact, few(note.cases)
        )
    where, (height, width) = file.surface.where, file.shape
    corners = np.column_stack(where.to_map(np.array([0, width] * 2), np.repeat([0, height], 2)))
    frame = shapely.multipoints(corners).convex_hull
    if where.crs and not shapely.intersects(mask.placed.shapes, frame).any():
        raise DataError(f"no polygon of {path} lies on {file.path}. Check their coordinates")
    indices = np.full(256, IGNORED, np.uint8)
    indices[: len(classes)] = list(map(file.classes.index, classes))
    return lambda box: indices[mask.read(box)]


@dataclass(frozen=True)
class Assessment:
    """A map's corrected areas and its accuracy, as `assess` returns them.

    A row is a dict by column, with None for what is not known. docs/areas.md lists the columns.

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

    classes: list[Row]
    zones: list[Row]
    counts: dict[str, dict[str, int]]
    overall: tuple[float, float, float]
    observed: float
    is_census: bool
    warnings: list[str]
    trained_on: float | None = None
    untrained_overall: tuple[float, float, float] | None = None


class Tally:
    """Points and their areas by part, mapped class and true class. The parts are the zones, the
    ground that was not trained on, and the whole.

    `key` tells the map and the draw of points from others, once they have been read.
    """

    def __init__(self, file: MapFile, zoning: Zoning | None) -> None:
        self._file, self._zoning, self._warnings = (
            file,
            zoning,
            file.warnings,
        )
        self._trained, self.key = trained_ground(file.tags.get(TRAINED_ON), file.surface), ""
        self._names = zoning.zones.names if zoning else []
        shape = len(self._names) + 2, len(file.classes), len(file.classes)
        self._counts, self._sizes = np.zeros(shape, np.int64), np.zeros(shape)

    def of_sample(
        self, features: Features, field: str, truth: Truth | None, skip: bool
    ) -> Assessment:
        file, classes = self._file, self._file.classes
        untrained = Areas(file.surface, classes, None)

        def add(box: Box, mapped: np.ndarray) -> None:
            untrained.add(box, np.where(self._is_untrained(box), mapped, NOT_PREDICTED))

        strata = read_strata(file, self._zoning, add)
        points = Points(features, file, strata.key, field)
        self.key = f"{strata.key} {points.first}"
        if truth and points.has_labels:
            self._warnings.append(f"the labels in {features.path} are not used, but --reference")
        labels = values_at(truth, points.rows, points.cols) if truth else points.labels(classes)
        self._mind_missing(points, labels >= len(classes), bool(truth), skip)
        known = labels < len(classes)
        rows, cols, mapped, labels = (
            a[known] for a in (points.rows, points.cols, points.mapped, labels)
        )
        for box, own in by_tile(rows, cols):
            for part, slices, mask in self._parts(box):
                is_inside = np.zeros((box.height, box.width), bool)
                is_inside[slices] = mask
                inside = own[is_inside[rows[own] - box.row, cols[own] - box.col]]
                np.add.at(self._counts[part], (mapped[inside], labels[inside]), 1)
        drawn = self._counts[WHOLE].sum(axis=1)
        is_thin = drawn < np.minimum(strata.pixels, FEWEST_POINTS)
        if thin := [name for name, flag in zip(classes, is_thin, strict=True) if flag]:
            raise DataError(
                f"{features.path} has under {FEWEST_POINTS} labelled points where the map has "
                f"{few(thin)}, so the errors there are unknown. Label or draw more"
            )
        sizes = np.insert(strata.areas.sizes, WHOLE, untrained.sizes, axis=0)[:, :-1]
        pixels = np.insert(strata.areas.pixels, WHOLE, untrained.pixels, axis=0)[:, :-1]
        estimates = [
            Stratified(counts, own, counts.sum(axis=1) == all_pixels, self._counts[WHOLE])
            for counts, own, all_pixels in zip(self._counts, sizes, pixels, strict=True)
        ]
        return self._assessment(strata, estimates, is_census=False)

    def of_every_pixel(self, truth: Truth) -> Assessment:
        number = len(self._file.classes)

        def add(box: Box, mapped: np.ndarray) -> None:
            labels, sizes = truth(box), self._file.surface.pixel_areas(box)
            pairs, known = mapped.astype(int) * number + labels, np.maximum(mapped, labels) < number
            for part, slices, mask in self._parts(box):
                own = known[slices] & mask
                for totals, weights in (self._counts, None), (self._sizes, sizes[slices][own]):
                    totals[part].flat += np.bincount(pairs[slices][own], weights, number**2)

        strata = read_strata(self._file, self._zoning, add)
        self.key = strata.key
        if not self._counts[WHOLE].any():
            raise DataError(f"the reference has no class anywhere that {self._file.path} has one")
        if (lacking := 1 - self._counts[WHOLE].sum() / strata.pixels.sum()) > 0:
            self._warnings.append(
                f"the reference has no class on {100 * lacking:.3g} % of the map, which is left "
                "out of every area"
            )
        estimates = [Stratified(sizes, sizes.sum(axis=1), True) for sizes in self._sizes]
        return self._assessment(strata, estimates, is_census=True)

    def _parts(self, box: Box) -> Iterator[Member]:
        yield Member(WHOLE, np.s_[:, :], np.ones((box.height, box.width), bool))
        yield Member(UNTRAINED, np.s_[:, :], self._is_untrained(box))
        yield from self._zoning.members(box) if self._zoning else ()

    def _is_untrained(self, box: Box) -> np.ndarray:
        """None is, if the ground that was trained on is not known."""
        if self._trained is None:
            return np.zeros((box.height, box.width), bool)
        return ~covered(self._trained, box)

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
        self._warnings += [f"left out: {' and '.join(missing)}. {risk}"] if missing else []

    def _assessment(
        self, strata: Strata, estimates: list[Stratified], is_census: bool
    ) -> Assessment:
        file, whole, rest = self._file, estimates[WHOLE], estimates[UNTRAINED]
        right, low, high = _overall(whole)
        if right < 0.5:
            self._warnings.append("most of the map is called wrong. Check that no class is swapped")
        if not file.surface.has_size:
            self._warnings.append(
                "the map has no pixel size, so it has only shares. Give --pixel-size"
            )

        def compared(part: int) -> float:
            """The share of its observed ground that has a class in the reference."""
            return round(
                estimates[part].mapped.sum() / (strata.areas.sizes[part, :-1].sum() or 1), 9
            )

        observed = float(file.observed(int(strata.pixels.sum())) * compared(WHOLE))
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
            for part, (name, zone) in enumerate(strata.areas.by_zone.items())
            for row in self._zone_rows(part, estimates[part], zone.observed * compared(part))
        ]
        counts = (dict(zip(file.classes, row, strict=True)) for row in self._counts[WHOLE].tolist())
        return Assessment(
            rows,
            zones,
            dict(zip(file.classes, counts, strict=True)),
            (right, low, high),
            observed,
            is_census,
            self._warnings,
            trained_on,
            _overall(rest) if has_rest else None,
        )

    def _zone_rows(self, part: int, found: Stratified, observed: float) -> Iterator[Row]:
        classes, areas = self._file.classes, found.better_areas
        seen = ZoneArea({}, dict(zip(classes, found.mapped, strict=True)), observed)
        thin = few([name for name, flag in zip(classes, found.is_thin, strict=True) if flag])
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
                | {"warnings": "; ".join(self._warnings) or None}
            )
        return rows


def _trained_in_words(share: float | None, has_rest: bool) -> str:
    if share is None:
        return "How much of this ground the model was trained on is not known"
    if not share:
        return "The model was trained on none of this ground"
    lacking = "" if has_rest or share >= 1 else ". The rest has too few points for its own accuracy"
    return (
        f"The model was trained or validated on {percent(share)} of this ground, so its accuracy "
        f"here says little of other ground{lacking}"
    )


def _overall(found: Stratified) -> tuple[float, float, float]:
    right, low, high = (float(end[0]) for end in found.overall)
    return right, low, high


def _known(value: float) -> float | None:
    return None if np.isnan(value) else float(value)
