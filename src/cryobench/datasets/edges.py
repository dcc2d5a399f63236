"""How well a tile's outlines lie on its image's edges, as they are and when moved."""

import base64
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from cryobench.core import tiling
from cryobench.core.labels import NO_DATA
from cryobench.core.pixels import Pixels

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
