"""Polygons inside others, which are often meant as holes or as another class."""

from collections.abc import Sequence

import numpy as np
import shapely

from cryobench.geo.notes import FileNote, noted
from cryobench.geo.vectors.features import Features
from cryobench.geo.vectors.globe import Wrap, moved, offsets, wrap_of
from cryobench.geo.vectors.polygons import Polygons

# An outcrop's outline may stray a little over its glacier's.
LEAST_INSIDE = 0.95
MOST_FIELDS_NAMED = 3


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


def nesting_notes(polygons: Polygons, labels: np.ndarray, classes: Sequence[str]) -> list[FileNote]:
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
    return [
        note
        for fact, rows in facts.items()
        for note in noted(
            features.path, "nested labels", "polygon", fact, features.named(np.unique(rows))
        )
    ]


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
