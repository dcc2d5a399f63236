"""Change through time: a trend with its interval, and what lies under the gaps of a series.

The rate is the slope of the least-squares line. If the change is bent, it estimates the slope of
that line through the true values on the same dates. The dates of one season err alike and share its
melt, so from three seasons up the line is through the seasons' means.

The interval is what two things both allow: the scatter about a line or a bend, and the rates of the
single steps. benchmarks/trends.py measures its coverage.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy

from cryobench.metrics.intervals import ALPHA, Interval

DAYS_A_YEAR = 365.25
# The first of January 2000, as `date.toordinal` counts days.
NEW_YEAR = 730_120
FEWEST_SEASONS = 3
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


def trends(days: np.ndarray, values: np.ndarray, resolution: float = 0) -> list[Trend | None]:
    """The line through each row of `values`, on rising ordinal days. NaN is a day that the row does
    not use. A line needs two days, and its interval three.

    `resolution` is the step in which the values are measured, such as the area of a pixel.
    """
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


def trends_within(
    days: np.ndarray, values: np.ndarray, passes: np.ndarray, resolution: float = 0
) -> list[Trend | None]:
    """As `trends`, where each date has a pass and each pass a level of its own.

    The rate is the mean of the passes' rates, weighted as least squares would. So are the ends of
    its interval: the passes see the same seasons, and their errors need not cancel.
    """
    each = [np.where(passes == name, values, np.nan) for name in np.unique(passes)]
    if len(each) == 1:
        return trends(days, values, resolution)
    found: list[Trend | None] = []
    for row, lines in enumerate(zip(*(trends(days, own, resolution) for own in each), strict=True)):
        dated = [(days[np.isfinite(own[row])], x) for own, x in zip(each, lines, strict=True) if x]
        if not (dated := [(own, line) for own, line in dated if len(own) > 2] or dated):
            found.append(None)
            continue
        ends = [[end for end in line.rate[:3] if end is not None] for _, line in dated]
        rate = np.average(ends, axis=0, weights=[own.var() * len(own) for own, _ in dated])
        found.append(Trend(Interval(*rate.tolist()), any(line.is_bent for _, line in dated)))
    return found


def _lines(days: np.ndarray, values: np.ndarray, resolution: float) -> Iterator[Trend]:
    years, levels = (days - days.mean()) / DAYS_A_YEAR, values.mean(axis=1, keepdims=True)
    # Sums in another order differ in their last digits, which is no change.
    varies = np.ptp(values, axis=1) > 1e-9 * np.abs(levels[:, 0])
    values, seasons = (values - levels) * varies[:, None], _seasons(days)
    line = _means(years, seasons)[seasons] if seasons[-1] + 1 >= FEWEST_SEASONS else years
    rates, (lows, highs, bends) = _slopes(line, values), np.zeros((3, len(values)))
    if len(days) > 2 and varies.any():
        found = _bounds(years, seasons, values[varies], rates[varies], resolution)
        lows[varies], highs[varies], bends[varies] = found
    for rate, low, high, bend in np.column_stack([rates, lows, highs, bends]).tolist():
        yield Trend(Interval(rate, low, high) if len(days) > 2 else Interval(rate), bool(bend))


def _bounds(
    years: np.ndarray, seasons: np.ndarray, values: np.ndarray, rates: np.ndarray, resolution: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The lowest and the highest rate of each series, and whether it is bent."""
    sizes, count = np.bincount(seasons), seasons[-1] + 1
    times, means = _means(years, seasons), _means(values, seasons)
    fitted = [(times, np.arange(count), means)] if count >= FEWEST_SEASONS else []
    # So few means show no bend, but the dates do if they follow it within each season too.
    if count < min(FEWEST_FOR_A_BEND, len(years)):
        fitted.append((years, seasons, values))
    reach, is_bent = np.full(len(values), np.inf), np.zeros(len(values), bool)
    for own_years, own_seasons, own in fitted:
        fits = _Fits(own_years, own_seasons, len(years), ALPHA / len(fitted))
        slopes, reaches, bends = fits.weigh(own, resolution)
        reach = np.minimum(reach, reaches + np.abs(rates - slopes))
        is_bent |= bends > LIKELY_BENT

    # Errors alone put the dates in order this often, if each season shares one. Two seasons that
    # both melt are in order far more often.
    by_chance = 2 * np.exp(-scipy.special.gammaln([count + 1, *(sizes + 1)]).sum())
    steps = [_steps(years, values, resolution)] if by_chance < ALPHA and count != 2 else []
    if count >= FEWEST_FOR_A_BEND:
        steps.append(_steps(times, means, resolution))
        is_bent |= _is_curving(*steps[-1])
    lows = np.max([rates - reach, *(least.min(axis=1) for least, _ in steps)], axis=0)
    highs = np.min([rates + reach, *(most.max(axis=1) for _, most in steps)], axis=0)
    return lows, highs, is_bent


