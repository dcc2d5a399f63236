"""Change through time: a trend with its interval, and what lies under the gaps of a series."""

from typing import NamedTuple

import numpy as np
from scipy import special

from cryobench.metrics.intervals import ALPHA, Interval

DAYS_A_YEAR = 365.25


class Trend(NamedTuple):
    """`rate` is for a year, and `level` is the line's value on the day `middle`."""

    rate: Interval
    middle: float
    level: float

    def at(self, days: np.ndarray) -> np.ndarray:
        return self.level + self.rate.value * (days - self.middle) / DAYS_A_YEAR


def trend(days: np.ndarray, values: np.ndarray) -> Trend | None:
    """The least-squares line through values on rising days. It needs two, and its interval three.

    Neighbouring dates often err alike, as those of one summer do. So the dates count as fewer, by
    the correlation of each residual with the next.
    """
    if (dates := len(days)) < 2:
        return None
    years, level = (days - days.mean()) / DAYS_A_YEAR, float(values.mean())
    rate = float(years @ (values - level) / (years @ years))
    if dates == 2:
        return Trend(Interval(rate), float(days.mean()), level)
    residuals = values - level - rate * years
    squares = residuals @ residuals
    alike = residuals[1:] @ residuals[:-1] / squares if squares else 0
    # Fitting a line lowers the correlation that its residuals show, by about this much.
    alike = np.clip(alike + (2 + 4 * alike) / dates, 0, 1)
    freedom = max(dates * (1 - alike) / (1 + alike) - 2, 1)
    reach = special.stdtrit(freedom, 1 - ALPHA / 2) * np.sqrt(squares / freedom / (years @ years))
    return Trend(
        Interval(rate, rate - float(reach), rate + float(reach)), float(days.mean()), level
    )


class Bridge(NamedTuple):
    """For each date and place: the nearest dates that saw it, and the weight of the later one."""

    before: np.ndarray
    after: np.ndarray
    weight: np.ndarray


def bridge(days: np.ndarray, seen: np.ndarray) -> Bridge:
    """`seen` is by date and place, and each place must be seen once. Before its first sight and
    after its last, that sight stands."""
    index = np.arange(len(days), dtype=np.int16)[:, None]
    before = np.maximum.accumulate(np.where(seen, index, -1), axis=0)
    after = np.minimum.accumulate(np.where(seen, index, len(days))[::-1], axis=0)[::-1]
    before, after = np.where(before < 0, after, before), np.where(after == len(days), before, after)
    days = (days - days[0]).astype(np.float32)
    span = days[after] - days[before]
    weight = np.where(span > 0, (days[:, None] - days[before]) / np.maximum(span, 1), 0)
    return Bridge(before, after, weight)
