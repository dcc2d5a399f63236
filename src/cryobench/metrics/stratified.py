"""True areas and a map's accuracy, from random points in each of its classes.

The estimates and standard errors are those of Olofsson et al. (2014). Their interval, 1.96 standard
errors, takes a class whose points show no error to have none, so it is too narrow for a rare class.
Here each mapped class gets an exact binomial interval, and those are combined as by Zou and Donner.
"""

from typing import NamedTuple

import numpy as np
import scipy

from cryobench.metrics.intervals import ALPHA

FEWEST_POINTS, ENOUGH_POINTS = 2, 30
# For a part of a map, such as a zone: the points that a mapped class needs there, and how much
# ground may lack them, as a share of the mapped area that is to be corrected.
FEWEST_IN_PART, MOST_THIN = 10, 0.1
# The p under which a correction is given, since a map has many zones, and that under which it
# cannot have been picked out by luck.
SHOWN, BEYOND_LUCK = 0.01, 1e-4


class Estimates(NamedTuple):
    """For each class, with its 95 % interval. NaN where the points cannot tell."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Stratified:
    """`counts` are points by mapped class (rows) and true class (columns), and `mapped` is each
    class's area on the map. In a class that `is_census`, every pixel was counted. A mapped class
    with no point is taken to err as it does in the counts `elsewhere`, but not for its limits."""

    def __init__(
        self,
        counts: np.ndarray,
        mapped: np.ndarray,
        is_census: np.ndarray | bool = False,
        elsewhere: np.ndarray | None = None,
    ) -> None:
        self.mapped, self._counts = mapped, counts
        self._weights, self._points = mapped[:, None].astype(float), counts.sum(1, keepdims=True)
        self._is_exact = np.broadcast_to(is_census, mapped.shape)[:, None]
        self._is_unseen = (self._points == 0) & (self._weights > 0)
        self._shares = counts / np.where(self._points > 0, self._points, 1)
        known = np.full(counts.shape, np.nan) if elsewhere is None else elsewhere
        self._guesses = known / np.maximum(known.sum(axis=1, keepdims=True), 1)

    @property
    def areas(self) -> Estimates:
        """A mapped class with no point may be all of any class, or none of it."""
        return self._areas(ALPHA)

    @property
    def is_thin(self) -> np.ndarray:
        """For each mapped class, whether it has too few points for a part of a map."""
        return ((self._points < FEWEST_IN_PART) & (self._weights > 0) & ~self._is_exact)[:, 0]

    @property
    def has_enough(self) -> np.ndarray:
        """For each class, whether there are enough points to correct its area in such a part."""
        return self.mapped[self.is_thin].sum() <= MOST_THIN * self.mapped

    @property
    def better_areas(self) -> Estimates:
        """`areas`, with a value only where enough points show the mapped area to be wrong.

        Those that pass are more often the ones whose points overstate the error. So unless that is
        beyond luck, their interval reaches further on the side of the mapped area.
        """
        value, low, high = self.areas
        is_better = low == high
        if self._excludes(low, high).any():
            is_better |= self._excludes(*self._areas(SHOWN)[1:])
            _, least, most = self._areas(BEYOND_LUCK)
            is_close = ~self._excludes(least, most)
            low = np.where(is_close & (self.mapped < low), least, low)
            high = np.where(is_close & (self.mapped > high), most, high)
        return Estimates(np.where(is_better & self.has_enough, value, np.nan), low, high)

    @property
    def standard_errors(self) -> np.ndarray:
        """Of the areas."""
        with np.errstate(divide="ignore", invalid="ignore"):
            variances = self._shares * (1 - self._shares) / (self._points - 1)
        variances = np.where(self._is_exact | (self._weights == 0), 0, variances)
        return self._if_all_seen(np.sqrt((self._weights**2 * variances).sum(axis=0)))

    @property
    def users(self) -> Estimates:
        """The share of what is mapped as a class that truly is it."""
        value = np.where(self._points[:, 0] > 0, self._shares.diagonal(), np.nan)
        below, above = self._reaches(ALPHA)
        return Estimates(value, value - below.diagonal(), value + above.diagonal())

    @property
    def producers(self) -> Estimates:
        """The share of what truly is a class that is mapped as it."""
        own = np.eye(len(self._shares), dtype=bool)
        (found, less, more), (missed, fewer, further) = self._total(own), self._total(~own)
        # The odds are a ratio of two independent areas, whose limits combine on a log scale.
        with np.errstate(divide="ignore", invalid="ignore"):
            odds = np.log(found / missed)
            low = odds - np.hypot(np.log1p(-less / found), np.log1p(further / missed))
            high = odds + np.hypot(np.log1p(more / found), np.log1p(-fewer / missed))
            low = np.where(found * missed > 0, low, np.log((found - less) / (missed + further)))
            high = np.where(found * missed > 0, high, np.log((found + more) / (missed - fewer)))
        value = self._if_all_seen(scipy.special.expit(odds))
        limits = (
            np.where(np.isnan(value), np.nan, scipy.special.expit(end)) for end in (low, high)
        )
        return Estimates(value, *limits)

    @property
    def overall(self) -> Estimates:
        """The share of the map that is right."""
        right, below, above = self._total(np.eye(len(self._shares), dtype=bool))
        value = self._if_all_seen(right.sum(keepdims=True))
        ends = value, value - np.linalg.norm(below), value + np.linalg.norm(above)
        return Estimates(*(end / self._weights.sum() for end in ends))

    def _excludes(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return (self.mapped < low) | (self.mapped > high)

    def _areas(self, alpha: float) -> Estimates:
        value, below, above = self._total(~self._is_unseen, alpha)
        unseen = self._weights[self._is_unseen].sum()
        high = np.minimum(value + above + unseen, self._weights.sum())
        guessed = (self._weights * self._guesses)[self._is_unseen[:, 0]].sum(axis=0)
        return Estimates(value + guessed, np.maximum(value - below, 0), high)

    def _reaches(self, alpha: float) -> np.ndarray:
        """How far the interval of each cell's share reaches below it, and above it."""
        low, high = _binomial_interval(self._counts, self._points, alpha)
        return np.where(self._is_exact, 0, [self._shares - low, high - self._shares])

    def _total(
        self, among: np.ndarray, alpha: float = ALPHA
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each true class's area in some cells, and how far its interval reaches each way."""
        weights = self._weights * among
        below, above = np.linalg.norm(weights * self._reaches(alpha), axis=1)
        return (weights * self._shares).sum(axis=0), below, above

    def _if_all_seen(self, values: np.ndarray) -> np.ndarray:
        return np.full_like(values, np.nan) if self._is_unseen.any() else values


def _binomial_interval(
    hits: np.ndarray, tries: np.ndarray, alpha: float
) -> tuple[np.ndarray, np.ndarray]:
    """Clopper and Pearson's."""
    low = scipy.special.betaincinv(hits, tries - hits + 1, alpha / 2)
    high = scipy.special.betaincinv(hits + 1, tries - hits, 1 - alpha / 2)
    return np.where(hits > 0, low, 0), np.where(hits < tries, high, 1)


def allocate(points: int, areas: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """How many points each class gets: by the root of its area, since what a rare class misses
    hides in the large ones. None gets more than its pixels, or under 30 if there are enough."""
    floor = min(ENOUGH_POINTS, points // int(np.count_nonzero(pixels)))
    given = np.minimum(floor, pixels)
    for _ in range(min(points, pixels.sum()) - given.sum()):
        given[np.argmax(np.where(given < pixels, np.sqrt(areas) / (given + 0.5), -1))] += 1
    return given
