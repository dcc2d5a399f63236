"""Find the dates that cloud has spoilt though no mask hid it, by comparing each with all others.

Real change lasts, and cloud passes. So a date stands out if the series leaps to it and then comes
back, by much more than the remaining dates scatter. A series that only rises, only falls, or leaps
once and stays there, keeps all of its dates. Real change can pass too, as when a lake fills and
drains, so dates that look like that are only doubtful.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy

from cryobench.metrics.trends import DAYS_A_YEAR, nearest_sights

CLOUDY = "unlike the other dates, as under cloud that no mask hid"
LONGEST_RUN, LONGEST_AT_AN_END = 8, 3
# The simplest account of a series is the cheapest. It pays for each leap that it takes as real, for
# each run of cloud and each further date in it, and more for cloud on most dates or at an end.
LEAP, RUN, FURTHER, MOST, END, FURTHER_AT_AN_END = 2.5, 1, 0.48, 2, 1.7, 0.3
# With so many dates in order of size, it may be a lake that drained and filled again.
SHORTEST_RAMP = 4
# Outlines are nested if less than this share of what a run of dates changes is there on one alone.
MOST_PASSING = 0.25
# A change is seasonal if it shows on over this share of the dates within so many days of that time
# of year, and in as many years.
RECURRING, SAME_TIME_DAYS, FEWEST_YEARS = 0.75, 20, 3
# What counts as a leap is tried at each of these shares of the largest step.
LEAPS = 0.7 * 0.6 ** np.arange(7)
# A date must lie this many usual steps off. If few dates show what is usual it must lie further,
# unless it is off by a gross multiple of the least that matters.
LEAST_STEPS, FALSE_ALARMS, GROSS = 4, 0.01, 10
# The change to the first or the last date may be this many times as fast as usual.
FASTEST = 2.5
VALUES_AT_ONCE = 2**16


class OddDates(NamedTuple):
    """By series and date. `cloudy` dates are left out. `doubtful` ones may as well be real change,
    as at either end, where no date shows whether the series comes back."""

    cloudy: np.ndarray
    doubtful: np.ndarray


@dataclass(frozen=True)
class Screen:
    """Finds the odd ones of some days. Those that are `believed` are never odd."""

    days: np.ndarray
    believed: np.ndarray

    def only(self, indices: np.ndarray) -> "Screen":
        return Screen(self.days[indices], self.believed[indices])

    def __call__(
        self,
        values: np.ndarray,
        least: np.ndarray,
        passing: np.ndarray | None = None,
        can_fill: bool = True,
    ) -> OddDates:
        """`values` are by series, by class if there are several, and by date, and NaN where not
        used. `least` is the smallest error that matters in each. `passing` is, by series and date,
        the area whose class differs from both the date before and the date after, which shows
        cloud even where real change is faster. The first class `can_fill` and drain, as a lake."""
        count = len(self.days)
        values, least = values.reshape(len(values), -1, count), least.reshape(len(values), -1)
        passing = np.zeros((len(values), count)) if passing is None else passing
        each = values.reshape(-1, count), least.ravel(), passing.repeat(values.shape[1], axis=0)
        cloudy, doubtful = self._odd(*each).reshape(2, *values.shape).max(axis=2)
        for row in np.flatnonzero(cloudy.any(axis=1)):
            used, odd = np.isfinite(values[row, 0]), cloudy[row] | doubtful[row]
            own = self.days[used], values[row, 0, used], passing[row, used], odd[used]
            is_real = _may_be_real(*own, least[row, 0], can_fill)
            doubtful[row, used] |= is_real
            cloudy[row, used] &= ~is_real
        return OddDates(cloudy & ~self.believed, doubtful & ~cloudy & ~self.believed)

    def _odd(self, values: np.ndarray, least: np.ndarray, passing: np.ndarray) -> np.ndarray:
        found, used = np.zeros((2, *values.shape), bool), np.isfinite(values)
        varies = np.fmax.reduce(values, axis=1) - np.fmin.reduce(values, axis=1) > least
        counts = used.sum(axis=1) * varies
        for count in np.unique(counts[counts > 2]).tolist():
            rows, step = np.flatnonzero(counts == count), max(VALUES_AT_ONCE // count, 1)
            for own in np.split(rows[:, None], range(step, len(rows), step)):
                dates = np.nonzero(used[own[:, 0]])[1].reshape(-1, count)
                odd = _judged(self.days[dates], values[own, dates], least[own], passing[own, dates])
                found[:, own, dates] = odd
        return found


def _may_be_real(
    days: np.ndarray,
    values: np.ndarray,
    passing: np.ndarray,
    odd: np.ndarray,
    least: float,
    can_fill: bool,
) -> np.ndarray:
    """Those odd dates of one series that cloud would hardly make: it does not come back each year
    at one time, nor lie in nested outlines from one date to the next."""
    found = np.zeros(len(days), bool)
    if odd.all():
        return found
    excess = values - np.interp(days, days[~odd], values[~odd])
    sides = np.sign(excess) * odd
    for date in np.flatnonzero(odd):
        years = (days - days[date]) / DAYS_A_YEAR
        is_then = np.abs(years - years.round()) * DAYS_A_YEAR <= SAME_TIME_DAYS
        again = years[is_then & odd & (sides == sides[date])].round()
        found[date] = len(set(again)) >= FEWEST_YEARS and len(again) > RECURRING * is_then.sum()
    for run in np.split(np.arange(len(days)), np.flatnonzero(np.diff(sides)) + 1):
        if len(run) > 1 and (side := sides[run[0]]):
            # At its turn, real change is on one date alone too.
            rest, steps = np.delete(run, np.abs(excess[run]).argmax()), np.diff(values[run])
            is_nested = passing[rest].sum() < MOST_PASSING * np.abs(excess[rest]).sum()
            is_ramp = len(run) >= SHORTEST_RAMP and max(steps.min(), -steps.max()) > least
            found[run] |= is_nested and (is_ramp or (can_fill and side > 0))
    return found


def _judged(
    days: np.ndarray, values: np.ndarray, least: np.ndarray, passing: np.ndarray
) -> OddDates:
    """Of series that have the same number of dates. Each takes the odd dates without which it
    scatters least, as a level series or as one that changes at its usual rate."""
    count = values.shape[1]
    lags = np.unique(np.linspace(1, count - 1, 12).astype(int))
    slopes = [(values[:, n:] - values[:, :-n]) / (days[:, n:] - days[:, :-n]) for n in lags]
    tried = np.stack([values, values - np.median(np.hstack(slopes), axis=1)[:, None] * days])
    largest = np.abs(np.diff(tried)).max(axis=-1, keepdims=True)
    leaps = np.maximum(LEAPS[:, None, None, None] * largest, least)
    flat = np.broadcast_to(tried, (len(LEAPS), *tried.shape)).reshape(-1, count)
    kept, leaps_at = (
        own.reshape(-1, *values.shape) for own in _smoothest(flat, leaps.reshape(-1, 1))
    )
    found, scatter = _standing_out(days, values, least, passing, kept, leaps_at)
    best = np.where(np.any(found, axis=(0, -1)), scatter, np.inf).argmin(axis=0)
    return OddDates(*(own[best, np.arange(len(values))] for own in found))


def _smoothest(values: np.ndarray, leap: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The dates that the simplest account keeps, and those of them that it reaches by a leap. It
    is a shortest path through the dates."""
    (series, count), rows = values.shape, np.arange(len(values))
    is_leap = np.abs(np.diff(values, prepend=values[:, :1])) > leap
    costs, earlier = _starting_costs(values, leap), np.full((series, count), -1)
    # A run of cloud ends at the first date that is back where the series was.
    is_away = np.ones((series, count), bool)
    for date in range(1, count):
        starts = np.arange(max(date - LONGEST_RUN - 1, 0), date)
        lengths = date - 1 - starts
        runs = RUN + FURTHER * (lengths - 1) + MOST * (lengths > count / 2)
        comes_back = np.abs(values[:, starts] - values[:, [date]]) <= leap
        ways = np.where(comes_back & is_away[:, starts], costs[:, starts] + runs, np.inf)
        is_away[:, starts] &= ~comes_back
        ways[:, -1] = costs[:, date - 1] + LEAP * is_leap[:, date]
        is_better = ways.min(axis=1) < costs[:, date]
        costs[is_better, date] = ways.min(axis=1)[is_better]
        earlier[is_better, date] = starts[ways.argmin(axis=1)][is_better]
    date = (costs + _starting_costs(values[:, ::-1], leap)[:, ::-1]).argmin(axis=1)
    kept = np.zeros((series, count), bool)
    while len(rows):
        kept[rows, date] = True
        date = earlier[rows, date]
        rows, date = rows[date >= 0], date[date >= 0]
    return kept, is_leap & kept & np.roll(kept, 1, axis=1)


