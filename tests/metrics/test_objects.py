import numpy as np
import pytest
from scipy import ndimage

from cryobench.metrics.intervals import pooled_score
from cryobench.metrics.shapes import boundary_counts, boundary_f1, lake_counts


def halves(edge):
    return np.tile(np.arange(20) >= edge, (6, 1)).astype(np.uint8)


@pytest.mark.parametrize(("edge", "expected"), [(10, 100), (12, 100), (13, 0), (0, 0)])
def test_boundary_f1_allows_two_pixels(edge, expected):
    assert boundary_f1(boundary_counts(halves(10), halves(edge), 2)) == expected


def test_boundary_f1_by_hand_with_a_false_edge_and_unscored_ground():
    truth, prediction = halves(10), halves(10)
    prediction[:, 17:] = 0
    truth[:, :3], prediction[:, :2] = 255, 1
    counts = boundary_counts(truth, prediction, 3)
    assert counts.tolist() == [[6, 6, 12, 6], [6, 6, 12, 6], [0, 0, 0, 0]]
    assert boundary_f1(counts) == pytest.approx(200 / 3)
    no_edge = boundary_counts(halves(0), halves(10), 2)
    assert pooled_score(no_edge[None, None], boundary_f1) is None


def test_boundaries_against_distance_transforms():
    rng = np.random.default_rng(0)
    truth, prediction = (
        np.digitize(ndimage.gaussian_filter(rng.normal(size=(60, 45)), 3), [-0.04, 0.04]).astype(
            "u1"
        )
        for _ in range(2)
    )
    for index, found in enumerate(boundary_counts(truth, prediction, 3)):
        a, b = ((m == index) & ndimage.binary_dilation(m != index) for m in (truth, prediction))
        near_a, near_b = (ndimage.distance_transform_edt(~edge) <= 2 for edge in (a, b))
        assert found.tolist() == [a.sum(), (a & near_b).sum(), b.sum(), (b & near_a).sum()]


def test_lakes_by_hand():
    truth, prediction = np.zeros((2, 60, 200), bool)
    truth[0:2, 0:2] = prediction[0:2, 0:2] = True
    # An IoU of exactly a half is no match, so this is one miss and one false lake.
    truth[10:14, 0:2] = prediction[10:12, 0:2] = True
    truth[20:30, 0:10] = prediction[20:30, 1:11] = True
    truth[0:40, 100:130] = True
    prediction[45:60, 100:200] = True
    expected = [[2, 1, 1], [1, 1, 0], [1, 0, 1], [0, 0, 0]]
    assert lake_counts(truth, prediction, None).tolist() == expected
    assert lake_counts(truth, prediction, 100).tolist() == expected
    assert lake_counts(truth, prediction, 900).tolist() == [
        [2, 1, 1],
        [1, 1, 0],
        [0] * 3,
        [1, 0, 1],
    ]


def test_calling_everything_lake_finds_none():
    truth = np.zeros((20, 20), bool)
    truth[2:5, 2:5] = True
    assert lake_counts(truth, np.ones_like(truth), None).sum(axis=0).tolist() == [1, 0, 1]
