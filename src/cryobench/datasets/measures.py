"""What the audit needs to know of a sample's pixels, gathered a tile at a time."""

import hashlib
from typing import Self

import numpy as np
from pydantic import BaseModel

from cryobench.core.boxes import Box
from cryobench.core.hashing import KEY_LENGTH
from cryobench.core.labels import NO_DATA, class_pixels
from cryobench.core.pixels import Decoded, Pixels

SKETCH_SIDE = 16


class Measures(BaseModel, frozen=True):
    """`ranges` are by band, and empty with no data. `lost` are each class's labelled pixels where
    the image has none. `turned` is a hash that survives flips and quarter turns, and `upright`
    one that does not. `sketch` is a coarse copy of the labels, in hex."""

    ranges: list[tuple[float, float]]
    lost: list[int]
    upright: str
    turned: str
    sketch: str


class Gatherer:
    def __init__(self, shape: tuple[int, int], bands: int, classes: int) -> None:
        # Sums along rows and columns add up over tiles, and a flip or turn only reorders them.
        self._sums = [np.zeros(length, np.uint64) for length in shape]
        self._low, self._high = np.full(bands, np.inf), np.full(bands, -np.inf)
        self._lost = np.zeros(classes, np.int64)
        self._sketch = np.zeros((SKETCH_SIDE, SKETCH_SIDE), np.uint8)
        self._sketched = [(2 * np.arange(SKETCH_SIDE) + 1) * n // (2 * SKETCH_SIDE) for n in shape]

    def add(self, box: Box, fresh: Box, decoded: Decoded, pixels: Pixels) -> None:
        """`fresh` is the part of `box` that no other tile has brought."""
        inner = slice(fresh.row - box.row, None), slice(fresh.col - box.col, None)
        image, labels = pixels.image[:, *inner], pixels.labels[inner]
        absent = labels == NO_DATA
        if absent.any():
            self._lost += class_pixels(decoded.labels[inner][absent], len(self._lost))
        if not absent.all():
            values = image[:, ~absent] if absent.any() else image.reshape(len(image), -1)
            self._low = np.minimum(self._low, values.min(axis=1))
            self._high = np.maximum(self._high, values.max(axis=1))

        mixed = np.zeros(labels.shape, np.uint32)
        for band in image:
            mixed ^= band.astype(np.float32).view(np.uint32)
            mixed ^= mixed >> 15
            mixed *= np.uint32(2654435761)
        for axis, span in enumerate(fresh.slices):
            self._sums[axis][span] += mixed.sum(axis=1 - axis, dtype=np.uint64)

        rows, cols = (
            (places >= span.start) & (places < span.stop)
            for places, span in zip(self._sketched, fresh.slices, strict=True)
        )
        within = np.ix_(self._sketched[0][rows] - fresh.row, self._sketched[1][cols] - fresh.col)
        self._sketch[np.ix_(rows, cols)] = labels[within]

    def merge(self, other: Self) -> Self:
        self._sums = [ours + theirs for ours, theirs in zip(self._sums, other._sums, strict=True)]
        self._low, self._high = (
            np.minimum(self._low, other._low),
            np.maximum(self._high, other._high),
        )
        self._lost += other._lost
        self._sketch += other._sketch
        return self

    def measures(self) -> Measures:
        def digest(parts: list[bytes]) -> str:
            return hashlib.sha256(b"|".join(parts)).hexdigest()[:KEY_LENGTH]

        has_data = bool(np.isfinite(self._low).all())
        return Measures(
            ranges=list(zip(self._low, self._high, strict=True)) if has_data else [],
            lost=self._lost.tolist(),
            upright=digest([sums.tobytes() for sums in self._sums]),
            turned=digest(sorted(min(sums.tobytes(), sums[::-1].tobytes()) for sums in self._sums)),
            sketch=self._sketch.tobytes().hex(),
        )
