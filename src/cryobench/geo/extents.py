"""A user's area of interest: its outline in degrees, points spread over it, and its window."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely
from pyproj import Transformer

from cryobench.core.errors import DataError
from cryobench.core.tiling import Box
from cryobench.geo.ground import to_degrees
from cryobench.geo.rasters import GRID_TOLERANCE
from cryobench.geo.surface import Surface
from cryobench.geo.vectors.features import polygons_of, read_features

POINTS = 4096
# An edge that is straight in one projection is a curve in another.
PIECES_AN_EDGE = 8


class Area(NamedTuple):
    """Longitudes and latitudes: of its convex `outline`, and of `points` that cover it evenly."""

    outline: np.ndarray
    points: np.ndarray


def read_area(path: Path) -> Area:
    features = read_features(path, None)
    shapes = polygons_of(features, np.arange(len(features.ids))).shapes
    if not (len(shapes) and features.crs and (degrees := to_degrees(features.crs.to_wkt()))):
        raise DataError(f"{path} holds no polygon with a place on Earth. Draw one round your area")
    fine = shapely.segmentize(shapes, shapely.length(shapes) / 4 / PIECES_AN_EDGE)
    in_degrees = shapely.transform(fine, degrees.transform, interleaved=False)
    # On a plane of its own, where no date line or pole cuts it.
    lon, lat = shapely.get_coordinates(in_degrees[0])[0]
    local = f"+proj=laea +lon_0={lon} +lat_0={lat} +ellps=WGS84"
    plane = Transformer.from_crs("EPSG:4326", local, always_xy=True)
    flat = shapely.make_valid(shapely.transform(in_degrees, plane.transform, interleaved=False))
    whole = shapely.union_all(flat)
    triangles = shapely.get_parts(shapely.constrained_delaunay_triangles(whole))
    rng, areas = np.random.default_rng(0), shapely.area(triangles)
    corners = shapely.get_coordinates(rng.choice(triangles, POINTS, p=areas / areas.sum()))
    inside = (rng.dirichlet([1] * 3, POINTS)[..., None] * corners.reshape(-1, 4, 2)[:, :3]).sum(1)
    found = shapely.get_coordinates(whole.convex_hull), inside
    back = (plane.transform(xy[:, 0], xy[:, 1], direction="INVERSE") for xy in found)
    return Area(*map(np.column_stack, back))


def in_pixels(degrees: Sequence[Sequence[float]] | np.ndarray, surface: Surface) -> np.ndarray:
    """Columns and rows, along a first axis, on a raster that `is_on_earth`."""
    transformer = to_degrees(surface.where.map_crs)
    assert transformer
    lons, lats = np.array(degrees).T
    return np.array(
        surface.where.to_pixels(*transformer.transform(lons, lats, direction="INVERSE"))
    )


def window_round(outline: Sequence[Sequence[float]], surface: Surface, scene: str) -> Box:
    """The pixels of a scene that hold an outline."""
    if not (surface.is_on_earth and surface.where.transform):
        raise DataError(f"{scene} has no map projection, so your area cannot be cut out of it")
    found = in_pixels(outline, surface)
    if np.isfinite(found).all():
        left, top = (math.floor(edge + GRID_TOLERANCE) for edge in found.min(axis=1))
        right, bottom = (math.ceil(edge - GRID_TOLERANCE) for edge in found.max(axis=1))
        if window := Box(top, left, bottom - top, right - left).overlap(Box(0, 0, *surface.shape)):
            return window
    raise DataError(f"{scene} does not reach your area. Leave it out, or give --area all")
