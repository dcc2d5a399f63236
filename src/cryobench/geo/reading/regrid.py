"""Read a layer on another layer's grid, by nearest neighbour, so that no value is invented."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np
from affine import Affine
from rasterio.crs import CRS
from rasterio.warp import reproject, transform

from cryobench.core.boxes import Box
from cryobench.core.errors import DataError
from cryobench.geo.reading.layers import Grid, Layer

# In pixels: below this, two grids differ only by rounding.
GRID_TOLERANCE = 0.05
MOST_SOURCE_PIXELS = 2**23
# For two files with world files and no CRS, any one projection will do.
ANY_CRS = CRS.from_epsg(3857)


def on_grid_of(target: Layer, layer: Layer) -> Layer:
    here, there = target.grid, layer.grid
    same_shape = layer.shape == target.shape
    if here is None or there is None:
        if same_shape:
            return layer
        raise DataError(
            f"{layer.path} is {layer.shape[1]} x {layer.shape[0]} px, but {target.path} is "
            f"{target.shape[1]} x {target.shape[0]}. Give both one size, or georeference both"
        )
    one_crs = here.crs is None or there.crs is None or here.crs == there.crs
    if same_shape and one_crs and _aligned(here.transform, there.transform, target.shape):
        return layer
    if (here.crs is None) != (there.crs is None):
        raise DataError(
            f"{layer.path} is on another grid than {target.path}, and only one of them has a "
            "coordinate system. Give both one"
        )
    regridded = Regridded(layer, there, here, target.shape)
    if regridded.source_box(Box(0, 0, *target.shape)) is None:
        raise DataError(
            f"{layer.path} is georeferenced to another place than {target.path}. "
            "Check their names and coordinate systems"
        )
    return regridded


def _aligned(first: Affine, second: Affine, shape: tuple[int, int]) -> bool:
    corners = [(0, 0), (shape[1], 0), (0, shape[0])]
    moved = [~first @ second @ corner for corner in corners]
    return np.allclose(moved, corners, rtol=0, atol=GRID_TOLERANCE)


class Regridded(Layer):
    """A layer on the `target` grid. What lies outside it is hidden."""

    def __init__(self, layer: Layer, source: Grid, target: Grid, shape: tuple[int, int]) -> None:
        vars(self).update(vars(layer))
        self._layer, self.shape, self.grid = layer, shape, target
        self._from, self._to = (Grid(g.crs or ANY_CRS, g.transform) for g in (source, target))

    def source_box(self, box: Box) -> Box | None:
        """The part of the file that covers `box`."""
        steps = np.linspace(0, 1, 9)
        points = product(box.col + steps * box.width, box.row + steps * box.height)
        xs, ys = zip(*(self._to.transform @ point for point in points), strict=True)
        world = zip(*transform(self._to.crs, self._from.crs, xs, ys), strict=True)
        to_source = ~self._from.transform
        found = np.array([to_source @ point for point in world]).T
        found = found[:, np.isfinite(found).all(axis=0)]
        if not found.size:
            return None
        margin = 2 + 0.02 * np.ptp(found, axis=1)
        left, top = np.maximum(found.min(axis=1) - margin, 0)
        right, bottom = np.minimum(found.max(axis=1) + margin, self._layer.shape[::-1])
        if left >= right or top >= bottom:
            return None
        top, left = math.floor(top), math.floor(left)
        return Box(top, left, math.ceil(bottom) - top, math.ceil(right) - left)

    def read(self, bands: Sequence[int], box: Box) -> tuple[np.ndarray, np.ndarray]:
        source = self.source_box(box) or Box(0, 0, 1, 1)
        if source.height * source.width > MOST_SOURCE_PIXELS and box.height * box.width > 1:
            return self._in_halves(bands, box)
        values, hidden = self._layer.read(bands, source)
        # Warping the pixels' positions, not their values, keeps GDAL's nodata rules out of it.
        position = np.full((box.height, box.width), -1, np.int32)
        reproject(
            np.arange(hidden.size, dtype=np.int32).reshape(hidden.shape),
            position,
            src_crs=self._from.crs,
            src_transform=self._from.transform @ Affine.translation(source.col, source.row),
            dst_crs=self._to.crs,
            dst_transform=self._to.transform @ Affine.translation(box.col, box.row),
            dst_nodata=-1,
        )
        return values.reshape(len(bands), -1)[:, position], hidden.ravel()[position] | (
            position < 0
        )

    def _in_halves(self, bands: Sequence[int], box: Box) -> tuple[np.ndarray, np.ndarray]:
        row, col, height, width = box
        if height >= width:
            half, axis = height // 2, -2
            boxes = Box(row, col, half, width), Box(row + half, col, height - half, width)
        else:
            half, axis = width // 2, -1
            boxes = Box(row, col, height, half), Box(row, col + half, height, width - half)
        values, hidden = zip(*(self.read(bands, part) for part in boxes), strict=True)
        return np.concatenate(values, axis), np.concatenate(hidden, axis)
