"""Scores of shapes, which pixel scores hide: calving fronts, lakes by size, and boundary F1."""

from itertools import product
from typing import NamedTuple

import numpy as np
import scipy

from cryobench.core.tiling import Box
from cryobench.geo.ground import PixelSize

SHORTEST_FRONT_METRES = 750
EIGHT_NEIGHBOURS = np.ones((3, 3), bool)

ICE, WATER = 1, -1
# In widest doubts. A cloud's fringe is often mapped as ice, and its shadow as water.
CLEAR_REACH = 3

# The limits between size classes. The two agree for 10 m pixels.
LIMITS = {"km2": (0.01, 0.1, 1.0), "px": (100, 1_000, 10_000)}

TOLERANCE_PIXELS = 2
_NEAR = [
    (down, right)
    for down, right in product(range(-TOLERANCE_PIXELS, TOLERANCE_PIXELS + 1), repeat=2)
    if down**2 + right**2 <= TOLERANCE_PIXELS**2
]
_INTERIOR = 255


class FrontError(NamedTuple):
    """How far a predicted front lies from the labelled one.

    `metres` is a sum over `distances`, so that scenes can be pooled.
    """

    metres: float
    distances: int


def _largest(region: np.ndarray) -> np.ndarray:
    pieces, number = scipy.ndimage.label(region, EIGHT_NEIGHBOURS)
    return pieces == 1 + np.bincount(pieces.ravel())[1:].argmax() if number else region


def front_pixels(
    zones: np.ndarray, ice: int, water: int, metres: float, box: Box | None = None
) -> np.ndarray:
    """Water pixels beside ice, once there is one land mass and one sea."""
    land = _largest(zones != water)
    sea = _largest(~land)
    glacier = np.where(land, zones == ice, ~sea)
    front = sea & scipy.ndimage.binary_dilation(glacier)
    pieces, _ = scipy.ndimage.label(front, EIGHT_NEIGHBOURS)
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
    both_ways = (ours, theirs), (theirs, ours)
    total = sum(scipy.spatial.KDTree(to).query(start)[0].sum() for start, to in both_ways)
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


def size_classes(unit: str) -> list[str]:
    low, middle, high = (f"{limit:,g}" for limit in LIMITS[unit])
    spans = f"under {low}", f"{low} to {middle}", f"{middle} to {high}", f"{high} or more"
    return [f"{span} {unit}" for span in spans]


def counted_size(unit: str) -> str:
    """The lakes that a share of lakes found is of: all but the smallest class, where specks of a
    few pixels outnumber them."""
    return f"{LIMITS[unit][0]:g} {unit} or more"


def lake_counts(truth: np.ndarray, prediction: np.ndarray, pixel_m2: float | None) -> np.ndarray:
    """For each size class: labelled lakes, those found, and predicted ones that match none.

    Two lakes match if their IoU is over a half, so each matches at most one.
    """
    (labelled, _), (predicted, number) = (
        scipy.ndimage.label(lakes, EIGHT_NEIGHBOURS) for lakes in (truth, prediction)
    )
    true_sizes, sizes = np.bincount(labelled.ravel()), np.bincount(predicted.ravel())
    both = truth & prediction
    pairs = labelled[both].astype(np.int64) * (number + 1) + predicted[both]
    pairs, shared = np.unique(pairs, return_counts=True)
    theirs, ours = np.divmod(pairs, number + 1)
    matches = 2 * shared > true_sizes[theirs] + sizes[ours] - shared

    def by_class(pixels: np.ndarray) -> np.ndarray:
        limits = LIMITS["km2" if pixel_m2 else "px"]
        areas = pixels * pixel_m2 / 1e6 if pixel_m2 else pixels
        return np.bincount(np.searchsorted(limits, areas, "right"), minlength=len(limits) + 1)

    unmatched = np.delete(sizes, [0, *ours[matches]])
    found = true_sizes[theirs[matches]]
    return np.stack([by_class(true_sizes[1:]), by_class(found), by_class(unmatched)], axis=1)


def boundary_counts(truth: np.ndarray, prediction: np.ndarray, classes: int) -> np.ndarray:
    """For each class: labelled edge pixels, those found, predicted ones, and those confirmed."""
    scored = truth < classes
    labelled, predicted = _edges(truth, scored), _edges(prediction, scored)
    return np.stack(
        [*_matched(labelled, predicted, classes), *_matched(predicted, labelled, classes)], axis=1
    )


def _edges(mask: np.ndarray, scored: np.ndarray) -> np.ndarray:
    """The class of each pixel that has another class beside it. The rim of the image, or of
    unscored ground, is no edge."""
    is_edge = np.zeros(mask.shape, bool)
    for values, valid, edge in ((mask, scored, is_edge), (mask.T, scored.T, is_edge.T)):
        differs = (values[1:] != values[:-1]) & valid[1:] & valid[:-1]
        edge[1:] |= differs
        edge[:-1] |= differs
    edges = np.where(is_edge, mask, np.uint8(_INTERIOR))
    return np.pad(edges, TOLERANCE_PIXELS, constant_values=_INTERIOR)


def _matched(edges: np.ndarray, others: np.ndarray, classes: int) -> tuple[np.ndarray, np.ndarray]:
    places = np.flatnonzero(edges != _INTERIOR)
    own, is_near = edges.take(places), np.zeros(len(places), bool)
    for down, right in _NEAR:
        is_near |= others.take(places + down * edges.shape[1] + right) == own
    return np.bincount(own, minlength=classes), np.bincount(own[is_near], minlength=classes)


def boundary_f1(counts: np.ndarray) -> np.ndarray:
    """From 0 to 100: the mean over the classes that have a labelled edge, or NaN if none has.

    The last two axes are as `boundary_counts` gives them.
    """
    labelled, found, predicted, confirmed = np.moveaxis(counts, -1, 0)
    recall, precision = found / np.maximum(labelled, 1), confirmed / np.maximum(predicted, 1)
    f1 = 200 * precision * recall / np.maximum(precision + recall, 1e-12)
    return f1.sum(axis=-1) / np.count_nonzero(labelled, axis=-1)
