"""Intervals for pooled scores, from leaving out one independent group of scenes at a time.

`rows` has the shape (seeds, groups, numbers). A score is made from a seed's totals, and the value
is its mean over the seeds.
"""

import math
from collections.abc import Callable

import numpy as np

from cryobench.metrics.intervals import FEWEST_GROUPS, Interval, degrees_of_freedom, error_and_reach


def pooled_score(rows: np.ndarray, score: Callable[[np.ndarray], np.ndarray]) -> Interval:
    """For a score from 0 to 100. `score` takes totals along the last axis."""
    value, error, reach = _spread(rows, score)
    if error is None:
        return Interval(value)
    return Interval(value, max(value - reach * error, 0), min(value + reach * error, 100))


def pooled_mean(rows: np.ndarray) -> Interval | None:
    """Of a sum over a count, such as metres over distances. None if a seed has no count.

    The interval is even on a logarithmic scale, since a few bad scenes give most of an error.
    """
    if not rows[..., 1].any(axis=1).all():
        return None
    value, error, reach = _spread(rows, _ratio)
    if error is None:
        return Interval(value)
    factor = math.exp(reach * error / value) if value else 1.0
    return Interval(value, value / factor, value * factor)


def pooled_share(rows: np.ndarray) -> Interval | None:
    """In per cent, of a part over a whole, such as lakes found. None if there is no whole.

    It is Wilson's interval, for as many independent objects as would vary this much, and never
    more than there are. So finding all of ten lakes does not promise 100 %.
    """
    if not (objects := float(rows[0, :, 1].sum())):
        return None
    share, error, reach = _spread(rows, _ratio)
    if error is None:
        return Interval(100 * share)
    size = min(objects, share * (1 - share) / error**2) if error and 0 < share < 1 else objects
    centre = share + reach**2 / (2 * size)
    half = reach * math.sqrt(share * (1 - share) / size + reach**2 / (4 * size**2))
    low, high = (100 * (centre + side) / (1 + reach**2 / size) for side in (-half, half))
    return Interval(100 * share, max(low, 0), min(high, 100))


def miou_without_each(counts: np.ndarray, skip_absent: bool = False) -> np.ndarray:
    """From each group's confusion matrix: the mIoU of all the others."""
    rest = counts.sum(axis=0) - counts
    hits, true = rest.diagonal(axis1=1, axis2=2), rest.sum(axis=2)
    iou = 100 * hits / np.maximum(true + rest.sum(axis=1) - hits, 1)
    counted = np.count_nonzero(true, axis=1) if skip_absent else true.shape[1]
    return iou.sum(axis=1) / np.maximum(counted, 1)


def miou_freedom(counts: np.ndarray) -> float:
    """Every class weighs alike in mIoU, so a group's size is the sum of its shares of them."""
    labelled = counts.sum(axis=2)
    return degrees_of_freedom((labelled / np.maximum(labelled.sum(axis=0), 1)).sum(axis=1))


def variance_and_freedom(without_each: np.ndarray) -> tuple[float, float]:
    """Of a score, from its values with each group left out. A few groups give most of the error of
    a front or an area, so each counts by its share of the variance."""
    squares = np.square(without_each - without_each.mean())
    return float((len(squares) - 1) * squares.mean()), degrees_of_freedom(squares)


def _ratio(totals: np.ndarray) -> np.ndarray:
    return totals[..., 0] / totals[..., 1]


def _spread(
    rows: np.ndarray, score: Callable[[np.ndarray], np.ndarray]
) -> tuple[float, float | None, float]:
    """The value, its standard error if it can be told, and how many of those an interval spans."""
    rows = rows[:, rows.any(axis=(0, 2))]
    totals, (seeds, groups, _) = rows.sum(axis=1), rows.shape
    by_seed = score(totals)
    with np.errstate(all="ignore"):
        without_each = score(totals[:, None] - rows).mean(axis=0)
    if groups < FEWEST_GROUPS or not np.isfinite(without_each).all():
        return float(by_seed.mean()), None, 0.0
    parts = [variance_and_freedom(without_each)]
    if seeds > 1:
        parts.append((float(by_seed.var(ddof=1) / seeds), seeds - 1))
    return float(by_seed.mean()), *error_and_reach(parts)
