"""Calving fronts: drawn from zones, measured along transects, and scored as CaFFe scores them."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from cryobench.core.tiling import Box
from cryobench.geo.ground import PixelSize

SHORTEST_FRONT_METRES = 750
EIGHT_NEIGHBOURS = np.ones((3, 3), bool)

ICE, WATER = 1, -1
# In widest doubts. A cloud's fringe is often mapped as ice, and its shadow as water.
CLEAR_REACH = 3


class FrontError(NamedTuple):
    """How far a predicted front lies from the labelled one.

    `metres` is a sum over `distances`, so that scenes can be pooled.
    """

    metres: float
    distances: int


def _largest(region: np.ndarray) -> np.ndarray:
    pieces, number = ndimage.label(region, EIGHT_NEIGHBOURS)
    return pieces == 1 + np.bincount(pieces.ravel())[1:].argmax() if number else region


def front_pixels(
    zones: np.ndarray, ice: int, water: int, metres: float, box: Box | None = None
) -> np.ndarray:
    """Water pixels beside ice, once there is one land mass and one sea."""
    land = _largest(zones != water)
    sea = _largest(~land)
    glacier = np.where(land, zones == ice, ~sea)
    front = sea & ndimage.binary_dilation(glacier)
    pieces, _ = ndimage.label(front, EIGHT_NEIGHBOURS)
    front &= (np.bincount(pieces.ravel()) > SHORTEST_FRONT_METRES / metres)[pieces]
    if box is None:
        return front
    inside = np.zeros_like(front)
    inside[box.slices] = True
    return front & inside


def front_error(predicted: np.ndarray, labelled: np.ndarray, size: PixelSize) -> FrontError:
    """From each (row, column) of one front to the nearest of the other, both ways."""
    if not (len(predicted) and len(labelled)):
        return FrontError(0.0, 0)
    ours, theirs = (points * (size.height, size.width) for points in (predicted, labelled))
    total = KDTree(theirs).query(ours)[0].sum() + KDTree(ours).query(theirs)[0].sum()
    return FrontError(float(total), len(ours) + len(theirs))


def ice_ends(sides: np.ndarray, is_hidden: np.ndarray, widest_doubt: int) -> np.ndarray:
    """For each row of samples, how many lie before the front. NaN if it is not seen.

    A sample is ICE, WATER, or 0 for any other class and for no data. The front is the cut with the
    most ice before it and water after it, so an iceberg or a pond does not move it. It is not seen
    if over `widest_doubt` samples of 0 lie there, or that many are hidden near it.
    """
    padded = np.pad(sides, ((0, 0), (1, 0)))
    balance = padded.cumsum(axis=1)
    first, cuts = balance.argmax(axis=1), np.arange(balance.shape[1])
    is_later_water = (padded == WATER) & (cuts > first[:, None])
    last = is_later_water.argmax(axis=1) - 1
    ends = (first + last) / 2
    is_near = np.abs(cuts[1:] - 0.5 - ends[:, None]) < CLEAR_REACH * widest_doubt
    doubt = np.maximum(last - first, (is_hidden & is_near).sum(axis=1))
    return np.where(
        (first > 0) & is_later_water.any(axis=1) & (doubt <= widest_doubt), ends, np.nan
    )


def overrun_ends(sides: np.ndarray, is_hidden: np.ndarray) -> np.ndarray:
    """For each row that is clear and whose front lies beyond an end of it: none of its samples, or
    all. NaN for the others."""
    balance = np.pad(sides, ((0, 0), (1, 0))).cumsum(axis=1)
    is_water = (sides[:, 0] == WATER) & (balance.argmax(axis=1) == 0)
    is_ice = (sides[:, -1] == ICE) & (balance.argmax(axis=1) == sides.shape[1])
    return np.where(
        is_hidden.any(axis=1), np.nan, np.select([is_water, is_ice], [0, sides.shape[1]], np.nan)
    )
