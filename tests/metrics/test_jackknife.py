import numpy as np
import pytest
from scipy import stats

from cryobench.metrics.intervals import area_bias, pooled_mean, pooled_score, pooled_share

TRIALS = 1000


def test_a_mean_of_groups_that_vary_alike_gets_students_interval():
    values = np.array([50.0, 62, 50, 62, 50, 62])
    found = pooled_score(np.stack([values, np.ones(6)], 1)[None], lambda t: t[..., 0] / t[..., 1])
    assert found[1:3] == pytest.approx(stats.t.interval(0.95, 5, values.mean(), stats.sem(values)))


def test_a_score_outside_its_limits_is_never_clipped_into_them():
    values = np.array([-0.1, -0.2, -0.1, -0.2, -0.1, -0.2])
    rows = np.stack([values, np.ones(6)], 1)[None]
    with pytest.raises(ValueError, match=r"-0\.15 is outside \(0, 100\)"):
        pooled_score(rows, lambda t: t[..., 0] / t[..., 1])
    found = pooled_score(rows, lambda t: t[..., 0] / t[..., 1], limits=(-1, 1))
    assert found[1:3] == pytest.approx(stats.t.interval(0.95, 5, -0.15, stats.sem(values)))


def test_finding_every_lake_does_not_promise_all():
    t = stats.t.ppf(0.975, 9)
    assert pooled_share(np.ones((1, 10, 2)))[:3] == pytest.approx((100, 1000 / (10 + t**2), 100))


def test_too_few_scenes_give_only_the_value():
    rows = np.array([[[300, 2], [100, 2], [0, 0], [0, 0], [0, 0], [0, 0]]], float)
    assert pooled_mean(rows)[:3] == (100, None, None)
    assert pooled_mean(0 * rows) is pooled_share(0 * rows) is None


def lakes(rng, scenes, seeds):
    """Scenes differ in how hard they are, and so do seeds. 70 % are found in the long run."""
    labelled = rng.poisson(6, scenes)
    chance = rng.uniform(0.5, 0.9, scenes) + rng.uniform(-0.1, 0.1, (seeds, 1)) * (seeds > 1)
    return pooled_share(np.stack(np.broadcast_arrays(rng.binomial(labelled, chance), labelled), -1))


def fronts(rng, scenes, seeds):
    """A few scenes have most of the error, whose mean is 70 m."""
    length = rng.integers(50, 200, scenes)
    metres = (
        70
        * rng.lognormal(-0.32, 0.8, scenes)
        * (1 + rng.uniform(-0.3, 0.3, (seeds, 1)) * (seeds > 1))
    )
    return pooled_mean(np.stack(np.broadcast_arrays(metres * length, length), -1))


def areas(rng, scenes, seeds):
    """Mapped 70 % too large."""
    labelled = rng.uniform(1, 3, scenes)
    by_seed = 1 + rng.normal(0, 0.1, (seeds, 1)) * (seeds > 1)
    return area_bias(labelled, labelled * rng.uniform(1.4, 2, scenes) * by_seed)


@pytest.mark.parametrize("seeds", [1, 3])
@pytest.mark.parametrize("measure", [lakes, fronts, areas])
def test_intervals_hold_the_true_value(measure, seeds):
    rng = np.random.default_rng(0)
    found = [measure(rng, 30, seeds) for _ in range(TRIALS)]
    held = np.mean([own.low < 70 < own.high for own in found])
    print(f"{measure.__name__}, {seeds} seeds: {100 * held:.1f} %")
    assert 0.92 < held < 0.99
