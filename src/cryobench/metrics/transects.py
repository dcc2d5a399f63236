"""Where ice ends along lines that run from a glacier into the water."""

import numpy as np

ICE, WATER = 1, -1


def ice_ends(sides: np.ndarray, widest_doubt: int) -> np.ndarray:
    """For each row of samples, how many lie before the front. NaN if it is not seen.

    A sample is ICE, WATER, or 0 for any other class and for no data. The front is the cut with the
    most ice before it and water after it, so an iceberg or a pond does not move it. It is not seen
    if over `widest_doubt` samples of 0 lie there.
    """
    padded = np.pad(sides, ((0, 0), (1, 0)))
    balance = padded.cumsum(axis=1)
    best, cuts = balance.max(axis=1, keepdims=True), np.arange(balance.shape[1])
    first = (balance == best).argmax(axis=1)
    is_later_water = (padded == WATER) & (cuts > first[:, None])
    last = is_later_water.argmax(axis=1) - 1
    is_seen = (first > 0) & is_later_water.any(axis=1) & (last - first <= widest_doubt)
    return np.where(is_seen, (first + last) / 2, np.nan)
