"""Change through time: a trend with its interval, and what lies under the gaps of a series.

The rate is the slope of the least-squares line. If the change is bent, it estimates the slope of
that line through the true values on the same dates.

A few dates cannot show for sure whether they stray from the line by a bend or by errors that they
share. So each shape of change is fitted under each kind of error, and the interval rests on all of
these fits, weighted by how well they explain the dates. benchmarks/trends.py measures its coverage.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from cryobench.metrics.intervals import ALPHA, Interval

DAYS_A_YEAR = 365.25
# The first of January 2000, as `date.toordinal` counts days.
NEW_YEAR = 730_120
# Kinds of error: the variance that a season shares over that of a date's own, the correlation of
# one season with the next, and a prior weight. The first are for dates that are each a season.
# The weights are set by simulation, for intervals that are narrow and still cover the hardest kind.
BY_DATE = ((0, 0, 1), (0, 0.8, 1.8), (0, 0.95, 1.8))
BY_SEASON = ((4, 0, 1), (4, 0.6, 0.5), (64, 0, 3), (64, 0.6, 1.5), (1e3, 0, 2))
# Past this many dates, they can show a correlation themselves, so its prior weight falls.
FEW_DATES = 7
# An interval reaches this many times as far as the fits' rates lie from the plain one.
DISAGREEMENT = 3.2
FEWEST_FOR_A_BEND, MOST_STEPS = 5, 100
# The prior odds of a bend, and the probability from which the change is called bent.
BEND_ODDS, LIKELY_BENT = 0.3, 0.65
SERIES_AT_ONCE = 256


class Trend(NamedTuple):
    """The change in a year, and whether the dates show that it is not straight."""

    rate: Interval
    is_bent: bool


def trend(days: np.ndarray, values: np.ndarray, resolution: float = 0) -> Trend | None:
    """The line through values on rising ordinal days. It needs two, and its interval three.

    `resolution` is the step in which the values are measured, such as the area of a pixel.
    """
    return trends(days, values[None], resolution)[0]


def trends(days: np.ndarray, values: np.ndarray, resolution: float = 0) -> list[Trend | None]:
    """`trend` for each row of `values`, which are NaN on the days that the row does not use."""
    found: list[Trend | None] = [None] * len(values)
    alike: dict[bytes, list[int]] = {}
    for row, used in enumerate(np.isfinite(values)):
        alike.setdefault(used.tobytes(), []).append(row)
    for rows in alike.values():
        if (used := np.isfinite(values[rows[0]])).sum() > 1:
            lines = _lines(days[used], values[rows][:, used], resolution)
            for row, line in zip(rows, lines, strict=True):
                found[row] = line
    return found


def _lines(days: np.ndarray, values: np.ndarray, resolution: float) -> Iterator[Trend]:
    years, levels = (days - days.mean()) / DAYS_A_YEAR, values.mean(axis=1)
    # Sums in another order differ in their last digits, which is no change.
    varies = np.ptp(values, axis=1) > 1e-9 * np.abs(levels)
    rates = np.where(varies, (values - levels[:, None]) @ years / (years @ years), 0)
    reaches, bends = np.zeros((2, len(values)))
    if len(days) > 2 and len(rows := np.flatnonzero(varies)):
        fits, residuals = _Fits(days, years), values - levels[:, None] - rates[:, None] * years
        for own in np.split(rows, range(SERIES_AT_ONCE, len(rows), SERIES_AT_ONCE)):
            rounding = resolution**2 / 12 + (1e-6 * np.ptp(values[own], axis=1)) ** 2
            reaches[own], bends[own] = fits.weigh(residuals[own], rounding)
    for rate, reach, bend in np.column_stack([rates, reaches, bends]).tolist():
        interval = Interval(rate, rate - reach, rate + reach) if len(days) > 2 else Interval(rate)
        yield Trend(interval, bend > LIKELY_BENT)


class _Fits:
    """Generalised least squares on some days, of a line and at most one bend, under each kind of
    error. Arrays are by kind, then by series or shape, and then by date."""

    def __init__(self, days: np.ndarray, years: np.ndarray) -> None:
        self._errors = [_Errors(np.arange(len(days)))]
        self._errors += [_Errors(own) for own in _seasons(days) if 0 < own[-1] < len(days) - 1]
        white = self._whitened(np.vstack([np.ones(len(days)), years, _bends(years)]))
        level_size = np.linalg.norm(white[:, :1], axis=2, keepdims=True)
        self._level = white[:, :1] / level_size
        white = white[:, 1:] - white[:, 1:] @ self._level.mT * self._level
        self._slope_size = np.linalg.norm(white[:, :1], axis=2, keepdims=True)
        self._slope = white[:, :1] / self._slope_size
        along = white[:, 1:] @ self._slope.mT
        bends = white[:, 1:] - along * self._slope
        sizes = np.linalg.norm(bends, axis=2, keepdims=True)
        # The straight line is the first shape: a bend of nothing.
        self._bends = np.concatenate([0 * self._level, bends / sizes], axis=1)
        self._leanings = np.concatenate([0 * level_size, along / sizes], axis=1).mT
        self._freedom = len(days) - 2 - (np.arange(self._bends.shape[1]) > 0)
        priors = np.concatenate([own.log_weights for own in self._errors])[:, None, None]
        shapes = np.full(len(self._freedom), BEND_ODDS / max(bends.shape[1], 1) / len(days) ** 0.5)
        shapes[0] = 1
        self._log_weights = priors - np.log(level_size * self._slope_size) + np.log(shapes)

    def weigh(self, residuals: np.ndarray, rounding: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each series: half of its rate's interval, and the probability that it is bent."""
        white, freedom = self._whitened(residuals), self._freedom
        level, slope, bend = (white @ own.mT for own in (self._level, self._slope, self._bends))
        straight = (white**2).sum(axis=2, keepdims=True) - level**2 - slope**2
        straight = np.maximum(straight, 0) + freedom[0] * rounding[:, None]
        squares = np.maximum(straight - bend**2, freedom[0] * rounding[:, None])
        # The restricted likelihood, with a bend as large as the scatter about the line.
        logs = self._log_weights - (freedom * np.log(squares / straight)) / 2
        logs -= freedom[0] * np.log(straight) / 2
        weights = np.exp(logs - logs.max(axis=(0, 2), keepdims=True))
        weights /= weights.sum(axis=(0, 2), keepdims=True)
        variances = squares / freedom * (1 + self._leanings**2)
        shifts = slope - bend * self._leanings
        reaches = (
            special.stdtrit(freedom, 1 - ALPHA / 2) ** 2 * variances + (DISAGREEMENT * shifts) ** 2
        )
        reach = np.sqrt((weights * reaches / self._slope_size**2).sum(axis=(0, 2)))
        return reach, 1 - weights[..., 0].sum(axis=0)

    def _whitened(self, rows: np.ndarray) -> np.ndarray:
        return np.concatenate([own.whitened(rows) for own in self._errors])


