from itertools import combinations

import numpy as np
import pytest
from scipy import stats

from benchmarks.coverage import of_models
from cryobench.metrics.intervals import (
    Sampled,
    by_group,
    interval,
    letters,
    miou_draws,
    miou_freedom,
    miou_without_each,
    scene_interval,
)


def plain_miou(counts, skip_absent=False):
    pooled, values = np.sum(counts, axis=0), []
    for k in range(len(pooled)):
        union = pooled[k].sum() + pooled[:, k].sum() - pooled[k, k]
        if pooled[k].sum() or not skip_absent:
            values.append(100 * pooled[k, k] / union if union else 0)
    return sum(values) / len(values)


class World:
    """Scenes of unequal size and difficulty. Each model errs at a rate of its own in each."""

    def __init__(self, rng, scenes):
        self.rng = rng
        size, share = rng.uniform(5e3, 2e4, scenes), rng.uniform(0.1, 0.6, scenes)
        self.labelled = np.rint(size[:, None] * np.stack([1 - share, share], axis=1))
        self.difficulty = rng.uniform(0, 0.1, scenes)

    def model(self, error, seeds=1, seed_noise=0.0):
        own = error + self.difficulty + self.rng.uniform(-0.04, 0.04, len(self.difficulty))
        return [self._counts(own + self.rng.normal(0, seed_noise)) for _ in range(seeds)]

    def _counts(self, error):
        wrong = np.rint(self.labelled * error[:, None])
        (a, b), (c, d) = (self.labelled - wrong).T, wrong.T
        return np.stack([a, c, d, b], axis=1).reshape(-1, 2, 2).astype(int)


def steady(by_seed):
    """Scenes add nothing to its variance."""
    return Sampled(np.array(by_seed), np.zeros(9), 50, np.zeros(50), 49)


def sampled(*models, draws=1000, seed=0):
    rows = iter(miou_draws([counts for model in models for counts in model], draws, seed))
    return [
        Sampled(
            np.array([plain_miou(counts) for counts in model]),
            np.mean([next(rows) for _ in model], axis=0),
            len(model[0]),
            np.mean([miou_without_each(counts) for counts in model], axis=0),
            miou_freedom(model[0]),
        )
        for model in models
    ]


@pytest.mark.parametrize(
    ("scenes", "seeds", "seed_noise", "datasets"),
    [(30, 1, 0, 1), (100, 1, 0, 1), (30, 3, 0.02, 1), (30, 3, 0.005, 1), (30, 3, 0.02, 3)],
)
def test_the_interval_covers_a_known_difference(scenes, seeds, seed_noise, datasets):
    rng, errors = np.random.default_rng(0), (0.15, 0.17)
    # Seed noise is centred, and mIoU is so nearly straight here that it moves no difference.
    population = World(rng, 400_000)
    truth = np.subtract(*(plain_miou(population.model(error)[0]) for error in errors))
    covered = []
    for _ in range(500):
        worlds = [World(rng, scenes) for _ in range(datasets)]
        pairs = [sampled(*(w.model(e, seeds, seed_noise) for e in errors), draws=1) for w in worlds]
        found = interval(*zip(*pairs, strict=True))
        covered.append(found.low <= truth <= found.high)
    print(f"coverage {np.mean(covered):.3f}")
    assert 0.92 <= np.mean(covered) <= 0.98
    assert found.covers == ("scenes and seeds" if seeds > 1 else "scenes")


def test_a_seed_that_acts_on_every_dataset_alike_narrows_nothing():
    a, b = ([steady(x)] for x in ([70, 72.5, 71], [66, 70, 65.0]))
    assert interval(a * 6, b * 6)[:4] == pytest.approx(interval(a, b)[:4])


def test_places_that_differ_are_covered_by_groups_and_not_by_scenes():
    by_groups, by_scenes, area_bias = of_models(groups=8, visits=10, trials=400)
    assert min(by_groups, area_bias) >= 93
    assert by_scenes < 70


def test_the_jackknife_over_groups_by_hand():
    world, groups = World(np.random.default_rng(3), 18), np.arange(18) % 6 * 7
    [a], [b] = world.model(0.1), world.model(0.13)
    left_out = [plain_miou(a[groups != g]) - plain_miou(b[groups != g]) for g in set(groups)]
    sides = (
        [
            Sampled(
                np.array([plain_miou(c)]),
                np.zeros(2),
                18,
                miou_without_each(by_group(c, groups)),
                2,
            )
        ]
        for c in (a, b)
    )
    found = interval(*sides, comparisons=10)
    expected = stats.t.interval(
        0.995, 2, plain_miou(a) - plain_miou(b), np.sqrt(5 * np.var(left_out))
    )
    assert (found[1:3], found.covers) == (pytest.approx(expected), "places")


