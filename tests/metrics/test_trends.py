import numpy as np
import pytest
from scipy import stats

from cryobench.metrics.trends import bridge, trend


@pytest.mark.parametrize("memory", [0, 0.5])
def test_a_trend_covers_its_rate_also_when_neighbours_err_alike(memory):
    rng, covered = np.random.default_rng(0), []
    for _ in range(600):
        days, noise = np.sort(rng.choice(7000, 25, replace=False)), rng.normal(size=25)
        for index in range(1, 25):
            noise[index] += memory * noise[index - 1]
        values = noise - 3 * days / 365.25
        rate, plain = trend(days, values).rate, stats.linregress(days / 365.25, values)
        assert rate.value == pytest.approx(plain.slope)
        assert rate.high - rate.value >= 0.9999 * stats.t.ppf(0.975, 23) * plain.stderr
        covered.append(rate.low < -3 < rate.high)
    assert np.mean(covered) >= 0.92


def test_gaps_are_bridged_by_time():
    seen = np.array([[False], [True], [False], [True], [False]])
    before, after, weight = bridge(np.array([0.0, 10, 20, 50, 60]), seen)
    assert (before.ravel().tolist(), after.ravel().tolist()) == ([1, 1, 1, 3, 3], [1, 1, 3, 3, 3])
    assert weight.ravel().tolist() == [0, 0, 0.25, 0, 0]
