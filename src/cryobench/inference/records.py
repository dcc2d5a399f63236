"""What is recorded of running a model: how its input is scaled, on which machine, at what cost."""

import math
from typing import Self

from pydantic import BaseModel

from cryobench.storage import Record


class Machine(BaseModel):
    """The hardware and library versions that a model ran on. Not part of any key."""

    device: str
    threads: int
    versions: dict[str, str]


class Profile(Record):
    """The cost of one window's forward pass. A model that cannot be counted has no operations."""

    multiply_adds: int | None
    seconds: float
    peak_bytes: int


class Normalisation(BaseModel, frozen=True):
    """For each band of the dataset."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def rounded(self) -> Self:
        """So coarsely that a few more tiles seldom change it, nor the features that are kept."""
        std = tuple(2 ** (round(2 * math.log2(own)) / 2) for own in self.std)
        mean = (round(2 * own / unit) * unit / 2 for own, unit in zip(self.mean, std, strict=True))
        return type(self)(mean=tuple(mean), std=std)
