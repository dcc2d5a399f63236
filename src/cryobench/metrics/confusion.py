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
    """The scores of one confusion matrix.

    For each class, from 0 to 100, with 0/0 as 0. Means are over the `counted` classes.
    """

    iou: np.ndarray
    f1: np.ndarray
    precision: np.ndarray
    recall: np.ndarray
    counted: np.ndarray

    @property
    def by_class(self) -> dict[str, np.ndarray]:
        return {"iou": self.iou, "f1": self.f1, "precision": self.precision, "recall": self.recall}

    def mean(self, score: str) -> float:
        return float(self.by_class[score][self.counted].mean())

    @property
    def miou(self) -> float:
        return self.mean("iou")


def scores(counts: ArrayLike, skip_absent: bool = False) -> Scores:
    """`skip_absent` leaves the classes with no labelled pixel out of the means."""
    matrix = np.asarray(counts, dtype=np.int64)
    hits, true, predicted = matrix.diagonal(), matrix.sum(axis=1), matrix.sum(axis=0)

    def percent(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
        return 100 * part / np.maximum(whole, 1)

    return Scores(
        iou=percent(hits, true + predicted - hits),
        f1=percent(2 * hits, true + predicted),
        precision=percent(hits, predicted),
        recall=percent(hits, true),
        counted=(true > 0) | (not skip_absent),
    )


def class_totals(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What is labelled and what is predicted as each class, in many matrices."""
    # Over such short axes, `sum` takes five times as long.
    return np.einsum("...ij->...i", counts), np.einsum("...ij->...j", counts)


def mious(counts: np.ndarray, skip_absent: bool) -> np.ndarray:
    """The mIoU of many matrices, which are the last two axes."""
    hits, (true, predicted) = counts.diagonal(axis1=-2, axis2=-1), class_totals(counts)
    iou = 100 * hits / np.maximum(true + predicted - hits, 1)
    counted = np.count_nonzero(true, axis=-1) if skip_absent else true.shape[-1]
    return iou.sum(axis=-1) / np.maximum(counted, 1)


def predicts_one_class(counts: ArrayLike) -> bool:
    return np.count_nonzero(np.asarray(counts).sum(axis=0)) == 1


def accuracy(counts: ArrayLike) -> float:
    """In per cent."""
    return float(100 * np.trace(np.asarray(counts)) / np.sum(np.asarray(counts)))
