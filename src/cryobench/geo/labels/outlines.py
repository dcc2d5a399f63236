"""Labels from georeferenced shapes, GLIMS's among them, in any format and coordinate system."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import shapely

from cryobench.core.diagnostics import Diagnostic, counted
from cryobench.core.errors import DataError, unknown
from cryobench.core.labels import IGNORED
from cryobench.geo.images import LabelRules
from cryobench.geo.labels.classes import STRAY, ShapeMask, Spots, labels_of, refuse_strays
from cryobench.geo.rasters import Layer
from cryobench.geo.vectors.features import (
    FOLDER,
    Features,
    Polygons,
    are_spots,
    as_text,
    fields_in,
    layers_in,
    matching,
    nothing_matches,
    polygons_of,
    read_features,
    spots_of,
)
from cryobench.geo.vectors.globe import Wrap, moved, offsets, polygons_in, without, wrap_of
from cryobench.geo.vectors.placing import place, place_spots
from cryobench.geo.vectors.sources import files_of

LINE_TYPE = "line_type"
GLACIER, ROCK, DEBRIS = "glac_bound", "intrnl_rock", "debris_cov"
# What tells one outline of a glacier from another, the surer first.
SURVEY_FIELDS = ("src_date", "anlys_id")

# An outcrop's outline may stray a little over its glacier's.
LEAST_INSIDE = 0.95
MOST_FIELDS_NAMED = 3
# Where `suggest`, `sample` and most people put a class.
CLASS_FIELDS = ("class", "reference", "label")


class Outlines:
    """A vector file with a class for each feature. Points lie over lines, and lines over polygons.
    Among shapes of one kind, a later class wins an overlap."""

    def __init__(self, path: Path, rules: LabelRules) -> None:
        features = read_features(path, rules.layer)
        chosen, types = matching(features, rules.where), line_types(features)
        takes_spots = rules.role is not None and types is None
        is_spot = are_spots(features.shapes) & chosen & takes_spots
        has_polygons = (chosen & (shapely.get_dimensions(features.shapes) == 2)).any()
        # Pins and paths share a KML file with its outlines as a matter of course.
        is_spot &= not (features.is_kml and has_polygons)
        self._lacks_field = _lacks_field(features, rules)
        rules = replace(rules, field=_class_field(features, rules, is_spot.any(), chosen))
        labels, is_blank = _labels(features, rules), np.zeros_like(chosen)
        if takes_spots and rules.field is not None:
            is_blank = chosen & np.array(
                [not as_text(v) for v in features.values(rules.field)], bool
            )
        # What a first file has outlined, and not yet named, must not pass for the ground outside.
        labels[is_blank] = IGNORED
        if types is not None:
            polygons, labels, on_top = glims_polygons(features, types, chosen, labels, rules.where)
        else:
            is_area = chosen & ~is_spot & ~(is_blank & (rules.role == "later"))
            polygons, on_top = polygons_of(features, np.flatnonzero(is_area)), ~is_blank
        spots, of_spots = spots_of(features, np.flatnonzero(is_spot & ~is_blank))
        if rules.field is not None:
            rows = np.union1d(polygons.rows, of_spots)
            strays = features.values(rules.field)[rows[labels[rows] == STRAY]]
            what = "features" if len(spots) else "polygons"
            refuse_strays(path, f"{what} have {rules.field} values", strays, rules.legend)
        order = np.lexsort((labels[of_spots], -shapely.get_dimensions(spots)))
        self._spots, self._spot_labels = spots[order], labels[of_spots][order].astype(np.uint8)

        self._kind: Literal["polygons", "spots", "empty"] = "polygons" if len(chosen) else "empty"
        if takes_spots and not has_polygons and (is_spot.any() or _is_flat(features.geometry)):
            self._kind, rules = "spots", _around_spots(features, spots, rules)
        blank = features.named(np.flatnonzero(is_blank))
        self._diagnostics = [
            *polygons.diagnostics,
            *_folders_as_one(polygons, rules),
            *counted(path, "not labelled yet", "feature", "passed over, with no class yet", blank),
            *_layers_left_out(features, rules),
        ]
        if types is None:
            self._diagnostics += _nesting(polygons, labels, list(rules.legend.classes))
        if rules.where is not None and len(chosen) and not chosen.any():
            # One image's own file may well have nothing of the kind, so the survey decides.
            message = nothing_matches(features, rules.where)
            self._diagnostics.append(Diagnostic("nothing matches", message, str(path), "error"))
        order = np.lexsort((labels[polygons.rows], on_top[polygons.rows]))
        self._polygons = replace(polygons, shapes=polygons.shapes[order], rows=polygons.rows[order])
        self._labels, self._rules = labels[self._polygons.rows].astype(np.uint8), rules
        self._has_first_class = 0 in self._labels

    def on(self, image: Layer) -> ShapeMask:
        path = self._polygons.features.path
        if image.grid is None or image.grid.crs is None:
            raise DataError(
                f"{image.path} is not georeferenced, so the polygons of {path} cannot be placed "
                "on it. Georeference it, or use raster masks, LabelMe or COCO"
            )
        placed = place(self._polygons, image.grid, image.shape)
        crs, spots = self._polygons.features.crs, None
        if len(self._spots):
            spots = Spots(place_spots(self._spots, crs, image.grid, image.shape), self._spot_labels)
        return ShapeMask(
            files_of(path),
            placed,
            self._labels,
            self._rules,
            self._has_first_class,
            self._diagnostics,
            spots=spots,
            kind=self._kind,
            lacks_field=self._lacks_field,
        )


def _is_flat(geometry: str) -> bool:
    return "Point" in geometry or "Line" in geometry


def _around_spots(features: Features, spots: np.ndarray, rules: LabelRules) -> LabelRules:
    """Lines may be all that there is of a thin class, such as streams. Points never are."""
    if rules.outside == "ignore" or not (rules.outside or rules.is_complete):
        return replace(rules, outside="ignore")
    if not len(spots) or 0 in shapely.get_dimensions(spots):
        raise DataError(
            f"{features.path} has no polygon, and a point says nothing of the ground around it. "
            f"Remove `{'outside' if rules.outside else 'labelled'}`, or list a file of outlines "
            "first in `masks`"
        )
    return rules


def _layers_left_out(features: Features, rules: LabelRules) -> list[Diagnostic]:
    layers = layers_in(features.path) if rules.role and rules.layer is None else {}
    cases = [name for name, kind in layers.items() if _is_flat(kind) and len(layers) > 1]
    fact = "of points or lines left out. To use one, save it as a file, and add that to `masks`"
    return counted(features.path, "labels left out", "layer", fact, cases)


def _lacks_field(features: Features, rules: LabelRules) -> str | None:
    if rules.field is None or features.column(rules.field) is not None:
        return ""
    fault = f"{features.path}: {unknown('field', rules.field, features.columns)}"
    return fault if len(features.ids) else None


def _class_field(
    features: Features, rules: LabelRules, has_spots: bool, chosen: np.ndarray
) -> str | None:
    """None if every feature is of the last class."""
    is_one_of_several = rules.role in ("first", "later")
    if rules.field and (features.column(rules.field) is not None or not is_one_of_several):
        return rules.field
    if not (has_spots or rules.role == "later" or rules.field or rules.outside == "ignore"):
        return None
    columns = {name: own for name in CLASS_FIELDS if (own := features.column(name)) is not None}
    if columns:
        # Beside one that she filled in, there may be one that she left empty.
        return max(columns, key=lambda name: any(map(as_text, columns[name])))
    classes = list(rules.legend.classes)
    for name, column in features.columns.items():
        named = [text for text in map(as_text, column[chosen]) if text[:1].isalpha()]
        if set(labels_of(named, rules.legend).tolist()) - {STRAY, len(classes) - 1}:
            raise DataError(
                f"{features.path} would all be '{classes[-1]}', but its field `{name}` names other "
                f"classes. Set `field: {name}`, or rename the field to `class`"
            )
    return None


def _labels(features: Features, rules: LabelRules) -> np.ndarray:
    legend = rules.legend
    if rules.field is not None:
        return labels_of(features.values(rules.field).tolist(), legend)
    last, codes = list(legend.classes.items())[-1]
    if 0 in codes:
        raise DataError(
            f"the polygons of {features.path} would be the last class, '{last}', whose value "
            "0 suggests the background. List the polygons' class last"
        )
    return np.full(len(features.ids), len(legend.classes) - 1)


def _folders_as_one(polygons: Polygons, rules: LabelRules) -> list[Diagnostic]:
    features = polygons.features
    if not features.is_kml or rules.field or rules.where:
        return []
    folders = list(dict.fromkeys(features.columns[FOLDER][polygons.rows]))
    fact = (
        f"read as one class, '{list(rules.legend.classes)[-1]}'. If they differ, choose with "
        f"`layer` or `where`, or set `field: {FOLDER}`"
    )
    return (
        counted(features.path, "KML folders", "folder", fact, folders) if len(folders) > 1 else []
    )


def line_types(features: Features) -> np.ndarray | None:
    """None unless the file has GLIMS's glaciers."""
    column = features.column(LINE_TYPE)
    types = np.array([str(value).strip().lower() for value in (() if column is None else column)])
    return types if GLACIER in types.tolist() else None