def _slopes(years: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`years` have a mean of zero."""
    return values @ years / (years @ years)


def _means(values: np.ndarray, seasons: np.ndarray) -> np.ndarray:
    sizes = np.bincount(seasons)
    return np.add.reduceat(values, np.cumsum(sizes) - sizes, axis=-1) / sizes


def _steps(
    years: np.ndarray, values: np.ndarray, resolution: float
) -> tuple[np.ndarray, np.ndarray]:
    """The least and the most that each step's rate can be, for all the rounding. The true rate lies
    outside all of them only if the errors fall in order, as in Sen's interval for five dates."""
    slack = resolution + 1e-6 * np.ptp(values, axis=1, keepdims=True)
    return (np.diff(values) - slack) / np.diff(years), (np.diff(values) + slack) / np.diff(years)


def _is_curving(least: np.ndarray, most: np.ndarray) -> np.ndarray:
    """Whether steps that go one way only speed up or only slow down, to twice or half the rate."""
    is_falling = most[:, :1] < 0
    least, most = np.where(is_falling, -most, least), np.where(is_falling, -least, most)
    is_ordered = (np.diff(least) > 0).all(axis=1) | (np.diff(least) < 0).all(axis=1)
    return is_ordered & (least > 0).all(axis=1) & (least.max(axis=1) > 2 * most.min(axis=1))


class _Fits:
    """Generalised least squares of a line and at most one bend, under each kind of error.

    A few dates cannot show for sure whether they stray from the line by a bend or by errors that
    they share. So all of the fits count, by how well they explain the dates. Arrays are by kind,
    then by series or shape, and then by date.
    """

    def __init__(self, years: np.ndarray, seasons: np.ndarray, dates: int, alpha: float) -> None:
        """`years` may be those of seasons' means, which stand for more `dates`."""
        count, self._years = len(years), years - years.mean()
        self._errors = [_Errors(np.arange(count), dates)]
        self._errors += [_Errors(seasons, dates)] if 0 < seasons[-1] < count - 1 else []
        white = self._whitened(np.vstack([np.ones(count), self._years, _bends(self._years)]))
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
        self._freedom = count - 2 - (np.arange(self._bends.shape[1]) > 0)
        self._quantiles = scipy.special.stdtrit(self._freedom, 1 - alpha / 2)
        priors = np.concatenate([own.log_weights for own in self._errors])[:, None, None]
        shapes = np.full(len(self._freedom), BEND_ODDS / max(bends.shape[1], 1) / count**0.5)
        shapes[0] = 1
        self._log_weights = priors - np.log(level_size * self._slope_size) + np.log(shapes)

    def weigh(self, values: np.ndarray, resolution: float) -> np.ndarray:
        """For each series: its slope, half of its interval, and the probability of a bend."""
        parts = np.split(values, range(SERIES_AT_ONCE, len(values), SERIES_AT_ONCE))
        return np.hstack([self._weighed(own, resolution) for own in parts])

    def _weighed(self, values: np.ndarray, resolution: float) -> np.ndarray:
        rounding = resolution**2 / 12 + (1e-6 * np.ptp(values, axis=1)) ** 2 + 1e-100
        slopes = _slopes(self._years, values)
        residuals = values - values.mean(axis=1, keepdims=True) - np.outer(slopes, self._years)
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
        reaches = self._quantiles**2 * variances + (DISAGREEMENT * shifts) ** 2
        reach = np.sqrt((weights * reaches / self._slope_size**2).sum(axis=(0, 2)))
        return np.stack([slopes, reach, 1 - weights[..., 0].sum(axis=0)])

    def _whitened(self, rows: np.ndarray) -> np.ndarray:
        return np.concatenate([own.whitened(rows) for own in self._errors])


class _Errors:
    """The kinds of error for dates that are numbered by season. A date may be a season alone."""

    def __init__(self, seasons: np.ndarray, dates: int) -> None:
        self._seasons, self._sizes = seasons, np.bincount(seasons)
        kinds = BY_DATE if len(self._sizes) == len(seasons) else BY_SEASON
        variances, self._alike, priors = np.array(kinds).T[..., None, None]
        priors = priors * np.where(self._alike > 0, min(FEW_DATES / dates, 1), 1)
        self._scales = np.sqrt(1 + variances * self._sizes)
        fresh = (len(self._sizes) - 1) * np.log(1 - self._alike**2) / 2
        self.log_weights = (np.log(priors) - fresh).ravel() - np.log(self._scales).sum(axis=(1, 2))

    def whitened(self, rows: np.ndarray) -> np.ndarray:
        """So that errors of each kind become independent, and equal in size."""
        means, roots = _means(rows, self._seasons), np.sqrt(self._sizes)
        white = means * roots / self._scales
        white[..., 1:] -= self._alike * white[..., :-1]
        white[..., 1:] /= np.sqrt(1 - self._alike**2)
        return rows + (white / roots - means)[..., self._seasons]


def _seasons(days: np.ndarray) -> np.ndarray:
    """Each date's season, as a year that starts in the longest part of it with no date. If dates
    come all the year round, it starts at New Year."""
    phases = np.sort((days - NEW_YEAR) % DAYS_A_YEAR)
    gaps = np.diff(phases, append=phases[0] + DAYS_A_YEAR)
    start = phases[gaps.argmax()] + gaps.max() / 2 if gaps.max() > DAYS_A_YEAR / 3 else 0
    return np.unique((days - NEW_YEAR - start) // DAYS_A_YEAR, return_inverse=True)[1]


def _bends(years: np.ndarray) -> np.ndarray:
    """Shapes of change, less their own lines: curves, S-curves, steps, and change that starts or
    stops. The last two take two dates, since one date may simply be wrong."""
    if len(years) < FEWEST_FOR_A_BEND:
        return np.zeros((0, len(years)))
    x = (years - years[0]) / (years[-1] - years[0])
    curves = np.exp(np.linspace(-5.25, 5.25, 22)[:, None] * x)
    centres, steepness = np.meshgrid(np.linspace(0.2, 0.8, 13), (6, 9, 14))
    s_curves = scipy.special.expit(steepness.reshape(-1, 1) * (x - centres.reshape(-1, 1)))
    steps = x >= x[2 : -1 : 1 + len(x) // MOST_STEPS, None]
    hinges = np.abs(x - np.linspace(x[2], x[-3], 9)[:, None])
    shapes = np.vstack([curves, s_curves, steps, hinges])
    shapes -= shapes.mean(axis=1, keepdims=True)
    return shapes - np.outer(_slopes(years, shapes), years)


def nearest_sights(seen: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """For each date along an axis, the indices of the last that is `seen` up to it and the first
    from it on. Before the first sight and after the last, that sight stands for both."""
    count, seen = seen.shape[axis], np.moveaxis(seen, axis, -1)
    index = np.arange(count, dtype=np.int16)
    before = np.maximum.accumulate(np.where(seen, index, -1), axis=-1)
    after = np.minimum.accumulate(np.where(seen, index, count)[..., ::-1], axis=-1)[..., ::-1]
    before, after = np.where(before < 0, after, before), np.where(after == count, before, after)
    return np.moveaxis(before, -1, axis), np.moveaxis(after, -1, axis)


def bridge(days: np.ndarray, seen: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The `nearest_sights` of each date and place, and the later one's weight by time. Each place
    must be seen once."""
    (before, after), days = nearest_sights(seen, axis=0), (days - days[0]).astype(np.float32)
    span = days[after] - days[before]
    weight = np.where(span > 0, (days[:, None] - days[before]) / np.maximum(span, 1), 0)
    return before, after, weight