def test_one_seed_agrees_with_scipys_bootstrap_at_the_expanded_level():
    world = World(np.random.default_rng(1), 12)
    [a], [b] = world.model(0.1), world.model(0.13)
    expected = stats.bootstrap(
        (np.arange(12),),
        lambda picks: plain_miou(a[picks]) - plain_miou(b[picks]),
        vectorized=False,
        method="percentile",
        confidence_level=1 - 2 * stats.norm.cdf(stats.t.ppf(0.025, 11) * (12 / 11) ** 0.5),
        n_resamples=20_000,
        rng=np.random.default_rng(2),
    )
    first, second = sampled([a], [b], draws=50_000)
    found = scene_interval([first], [second])
    assert found.value == pytest.approx(plain_miou(a) - plain_miou(b))
    spread = expected.standard_error
    assert (found.low, found.high) == pytest.approx(expected.confidence_interval, abs=0.1 * spread)
    assert np.std(first.draws - second.draws) == pytest.approx(spread, rel=0.03)


def test_without_scene_variance_it_is_welchs_t():
    a, b = np.array([70.0, 72.5, 71.1]), np.array([66.0, 69.9, 65.2])
    found = interval(*([steady(x)] for x in (a, b)))
    expected = stats.ttest_ind(a, b, equal_var=False)
    assert (found.low, found.high) == pytest.approx(expected.confidence_interval())
    assert scene_interval([steady(a)], [steady(b)])[:3] == pytest.approx(found[:3])
    assert found.p == pytest.approx(expected.pvalue)


@pytest.mark.parametrize("seeds", [1, 3])
def test_a_model_against_itself_is_exactly_zero(seeds):
    model = World(np.random.default_rng(0), 30).model(0.1, seeds, 0.02)
    first, second = sampled(model, model)
    assert interval([first], [second])[:4] == (0, 0, 0, 1)


@pytest.mark.parametrize(("scenes", "exists"), [(1, False), (4, False), (5, True)])
def test_few_scenes_give_no_interval_there_or_on_the_average(scenes, exists):
    rng = np.random.default_rng(0)
    few, many = (sampled(World(rng, n).model(0.1)) for n in (scenes, 40))
    assert (interval(few).low is not None) == (interval(few + many).low is not None) == exists
    assert interval(few).value == few[0].by_seed[0]


@pytest.mark.parametrize("skip_absent", [False, True])
def test_absent_classes_in_draws_by_hand(skip_absent):
    """Of six classes, 5 is absent, and 4 is in one scene only."""
    first, second = np.diag([8, 6, 4, 2, 0, 0]), np.diag([1, 1, 1, 1, 3, 0])
    first[0, 1] = 2
    second[4, 5] = 1
    draws = miou_draws([np.stack([first, second])], 200, 0, skip_absent)[0]
    sums = {4: 80 + 75 + 200, 5: 400 + 75}, {5: 900 / 11 + 700 / 9 + 200 + 75}
    expected = {total / (n if skip_absent else 6) for kind in sums for n, total in kind.items()}
    assert sorted(set(draws)) == pytest.approx(sorted(expected))


def test_another_model_in_the_grid_changes_no_draw():
    world = World(np.random.default_rng(0), 9)
    counts = world.model(0.1, seeds=3, seed_noise=0.01)
    np.testing.assert_array_equal(
        miou_draws(counts, 3000, 1)[0], miou_draws(counts[:1], 3000, 1)[0]
    )


def test_letters_are_shared_by_exactly_the_pairs_that_are_not_apart():
    assert letters(list("xyz"), [("x", "z")]) == {"x": "a", "y": "ab", "z": "b"}
    rng, names = np.random.default_rng(0), list("stuvwxyz")
    for _ in range(50):
        apart = [pair for pair in combinations(names, 2) if rng.random() < 0.4]
        marks = letters(names, apart)
        assert apart == [(a, b) for a, b in combinations(names, 2) if not {*marks[a]} & {*marks[b]}]