def _starting_costs(values: np.ndarray, leap: np.ndarray) -> np.ndarray:
    """By date, of taking all before it for cloud. Each of those must be a leap away from it."""
    costs = np.full(values.shape, np.inf)
    costs[:, 0] = 0
    for date in range(1, min(LONGEST_AT_AN_END + 1, values.shape[1])):
        is_apart = (np.abs(values[:, :date] - values[:, [date]]) > leap).all(axis=1)
        costs[is_apart, date] = END + FURTHER_AT_AN_END * (date - 1)
    return costs


def _standing_out(
    days: np.ndarray,
    values: np.ndarray,
    least: np.ndarray,
    passing: np.ndarray,
    kept: np.ndarray,
    leaps_at: np.ndarray,
) -> tuple[OddDates, np.ndarray]:
    """For each choice of dates to keep: the others, if all of them lie far from what the kept ones
    lead one to expect, and how much those scatter."""
    count, rows = values.shape[1], np.arange(len(values))[:, None]
    dates = np.arange(count)
    before, after = nearest_sights(kept, axis=-1)
    is_at_an_end = (before > dates) | (after < dates)

    # The steps from one kept date to the next. One leap is no step: it may be a lake that drained,
    # and a full lake scatters more than an empty one.
    last = before[..., :-1]
    rises, spans = values[:, 1:] - values[rows, last], days[:, 1:] - days[rows, last]
    leaps = np.abs(rises) * leaps_at[..., 1:]
    leap = np.where(leaps.any(-1, keepdims=True), leaps.argmax(-1, keepdims=True), count)
    is_step = kept[..., 1:] & (last < dates[1:])
    early, late = (
        np.stack(_usual(rises, spans, is_step & side, kept[..., :-1], least))
        for side in (dates[:-1] < leap, dates[:-1] > leap)
    )
    rate, reach, _ = np.where(dates <= leap, early, late)

    first, second, since = values[rows, before], values[rows, after], days - days[rows, before]
    slope = (second - first) / np.maximum(days[rows, after] - days[rows, before], 1)
    away = np.abs(values - first)
    # At an end, change may slow down, stop or speed up without being odd.
    is_onward = (values - first) * rate * since > 0
    beyond = away - is_onward * FASTEST * np.abs(rate * since)
    off = np.where(is_at_an_end, beyond, np.abs(values - first - slope * since))
    odd = ~kept & (kept | (off > reach)).all(axis=-1, keepdims=True)
    odd &= _total(kept) >= count // 2
    # What lies between its neighbours may be real, unless the same pixels changed and changed back.
    is_between = away + np.abs(values - second) < np.abs(second - first) + least
    inner = odd & ~is_at_an_end & ~(is_between & (passing < off / 2))
    is_outvoted = _total(inner) <= _total(kept)
    ends = odd & is_at_an_end & (_total(is_at_an_end) < _total(kept))
    scatter = (early[2] + late[2])[..., 0]
    return OddDates(inner & is_outvoted, ends | (inner & ~is_outvoted)), scatter


def _usual(
    rises: np.ndarray,
    spans: np.ndarray,
    is_step: np.ndarray,
    is_direct: np.ndarray,
    least: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rate of some steps, how far from it a date must lie to stand out, and their scatter.
    The rate is of those that pass over no date, so that the others must agree with it."""
    steps, count, direct = _total(is_step), rises.shape[-1] + 1, is_step & is_direct
    rate = (steps > 1) * _total(rises * direct) / np.maximum(_total(spans * direct), 1)
    freedom = np.maximum(steps - 1, 1)
    scatter = np.sqrt(_total(is_step * (rises - rate * spans) ** 2) / freedom)
    unsure = -scipy.special.stdtrit(np.arange(count), FALSE_ALARMS / 2 / count)[freedom] * scatter
    reach = np.maximum(LEAST_STEPS * scatter, np.clip(unsure, least, GROSS * least))
    return rate, np.where(steps > 0, reach, np.inf), scatter


def _total(terms: np.ndarray) -> np.ndarray:
    return terms.sum(axis=-1, keepdims=True)