class _Errors:
    """The kinds of error for dates that are numbered by season. A date may be a season alone."""

    def __init__(self, seasons: np.ndarray) -> None:
        self._seasons, self._sizes = seasons, np.bincount(seasons)
        kinds = BY_DATE if len(self._sizes) == len(seasons) else BY_SEASON
        variances, self._alike, priors = np.array(kinds).T[..., None, None]
        priors = priors * np.where(self._alike > 0, min(FEW_DATES / len(seasons), 1), 1)
        self._scales = np.sqrt(1 + variances * self._sizes)
        fresh = (len(self._sizes) - 1) * np.log(1 - self._alike**2) / 2
        self.log_weights = (np.log(priors) - fresh).ravel() - np.log(self._scales).sum(axis=(1, 2))

    def whitened(self, rows: np.ndarray) -> np.ndarray:
        """So that errors of each kind become independent, and equal in size."""
        starts, roots = np.cumsum(self._sizes) - self._sizes, np.sqrt(self._sizes)
        means = np.add.reduceat(rows, starts, axis=1) / self._sizes
        white = means * roots / self._scales
        white[..., 1:] -= self._alike * white[..., :-1]
        white[..., 1:] /= np.sqrt(1 - self._alike**2)
        return rows + (white / roots - means)[..., self._seasons]


def _seasons(days: np.ndarray) -> list[np.ndarray]:
    """Each date's season, as a year that starts in the longest part of it with no date. If dates
    come all the year round, it may as well start at New Year."""
    phases = np.sort((days - NEW_YEAR) % DAYS_A_YEAR)
    gaps = np.diff(phases, append=phases[0] + DAYS_A_YEAR)
    starts = [phases[gaps.argmax()] + gaps.max() / 2] + [0] * int(gaps.max() < DAYS_A_YEAR / 2)
    years = ((days - NEW_YEAR - start) // DAYS_A_YEAR for start in starts)
    return [np.cumsum(np.diff(own, prepend=own[0]) > 0) for own in years]


def _bends(years: np.ndarray) -> np.ndarray:
    """Shapes of change, less their own lines: curves that speed up or slow down, S-curves and
    steps. A step has two dates on each side, since one date may simply be wrong."""
    if len(years) < FEWEST_FOR_A_BEND:
        return np.zeros((0, len(years)))
    x = (years - years[0]) / (years[-1] - years[0])
    curves = np.exp(np.array([-5, -3, -1.5, -0.5, 0.01, 0.5, 1.5, 3, 5])[:, None] * x)
    centres, steepness = np.meshgrid(np.linspace(0.2, 0.8, 13), (6, 9, 14))
    s_curves = special.expit(steepness.reshape(-1, 1) * (x - centres.reshape(-1, 1)))
    steps = x >= x[2 : -1 : 1 + len(x) // MOST_STEPS, None]
    shapes = np.vstack([curves, s_curves, steps])
    shapes -= shapes.mean(axis=1, keepdims=True)
    return shapes - np.outer(shapes @ years / (years @ years), years)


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
