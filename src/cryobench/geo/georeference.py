"""Where a raster lies, however its file says so: by a transform, control points or RPCs."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import rasterio
from affine import Affine
from numpy.typing import ArrayLike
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
        return cls(crs or file.crs or None, None, points, file.rpcs, tags)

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

    @property
    def map_crs(self) -> str | None:
        """That of `to_map`."""
        if self.transform or self.gcps:
            return self.crs.to_wkt() if self.crs else None
        return "EPSG:4326" if self.rpcs else None

    def to_map(self, cols: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From the top left corner. With no georeferencing, as a GIS would draw the raster."""
        if self.transform:
            return affine_map(self.transform[:6], cols, rows)
        if not (self.gcps or self.rpcs):
            return cols, -rows
        # With no terrain model, RPCs place the scene at its mean height.
        heights = np.full(rows.size, 0 if self.gcps else self.rpcs.height_off)
        with GCPTransformer(self.gcps) if self.gcps else RPCTransformer(self.rpcs) as transformer:
            xs, ys = transformer.xy(rows.ravel(), cols.ravel(), heights, offset="ul")
        return np.reshape(xs, rows.shape), np.reshape(ys, rows.shape)

    def sizes(self, rows: ArrayLike, cols: ArrayLike) -> np.ndarray | None:
        crs = self.map_crs
        return ground_sizes(crs, self.to_map, rows, cols) if crs else None
