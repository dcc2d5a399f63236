"""Calving fronts from zones, and their distance error, as CaFFe defines them (Gourmelon et al.,
2022)."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from cryobench.core.boxes import Box
from cryobench.geo.ground import PixelSize

SHORTEST_FRONT_METRES = 750
EIGHT_NEIGHBOURS = np.ones((3, 3), bool)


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
