"""Measure on the ground what is given in a raster's pixels."""

from functools import cached_property

import numpy as np
import shapely
from numpy.typing import ArrayLike
from pyproj import Geod, Transformer

from cryobench.core.boxes import Box
from cryobench.geo.georeference import Georeference
from cryobench.geo.ground import to_degrees

# Pixels this close together are of one size, to a few parts in 10,000.
BLOCK = 32
# An edge that is straight in pixels is a curve on the ground.
LONGEST_EDGE_PIXELS = 16
ELLIPSOID = Geod(ellps="WGS84")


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
        rows, cols = (
            span.start + (edges[:-1] + edges[1:]) / 2
            for span in box.slices
            for edges in [np.r_[0 : span.stop - span.start : BLOCK, span.stop - span.start]]
        )
        blocks = self.sizes(rows[:, None], cols)[2]
        return blocks.repeat(BLOCK, 1).repeat(BLOCK, 0)[: box.height, : box.width]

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
        # Projecting every corner of a million specks would take minutes.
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
