import json

import numpy as np
import pytest
from PIL import Image

from cryobench.core.tiling import Box
from cryobench.datasets.builtin.caffe import front_box
from cryobench.geo.ground import PixelSize
from cryobench.metrics.shapes import front_error, front_pixels

ROCK, ICE, WATER = 1, 2, 3


def square(metres):
    return PixelSize(metres, metres, metres**2)


def fjord(front, length=200):
    """Ice to the left of column `front`, and water from it on."""
    return np.tile(np.where(np.arange(40) < front, ICE, WATER), (length, 1))


def points(zones, metres, box=None):
    return np.argwhere(front_pixels(zones, ICE, WATER, metres, box))


def test_caffes_own_evaluation(real_data):
    data = real_data("caffe_256")
    if not (path := data.parents[1] / "front_oracle.json").exists():
        pytest.skip(f"{path} is absent")
    oracle, errors = json.loads(path.read_text()), []
    for case in oracle["cases"]:
        zones, front = (
            np.asarray(Image.open(data / f"{folder}_256/train/{case['scene']}_{kind}.png"))
            for folder, kind in (("zones_processed", "zones"), ("fronts", "front"))
        )
        shifted, metres = np.roll(zones - 1, case["roll"], (0, 1)), case["pixel_size_m"]
        predicted = points(shifted, metres, front_box(case["box"], *zones.shape))
        errors.append(found := front_error(predicted, np.argwhere(front), square(metres)))
        assert (len(predicted), found.distances) == (case["front_pixels"], case["n_distances"])
        assert found.metres == pytest.approx((case["mean_m"] or 0) * found.distances, rel=1e-9)
    metres, distances = np.sum(errors, axis=0)
    assert metres / distances == pytest.approx(oracle["pooled"]["mde_m"], rel=1e-9)
    assert sum(not error.distances for error in errors) == oracle["pooled"]["no_front"]


@pytest.mark.parametrize(("metres", "expected"), [(6, 30), (20, 100)])
def test_a_shift_of_five_pixels(metres, expected):
    found = front_error(points(fjord(15), metres), points(fjord(10), metres), square(metres))
    assert (found.metres / found.distances, found.distances) == (expected, 400)


def test_pixels_that_are_not_square():
    assert front_error(np.array([[0, 0]]), np.array([[1, 2]]), PixelSize(30, 20, 600)) == (100, 2)


def test_icebergs_lakes_and_rock_make_no_front():
    zones = fjord(20)
    zones[50:150, 30:34] = ICE
    zones[50:150, 4:8] = WATER
    zones[:60, :20] = ROCK
    assert points(zones, 20).tolist() == [[row, 20] for row in range(60, 200)]


@pytest.mark.parametrize(("length", "kept"), [(25, 0), (26, 26)])
def test_a_front_of_at_most_750_m_is_dropped(length, kept):
    assert len(points(fjord(20, length), 30)) == kept


def test_the_box_is_applied_after_the_length_limit():
    assert points(fjord(20), 20, Box(5, 0, 2, 40)).tolist() == [[5, 20], [6, 20]]


@pytest.mark.parametrize("front", [0, 40])
def test_one_class_has_no_front(front):
    assert front_error(points(fjord(front), 20), points(fjord(20), 20), square(20)) == (0, 0)
