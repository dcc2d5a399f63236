"""True lengths and areas on the ellipsoid, and the ground that a scene was meant to cover."""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel

from cryobench.core.tiling import Box

if TYPE_CHECKING:
    from pyproj import Transformer

# From columns and rows to x and y.
ToMap = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


class Place(BaseModel, frozen=True):
    """`transform` is the affine map from (column, row) to coordinates in `crs`."""

    crs: str
    transform: tuple[float, float, float, float, float, float]


class PixelSize(NamedTuple):
    """In metres and square metres. A skewed pixel's area is less than height times width."""

    height: float
    width: float
    area: float

    @property
    def side(self) -> float:
        return math.sqrt(self.area)


@lru_cache(maxsize=256)
def transformer(source: str, target: str) -> "Transformer":
    """Unlike GDAL's, it gives infinity for a point that has no place, and goes on."""
    from pyproj import Transformer

    return Transformer.from_crs(source, target, always_xy=True)


@cache
def to_degrees(crs: str) -> "Transformer | None":
    """None for a system that is not tied to the Earth."""
    from pyproj import Transformer
    from pyproj.exceptions import ProjError

    try:
        return Transformer.from_crs(crs, "EPSG:4326", always_xy=True)
    except ProjError:
        return None


@cache
def _to_space() -> "Transformer":
    from pyproj import Transformer

    return Transformer.from_crs("EPSG:4326", "EPSG:4978", always_xy=True)


def ground_sizes(crs: str, to_map: ToMap, rows: ArrayLike, cols: ArrayLike) -> np.ndarray | None:
    """The height, width and area of pixels centred on these positions, along a first axis."""
    if (steps := ground_steps(crs, to_map, rows, cols)) is None:
        return None
    return np.linalg.norm([*steps, np.cross(*steps)], axis=-1)


def ground_steps(crs: str, to_map: ToMap, rows: ArrayLike, cols: ArrayLike) -> np.ndarray | None:
    """One pixel down and one across, as vectors in space with their metres along a last axis."""
    transformer = to_degrees(crs)
    if transformer is None:
        return None

    # Earth-centred coordinates have no pole and no date line to step over.
    def in_space(down: float, right: float) -> np.ndarray:
        row, col = np.broadcast_arrays(np.add(rows, down), np.add(cols, right))
        lon, lat = transformer.transform(*to_map(col, row))
        return np.stack(_to_space().transform(lon, lat, np.zeros(row.shape)), axis=-1)

    with np.errstate(invalid="ignore"):
        down, across = in_space(0.5, 0) - in_space(-0.5, 0), in_space(0, 0.5) - in_space(0, -0.5)
    return np.stack([down, across]) if np.isfinite([down, across]).all() else None


def affine_map(
    transform: Sequence[float], cols: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    a, b, c, d, e, f = transform
    return a * cols + b * rows + c, d * cols + e * rows + f


def size_at(place: Place | None, box: Box) -> PixelSize | None:
    """At the centre of `box`."""
    if place is None:
        return None
    centre = box.row + box.height / 2, box.col + box.width / 2
    found = ground_sizes(place.crs, partial(affine_map, place.transform), *centre)
    return None if found is None else PixelSize(*found.tolist())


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
