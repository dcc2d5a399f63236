"""Where rasters lie on another grid, and the extent that holds them all."""

import math
from collections.abc import Sequence

import numpy as np
import shapely
from affine import Affine
from pyproj import Transformer

from cryobench.core.boxes import Box
from cryobench.core.errors import DataError
from cryobench.geo.reading.layers import LONGEST_SIDE, MOST_PIXELS, Grid
from cryobench.geo.reading.regrid import GRID_TOLERANCE

# Beyond both of these, the scenes are not of one place.
MOST_TIMES_LARGER, ALWAYS_ALLOWED_PIXELS = 20, 10**8
# An edge that is straight on one grid is a curve on another.
LONGEST_EDGE_PIXELS = 64


def corners(shape: tuple[int, int]) -> np.ndarray:
    height, width = shape
    return np.array([(0, 0), (width, 0), (width, height), (0, height)])


def near_grid(grid: Grid, near: Grid) -> Grid:
    """A neighbour across 180 degrees is beside it, and not round the globe."""
    if not (grid.crs and grid.crs.is_geographic and near.crs and near.crs.is_geographic):
        return grid
    turns = round((near.transform.c - grid.transform.c) / 360)
    return Grid(grid.crs, Affine.translation(360 * turns, 0) @ grid.transform)


def outline_on(outline: np.ndarray, own: Grid, grid: Grid, name: str) -> shapely.Polygon:
    """An outline in the pixels of its `own` grid, in those of `grid`."""
    ring = shapely.get_coordinates(shapely.LinearRing(outline).segmentize(LONGEST_EDGE_PIXELS))
    xs, ys = own.transform @ tuple(ring.T)
    if own.crs != grid.crs:
        xs, ys = Transformer.from_crs(own.crs, grid.crs, always_xy=True).transform(xs, ys)
        if not np.isfinite([xs, ys]).all():
            raise DataError(f"{name} is too far from the first scene for one map")
        if grid.crs and grid.crs.is_geographic:
            xs = (xs - grid.transform.c + 180) % 360 + grid.transform.c - 180
    return shapely.Polygon(np.column_stack(~grid.transform @ (xs, ys)))


def box_on(own: Grid, shape: tuple[int, int], grid: Grid, name: str) -> Box:
    left, top, right, bottom = outline_on(corners(shape), own, grid, name).bounds
    top, left = (math.floor(edge + GRID_TOLERANCE) for edge in (top, left))
    bottom, right = (math.ceil(edge - GRID_TOLERANCE) for edge in (bottom, right))
    return Box(top, left, bottom - top, right - left)


def around(boxes: Sequence[Box], kind: str) -> Box:
    """The extent of a mosaic or a series, which must be within the limits."""
    top, left = min(box.row for box in boxes), min(box.col for box in boxes)
    height = max(box.row + box.height for box in boxes) - top
    width = max(box.col + box.width for box in boxes) - left
    covered = sum(box.height * box.width for box in boxes)
    most = min(max(MOST_TIMES_LARGER * covered, ALWAYS_ALLOWED_PIXELS), MOST_PIXELS)
    if height * width > most or max(height, width) > LONGEST_SIDE:
        raise DataError(
            f"the {kind} would be {width:,} x {height:,} px, of which the scenes cover "
            f"{covered:,}. They are too far apart or too large. Make a {kind} for each area"
        )
    return Box(top, left, height, width)
