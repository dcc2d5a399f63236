"""True lengths and areas on the ellipsoid. A projection's own metres can be several per cent off
near the poles, and degrees are no length at all."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel

from cryobench.core.boxes import Box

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
        sizes = np.linalg.norm([down, across, np.cross(down, across)], axis=-1)
    return sizes if np.isfinite(sizes).all() else None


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
