"""Polygons on maps whose east and west edges meet: longitude and latitude, Mercator and the like.

A polygon is kept whole by letting its x run on past the edge of the map.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyproj
import shapely
from rasterio.crs import CRS

TURNS = (-2, -1, 0, 1, 2)
# In turns of the globe. A longer step, in an outline of short ones, is meant as it is written.
LONGEST_CROSSING = 0.25
NEAR_POLE = 89.99


class Wrap(NamedTuple):
    """x repeats every `period`. `south` and `north` are the poles' y."""

    period: float
    south: float
    north: float


def wrap_of(crs: CRS) -> Wrap | None:
    """None for a system such as UTM or polar stereographic, in which x does not repeat."""
    return _wrap_of(crs.to_wkt()) if crs else None


@lru_cache(maxsize=256)
def _wrap_of(wkt: str) -> Wrap | None:
    crs = pyproj.CRS(wkt)
    if crs.is_geographic:
        period = round(math.tau / crs.axis_info[0].unit_conversion_factor)
        return Wrap(period, -period / 4, period / 4)
    if not crs.is_projected:
        return None
    project = pyproj.Transformer.from_crs(crs.geodetic_crs, crs, always_xy=True).transform
    xs, ys = project(*np.meshgrid([-170.0, -80, 10, 100], [-NEAR_POLE, 10, NEAR_POLE]))
    if not (np.isfinite(xs).all() and np.allclose(xs, xs[0])):
        return None
    return Wrap(4 * float(np.median(np.diff(xs[0]))), ys[0, 0], ys[-1, 0])


def moved(shapes: np.ndarray, east: float) -> np.ndarray:
    return shapely.transform(shapes, lambda points: points + np.array([east, 0]))


def offsets(wrap: Wrap | None) -> list[float]:
    """How far east the same place may be written."""
    return [turn * wrap.period for turn in TURNS] if wrap else [0.0]


def polygons_in(shapes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The single polygons in any geometries, and the index of the one that each came from."""
    owners = np.arange(len(shapes))
    while (shapely.get_type_id(shapes) > shapely.GeometryType.POLYGON).any():
        shapes, index = shapely.get_parts(shapes, return_index=True)
        owners = owners[index]
    keep = (shapely.get_type_id(shapes) == shapely.GeometryType.POLYGON) & ~shapely.is_empty(shapes)
    return shapes[keep], owners[keep]


def without(shape: shapely.Geometry, holes: np.ndarray, wrap: Wrap | None) -> shapely.Geometry:
    """`shape` less the holes, on whichever side of the map's edge they are written."""
    shape = shapely.make_valid(shape)
    copies = np.concatenate([moved(holes, east) for east in offsets(wrap)])
    near = shapely.STRtree(copies).query(shape)
    return shape.difference(shapely.union_all(shapely.make_valid(copies[np.sort(near)])))


def unwrapped(polygons: np.ndarray, wrap: Wrap | None) -> np.ndarray:
    """Repair the polygons that cross the map's edge or go round a pole. Others stay as they are."""
    if wrap is None:
        return polygons
    polygons = polygons.copy()
    west, _, east, _ = shapely.bounds(polygons).T
    for index in np.flatnonzero(east - west > wrap.period / 2):
        rings = [shapely.get_coordinates(ring) for ring in shapely.get_rings(polygons[index])]
        mended = [_enclosed(ring, wrap) for ring in rings]
        if any(area is not None for area in mended):
            shell, *holes = (
                shapely.Polygon(ring) if area is None else area
                for ring, area in zip(rings, mended, strict=True)
            )
            polygons[index] = without(shell, np.array(holes), wrap) if holes else shell
    return polygons


def _enclosed(ring: np.ndarray, wrap: Wrap) -> shapely.Geometry | None:
    """What a ring encloses on the globe, or None if that is what it encloses on the map."""
    ring = ring[np.r_[True, np.diff(ring, axis=0).any(axis=1)]]
    at_pole = (ring[:, 1] <= wrap.south) | (ring[:, 1] >= wrap.north)
    # A pole is a line on the map, along which a step of any length is free.
    ring, at_pole = ring.repeat(1 + at_pole, axis=0), at_pole.repeat(1 + at_pole)
    turns = np.where(at_pole[:-1] & at_pole[1:], 0, _crossings(ring, wrap))
    if not turns.any():
        return None
    if at_pole.any():
        turns[at_pole.argmax()] -= turns.sum()
    ring[1:, 0] += wrap.period * np.cumsum(turns)
    return _cap(ring, wrap) if turns.sum() else shapely.Polygon(ring)


def _crossings(ring: np.ndarray, wrap: Wrap) -> np.ndarray:
    """For each step, the turns of the globe to add so that it goes the short way."""
    across, up = np.diff(ring[:, 0]) / wrap.period, np.diff(ring[:, 1])
    turns = -np.round(across)
    short = np.abs(across + turns)
    usual = short[turns == 0].max(initial=0)
    turns[short > max(LONGEST_CROSSING, 1.5 * usual)] = 0
    # A band round the globe runs down one edge of the map, across it, and back up the other.
    upright = np.abs(across) < 1e-9
    is_band = np.roll(upright, 1) & np.roll(upright, -1) & (np.roll(up, 1) * np.roll(up, -1) < 0)
    turns[is_band & (short < 1e-9)] = 0
    return turns


def _cap(ring: np.ndarray, wrap: Wrap) -> shapely.Geometry:
    """All between a ring that goes round the globe and the nearer pole."""
    turn = ring[-1, 0] - ring[0, 0]
    mean_y = np.sum(np.diff(ring[:, 0]) * (ring[:-1, 1] + ring[1:, 1]) / 2) / turn
    pole = wrap.north if mean_y > (wrap.south + wrap.north) / 2 else wrap.south
    # Several times round, so that where the outline happens to start leaves no mark.
    line = np.concatenate([ring[:-1] + np.array([times * turn, 0]) for times in TURNS])
    area = shapely.make_valid(shapely.Polygon([*line, (line[-1, 0], pole), (line[0, 0], pole)]))
    return area & shapely.box(-wrap.period / 2, wrap.south, wrap.period / 2, wrap.north)
