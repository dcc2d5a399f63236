import numpy as np
import pytest
from sklearn import metrics

from cryobench.metrics.confusion import confusion, predicts_one_class, scores


def test_by_hand_with_an_absent_class_and_ignored_pixels():
    truth = np.array([0, 0, 0, 0, 1, 1, 255, 254], np.uint8)
    prediction = np.array([0, 0, 1, 1, 1, 1, 2, 2], np.uint8)
    counts = confusion(truth, prediction, 3)
    found = scores(counts)

    assert counts.tolist() == [[2, 2, 0], [0, 2, 0], [0, 0, 0]]
    assert found.iou.tolist() == [50, 50, 0]
    assert found.precision.tolist() == [100, 50, 0]
    assert found.recall.tolist() == [50, 100, 0]
    assert found.miou == pytest.approx(100 / 3)


def test_against_scikit_learn_with_more_classes_than_fit_a_byte_product():
    rng = np.random.default_rng(0)
    truth = rng.integers(0, 20, 5000).astype(np.uint8)
    prediction = np.where(rng.random(5000) < 0.6, truth, rng.integers(0, 20, 5000)).astype(np.uint8)
    found = scores(confusion(truth, prediction, 20))
    for ours, theirs in [
        (found.iou, metrics.jaccard_score),
        (found.f1, metrics.f1_score),
        (found.precision, metrics.precision_score),
        (found.recall, metrics.recall_score),
    ]:
        assert ours == pytest.approx(100 * theirs(truth, prediction, average=None))


def test_a_tile_with_no_scored_pixel_counts_nothing():
    assert not confusion(np.full((4, 4), 255, np.uint8), np.zeros((4, 4), np.uint8), 6).any()


def test_one_class_is_judged_by_predictions_not_truth():
    assert predicts_one_class([[5, 0], [3, 0]])
    assert not predicts_one_class([[5, 3], [0, 0]])
