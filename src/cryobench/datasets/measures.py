"""What the audit needs to know of a sample's pixels, gathered a tile at a time."""

import base64
import hashlib
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from pydantic import BaseModel

from cryobench.core import tiling
from cryobench.core.hashing import KEY_LENGTH
from cryobench.core.labels import NO_DATA, Decoded, Pixels, class_pixels
from cryobench.core.tiling import Box

SKETCH_SIDE = 16

# Raise this when the same tile would give another fit: stored ones are then measured again.
EDGE_FIT_VERSION = 3
# In pixels, each way.
REACH = 32
SIDE = 2 * REACH + 1
MOST_BANDS = 8
SMOOTHING, SURROUNDINGS = 1, 6
# Outlines shorter than this, in pixels, fit something wherever they are put.
SHORTEST_OUTLINE = 60
# A longer outline counts for no more, so that one tile cannot outvote the rest.
LONGEST_OUTLINE = 2000
PEAK_RADIUS = 5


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


class EdgeFit(BaseModel, frozen=True):
    """`scores` is the mean strength of the image's edges under the outlines, for each move of
    them within reach, as half floats in base 64. `length` is the outlines', in pixels."""

    length: int = 0
    scores: str = ""


class Peak(NamedTuple):
    """The labels lie `down` and `right` of where they fit best. `height` is that fit above the
    median one, in standard deviations. `in_place` is the fit where they are and `rival` the best
    one elsewhere, each as a share of the best."""

    down: int
    right: int
    height: float
    in_place: float
    rival: float


def edge_fit(pixels: Pixels) -> EdgeFit:
    """Of the 512 px of a larger tile that have most outline."""
    from scipy.fft import irfft2, next_fast_len, rfft2

    height, width = pixels.labels.shape
    boxes = tiling.abutting(height, width, tiling.TILE_SIDE)
    box = max(boxes, key=lambda box: _outline_length(pixels.labels[box.slices]))
    labels = pixels.labels[box.slices]
    length = _outline_length(labels)
    if length < SHORTEST_OUTLINE or min(labels.shape) < 2 * SURROUNDINGS:
        return EdgeFit()
    bands = pixels.image[:: -(-len(pixels.image) // MOST_BANDS), *box.slices]
    size = [next_fast_len(max(side + REACH, SIDE), real=True) for side in labels.shape]
    spectrum = sum(
        rfft2(edges, size) * rfft2(_outline(labels, axis).astype(np.float32), size).conj()
        for axis, edges in enumerate(_edges(bands, labels != NO_DATA))
    )
    moves = np.arange(-REACH, REACH + 1)
    scores = irfft2(spectrum, size)[np.ix_(moves, moves)] / length
    return EdgeFit(length=length, scores=base64.b64encode(scores.astype("<f2").tobytes()).decode())


def best_fit(fits: Sequence[EdgeFit]) -> Peak | None:
    """Of these tiles together. None if they have too little outline, or no edges."""
    fits = [fit for fit in fits if fit.length]
    if not fits:
        return None
    scores = np.average(
        [np.frombuffer(base64.b64decode(fit.scores), "<f2").astype(float) for fit in fits],
        axis=0,
        weights=[min(fit.length, LONGEST_OUTLINE) for fit in fits],
    ).reshape(SIDE, SIDE)
    scores -= np.median(scores)
    if (best := scores.max()) <= 0:
        return None
    row, col = divmod(int(scores.argmax()), SIDE)
    rows, cols = np.ogrid[:SIDE, :SIDE]
    rival = scores[np.hypot(rows - row, cols - col) > PEAK_RADIUS].max()
    in_place = scores[REACH, REACH]
    return Peak(REACH - row, REACH - col, best / scores.std(), in_place / best, rival / best)


def _neighbours(values: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    return (values[:-1], values[1:]) if axis == 0 else (values[:, :-1], values[:, 1:])


def _outline(labels: np.ndarray, axis: int) -> np.ndarray:
    first, second = _neighbours(labels, axis)
    return (first != second) & (first < NO_DATA) & (second < NO_DATA)


def _outline_length(labels: np.ndarray) -> int:
    return sum(int(np.count_nonzero(_outline(labels, axis))) for axis in (0, 1))


def _edges(bands: np.ndarray, valid: np.ndarray) -> list[np.ndarray]:
    """Down and across: how far the step between two pixels stands out from those around it, in
    standard deviations. It is 0 where either has no data."""
    from scipy.ndimage import gaussian_filter

    found = []
    for axis in (0, 1):
        known = np.logical_and(*_neighbours(valid, axis))
        if not known.any():
            found.append(np.zeros(known.shape))
            continue
        squares = np.zeros(known.shape)
        for band in bands:
            # Steps first, so that the border of the data is not smoothed into an edge.
            steps = gaussian_filter(np.diff(band.astype(float), axis=axis) * known, SMOOTHING)
            squares += (steps / (steps[known].std() or np.inf)) ** 2
        strength = np.sqrt(squares) * known
        near, cover = (gaussian_filter(x, SURROUNDINGS) for x in (strength, known.astype(float)))
        # Rough ground has strong edges everywhere, and would draw every outline to it.
        strength /= near / np.maximum(cover, 1e-6) + (0.2 * strength[known].mean() or 1)
        strength = (strength - strength[known].mean()) / (strength[known].std() or np.inf)
        found.append(strength * known)
    return found
