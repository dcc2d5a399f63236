"""By how much a model's area of a class exceeds the labelled one."""

import math

import numpy as np

from cryobench.metrics.intervals import (
    FEWEST_GROUPS,
    Interval,
    by_group,
    error_and_reach,
    variance_and_freedom,
)


def area_bias(
    labelled: np.ndarray, mapped: np.ndarray, groups: np.ndarray | None = None
) -> Interval | None:
    """In per cent of the labelled area, from each scene's two areas. None if none is labelled.

    `mapped` may have a row for each seed, and the interval then covers the seeds too.
    `groups` numbers each scene's independent group, as `Data.groups_of` does. The interval is a
    jackknife over those, or else over scenes, of the ratio's logarithm, so it stays above -100 %.
    With too few that have the class, there is only the value.
    """
    if groups is not None:
        labelled, mapped = by_group(labelled, groups), by_group(mapped.T, groups).T
    if not labelled.any():
        return None
    by_seed, mapped = np.atleast_2d(mapped).sum(axis=1), np.atleast_2d(mapped).mean(axis=0)
    ratio = float(mapped.sum() / labelled.sum())
    if np.count_nonzero(labelled) < FEWEST_GROUPS or np.count_nonzero(mapped) < 2:
        return Interval(100 * (ratio - 1))
    involved = (labelled > 0) | (mapped > 0)
    labelled, mapped = labelled[involved], mapped[involved]
    without_each = np.log((mapped.sum() - mapped) / (labelled.sum() - labelled))
    parts = [variance_and_freedom(without_each)]
    if (seeds := len(by_seed)) > 1:
        parts.append((by_seed.var(ddof=1) / by_seed.mean() ** 2 / seeds, seeds - 1))
    factor = math.exp(math.prod(error_and_reach(parts)))
    low, high = 100 * (ratio / factor - 1), 100 * (ratio * factor - 1)
    return Interval(100 * (ratio - 1), low, high)
