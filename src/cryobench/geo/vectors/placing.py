"""Put a vector file's shapes on a raster: labels on a grid, and overlays such as zones on a map.

A pixel belongs to the shape that holds its centre.
"""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely
from affine import Affine
from rasterio.crs import CRS
from rasterio.features import rasterize
from rasterio.warp import transform

from cryobench.core.errors import DataError
from cryobench.core.tiling import Box
from cryobench.geo.ground import to_degrees, transformer
from cryobench.geo.rasters import Grid
from cryobench.geo.surface import ELLIPSOID, Surface
from cryobench.geo.vectors.features import Features, Polygons, read_features
from cryobench.geo.vectors.globe import Wrap, moved, offsets, polygons_in, unwrapped, wrap_of
from cryobench.geo.vectors.sources import JSON_SUFFIXES

Bounds = tuple[float, float, float, float]

LONGEST_EDGE_DEGREES, LONGEST_EDGE_METRES, LONGEST_EDGE_PIXELS = 0.02, 2000, 64
# In longest edges. The far parts of a larger polygon may have no place in the grid's projection.
LARGEST_WHOLE = 500
# In turns of the globe: enough that no pixel's centre falls between two halves of a polygon.
SEAM_OVERLAP = 3e-11


class Placed:
    """Shapes in a grid's coordinates, in the order in which they are drawn. `owners` has the
    index of the polygon that each one came from."""

    def __init__(self, shapes: np.ndarray, owners: np.ndarray, to_world: Affine) -> None:
        self.shapes, self.owners, self._to_world = shapes, owners, to_world
        self._tree = shapely.STRtree(shapes)

    def burn(
        self, box: Box, values: np.ndarray, out: np.ndarray, all_touched: bool = False
    ) -> np.ndarray:
        """Write each shape's value over its pixels in `box`. A later one wins an overlap."""
        found = np.sort(self._tree.query(shapely.box(*_extent(self._to_world, box))))
        if len(found):
            shapes = zip(self.shapes[found], values[self.owners[found]], strict=True)
            corner = self._to_world @ Affine.translation(box.col, box.row)
            rasterize(shapes, out=out, transform=corner, all_touched=all_touched)
        return out


def place(polygons: Polygons, grid: Grid, shape: tuple[int, int]) -> Placed:
    """The polygons that reach a grid of this height and width, which must have a CRS."""
    source, target = polygons.features.crs, grid.crs
    extent = _extent(grid.transform, Box(0, 0, *shape))
    # Only nearby polygons are projected: far ones can turn inside out and cover the scene.
    window = extent if source == target else _window(extent, target, source)
    if window is None:
        return Placed(polygons.shapes[:0], polygons.rows[:0], grid.transform)
    west, south, east, north = window
    turns = np.array(offsets(wrap_of(source)))
    boxes = shapely.box(west + turns, south, east + turns, north)
    owners = np.unique(polygons.tree.query(boxes)[1])
    shapes = polygons.shapes[owners]
    if source != target and len(shapes):
        shapes, index = _projected(shapes, source, target, window)
        owners = owners[index]
    if wrap := wrap_of(target):
        shapes = np.concatenate([moved(shapes, turn) for turn in offsets(wrap)])
        owners = np.tile(owners, len(offsets(wrap)))
    order = np.argsort(owners, kind="stable")
    return Placed(shapes[order], owners[order], grid.transform)


