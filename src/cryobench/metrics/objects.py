"""Scores of shapes, which pixel scores hide: lakes found by size, and boundary F1."""

from itertools import product

import numpy as np
from scipy import ndimage

from cryobench.metrics.fronts import EIGHT_NEIGHBOURS

# The limits between size classes. The two agree for 10 m pixels.
LIMITS = {"km2": (0.01, 0.1, 1.0), "px": (100, 1_000, 10_000)}

TOLERANCE_PIXELS = 2
_NEAR = [
    (down, right)
    for down, right in product(range(-TOLERANCE_PIXELS, TOLERANCE_PIXELS + 1), repeat=2)
    if down**2 + right**2 <= TOLERANCE_PIXELS**2
]
_INTERIOR = 255


def size_classes(unit: str) -> list[str]:
    low, middle, high = (f"{limit:,g}" for limit in LIMITS[unit])
    spans = f"under {low}", f"{low} to {middle}", f"{middle} to {high}", f"{high} or more"
    return [f"{span} {unit}" for span in spans]


def counted_size(unit: str) -> str:
    """The lakes that a share of lakes found is of: all but the smallest class, where specks of a
    few pixels outnumber them."""
    return f"{LIMITS[unit][0]:g} {unit} or more"


def lake_counts(truth: np.ndarray, prediction: np.ndarray, pixel_m2: float | None) -> np.ndarray:
    """For each size class: labelled lakes, those found, and predicted ones that match none.

    Two lakes match if their IoU is over a half, so each matches at most one.
    """
    (labelled, _), (predicted, number) = (
        ndimage.label(lakes, EIGHT_NEIGHBOURS) for lakes in (truth, prediction)
    )
    true_sizes, sizes = np.bincount(labelled.ravel()), np.bincount(predicted.ravel())
    both = truth & prediction
    pairs = labelled[both].astype(np.int64) * (number + 1) + predicted[both]
    pairs, shared = np.unique(pairs, return_counts=True)
    theirs, ours = np.divmod(pairs, number + 1)
    matches = 2 * shared > true_sizes[theirs] + sizes[ours] - shared

    def by_class(pixels: np.ndarray) -> np.ndarray:
        limits = LIMITS["km2" if pixel_m2 else "px"]
        areas = pixels * pixel_m2 / 1e6 if pixel_m2 else pixels
        return np.bincount(np.searchsorted(limits, areas, "right"), minlength=len(limits) + 1)

    unmatched = np.delete(sizes, [0, *ours[matches]])
    found = true_sizes[theirs[matches]]
    return np.stack([by_class(true_sizes[1:]), by_class(found), by_class(unmatched)], axis=1)


def boundary_counts(truth: np.ndarray, prediction: np.ndarray, classes: int) -> np.ndarray:
    """For each class: labelled edge pixels, those found, predicted ones, and those confirmed."""
    scored = truth < classes
    labelled, predicted = _edges(truth, scored), _edges(prediction, scored)
    return np.stack(
        [*_matched(labelled, predicted, classes), *_matched(predicted, labelled, classes)], axis=1
    )


def _edges(mask: np.ndarray, scored: np.ndarray) -> np.ndarray:
    """The class of each pixel that has another class beside it. The rim of the image, or of
    unscored ground, is no edge."""
    is_edge = np.zeros(mask.shape, bool)
    for values, valid, edge in ((mask, scored, is_edge), (mask.T, scored.T, is_edge.T)):
        differs = (values[1:] != values[:-1]) & valid[1:] & valid[:-1]
        edge[1:] |= differs
        edge[:-1] |= differs
    edges = np.where(is_edge, mask, np.uint8(_INTERIOR))
    return np.pad(edges, TOLERANCE_PIXELS, constant_values=_INTERIOR)


def _matched(edges: np.ndarray, others: np.ndarray, classes: int) -> tuple[np.ndarray, np.ndarray]:
    places = np.flatnonzero(edges != _INTERIOR)
    own, is_near = edges.take(places), np.zeros(len(places), bool)
    for down, right in _NEAR:
        is_near |= others.take(places + down * edges.shape[1] + right) == own
    return np.bincount(own, minlength=classes), np.bincount(own[is_near], minlength=classes)


def boundary_f1(counts: np.ndarray) -> np.ndarray:
    """From 0 to 100: the mean over the classes that have a labelled edge, or NaN if none has.

    The last two axes are as `boundary_counts` gives them.
    """
    labelled, found, predicted, confirmed = np.moveaxis(counts, -1, 0)
    recall, precision = found / np.maximum(labelled, 1), confirmed / np.maximum(predicted, 1)
    f1 = 200 * precision * recall / np.maximum(precision + recall, 1e-12)
    return f1.sum(axis=-1) / np.count_nonzero(labelled, axis=-1)
