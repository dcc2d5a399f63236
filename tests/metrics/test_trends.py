from datetime import date

import numpy as np
import pytest
from scipy import special, stats

from cryobench.metrics.trends import bridge, trends, trends_within

SHAPES = {
    "none": np.zeros_like,
    "straight": lambda x: x,
    "exponential": lambda x: 0.2**x,
    "quadratic": np.square,
    "logistic": lambda x: special.expit(9 * (x - 0.45)),
    "step": lambda x: 1.0 * (x < 0.55),
}


def trend(days, values, resolution=0):
    return trends(days, values[None], resolution)[0]


def days_of(years, month=8, within=(0,)):
    firsts = [date(2000 + year, month, 1).toordinal() for year in years]
    return np.add.outer(firsts, within).ravel().astype(float)


def coverage(days, errors, shape):
    truth = SHAPES[shape]((days - days[0]) / np.ptp(days))
    rate = stats.linregress(days / 365.25, truth).slope
    found = trends(days, truth + 0.05 * errors)
    return np.mean([own.rate.low <= rate <= own.rate.high for own in found])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("years", "month", "dates"),
    [
        (range(5), 8, 1),
        ((0, 1, 2, 9, 20), 8, 1),
        (range(1), 6, 6),
        (range(2), 6, 3),
        (range(3), 12, 4),
        ((0, 1, 5, 6, 7, 12), 12, 5),
    ],
)
def test_the_rate_is_covered_when_a_season_shares_its_error(shape, years, month, dates):
    rng, days = np.random.default_rng(0), days_of(years, month, 16 * np.arange(dates))
    shared = rng.normal(size=(1000, len(years))).repeat(dates, axis=1)
    assert coverage(days, shared + 0.4 * rng.normal(size=shared.shape), shape) >= 0.93


@pytest.mark.parametrize("shape", ["none", "exponential"])
@pytest.mark.parametrize(("count", "memory"), [(5, 0.5), (10, 0.8), (40, 0.5), (40, 0.8)])
def test_the_rate_is_covered_when_neighbours_err_alike(shape, count, memory):
    alike = memory ** np.abs(np.subtract.outer(range(count), range(count)))
    errors = np.random.default_rng(0).multivariate_normal(np.zeros(count), alike, 2000)
    assert coverage(days_of(range(count)), errors, shape) >= 0.93


@pytest.mark.parametrize("count", [5, 6, 12])
@pytest.mark.parametrize("shape", list(SHAPES)[1:])
def test_steady_change_leaves_out_zero(count, shape):
    days, values = days_of(range(count)), SHAPES[shape](np.linspace(0, 1, count))
    rate, low, high = trend(days, values).rate[:3]
    assert rate == pytest.approx(stats.linregress(days / 365.25, values).slope)
    assert low * high > 0


@pytest.mark.parametrize(("years", "dates"), [(3, 2), (4, 3), (6, 3)])
def test_steps_of_one_size_through_several_summers(years, dates):
    days = days_of(range(years), 7, 30 * np.arange(dates))
    found = trend(days, 20.0 - np.arange(len(days)), 0.01).rate
    assert found[:3] == pytest.approx([-dates] * 3, rel=0.05)


@pytest.mark.parametrize("years", [3, 4, 6])
def test_the_melt_of_a_summer_neither_hides_nor_makes_a_trend(years):
    rng, days = np.random.default_rng(0), days_of(range(years), 7, (0, 30, 60))
    errors = rng.normal(1, 0.02, (300, len(days)))
    for last, least, most in (0.5, 0.9, 1), (1, 0, 0.05):
        truth = np.outer(np.geomspace(1, last, years), [1, 0.95, 0.9]).ravel()
        assert least <= np.mean([own.rate.high < 0 for own in trends(days, truth * errors)]) <= most


@pytest.mark.parametrize("values", [[1000, 500, 300, 230, 200], [200, 240, 300, 500, 1000]])
def test_a_strong_bend_in_five_dates(values):
    found = trend(days_of(range(5)), np.array(values, float), 1)
    assert found.rate.low * found.rate.high > 0
    assert found.is_bent


@pytest.mark.parametrize("count", [5, 6, 9])
def test_steps_that_all_go_one_way_leave_out_zero_and_noise_does_not(count):
    rng, days = np.random.default_rng(0), days_of(range(count))
    rising = (0.01 + rng.exponential(size=(300, count))).cumsum(axis=1)
    assert all(own.rate.low > 0 for own in trends(days, rising, 0.001))
    assert coverage(days, rng.normal(size=(2000, count)), "none") >= 0.95


def test_a_bend_is_named_and_scatter_is_not():
    days, x = days_of(range(12)), np.linspace(0, 1, 12)
    errors = np.random.default_rng(0).normal(0, 0.01, (300, 12))
    for shape in list(SHAPES)[1:]:
        share = np.mean([own.is_bent for own in trends(days, SHAPES[shape](x) + errors)])
        assert share < 0.05 if shape == "straight" else share > 0.9


def test_many_independent_dates_give_the_plain_interval():
    days, errors = days_of(range(60)), np.random.default_rng(0).normal(size=(50, 60))
    plain = [stats.t.ppf(0.975, 58) * stats.linregress(days / 365.25, e).stderr for e in errors]
    reaches = [own.rate.high - own.rate.value for own in trends(days, errors)]
    assert np.median(np.divide(reaches, plain)) == pytest.approx(1, abs=0.05)


def test_one_odd_date_or_one_pixel_is_no_change():
    days = days_of(range(6))
    for values, resolution in ([9, 9, 9, 9, 9, 2], 0), ([9, 9, 9, 10, 10, 10], 1):
        found = trend(days, np.array(values, float), resolution).rate
        assert found.low < 0 < found.high


def test_each_row_has_its_own_dates():
    days, values = days_of(range(6)), np.random.default_rng(0).normal(size=(4, 6))
    values[1, 2] = values[2, 2:] = values[3, 1:] = np.nan
    _, gapped, pair, alone = trends(days, values)
    assert gapped.rate[:3] == pytest.approx(
        trend(np.delete(days, 2), np.delete(values[1], 2)).rate[:3]
    )
    assert pair.rate[:3] == (
        pytest.approx((values[2, 1] - values[2, 0]) * 365.25 / 365),
        None,
        None,
    )
    assert alone is None


def test_gaps_are_bridged_by_time():
    seen = np.array([[False], [True], [False], [True], [False]])
    before, after, weight = bridge(np.array([0.0, 10, 20, 50, 60]), seen)
    assert (before.ravel().tolist(), after.ravel().tolist()) == ([1, 1, 1, 3, 3], [1, 1, 3, 3, 3])
    assert weight.ravel().tolist() == [0, 0, 0.25, 0, 0]


def test_passes_have_one_slope_and_levels_of_their_own():
    rng, years = np.random.default_rng(0), np.arange(12)
    days, later = 735_000 + 365.25 * years, np.isin(years, [3, 6, 8, 9, 10, 11])
    values = 0.1 * years - 5 * later + rng.normal(0, 0.3, (400, 12))
    rates, lows, highs = np.transpose([x.rate[:3] for x in trends_within(days, values, later)])
    expected = np.linalg.lstsq(np.column_stack([years, later, ~later]), values.T)[0][0]
    assert rates == pytest.approx(expected)
    assert np.mean((lows < 0.1) & (highs > 0.1)) >= 0.95
