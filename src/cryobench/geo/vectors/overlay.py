"""Lay a vector file's shapes over a raster, as columns and rows, however it is georeferenced."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely
from affine import Affine
from pyproj import Transformer
from rasterio.crs import CRS

from cryobench.core.errors import DataError
from cryobench.geo.ground import to_degrees
from cryobench.geo.reading.layers import Grid
from cryobench.geo.surface import ELLIPSOID, Surface
from cryobench.geo.vectors.features import Features, read_features
from cryobench.geo.vectors.globe import polygons_in, wrap_of
from cryobench.geo.vectors.placing import longest_edge, place
from cryobench.geo.vectors.polygons import Polygons
from cryobench.geo.vectors.sources import JSON_SUFFIXES

LONGEST_EDGE_PIXELS = 64


def read_overlay(path: Path, layer: str | None, kind: str = "") -> Features:
    """Its `crs` is empty if it has none, as when it was drawn over a plain picture."""
    features = read_features(path, layer, needs_crs=False, kind=kind)
    crs, points = features.crs, np.abs(shapely.get_coordinates(features.shapes))
    # GeoJSON cannot say that it has no coordinate system.
    is_json = path.suffix.lower() in JSON_SUFFIXES
    in_pixels = is_json and crs.is_geographic and bool((points > (360, 90)).any())
    is_placed = crs and to_degrees(crs.to_wkt()) and not in_pixels
    return features if is_placed else replace(features, crs=CRS())


def shapes_in_pixels(features: Features, shapes: np.ndarray, surface: Surface) -> np.ndarray:
    """Points or lines. Those that have no place in the raster's system are not finite."""
    where = surface.where
    if not surface.is_on_earth:
        return _as_they_are(shapes, surface)
    _require_crs(features)
    project = Transformer.from_crs(features.crs.to_wkt(), where.map_crs, always_xy=True).transform
    wrap = wrap_of(CRS.from_user_input(where.map_crs))
    middle, _ = where.to_map(*np.divide(surface.shape[::-1], 2)[:, None])

    def moved(xs: np.ndarray, ys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        xs, ys = project(xs, ys)
        with np.errstate(invalid="ignore"):
            turns = wrap.period * np.round((xs - middle) / wrap.period) if wrap else 0
            return where.to_pixels(xs - turns, ys)

    fine = shapely.segmentize(shapes, longest_edge(features.crs))
    return shapely.transform(fine, moved, interleaved=False)


def polygons_in_pixels(
    polygons: Polygons, surface: Surface, margin: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Those within `margin` pixels of the raster, valid, and the index that each came from."""
    where, (height, width) = surface.where, surface.shape
    frame = shapely.box(-margin, -margin, width + margin, height + margin)
    if not surface.is_on_earth:
        shapes, owners = _as_they_are(polygons.shapes, surface), np.arange(len(polygons.shapes))
    elif where.transform:
        _require_crs(polygons.features)
        grid = Grid(where.crs, where.transform @ Affine.translation(-margin, -margin))
        placed = place(polygons, grid, (height + 2 * margin, width + 2 * margin))
        shapes = shapely.transform(placed.shapes, where.to_pixels, interleaved=False)
        owners = placed.owners
    else:
        shapes, owners = _through_control_points(polygons, surface, frame)
    near = np.sort(shapely.STRtree(shapes).query(frame))
    shapes, index = polygons_in(shapely.make_valid(shapes[near]))
    return shapes, owners[near][index]


def true_area(shapes: np.ndarray, crs: CRS) -> float:
    """Of the ground that any of these polygons covers, in square metres."""
    transformer = to_degrees(crs.to_wkt())
    assert transformer
    parts, _ = polygons_in(np.array([shapely.union_all(shapely.make_valid(shapes))]))
    fine = shapely.orient_polygons(shapely.segmentize(parts, longest_edge(crs)))
    in_degrees = shapely.transform(fine, transformer.transform, interleaved=False)
    return sum(abs(ELLIPSOID.geometry_area_perimeter(part)[0]) for part in in_degrees)


def _require_crs(features: Features) -> None:
    if not features.crs:
        raise DataError(
            f"{features.path} has no coordinate system, or its coordinates do not fit the one that "
            "it has. Add its .prj, or export it again with its true one"
        )


def _as_they_are(shapes: np.ndarray, surface: Surface) -> np.ndarray:
    """A GIS draws a plain picture with y as minus the row. Picture tools count the rows."""
    ys = shapely.get_coordinates(shapes)[:, 1]
    if not surface.where.transform and len(ys) and np.median(ys) > 0:
        return shapes
    return shapely.transform(shapes, surface.where.to_pixels, interleaved=False)


def _through_control_points(
    polygons: Polygons, surface: Surface, frame: shapely.Polygon
) -> tuple[np.ndarray, np.ndarray]:
    """By way of a local plane, and cut near the scene: control points say nothing far from it."""
    _require_crs(polygons.features)
    lon, lat = surface.degrees(*shapely.get_coordinates(frame.centroid).T)
    local = CRS.from_proj4(f"+proj=aeqd +lon_0={lon[0]} +lat_0={lat[0]} +ellps=WGS84")
    to_local = Transformer.from_crs("EPSG:4326", local.to_wkt(), always_xy=True).transform
    rim = frame.buffer(2, join_style="mitre").segmentize(LONGEST_EDGE_PIXELS)
    rim = shapely.transform(
        rim, lambda cols, rows: to_local(*surface.degrees(cols, rows)), interleaved=False
    )
    west, south, east, north = rim.bounds
    grid = Grid(local, Affine(east - west, 0, west, 0, south - north, north))
    placed = place(polygons, grid, (1, 1))
    shapes, index = polygons_in(shapely.intersection(shapely.make_valid(placed.shapes), rim))
    on_plane = replace(polygons.features, crs=local)
    return shapes_in_pixels(on_plane, shapes, surface), placed.owners[index]