def glims_polygons(
    features: Features, types: np.ndarray, chosen: np.ndarray, labels: np.ndarray, where: str | None
) -> tuple[Polygons, np.ndarray, np.ndarray]:
    """The polygons to draw, with the rock cut out of the ice. Then, for each feature, its label
    and whether it is drawn over the glaciers whatever the order of the classes."""
    labels, is_glacier = labels.copy(), types == GLACIER
    of_glaciers = np.unique(labels[is_glacier])
    has_own_class = ~is_glacier & (labels != STRAY) & ~np.isin(labels, of_glaciers)
    if len(of_glaciers) == 1:
        labels[(types == DEBRIS) & (labels == STRAY)] = of_glaciers[0]
    is_ice = chosen & (is_glacier | (types == DEBRIS))
    is_hole = (types == ROCK) & ~(has_own_class & chosen) & is_ice.any()
    asked_for = LINE_TYPE in map(str.lower, fields_in(where, features))
    drawn = chosen & ~is_hole & (is_ice | has_own_class | asked_for)

    polygons = polygons_of(features, np.flatnonzero(drawn))
    rock = polygons_of(features, np.flatnonzero(is_hole))
    left_out = np.flatnonzero(chosen & ~drawn & ~is_hole)
    fact = (
        f"left out as neither glacier nor its rock ({LINE_TYPE} "
        f"{', '.join(np.unique(types[left_out]))}). To use any, set `field: {LINE_TYPE}` or `where`"
    )
    diagnostics = [
        *polygons.diagnostics,
        *(found for found in rock.diagnostics if found not in polygons.diagnostics),
        *counted(features.path, "labels left out", "feature", fact, features.named(left_out)),
        *_several_dates(features, np.flatnonzero(chosen & is_glacier)),
    ]
    shapes = _without_rock(polygons, is_ice, rock, chosen, _surveys(features, where))
    shapes, index = polygons_in(shapes)
    polygons = replace(polygons, shapes=shapes, rows=polygons.rows[index], diagnostics=diagnostics)
    return polygons, labels, has_own_class & (types != "basin_bound")