def place_spots(spots: np.ndarray, crs: CRS, grid: Grid, shape: tuple[int, int]) -> Placed:
    """The single points and lines that reach a grid, in its columns and rows."""
    assert grid.crs
    project, wrap = transformer(crs.to_wkt(), grid.crs.to_wkt()).transform, wrap_of(grid.crs)
    middle, _ = grid.transform @ (shape[1] / 2, shape[0] / 2)

    def to_pixels(xs: np.ndarray, ys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        xs, ys = project(xs, ys)
        turns = wrap.period * np.round((xs - middle) / wrap.period) if wrap else 0
        return ~grid.transform @ (xs - turns, ys)

    fine = shapely.segmentize(spots, _longest_edge(crs))
    # Only nearby ones are projected: a far line can be thrown right across the scene.
    window = _window(_extent(grid.transform, Box(0, 0, *shape)), grid.crs, crs)
    frames = [moved(shapely.box(*window), east) for east in offsets(wrap_of(crs)) if window]
    near = np.unique(shapely.STRtree(fine).query(np.array(frames, object))[1])
    with np.errstate(invalid="ignore"):
        found = shapely.transform(fine[near], to_pixels, interleaved=False)
        lands = np.isfinite(shapely.bounds(found)).all(axis=1)
    lands[lands] = shapely.intersects(found[lands], shapely.box(0, 0, *np.add(shape[::-1], -1e-9)))
    return Placed(found[lands], near[lands], Affine.identity())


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
    project = transformer(features.crs.to_wkt(), where.map_crs).transform
    wrap = wrap_of(CRS.from_user_input(where.map_crs))
    middle, _ = where.to_map(*np.divide(surface.shape[::-1], 2)[:, None])

    def to_pixels(xs: np.ndarray, ys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        xs, ys = project(xs, ys)
        with np.errstate(invalid="ignore"):
            turns = wrap.period * np.round((xs - middle) / wrap.period) if wrap else 0
            return where.to_pixels(xs - turns, ys)

    fine = shapely.segmentize(shapes, _longest_edge(features.crs))
    return shapely.transform(fine, to_pixels, interleaved=False)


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
    fine = shapely.orient_polygons(shapely.segmentize(parts, _longest_edge(crs)))
    in_degrees = shapely.transform(fine, transformer.transform, interleaved=False)
    return sum(abs(ELLIPSOID.geometry_area_perimeter(part)[0]) for part in in_degrees)


def _extent(to_world: Affine, box: Box) -> Bounds:
    cols, rows = (box.col, box.col + box.width), (box.row, box.row + box.height)
    xs, ys = zip(*(to_world @ (col, row) for col in cols for row in rows), strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def _longest_edge(crs: CRS) -> float:
    return LONGEST_EDGE_DEGREES if crs.is_geographic else LONGEST_EDGE_METRES


def _window(extent: Bounds, crs: CRS, wanted: CRS) -> Bounds | None:
    """A box in the system `wanted` that holds the extent, with room to spare. None if the extent
    has no place in that system."""
    left, bottom, right, top = extent
    across, up = np.meshgrid(np.linspace(left, right, 17), np.linspace(bottom, top, 17))
    xs, ys = transformer(crs.to_wkt(), wanted.to_wkt()).transform(across, up)
    known = np.isfinite(xs) & np.isfinite(ys)
    if not known.any():
        return None
    xs, ys = xs[known], ys[known]
    if wrap := wrap_of(wanted):
        xs = xs - wrap.period * np.round((xs - xs[0]) / wrap.period)
        if np.ptp(xs) > wrap.period / 3:
            # So wide a scene may hold a pole, or go right round.
            pole = wrap.north if ys.mean() > 0 else wrap.south
            is_polar = wrap_of(crs) is None
            xs, ys = np.array([-0.5, 0.5]) * wrap.period, np.append(ys, [pole] * is_polar)
    wider, higher = (0.1 * np.ptp(values) + 2 * _longest_edge(wanted) for values in (xs, ys))
    return xs.min() - wider, ys.min() - higher, xs.max() + wider, ys.max() + higher


def _projected(
    shapes: np.ndarray, source: CRS, target: CRS, window: Bounds
) -> tuple[np.ndarray, np.ndarray]:
    """The shapes in the target's system, and the index of the one that each came from."""
    edge, wrap = _longest_edge(source), wrap_of(source)
    joins_at_180 = wrap is not None and _joins_at_180(source, target, window, wrap)
    west, south, east, north = shapely.bounds(shapes).T
    to_clip = np.maximum(east - west, north - south) > LARGEST_WHOLE * edge
    if source.is_geographic and not joins_at_180 and wrap_of(target) is None:
        to_clip |= (west + 180) // 360 != (east + 180) // 360

    # An edge that is straight in its own system is a curve in another.
    shapes = shapely.segmentize(shapes, edge)
    shapes[to_clip] = [_clipped(shape, window, wrap, edge) for shape in shapes[to_clip]]
    shapes, owners = polygons_in(shapes)
    if wrap and joins_at_180:
        shapes = _overlapping_at_seams(shapes, wrap.period)
    shapes = shapely.transform(shapes, lambda xy: np.column_stack(transform(source, target, *xy.T)))
    shapes, index = polygons_in(unwrapped(shapes, wrap_of(target)))
    return shapes, owners[index]


def _joins_at_180(source: CRS, target: CRS, window: Bounds, wrap: Wrap) -> bool:
    latitude = (window[1] + window[3]) / 2
    project = transformer(source.to_wkt(), target.to_wkt()).transform
    sides = [project(side * wrap.period * (0.5 - 1e-9), latitude) for side in (-1, 1)]
    return math.dist(*sides) < 1


def _clipped(
    shape: shapely.Geometry, window: Bounds, wrap: Wrap | None, edge: float
) -> shapely.Geometry:
    """The part in the window, in pieces that each lie east or west of Greenwich."""
    shape, frame = shapely.make_valid(shape), shapely.box(*window)
    if wrap is None:
        return shapely.segmentize(shape & frame, edge)
    frames = shapely.union_all([moved(frame, east) for east in offsets(wrap)])
    halves = [
        frames & shapely.box(west, wrap.south, west + wrap.period / 2, wrap.north)
        for west in (-wrap.period / 2, 0)
    ]
    pieces = [moved(shape, east) & half for east in offsets(wrap) for half in halves]
    return shapely.GeometryCollection(
        list(shapely.segmentize(polygons_in(np.array(pieces))[0], edge))
    )


def _overlapping_at_seams(shapes: np.ndarray, period: float) -> np.ndarray:
    """Polar grids often have pixel centres exactly on the meridians where polygons are split."""
    west, _, east, _ = shapely.bounds(shapes).T
    points, owners = shapely.get_coordinates(shapes, return_index=True)
    for seam in (0, 0.5):
        starts, ends = (
            np.abs((x / period - seam + 0.5) % 1 - 0.5) < SEAM_OVERLAP / 10 for x in (west, east)
        )
        if starts.any() and ends.any():
            x = points[:, 0].copy()
            points[ends[owners] & (x == east[owners]), 0] += SEAM_OVERLAP * period
            points[starts[owners] & (x == west[owners]), 0] -= SEAM_OVERLAP * period
    return shapely.set_coordinates(shapes.copy(), points)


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
    to_local = transformer("EPSG:4326", local.to_wkt()).transform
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
