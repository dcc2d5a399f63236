"""One raster of a product on the grid of its finest, whatever window is read."""

from typing import NamedTuple

import numpy as np

from cryobench.core.boxes import Box
from cryobench.core.errors import DataError
from cryobench.geo.reading.layers import Layer

# In pixels: below this, two positions differ only by rounding.
TOLERANCE = 1e-3


class _Axis(NamedTuple):
    """For each target pixel, source pixels counted from `start`: the one that holds its centre,
    the two whose centres enclose it, and the weight of the second."""

    start: int
    length: int
    inside: np.ndarray
    nearest: np.ndarray
    before: np.ndarray
    after: np.ndarray
    weight: np.ndarray


def _axis(first: int, count: int, step: float, shift: float, size: int) -> _Axis:
    # From positions in the whole grid, so that no value depends on the window.
    centres = (np.arange(first, first + count) + 0.5) * step + shift
    whole = np.round(centres - 0.5)
    between = np.where(np.abs(centres - 0.5 - whole) < TOLERANCE, whole, centres - 0.5)
    low = np.floor(between)
    nearest, before, after = (
        np.clip(index, 0, size - 1).astype(np.intp)
        for index in (np.floor(centres), low, np.ceil(between))
    )
    start = int(before.min())
    return _Axis(
        *(start, int(after.max()) + 1 - start, (centres >= 0) & (centres < size)),
        *(nearest - start, before - start, after - start, (between - low).astype(np.float32)),
    )


class Resampling:
    """How to get `box` of the `target` grid from a raster: read `source`, and pass it here."""

    def __init__(self, raster: Layer, target: Layer, box: Box) -> None:
        step = _steps(raster, target)
        self._rows = rows = _axis(box.row, box.height, step[1], step[3], raster.shape[0])
        self._cols = cols = _axis(box.col, box.width, step[0], step[2], raster.shape[1])
        self.source = Box(rows.start, cols.start, rows.length, cols.length)
        self.outside = ~(rows.inside[:, None] & cols.inside)

    def nearest(self, values: np.ndarray) -> np.ndarray:
        return values.take(self._rows.nearest, -2).take(self._cols.nearest, -1)

    def bilinear(self, values: np.ndarray, is_fill: np.ndarray) -> np.ndarray:
        """Fill has no weight, so it never darkens its neighbours."""
        if not (self._rows.weight.any() or self._cols.weight.any()):
            return self.nearest(values)
        total = self._blend(np.where(is_fill, 0, values).astype(np.float32))
        weights = self._blend((~is_fill).astype(np.float32))
        return np.divide(total, weights, out=np.zeros_like(total), where=weights > 0)

    def _blend(self, values: np.ndarray) -> np.ndarray:
        for axis, dimension in ((self._cols, 1), (self._rows, 0)):
            before, after = values.take(axis.before, dimension), values.take(axis.after, dimension)
            values = before + (after - before) * np.expand_dims(axis.weight, 1 - dimension)
        return values


def _steps(raster: Layer, target: Layer) -> tuple[float, float, float, float]:
    """A target pixel's width and height in the raster's pixels, and the target's corner."""
    here, there = target.grid, raster.grid
    if here is None and there is None and raster.shape == target.shape:
        return 1, 1, 0, 0
    if here and there and here.crs == there.crs:
        a, b, c, d, e, f = (~there.transform @ here.transform)[:6]
        (left, right), (top, bottom) = (
            sorted((corner, corner + step * length))
            for corner, step, length in ((c, a, target.shape[1]), (f, e, target.shape[0]))
        )
        overlaps = left < raster.shape[1] and right > 0 and top < raster.shape[0] and bottom > 0
        if overlaps and max(abs(b), abs(d)) * max(target.shape) < TOLERANCE:
            return a, e, c, f
    raise DataError(
        f"{raster.path} lies elsewhere than {target.path}, or in another coordinate system. "
        "Clip and reproject all of a product's files alike"
    )
