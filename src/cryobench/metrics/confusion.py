"""Confusion counts (rows: truth, columns: prediction) and the scores made from them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike


def confusion(truth: np.ndarray, prediction: np.ndarray, classes: int) -> np.ndarray:
    """Pixels whose truth is not a class index are left out."""
    scored = truth < classes
    pairs = truth[scored].astype(np.int64) * classes + prediction[scored]
    return np.bincount(pairs, minlength=classes**2).reshape(classes, classes)


@dataclass(frozen=True)
class Scores:
    """For each class, from 0 to 100. As in the paper, 0/0 counts as 0."""

    iou: np.ndarray
    f1: np.ndarray
    precision: np.ndarray
    recall: np.ndarray

    @property
    def miou(self) -> float:
        return float(self.iou.mean())


def scores(counts: ArrayLike) -> Scores:
    matrix = np.asarray(counts, dtype=np.int64)
    hits, true, predicted = matrix.diagonal(), matrix.sum(axis=1), matrix.sum(axis=0)

    def percent(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
        return 100 * part / np.maximum(whole, 1)

    return Scores(
        iou=percent(hits, true + predicted - hits),
        f1=percent(2 * hits, true + predicted),
        precision=percent(hits, predicted),
        recall=percent(hits, true),
    )


def predicts_one_class(counts: ArrayLike) -> bool:
    return np.count_nonzero(np.asarray(counts).sum(axis=0)) == 1
