"""Which pixels are most worth labelling: a pool of doubtful ones, and the best of those."""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter
from scipy.spatial.distance import cdist

from cryobench.core.labels import Pixels
from cryobench.core.tiling import Box
from cryobench.inference.labelled import Looks

SMALLEST_POOL, POOL_FOR_A_POINT = 2000, 8
# A pixel's chance of joining the pool goes with this power of its doubt.
POWER = 6
# The share of the pool that is chosen from. The rest are rougher: often mixed pixels on an edge,
# which no one can label.
SMOOTHEST = 0.5
# So that a model which is sure of everything still leaves a choice.
LEAST_DOUBT = 1e-3
# In pixels. One that is so near to a label would only repeat it.
BESIDE = 2


class Candidates(NamedTuple):
    """`places` has each one's scene, row and column."""

    lots: np.ndarray
    places: np.ndarray
    doubts: np.ndarray
    looks: np.ndarray


class Pool:
    """A random sample of any number of pixels that favours the doubtful, in fixed memory."""

    def __init__(self, points: int, looks: Looks) -> None:
        self._size, self._looks = max(SMALLEST_POOL, POOL_FOR_A_POINT * points), looks
        self._rng = np.random.default_rng(0)
        self.held = Candidates(
            np.zeros(0), np.zeros((0, 3), int), np.zeros(0), np.zeros((0, looks.length))
        )

    def add(self, scene: int, box: Box, pixels: Pixels, doubts: np.ndarray) -> None:
        """Each pixel draws a lot, and the lowest are kept. One whose doubt is NaN draws none."""
        with np.errstate(divide="ignore"):
            lots = np.log(self._rng.standard_exponential(doubts.shape)) - POWER * np.log(doubts)
        highest = self.held.lots[-1] if len(self.held.lots) == self._size else np.inf
        low = np.flatnonzero(lots < highest)
        if len(low) > self._size:
            low = low[np.argpartition(lots.ravel()[low], self._size)[: self._size]]
        rows, cols = at = np.unravel_index(low, lots.shape)
        places = np.column_stack([np.full(len(low), scene), rows + box.row, cols + box.col])
        new = lots[at], places, doubts[at], self._looks.of(pixels, rows, cols)
        joined = [np.concatenate(pair) for pair in zip(self.held, new, strict=True)]
        lowest = np.argsort(joined[0], kind="stable")[: self._size]
        self.held = Candidates(*(part[lowest] for part in joined))

    def best(self, points: int, labelled: np.ndarray) -> np.ndarray:
        """Their places, in order. `labelled` has the looks of the pixels that have a label."""
        _, places, doubts, looks = self.held
        order = np.argsort(self._looks.roughness(looks), kind="stable")
        smooth = order[: max(int(SMOOTHEST * len(order)), points)]
        return places[smooth[choose(looks[smooth], doubts[smooth], labelled, points)]]


def doubts_of(probabilities: np.ndarray) -> np.ndarray:
    """One less the lead of the likeliest class over the next. NaN where there is no data."""
    first = second = np.zeros_like(probabilities[0])
    for own in probabilities:
        first, second = np.maximum(first, own), np.maximum(second, np.minimum(first, own))
    return np.maximum(1 - (first - second), LEAST_DOUBT)


def beside(box: Box, tile: Box, is_labelled: np.ndarray) -> np.ndarray:
    """The pixels of a box that are at or near a tile's labels."""
    wide = box.widened(BESIDE)
    found = np.zeros((wide.height, wide.width), bool)
    if shared := wide.overlap(tile):
        found[shared.within(wide).slices] = is_labelled[shared.within(tile).slices]
    return maximum_filter(found, 2 * BESIDE + 1)[box.within(wide).slices]


def choose(looks: np.ndarray, doubts: np.ndarray, labelled: np.ndarray, points: int) -> list[int]:
    """The best first. Each is doubtful itself, and brings a label nearest, in looks, to the most
    doubt. An oddity brings one only to itself, and a twin of a labelled pixel to nothing."""
    apart, weights = cdist(looks, looks).astype(np.float32), doubts.astype(np.float32)
    nearest = cdist(looks, labelled).min(axis=1) if len(labelled) else apart.max(axis=1)
    nearest, chosen = nearest.astype(np.float32), list[int]()
    gains = np.full(len(looks), np.inf)
    is_current = np.zeros(len(looks), bool)
    while len(chosen) < points:
        # A gain only ever falls, so one that still leads when it is worked out anew is the best.
        if is_current[best := int(gains.argmax())]:
            chosen.append(best)
            nearest, gains[best], is_current[:] = np.minimum(nearest, apart[best]), -1, False
        else:
            gains[best] = weights[best] * ((nearest - apart[best]).clip(0) @ weights)
            is_current[best] = True
    return chosen
