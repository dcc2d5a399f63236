"""A warning is said once for all that share it."""

from cryobench.core.diagnostics import shared


def test_the_largest_figure_speaks_and_other_bands_stay_apart():
    told = [("a", "9 % odd"), ("b", "1,200 % odd"), ("c", "10.5 % odd"), ("a", "B2 is 0")]
    told += [("b", "B11 is 0"), *((name, "no date") for name in "abc")]
    assert list(shared(told, 3, "date")) == [
        "b, and likewise a, c: 1,200 % odd",
        "a: B2 is 0",
        "b: B11 is 0",
        "every date: no date",
    ]
