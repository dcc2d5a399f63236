"""Where ice ends along lines that run from a glacier into the water."""

import numpy as np

ICE, WATER = 1, -1
# In widest doubts. A cloud's fringe is often mapped as ice, and its shadow as water.
CLEAR_REACH = 3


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