def _surveys(features: Features, where: str | None) -> np.ndarray:
    """For each feature, what its rock has in common with it."""
    columns = [found for name in SURVEY_FIELDS if (found := features.column(name)) is not None]
    # Without GLIMS's own dates, the filter may name the user's. An area is no date.
    named = [features.columns[k] for k in fields_in(where, features) if k.lower() != LINE_TYPE]
    columns = columns[:1] or [column for column in named if column.dtype.kind != "f"]
    return np.array([str([str(c[row]) for c in columns]) for row in range(len(features.ids))])


def _without_rock(
    polygons: Polygons, is_ice: np.ndarray, rock: Polygons, chosen: np.ndarray, surveys: np.ndarray
) -> np.ndarray:
    """Rock is matched by place and date, because it may carry a neighbouring glacier's id."""
    wrap, shapes = wrap_of(polygons.features.crs), polygons.shapes.copy()
    stones, hosts = np.concatenate(
        [polygons.tree.query(moved(rock.shapes, east), "intersects") for east in offsets(wrap)], 1
    )
    # A small glacier may lie on a large outcrop.
    fits = shapely.area(rock.shapes)[stones] < shapely.area(shapely.convex_hull(shapes))[hosts]
    fits &= is_ice[polygons.rows[hosts]]
    stones, hosts = stones[fits], hosts[fits]
    same = surveys[rock.rows[stones]] == surveys[polygons.rows[hosts]]
    has_no_match = chosen[rock.rows[stones]] & ~np.isin(stones, stones[same])
    holes = defaultdict(list)
    for stone, host in zip(stones[same | has_no_match], hosts[same | has_no_match], strict=True):
        holes[host].append(stone)
    for host, found in holes.items():
        shapes[host] = without(shapes[host], rock.shapes[found], wrap)
    return shapes


