"""A further raster, such as a terrain model, read on a scene's grid from any other.

GDAL's warper is not used. From a finer grid it shifts each value by a little, which ripples a slope
by degrees, and it blends fill that has no tag into the values beside it.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from itertools import product
from pathlib import Path

import numpy as np
from pyproj.exceptions import ProjError

from cryobench.core.bands import SENSED, band_kind, canonical
from cryobench.core.errors import DataError
from cryobench.core.tiling import Box
from cryobench.geo.ground import affine_map, transformer
from cryobench.geo.images import open_layer
from cryobench.geo.rasters import (
    MOST_SOURCE_PIXELS,
    ArrayLayer,
    Layer,
    equals,
    on_grid_of,
    refuse_untagged_fill,
    refuse_wrong_system,
)
from cryobench.geo.values import Request

# It is read in fixed blocks, so that no value depends on the window that is asked for.
BLOCK, BLOCKS_KEPT = 256, 32
# A block's place is worked out at so many points a side, if straight lines between them stray by
# less than this share of the layer's pixel.
NODES, TOLERANCE = 17, 1e-3


class ExtraLayer:
    """One band of a file, on a scene's grid and one pixel beyond it, with NaN for no data.

    A measurement is interpolated, and first averaged if it is finer. Classes and angles, of which
    a mean would be nonsense, take the nearest value.
    """

    def __init__(self, name: str, layer: Layer, scene: Layer, request: Request) -> None:
        bands = [band for band in range(layer.count) if band != layer.alpha]
        if len(bands) > 1:
            bands = [
                n for n, own in enumerate(layer.names) if canonical(own or "") == canonical(name)
            ]
        if len(bands) != 1:
            raise DataError(
                f"{layer.path} has {layer.count} bands, and not one is called {name}. A layer has "
                "one band, or names the one that is meant"
            )
        self._name, self._layer, [self._band], self._request = name, layer, bands, request
        self.files, self._reach = layer.files, Box(0, 0, *scene.shape).widened(1)
        self._block = lru_cache(BLOCKS_KEPT)(self._read_block)
        refuse_wrong_system(layer)
        here, there = scene.grid, layer.grid
        self._grids = (
            (here, there) if here and there and bool(here.crs) == bool(there.crs) else None
        )
        if not self._grids:
            on_grid_of(scene, layer)
        rows, cols = _nodes(self._reach)
        places = self._place(rows, cols)
        lowest, highest = (f.reduce(places, axis=(1, 2)) for f in (np.fmin, np.fmax))
        if not np.all((highest > 0) & (lowest < layer.shape)):
            raise DataError(
                f"{layer.path} is georeferenced to another place than {scene.path}. "
                "Check their names and coordinate systems"
            )
        # Its pixels are averaged in cells as large as the scene's smallest. Usual ratios, such as
        # 2 and 2.5, are kept away from where this is rounded.
        steps = np.hypot(self._place(rows + 1, cols) - places, self._place(rows, cols + 1) - places)
        self._cell = np.maximum(np.fmin.reduce(steps, axis=(1, 2)) + 0.3, 1).astype(int)

    def read(self, box: Box) -> np.ndarray:
        found = np.full(box[2:], np.nan, np.float32)
        rows, cols = (range((s.start + 1) // BLOCK * BLOCK - 1, s.stop, BLOCK) for s in box.slices)
        for row, col in product(rows, cols):
            block = Box(row, col, BLOCK, BLOCK).overlap(self._reach)
            if block and (shared := block.overlap(box)):
                found[shared.within(box).slices] = self._block(block)[shared.within(block).slices]
        return found

    def _place(self, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
        """Where the centres of the scene's pixels are among the layer's rows and columns."""
        rows, cols = np.broadcast_arrays(rows + 0.5, cols + 0.5)
        if not self._grids:
            return np.array([rows, cols])
        here, there = self._grids
        x, y = affine_map(here.transform[:6], cols, rows)
        if here.crs and there.crs and here.crs != there.crs:
            try:
                way = transformer(here.crs.to_wkt(), there.crs.to_wkt())
            except ProjError as error:
                raise DataError(
                    f"{self._layer.path} cannot be put in the scene's coordinate system. Give both "
                    "one that is on the Earth"
                ) from error
            x, y = (np.where(np.isfinite(own), own, np.nan) for own in way.transform(x, y))
        if there.crs and there.crs.is_geographic:
            middle, _ = there.transform @ tuple(np.divide(self._layer.shape[::-1], 2))
            x = x - 360 * np.round((x - middle) / 360)
        return np.array(affine_map((~there.transform)[:6], x, y)[::-1])

    def _read_block(self, box: Box) -> np.ndarray:
        places = self._place(*_nodes(box))
        if all(np.abs(np.diff(places, 2, axis)).max() < 8 * TOLERANCE for axis in (1, 2)):
            apart = (np.linspace(0, NODES - 1, n)[:, None] - np.arange(NODES) for n in box[2:])
            down, across = (np.maximum(1 - np.abs(own), 0) for own in apart)
            # Not `@`, whose threads would fight those that read and map for the cores.
            places = np.einsum("bik,kj->bij", down @ places, across.T.copy())
        else:
            places = self._place(*np.ogrid[box.slices])
        rows, cols = places.round(6)
        height, width = self._layer.shape
        inside = (rows >= 0) & (rows < height) & (cols >= 0) & (cols < width)
        found = np.full(box[2:], np.nan, np.float32)
        if inside.any():
            found[inside] = self._at(np.array([rows[inside], cols[inside]]))
        return found

    def _at(self, places: np.ndarray) -> np.ndarray:
        """The values at (2, points) inside the layer."""
        layer, cell = self._layer, self._cell[:, None]
        cells = -(-np.array(layer.shape)[:, None] // cell)
        # In the outer half of the last cell, the line through the last two runs on.
        before = np.clip(np.floor(places / cell - 0.5), 0, np.maximum(cells - 2, 0)).astype(int)
        first = before.min(axis=1, keepdims=True)
        size = ((before.max(axis=1, keepdims=True) + 2 - first) * cell).ravel()
        if size.prod() > MOST_SOURCE_PIXELS and np.ptp(before, axis=1).any():
            along = before[np.ptp(before, axis=1).argmax()]
            found, is_low = np.empty(len(along)), along <= (along.min() + along.max()) // 2
            found[is_low], found[~is_low] = (
                self._at(places[:, is_low]),
                self._at(places[:, ~is_low]),
            )
            return found
        values = self._stored(Box(*(first * cell).ravel().tolist(), *size.tolist()))
        scale, offset = (
            (layer.scales[self._band], layer.offsets[self._band]) if layer.scales else (1, 0)
        )
        nearest = values[tuple(places.astype(int) - first * cell)]
        may_be_classes = band_kind(self._name) == "other" and scale == 1
        is_angle = re.search("(?i)aspect|azimuth|direction", self._name)
        if is_angle or (may_be_classes and not (values % 1 > 0).any()):
            return nearest * scale + offset
        if cell.max() > 1:
            values = _means(values, *self._cell)
            nearest = values[tuple((places // cell).astype(int) - first)]
        (row, col), (down, across) = before - first, places / cell - 0.5 - before
        upper, lower = (
            _between(values[r, col], values[r, col + 1], across) for r in (row, row + 1)
        )
        return np.where(np.isnan(nearest), np.nan, _between(upper, lower, down)) * scale + offset

    def _stored(self, box: Box) -> np.ndarray:
        layer, band, fills = self._layer, self._band, self._request.values.nodata
        inside = box.overlap(Box(0, 0, *layer.shape)) or box
        (values, *alpha), hidden = layer.read([band, *filter(None, [layer.alpha])], inside)
        hidden = hidden | layer.tagged([band], values[None])[0] | ~np.isfinite(values)
        for plane in alpha:
            hidden |= plane == 0
        # An image's black or white is a real height.
        for number in fills or ():
            if band_kind(self._name) in SENSED or not 0 <= number <= 255:
                hidden |= equals(values, number)
        if fills != ():
            refuse_untagged_fill(values[~hidden], str(layer.path), self._request.fill_advice, 65535)
        found = np.full(box[2:], np.nan, np.result_type(values, np.float32))
        found[inside.within(box).slices] = np.where(hidden, np.nan, values)
        return found


def _nodes(box: Box) -> tuple[np.ndarray, np.ndarray]:
    rows, cols = (np.linspace(span.start, span.stop - 1, NODES) for span in box.slices)
    return rows[:, None], cols


def _means(values: np.ndarray, height: int, width: int) -> np.ndarray:
    cells = values.reshape(len(values) // height, height, -1, width)
    with np.errstate(invalid="ignore"):
        return np.nansum(cells, (1, 3), np.float64) / (~np.isnan(cells)).sum((1, 3))


def _between(first: np.ndarray, second: np.ndarray, share: np.ndarray) -> np.ndarray:
    """Where one is lacking, the other."""
    found = first * (1 - share) + second * share
    return np.where(np.isnan(found), np.fmax(first, second), found)


@contextmanager
def open_layers(
    files: Mapping[str, Path | np.ndarray], scene: Layer, request: Request
) -> Iterator[dict[str, ExtraLayer]]:
    with ExitStack() as stack:
        found = {}
        for name, file in files.items():
            if isinstance(file, np.ndarray):
                layer: Layer = ArrayLayer(Path(name), file, [1])
            else:
                layer = stack.enter_context(open_layer(file, None, [1]))
            found[name] = ExtraLayer(name, layer, scene, request)
        yield found
