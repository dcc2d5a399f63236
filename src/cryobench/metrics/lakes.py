"""Lakes as objects: how many of each size are found. Pixel scores hardly notice small ones."""

import numpy as np
from scipy import ndimage

from cryobench.metrics.fronts import EIGHT_NEIGHBOURS

# The limits between size classes. The two agree for 10 m pixels.
LIMITS = {"km2": (0.01, 0.1, 1.0), "px": (100, 1_000, 10_000)}


def size_classes(unit: str) -> list[str]:
    low, middle, high = (f"{limit:,g}" for limit in LIMITS[unit])
    spans = f"under {low}", f"{low} to {middle}", f"{middle} to {high}", f"{high} or more"
    return [f"{span} {unit}" for span in spans]


def counted_size(unit: str) -> str:
    """The lakes that a share of lakes found is of: all but the smallest class, where specks of a
    few pixels outnumber them."""
    return f"{LIMITS[unit][0]:g} {unit} or more"


def counted(by_size: np.ndarray) -> np.ndarray:
    """The totals of `lake_counts` over the lakes of `counted_size`."""
    return by_size[..., 1:, :].sum(axis=-2)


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
