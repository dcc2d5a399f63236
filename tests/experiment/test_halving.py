import pytest
from hypothesis import given
from hypothesis import strategies as st

from cryobench.experiment.selection import Entrant, outlook, race, rungs


def played(curves, steps=100, order=1):
    """Follow the race one task at a time. `curves` give each entrant's score at each rung."""
    scores, ended = {name: {} for name in curves}, set()
    while True:
        pauses, _ = race({n: Entrant(scores[n], n in ended) for n in curves}, steps)
        goals = {name: pauses.get(name, steps) for name in curves}
        due = [n for n in curves if goals[n] not in scores[n] and n not in ended][::order]
        if not due:
            return goals
        if (step := goals[due[0]]) == steps:
            ended.add(due[0])
        else:
            scores[due[0]][step] = curves[due[0]][rungs(steps).index(step)]


def test_four_rates_cost_two_trainings():
    curves = {"a": (10, 11), "b": (50, 60), "c": (40, 70), "d": (30, 99)}
    assert played(curves) == {"a": 25, "b": 50, "c": 100, "d": 25}
    assert outlook([0] * 4, 100) == (200, 1)
    assert outlook([25, 50, 25, 25], 100) == (75, 1)


def test_two_rates_both_reach_half_time():
    assert played({"fast": (50, 55), "slow": (10, 60)}) == {"fast": 50, "slow": 100}


def test_rates_that_cannot_be_told_apart_all_go_on():
    assert played(dict.fromkeys("abcd", (20, 20))) == dict.fromkeys("abcd", 100)


@pytest.mark.parametrize(("steps", "expected"), [(1, []), (2, [1]), (4, [1, 2]), (640, [160, 320])])
def test_rungs_lie_within_the_schedule(steps, expected):
    assert rungs(steps) == expected


def test_nobody_waits_for_one_that_finishes_anyway():
    entrants = {"a": Entrant({25: 1}), "b": Entrant({25: 2}), "c": Entrant({25: 3})}
    pauses, pruned = race(entrants | {"whole": Entrant({}, finishes=True)}, 100)
    assert (pauses, pruned) == ({"a": 25, "b": 50, "c": 50}, {"a"})


def test_one_that_passed_a_rung_unscored_is_not_cut_there():
    entrants = {
        name: Entrant({25: score}) for name, score in zip("abcd", (1, 2, 3, None), strict=True)
    }
    assert race(entrants, 100)[1] == {"a"}


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=9))
def test_the_order_of_tasks_changes_nothing_and_a_leader_finishes(pairs):
    curves = dict(enumerate(pairs))
    reached = played(curves)
    assert reached == played(curves, order=-1)
    assert 100 in reached.values()
    for name, (early, late) in curves.items():
        if all(early >= a and late >= b for a, b in pairs):
            assert reached[name] == 100
