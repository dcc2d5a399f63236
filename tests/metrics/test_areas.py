import numpy as np
import pytest
from scipy import stats

from cryobench.exporting.held_out import calibration_error, fit_temperature
from cryobench.metrics.intervals import area_bias
from cryobench.metrics.shapes import ice_ends
from cryobench.metrics.stratified import Stratified, allocate


def test_the_worked_example_of_olofsson():
    counts = np.array([[66, 0, 5, 4], [0, 55, 8, 12], [1, 0, 153, 11], [2, 1, 9, 313]])
    found = Stratified(counts, 0.09 * np.array([200_000, 150_000, 3_200_000, 6_450_000]))
    assert found.areas.value.round().tolist() == [21_158, 11_686, 285_770, 581_386]
    assert (1.96 * found.standard_errors).round().tolist() == [6_158, 3_756, 15_510, 16_282]
    assert found.users.value == pytest.approx([66 / 75, 55 / 75, 153 / 165, 313 / 325])
    assert found.producers.value[0] == pytest.approx(18_000 * 66 / 75 / 21_158, rel=1e-4)
    exact = stats.binomtest(66, 75).proportion_ci()
    assert (found.users.low[0], found.users.high[0]) == pytest.approx(exact)


@pytest.mark.parametrize("points", [100, 500])
@pytest.mark.parametrize(
    "truth",
    [
        [[0.45, 0.05], [0.1, 0.4]],
        # A class of 1 %, of which a tenth, a half or nothing is missed.
        [[0.988, 0.001], [0.002, 0.009]],
        [[0.989, 0.005], [0.001, 0.005]],
        [[0.985, 0.0], [0.005, 0.01]],
        [[0.6, 0.03, 0.002], [0.04, 0.318, 0.001], [0.001, 0.001, 0.007]],
    ],
)
def test_intervals_cover_the_truth(truth, points):
    truth, rng = np.array(truth), np.random.default_rng(0)
    mapped, true, right = truth.sum(axis=1), truth.sum(axis=0), truth.diagonal()
    given = allocate(points, mapped, np.full(len(mapped), 10**6))
    wanted = {"areas": true, "users": right / mapped, "producers": right / true}
    covered = []
    for counts in rng.multinomial(given, truth / mapped[:, None], (400, len(mapped))):
        found = Stratified(counts, mapped)
        ends = [(getattr(found, name), value) for name, value in wanted.items()]
        ends.append((found.overall, right.sum()))
        covered.append(np.hstack([(e.low <= v + 1e-12) & (v <= e.high + 1e-12) for e, v in ends]))
    assert np.mean(covered, axis=0).min() >= 0.93


def test_a_class_with_no_point_gives_limits_and_no_estimate():
    value, low, high = Stratified(np.array([[10, 0], [0, 0]]), np.array([6.0, 4.0])).areas
    assert np.isnan(value).all()
    assert (low[0], high[0]) == pytest.approx((6 * 0.025**0.1, 10))
    assert (low[1], high[1]) == pytest.approx((0, 10 - 6 * 0.025**0.1))


@pytest.mark.parametrize(
    ("false", "fewest", "most"), [(0.1, 0, 0.02), (0.2, 0.05, 0.5), (0.5, 0.95, 1)]
)
def test_a_zone_is_corrected_where_that_is_better_and_its_interval_then_covers(false, fewest, most):
    """A tenth of the rest is missed, so a tenth of false ground leaves the mapped area right."""
    rng, true = np.random.default_rng(0), 1.1 - false
    draws = rng.multinomial(100, [[0.9, 0.1], [false, 1 - false]], (1000, 2))
    value, low, high = np.array([Stratified(own, np.ones(2)).better_areas for own in draws]).T[1]
    is_given = ~np.isnan(value)
    assert fewest <= is_given.mean() <= most
    covers = (low <= true) & (true <= high)
    assert min(covers.mean(), covers[is_given].mean()) >= 0.93
    assert (abs(value - true) > abs(1 - true) + 1e-9).mean() < 0.05


def test_a_few_points_correct_nothing_however_wrong_they_find_the_map():
    def corrected(counts, mapped):
        return Stratified(np.array(counts), np.array(mapped), False, np.eye(2)).better_areas.value

    assert np.isnan(corrected([[0, 0], [9, 0]], [0, 50])).all()
    assert corrected([[0, 0], [10, 0]], [0, 50]).tolist() == [50, 0]
    # A sliver with no point does not stand in the way, but its own class is not corrected.
    np.testing.assert_array_equal(corrected([[0, 0], [10, 10]], [1, 50]), [np.nan, 25])


def test_points_go_by_the_root_of_the_area():
    plenty = np.array([10**6, 10**6, 0])
    assert allocate(400, np.array([90.0, 10, 0]), plenty).tolist() == [300, 100, 0]
    assert allocate(100, np.array([9999.0, 1, 0]), plenty).tolist() == [70, 30, 0]
    assert allocate(100, np.array([9999.0, 3]), np.array([9999, 3])).tolist() == [97, 3]


def test_area_bias_by_hand_and_by_simulation():
    assert area_bias(np.array([10.0, 30]), np.array([16.0, 34]))[:3] == (25, None, None)
    assert area_bias(np.zeros(9), np.ones(9)) is None
    rng, covered = np.random.default_rng(0), []
    for _ in range(600):
        labelled = rng.lognormal(0, 0.7, 12)
        found = area_bias(labelled, 1.2 * labelled * rng.lognormal(-0.045, 0.3, 12))
        covered.append(found.low < 20 < found.high)
    assert 0.92 < np.mean(covered) < 0.98


def test_the_temperature_that_was_put_in_is_found():
    rng = np.random.default_rng(0)
    honest = rng.normal(0, 2, (40_000, 3))
    truth = (honest + rng.gumbel(size=honest.shape)).argmax(axis=1)
    assert fit_temperature(2.5 * honest, truth) == pytest.approx(2.5, rel=0.03)
    assert (
        calibration_error(2.5 * honest, truth, 2.5)
        < 1
        < 10
        < calibration_error(2.5 * honest, truth)
    )
    # Four pixels at 90 %, of which half are right, and one at 60 % that is.
    logits = np.log([[0.9, 0.1]] * 4 + [[0.4, 0.6]])
    assert calibration_error(logits, np.array([0, 0, 1, 1, 1])) == pytest.approx(40)


@pytest.mark.parametrize(
    ("line", "end"),
    [
        ("iiiiwwwwww", 4),
        ("iwiiwwwiww", 4),
        ("..iii..www", 6),
        ("iii....www", None),
        ("iiiiii....", None),
        ("....wwwwww", None),
        ("iiiiiiiiii", None),
        ("iii??wwwww", 4),
        ("ii????iwww", None),
        ("iiw?????ww", None),
        ("iiwwwwww????", 2),
    ],
)
def test_where_the_ice_ends(line, end):
    letters = np.array([list(line)])
    [found] = ice_ends((letters == "i").astype(int) - (letters == "w"), letters == "?", 2)
    assert np.isnan(found) if end is None else found == end
