"""Where a raster lies, however its file says so: by a transform, control points or RPCs."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import rasterio
from affine import Affine
from numpy.typing import ArrayLike
from pyproj import Transformer
from rasterio._err import CPLE_BaseError
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.transform import GCPTransformer, RPCTransformer

from cryobench.geo.ground import affine_map, ground_sizes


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
        with rasterio.Env(), suppress(CPLE_BaseError, ValueError), GCPTransformer(points):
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
