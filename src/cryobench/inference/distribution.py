"""The kinds of pixel that a model was trained on, to tell which are out of distribution.

Each band's range alone would not do: a cloud is as bright as snow in green, and as bright as rock
in short-wave infrared. So the pixels are clustered, and each cluster has its own ranges.
"""

import warnings
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from pydantic import BaseModel

from cryobench.core.bands import band_kind

KINDS = 128
QUANTILES = (0.01, 0.99)
# Added either side of each range, in the band's standard deviations.
MARGIN = 0.2
MOST_PIXELS_JUDGED = 100_000
# A scene with more than this share out of distribution draws a warning.
WARN_SHARE = 0.02


class TrainingDistribution(BaseModel, frozen=True):
    """For each kind of pixel, the least and the most of each of `bands`, which are indices."""

    bands: list[int]
    least: list[list[float]]
    most: list[list[float]]

    @classmethod
    def of(cls, sample: np.ndarray, bands: Sequence[int], deviations: Sequence[float]) -> Self:
        """`sample` is (pixels, all bands), and `deviations` are of all bands too."""
        from scipy.cluster.vq import kmeans2

        unit = np.take(deviations, bands)
        points = sample[:, bands].astype(np.float64) / unit
        first = np.random.default_rng(0).permutation(np.unique(points, axis=0))[:KINDS]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "One of the clusters is empty")
            _, kinds = kmeans2(points, first, minit="matrix")
        ranges = [
            np.quantile(points[kinds == kind], QUANTILES, axis=0) for kind in np.unique(kinds)
        ]
        low, high = np.swapaxes(ranges, 0, 1)
        least, most = ((low - MARGIN) * unit).tolist(), ((high + MARGIN) * unit).tolist()
        return cls(bands=list(bands), least=least, most=most)

    def share_outside(self, values: np.ndarray) -> float:
        """The share of these (all bands, pixels) that is of no known kind."""
        step = -(-values.shape[1] // MOST_PIXELS_JUDGED)
        judged = left = values[self.bands, ::step].T
        for least, most in zip(self.least, self.most, strict=True):
            left = left[((left < least) | (left > most)).any(axis=1)]
        return len(left) / len(judged)


def judged_bands(names: Sequence[str], used: Iterable[int]) -> list[int]:
    """Of the bands that a model uses, all but the terrain: every new valley has its own heights,
    and no cloud or change of processing alters them."""
    return sorted({index for index in used if band_kind(names[index]) != "terrain"})
