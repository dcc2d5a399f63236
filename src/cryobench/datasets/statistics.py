"""Band statistics that can be gathered a tile at a time."""

from collections.abc import Iterable
from typing import Self

import numpy as np
from pydantic import BaseModel

from cryobench.core.labels import NO_DATA
from cryobench.core.pixels import Pixels


class Normalisation(BaseModel, frozen=True):
    """For each band of the dataset."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


class Moments(BaseModel, frozen=True):
    """For each band, over the pixels that have data. `squares` are deviations from the mean."""

    pixels: int
    mean: tuple[float, ...]
    squares: tuple[float, ...]

    @classmethod
    def of(cls, pixels: Pixels) -> Self:
        valid = pixels.labels != NO_DATA
        means, squares = [], []
        for band in pixels.image:
            values = band[valid].astype(np.float64)
            means.append(values.mean())
            squares.append(np.square(values - means[-1]).sum())
        return cls(pixels=int(valid.sum()), mean=tuple(means), squares=tuple(squares))

    @classmethod
    def pooled(cls, parts: Iterable[Self]) -> Self:
        weights, means, squares = map(
            np.array, zip(*((p.pixels, p.mean, p.squares) for p in parts), strict=True)
        )
        mean = np.average(means, axis=0, weights=weights)
        between = (weights[:, None] * np.square(means - mean)).sum(axis=0)
        total = squares.sum(axis=0) + between
        return cls(pixels=int(weights.sum()), mean=tuple(mean), squares=tuple(total))

    def normalisation(self) -> Normalisation:
        std = np.sqrt(np.array(self.squares) / self.pixels)
        # A constant band becomes zeros, not amplified rounding error.
        std[std <= 1e-9 * np.abs(self.mean)] = 1.0
        return Normalisation(mean=self.mean, std=tuple(std))
