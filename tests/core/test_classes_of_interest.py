import pytest

from cryobench.core.labels import classes_of_interest


@pytest.mark.parametrize(
    ("classes", "wanted"),
    [
        ("other, lake", "lake"),
        ("not_glacier, glacier", "glacier"),
        ("IceFree, Ice", "Ice"),
        ("nonlake, GlacialLake", "GlacialLake"),
        ("Hintergrund, Gletschersee", "Gletschersee"),
        ("land, water", "water"),
        ("tundra, water", "water"),
        ("ice, supraglacial lakes", "supraglacial lakes"),
        ("ocean, ice", "ice"),
        ("water, sea ice", "sea ice"),
        ("ice, crevasse", "ice, crevasse"),
        ("debris, clean ice", "debris, clean ice"),
        ("stable ground, slump", "slump"),
        ("other, rock", "rock"),
        ("bg, clean ice, debris", "clean ice, debris"),
        ("open water, melt pond, sea ice", "melt pond, sea ice"),
        ("no information, rock, glacier, ocean and melange", "glacier"),
        ("other, slump, gully", "slump, gully"),
    ],
)
def test_the_background_is_left_out_wherever_it_is_declared(classes, wanted):
    names = classes.split(", ")
    for order in (names, names[::-1]):
        assert set(classes_of_interest(order)) == set(wanted.split(", "))


def test_names_that_tell_nothing_leave_all_but_the_first():
    assert classes_of_interest(["a", "b", "c"]) == ["b", "c"]
    assert classes_of_interest(["a", "b"]) == ["b"]


def test_a_declared_front_or_class_of_lakes_wins_over_names():
    assert classes_of_interest(["a", "b", "sea ice"], front=("a", "sea ice")) == ["a"]
    assert classes_of_interest(["x", "lake", "a"], front=("a", "lake")) == ["a", "lake"]
    assert classes_of_interest(["a", "b"], lakes="a") == ["a"]
