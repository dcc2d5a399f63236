from datetime import date
from itertools import combinations
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import ImageColor

from cryobench.core.labels import Pixels, cover_of
from cryobench.datasets.builtin import caffe, sicd
from cryobench.render.charts import Chart, date_ticks, round_ticks
from cryobench.render.pictures import class_colours, picture_in_words, stretched

# In linear RGB: full colour vision, and Vienot, Brettel and Mollon's protanope and deuteranope.
VISIONS = (
    np.eye(3),
    np.array([[0.112, 0.888, 0], [0.112, 0.888, 0], [0.004, -0.004, 1]]),
    np.array([[0.293, 0.707, 0], [0.293, 0.707, 0], [-0.022, 0.022, 1]]),
)
TO_XYZ = np.array([[0.434, 0.376, 0.190], [0.213, 0.715, 0.072], [0.018, 0.109, 0.873]])


def lab(colour, vision):
    linear = (np.array(ImageColor.getrgb(colour)) / 255) ** 2.2
    x, y, z = np.cbrt(TO_XYZ @ np.clip(vision @ linear, 0, 1))
    return np.array([116 * y - 16, 500 * (x - y), 200 * (y - z)])


@pytest.mark.parametrize(
    ("cover", "names"),
    [
        (
            "water",
            ["ocean and melange", "GlacialLake", "glacier_lake", "ice-free sea", "ponds on ice"],
        ),
        ("ice", ["glacier", "sea ice", "lake ice", "debris-free ice", "IceShelf", "land_ice"]),
        ("debris", ["debris-covered glacier", "moraine"]),
        ("land", ["rock", "ice-free land"]),
        ("rest", ["other", "background", "no lake", "non-glacier", "not sea ice", "ice free"]),
        ("", ["crevasse", "class 3", "氷"]),
    ],
)
def test_what_a_class_is_called_tells_its_cover(cover, names):
    assert list(map(cover_of, names)) == [cover] * len(names)


def test_the_ocean_is_blue_and_the_glacier_pale_in_any_order():
    names = ["ocean", "glacier", "rock"]
    assert class_colours(names[::-1]) == class_colours(names)[::-1]
    ocean, glacier, rock = (lab(colour, VISIONS[0]) for colour in class_colours(names))
    assert ocean[2] < -30 < 15 < rock[2]
    assert glacier[0] > 80 > 50 > ocean[0]


@pytest.mark.parametrize(
    "names",
    [
        caffe.CLASSES,
        sicd.CLASSES,
        ["other", "clean ice", "debris", "lake", "snow", "rock"],
        ["ocean", "lake", "land", "cloud", "shadow"],
        list("abcdef"),
    ],
)
def test_classes_can_be_told_apart_without_red_or_green_cones(names):
    for pair in combinations([*class_colours(names), "#ffffff"], 2):
        for vision in VISIONS:
            assert np.linalg.norm(np.subtract(*(lab(own, vision) for own in pair))) > 14, pair


def test_any_number_of_classes_have_colours_of_their_own():
    for number in range(1, 255, 3):
        assert len({*class_colours([f"ice {n}" for n in range(number)])}) == number


@pytest.mark.parametrize(
    ("bands", "shown", "words"),
    [
        (["blue", "green", "red", "nir"], [2, 1, 0], "true colour"),
        (["green", "red", "nir"], [2, 1, 0], "false colour: nir, red, green"),
        (["green", "swir1", "nir"], [1, 2, 0], "false colour: swir1, nir, green"),
        (["elevation", "HH", "HV", "TIR"], [1, 2, 3], "false colour: HH, HV, TIR"),
        (["a", "c", "d"], [0, 1, 2], "false colour: a, c, d"),
        (["elevation", "VV"], [1, 1, 1], "VV in grey"),
    ],
)
def test_a_picture_shows_the_bands_that_it_names(bands, shown, words):
    # Each band is bright in one row. Only true colour needs them in one unit.
    image = np.eye(len(bands))[..., None].repeat(50, axis=2)
    image *= 1 if words == "true colour" else 100.0 ** np.arange(len(bands))[:, None, None]
    picture = stretched(Pixels(image, np.zeros(image.shape[1:], np.uint8)), bands)
    np.testing.assert_array_equal(picture[:, 0], 255 * np.eye(len(bands))[:, shown])
    assert picture_in_words(bands) == words


def test_a_mark_lies_at_the_ticks_of_its_values():
    chart = Chart((0, 10), (5, 25), 200, margins=(50, 5, 10, 40))
    chart.line([0, 2, 4, 6, 10], [5, 10, np.nan, 15, 25], "red")
    chart.marks(2, 10, "red", "plus")
    chart.x_axis({2: "two", 11: "beyond"})
    chart.y_axis({10: "ten"})
    svg = ElementTree.fromstring(chart.svg())
    line, mark, x_axis, y_axis = (path.get("d") for path in svg.iter("path"))
    assert line == "M50.0,210.0 110.0,160.0M230.0,110.0 350.0,10.0"
    assert mark.startswith("M110.0,160.0m")
    assert (x_axis, y_axis) == ("M50,210H350M110.0,210v4", "M50,10V210M50,160.0h-4")
    assert list(svg.itertext()) == ["two", "ten"]


def test_ticks_are_round_and_say_what_they_are():
    assert list(round_ticks(-0.31, 0.42).values()) == ["-0.2", "0.0", "0.2", "0.4"]
    assert list(round_ticks(1999.985, 2000.011).values()) == ["1,999.99", "2,000.00", "2,000.01"]
    for end, labels in [
        (date(2020, 3, 5), ["2020-03-02", "2020-03-03", "2020-03-04", "2020-03-05"]),
        (date(2020, 12, 1), ["Apr 2020", "Jul 2020", "Oct 2020"]),
        (date(2037, 6, 1), ["2025", "2030", "2035"]),
    ]:
        ticks = date_ticks(date(2020, 3, 2).toordinal(), end.toordinal(), 4)
        assert list(ticks.values()) == labels
    assert list(ticks) == [date(year, 1, 1).toordinal() for year in (2025, 2030, 2035)]