def _several_dates(features: Features, rows: np.ndarray) -> list[Diagnostic]:
    if (glaciers := features.column("glac_id")) is None:
        return []
    for name in SURVEY_FIELDS:
        if (column := features.column(name)) is None:
            continue
        found = defaultdict(set)
        for row in rows:
            found[glaciers[row]].add(str(column[row]).partition("T")[0])
        cases = [f"{k} ({', '.join(sorted(v))})" for k, v in found.items() if k and len(v) > 1]
        if cases:
            fact = (
                f"outlined more than once, so ice in any of the outlines counts. Choose those of "
                f"your images' date with `where`, by `{name}`"
            )
            return counted(features.path, "several dates", "glacier", fact, cases)
    return []


def nested(shapes: np.ndarray, wrap: Wrap | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The indices of each shape that lies inside a larger one, and of that one."""
    areas, points = shapely.area(shapes), shapely.point_on_surface(shapes)
    inners, outers = [], []
    for east in offsets(wrap):
        outer, inner = shapely.STRtree(moved(points, east)).query(shapes, "intersects")
        smaller = areas[inner] < LEAST_INSIDE * areas[outer]
        inner, outer = inner[smaller], outer[smaller]
        hosts, index = np.unique(outer, return_inverse=True)
        shared = shapely.intersection(
            shapely.make_valid(moved(shapes[inner], east)), shapely.make_valid(shapes[hosts])[index]
        )
        inside = shapely.area(shared) >= LEAST_INSIDE * areas[inner]
        inners.append(inner[inside])
        outers.append(outer[inside])
    return np.concatenate(inners), np.concatenate(outers)


def _nesting(polygons: Polygons, labels: np.ndarray, classes: Sequence[str]) -> list[Diagnostic]:
    """The inner polygons that leave no mark on the labels. `labels` are by feature."""
    features = polygons.features
    inner, outer = (polygons.rows[i] for i in nested(polygons.shapes, wrap_of(features.crs)))
    alike = (labels[inner] == labels[outer]) & (inner != outer)
    facts = {}
    if fields := _telling_fields(features, inner[alike], outer[alike]):
        name, *others = fields
        inside, around = (features.columns[name][rows[alike][0]] for rows in (inner, outer))
        also = f" (and by {', '.join(f'`{other}`' for other in others)})" if others else ""
        facts[
            f"inside another and given its class, but told apart by the field `{name}`{also}: "
            f"'{inside}' inside '{around}'. If they are holes or another class, set `field: {name}`"
            " and list the inner class later under `classes`. If not, choose with `where`"
        ] = inner[alike]
    else:
        facts[
            "inside another and given its class, with no attribute to tell them apart. If they "
            "are holes, cut them out in a GIS"
        ] = inner[alike]
    hidden = (labels[inner] < labels[outer]) & (labels[outer] < len(classes))
    for low, high in sorted(set(zip(labels[inner[hidden]], labels[outer[hidden]], strict=True))):
        facts[
            f"of '{classes[low]}' hidden inside one of '{classes[high]}', because a later class "
            f"wins an overlap. List '{classes[low]}' later under `classes`, and set `outside`"
        ] = inner[(labels[inner] == low) & (labels[outer] == high)]
    found = []
    for fact, rows in facts.items():
        cases = features.named(np.unique(rows))
        found += counted(features.path, "nested labels", "polygon", fact, cases)
    return found


def _telling_fields(features: Features, inner: np.ndarray, outer: np.ndarray) -> list[str]:
    """The fields that best part inner polygons from outer ones: kinds, rather than names."""
    ranks = {}
    for name, column in features.columns.items() if len(inner) else ():
        values = np.array([str(value) for value in column])
        if (share := np.mean(values[inner] != values[outer])) > 0:
            kinds = len(set(values))
            ranks[name] = (kinds > max(2, len(values) / 2), -round(share, 1), kinds)
    best = [name for name, rank in ranks.items() if rank == min(ranks.values())]
    return sorted(best, key=lambda name: features.columns[name].dtype != object)[:MOST_FIELDS_NAMED]
