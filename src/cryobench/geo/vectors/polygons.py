"""The polygons of any vector file, checked and ready to be placed on a grid."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import shapely

from cryobench.core.errors import DataError
from cryobench.geo.notes import NO_AREA, UNCLOSED, UNREADABLE, FileNote, noted
from cryobench.geo.vectors.features import Features, read_features
from cryobench.geo.vectors.globe import polygons_in, unwrapped, wrap_of
from cryobench.geo.vectors.where import matching, nothing_matches


@dataclass(frozen=True)
class Polygons:
    """Single polygons in the file's own system. `rows` has each one's row in `features`."""

    features: Features
    shapes: np.ndarray
    rows: np.ndarray
    notes: list[FileNote]

    @cached_property
    def tree(self) -> shapely.STRtree:
        return shapely.STRtree(self.shapes)


def load_polygons(path: Path, layer: str | None = None, where: str | None = None) -> Polygons:
    """Read a polygon file of any format. The caller passes its `notes` on to the user."""
    features = read_features(path, layer)
    chosen = matching(features, where)
    if where is not None and not chosen.any():
        raise DataError(nothing_matches(features, where))
    return polygons_of(features, np.flatnonzero(chosen))


def polygons_of(features: Features, rows: np.ndarray) -> Polygons:
    """The polygons of these rows, with a note of the rows that have none."""
    path, shapes = features.path, features.shapes[rows]
    flat = rows[np.isin(shapely.get_dimensions(shapes), (0, 1)) & ~shapely.is_empty(shapes)]
    # Pins and paths share a KML file with its outlines as a matter of course.
    if len(flat) and (not features.is_kml or len(flat) == len(rows)):
        raise DataError(
            f"{path} holds lines or points, which cover no area, such as "
            f"{features.named(flat[:1])[0]}. Keep only polygons, or choose them with `where`"
        )
    parts, owners = polygons_in(shapes)
    _refuse_unless_on_earth(features, parts, rows[owners])
    parts, index = polygons_in(unwrapped(parts, wrap_of(features.crs)))
    owners = rows[owners][index]
    # The halves of a figure of eight cancel out, so no area is not enough to go by.
    has_inside = shapely.area(parts) > 0
    has_inside[~has_inside] = shapely.area(shapely.convex_hull(parts[~has_inside])) > 0
    parts, owners = parts[has_inside], owners[has_inside]
    unreadable = np.setdiff1d(rows, np.union1d(owners, flat))
    notes = [
        *noted(path, "unreadable labels", "polygon", UNREADABLE, features.named(unreadable)),
        *noted(path, "labels left out", "placemark", NO_AREA, features.named(flat)),
        *noted(path, "unreadable labels", "polygon", UNCLOSED, features.unclosed),
    ]
    return Polygons(features, parts, owners, notes)


def _refuse_unless_on_earth(features: Features, polygons: np.ndarray, rows: np.ndarray) -> None:
    if not (features.crs.is_geographic and (wrap := wrap_of(features.crs))):
        return
    bounds = shapely.bounds(polygons)
    is_far = (np.abs(bounds) > 1.5 * wrap.period).any(axis=1)
    if is_far.any():
        raise DataError(
            f"{features.path} says that it is in degrees, but its coordinates are not, as in "
            f"{features.named(rows[is_far][:1])[0]}. Export it with its true coordinate system"
        )
    beyond = (bounds[:, 1] > wrap.north) | (bounds[:, 3] < wrap.south)
    if beyond.any():
        raise DataError(
            f"{features.path} has latitudes beyond 90 degrees, as in "
            f"{features.named(rows[beyond][:1])[0]}. Export it with longitude first"
        )
