"""Where a raster lies, however its file says so, and what its pixels measure on the ground."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import rasterio
import shapely
from affine import Affine
from numpy.typing import ArrayLike
from pyproj import Geod, Transformer
from rasterio._err import CPLE_BaseError
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.transform import GCPTransformer, RPCTransformer

from cryobench.core.tiling import Box
from cryobench.geo.ground import affine_map, ground_sizes, to_degrees
from cryobench.geo.rasters import gdal_settings

# Pixels this close together are of one size, to a few parts in 10,000.
BLOCK = 32
# An edge that is straight in pixels is a curve on the ground.
LONGEST_EDGE_PIXELS = 16
ELLIPSOID = Geod(ellps="WGS84")


@dataclass(frozen=True)
class Georeference:
    """`crs` is that of the transform or the control points. `tags` are by GDAL's namespace."""

    crs: CRS | None = None
    transform: Affine | None = None
    gcps: list[Any] = field(default_factory=list)
    rpcs: Any = None
    tags: dict[str | None, dict[str, str]] = field(default_factory=dict)

    @classmethod
    def of(cls, file: rasterio.DatasetReader) -> Self:
        # Whether coordinates name a pixel's corner or its centre, and any geolocation arrays.
        tags = {
            None: {key: value for key, value in file.tags().items() if key == "AREA_OR_POINT"},
            "GEOLOCATION": file.tags(ns="GEOLOCATION"),
        }
        if not file.transform.is_identity:
            return cls(file.crs or None, file.transform, [], file.rpcs, tags)
        points, crs = file.gcps
        # With the tag, GDAL would move the points by a pixel each time that they are copied.
        return cls(crs or file.crs or None, None, points, file.rpcs, tags | {None: {}})

    def write_to(self, file: rasterio.io.DatasetWriter) -> None:
        for namespace, tags in self.tags.items():
            file.update_tags(ns=namespace, **tags)
        if self.gcps:
            file.gcps = self.gcps, self.crs or CRS()
        elif self.crs:
            file.crs = self.crs
        if self.transform:
            file.transform = self.transform
        if self.rpcs:
            file.rpcs = self.rpcs

    @cached_property
    def map_crs(self) -> str | None:
        """That of `to_map`."""
        if self.transform or self._flat_points:
            return self.crs.to_wkt() if self.crs else None
        return "EPSG:4326" if self.rpcs else None

    @cached_property
    def _flat_points(self) -> tuple[list[Any], Transformer | None] | None:
        """The control points on a plane, and the way back if they were in degrees. No polynomial
        fits degrees near a pole or across the date line. None if they fix no position."""
        points, plane = self.gcps, None
        if points and self.crs and self.crs.is_geographic:
            middle = points[len(points) // 2]
            local = f"+proj=aeqd +lon_0={middle.x} +lat_0={middle.y} +ellps=WGS84"
            plane = Transformer.from_crs(self.crs.to_wkt(), local, always_xy=True)
            points = [GroundControlPoint(p.row, p.col, *plane.transform(p.x, p.y)) for p in points]
        # Outside an environment, GDAL prints its complaint on the terminal.
        with gdal_settings(), suppress(CPLE_BaseError, ValueError), GCPTransformer(points):
            return points, plane
        return None

    def to_map(self, cols: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From the top left corner. With no georeferencing, as a GIS would draw the raster."""
        if self.transform:
            return affine_map(self.transform[:6], cols, rows)
        points, plane = self._flat_points or ([], None)
        if not (rows.size and (points or self.rpcs)):
            return cols, -rows
        # With no terrain model, RPCs place the scene at its mean height.
        heights = np.full(rows.size, 0 if points else self.rpcs.height_off)
        with GCPTransformer(points) if points else RPCTransformer(self.rpcs) as transformer:
            xs, ys = transformer.xy(rows.ravel(), cols.ravel(), heights, offset="ul")
        if plane:
            xs, ys = plane.transform(xs, ys, direction="INVERSE")
            # Past 180 degrees rather than round the globe, so that a polygon stays whole.
            xs = (np.asarray(xs) - self.gcps[0].x + 180) % 360 + self.gcps[0].x - 180
        return np.reshape(xs, rows.shape), np.reshape(ys, rows.shape)

    def to_pixels(self, xs: np.ndarray, ys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Columns and rows: the inverse of `to_map`."""
        if self.transform:
            return affine_map((~self.transform)[:6], xs, ys)
        points, plane = self._flat_points or ([], None)
        if not (xs.size and (points or self.rpcs)):
            return xs, -ys
        heights = np.full(xs.size, 0 if points else self.rpcs.height_off)

        def fitted(xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
            flat = plane.transform(xs, ys) if plane else (xs, ys)
            with GCPTransformer(points) if points else RPCTransformer(self.rpcs) as transformer:
                return np.array(transformer.rowcol(*flat, heights, op=float))[::-1]

        # GDAL fits each way on its own, and the two fits can differ by many pixels.
        cols, rows = wanted = fitted(xs, ys)
        for _ in range(2):
            cols, rows = np.add((cols, rows), wanted) - fitted(*self.to_map(cols, rows))
        return cols, rows

    def sizes(self, rows: ArrayLike, cols: ArrayLike) -> np.ndarray | None:
        crs = self.map_crs
        return ground_sizes(crs, self.to_map, rows, cols) if crs else None


class Surface:
    """A raster's grid, with its size on the ground. `metres` is the side of a pixel, and counts
    only if the georeferencing gives none. With neither, a pixel is taken as the unit of length."""

    def __init__(
        self, where: Georeference, shape: tuple[int, int], metres: float | None = None
    ) -> None:
        self.where, self.shape = where, shape
        self.is_on_earth = where.sizes(*np.divide(shape, 2)) is not None
        self.given_metres = None if self.is_on_earth else metres
        self.has_size = self.is_on_earth or bool(metres)

    def sizes(self, rows: ArrayLike, cols: ArrayLike) -> np.ndarray:
        """The height, width and area of pixels, along a first axis. NaN off the Earth."""
        if self.is_on_earth and (found := self.where.sizes(rows, cols)) is not None:
            return found
        side = np.nan if self.is_on_earth else self.given_metres or 1.0
        return np.multiply.outer([side, side, side**2], np.ones(np.broadcast(rows, cols).shape))

    @cached_property
    def central_size(self) -> np.ndarray:
        return self.sizes(*np.divide(self.shape, 2))

    def pixel_areas(self, box: Box) -> np.ndarray:
        return self.areas_by_block(box).repeat(BLOCK, 1).repeat(BLOCK, 0)[: box.height, : box.width]

    def areas_by_block(self, box: Box) -> np.ndarray:
        """That of one pixel in each square of BLOCK, from the corner of the box."""
        rows, cols = (
            span.start + (edges[:-1] + edges[1:]) / 2
            for span in box.slices
            for edges in [np.r_[0 : span.stop - span.start : BLOCK, span.stop - span.start]]
        )
        return self.sizes(rows[:, None], cols)[2]

    def km2(self, area: float) -> float | None:
        """Of a sum of `pixel_areas`, if it is known."""
        return float(area) / 1e6 if self.has_size and np.isfinite(area) else None

    def on_map(self, shapes: np.ndarray) -> np.ndarray:
        fine = shapes if self.where.transform else shapely.segmentize(shapes, LONGEST_EDGE_PIXELS)
        return shapely.transform(fine, self.where.to_map, interleaved=False)

    def degrees(self, cols: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Longitude and latitude, for a raster that `is_on_earth`."""
        transformer = to_degrees(self.where.map_crs)
        assert transformer
        return transformer.transform(*self.where.to_map(cols, rows))

    def areas(self, polygons: np.ndarray) -> np.ndarray:
        """Of single polygons, in the unit of `pixel_areas`."""
        if not self.is_on_earth:
            return shapely.area(polygons) * self.central_size[2]
        found, has_holes = np.zeros(len(polygons)), shapely.get_num_interior_rings(polygons) > 0
        found[~has_holes] = self._solid_areas(polygons[~has_holes])
        rings, owners = shapely.get_rings(polygons[has_holes], return_index=True)
        solids = shapely.polygons(rings) if len(rings) else rings
        signs = np.where(np.diff(owners, prepend=-1), 1, -1)
        found[has_holes] = np.bincount(owners, signs * self._solid_areas(solids))
        return found

    def _solid_areas(self, polygons: np.ndarray) -> np.ndarray:
        found = shapely.area(polygons)
        left, top, right, bottom = shapely.bounds(polygons).T
        is_small = np.maximum(right - left, bottom - top) <= BLOCK
        # Projecting every corner of a million small pieces would take minutes.
        centres = ((top + bottom) // (2 * BLOCK) + 1j * ((left + right) // (2 * BLOCK)))[is_small]
        blocks, which = np.unique(centres, return_inverse=True)
        rows, cols = ((part + 0.5) * BLOCK for part in (blocks.real, blocks.imag))
        inside = np.minimum(rows, self.shape[0]), np.minimum(cols, self.shape[1])
        found[is_small] *= self.sizes(*inside)[2][which]
        large = self._in_degrees(polygons[~is_small])
        found[~is_small] = shapely.area(shapely.transform(large, self._flat, interleaved=False))
        return found

    def lengths(self, lines: np.ndarray) -> np.ndarray:
        if not self.is_on_earth:
            return shapely.length(lines) * self.central_size[0]
        return np.array([ELLIPSOID.geometry_length(line) for line in self._in_degrees(lines)])

    def _in_degrees(self, shapes: np.ndarray) -> np.ndarray:
        fine = shapely.segmentize(shapes, LONGEST_EDGE_PIXELS)
        return shapely.transform(fine, self.degrees, interleaved=False)

    def _flat(self, lon: np.ndarray, lat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._equal_area.transform(lon, lat)

    @cached_property
    def _equal_area(self) -> Transformer:
        [lon], [lat] = self.degrees(np.array([self.shape[1] / 2]), np.array([self.shape[0] / 2]))
        plane = f"+proj=laea +lon_0={lon} +lat_0={lat} +ellps=WGS84"
        return Transformer.from_crs("EPSG:4326", plane, always_xy=True)
