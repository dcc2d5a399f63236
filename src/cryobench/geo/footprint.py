"""The ground that a scene was meant to cover: the convex hull of the pixels that it imaged."""

import numpy as np

from cryobench.core.boxes import Box


class Footprint:
    """Gathered from windows in any order, which may overlap. The collar round a tilted scene lies
    outside it, and gaps between scan lines lie inside."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self._first, self._last = np.full(shape[0], shape[1]), np.full(shape[0], -1)

    def add(self, box: Box, imaged: np.ndarray) -> None:
        found = np.flatnonzero(imaged.any(axis=1))
        rows, lines = box.row + found, imaged[found]
        first = box.col + lines.argmax(axis=1)
        last = box.col + box.width - 1 - lines[:, ::-1].argmax(axis=1)
        self._first[rows] = np.minimum(self._first[rows], first)
        self._last[rows] = np.maximum(self._last[rows], last)

    def spans(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Its rows, and in each the first and the last column whose centre it holds."""
        known = np.flatnonzero(self._last >= 0)
        if not known.size:
            return known, known, known
        rows = np.arange(known[0], known[-1] + 1)
        first = _convex_below(known, self._first[known], rows)
        last = -_convex_below(known, -self._last[known], rows)
        return rows, np.ceil(first - 1e-9).astype(int), np.floor(last + 1e-9).astype(int)

    @property
    def outline(self) -> np.ndarray:
        """Its corners as (column, row), round the edges of its pixels."""
        rows, first, last = self.spans()
        edges = np.column_stack([rows, rows + 1]).ravel()
        left, right = (np.column_stack([cols.repeat(2), edges]) for cols in (first, last + 1))
        return np.concatenate([left, right[::-1]])

    @property
    def pixels(self) -> int:
        _, first, last = self.spans()
        return int(np.maximum(last + 1 - first, 0).sum())


def _convex_below(rows: np.ndarray, cols: np.ndarray, at: np.ndarray) -> np.ndarray:
    """The highest convex line that has no point below it."""
    import shapely

    # Two points far above close the hull, so that it is a polygon even for a single row.
    roof = cols.max() + 1
    points = [*zip(rows, cols, strict=True), (rows[0] - 1e-3, roof), (rows[-1] + 1e-3, roof)]
    corners = shapely.get_coordinates(shapely.MultiPoint(points).convex_hull)
    below = np.unique(corners[corners[:, 1] < roof], axis=0)
    return np.interp(at, below[:, 0], below[:, 1])
