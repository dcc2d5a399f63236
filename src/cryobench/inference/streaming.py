"""A scene of any size through the sliding windows, a strip at a time and at any pixel size.

The windows are laid over the whole scene first, and each pixel gets all those that cover it. So
where a strip or panel ends has no effect on the map.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from cryobench.core.labels import NO_DATA, NOT_PREDICTED, Pixels
from cryobench.core.parallel import ahead
from cryobench.core.tiling import Box, abutting, window_offsets
from cryobench.inference.windows import Corner, Predictor, class_indices, summed_weights

# A wider scene is done in panels side by side, and the windows on a join are run twice.
VALUES_IN_A_STRIP = 2**24
FEWEST_WINDOWS_ACROSS = 4

# Of the pieces that are read at once, in pixels of the finer grid.
SIDE = 512


class Strip(NamedTuple):
    """A finished part of the map. `logits` are weighted means over the windows."""

    box: Box
    pixels: Pixels
    logits: Tensor

    @property
    def classes(self) -> np.ndarray:
        return np.where(self.pixels.labels == NO_DATA, NOT_PREDICTED, class_indices(self.logits))

    def probabilities(self, temperature: float) -> np.ndarray:
        found = (self.logits / temperature).softmax(dim=0).cpu().numpy()
        return np.where(self.pixels.labels == NO_DATA, np.float32(np.nan), found)


def strips(
    predictor: Predictor,
    read: Callable[[Box], Pixels],
    shape: tuple[int, int],
    depth: int,
    overlap: float = 0.0,
) -> Iterator[Strip]:
    """They cover each pixel once. `depth` is the number of bands or classes, whichever is more.
    `read` is called in another thread, a strip ahead."""
    height, width = predictor.inputs.window
    tops, lefts = (
        window_offsets(n, side, overlap) for n, side in zip(shape, (height, width), strict=True)
    )
    across = max(VALUES_IN_A_STRIP // (depth * height), FEWEST_WINDOWS_ACROSS * width)
    down, along = map(summed_weights, shape, (height, width), [overlap] * 2)
    for start, end in pairwise([*range(0, shape[1], across), shape[1]]):
        own = [left for left in lefts if start - width < left < end]
        span = min(own[-1] + width, shape[1]) - own[0]
        boxes = (Box(top, own[0], min(height, shape[0]), span) for top in tops)
        corners = [left - own[0] for left in own]
        tiles = (_with_corners(pixels, corners, width) for pixels in ahead(read, boxes))
        columns, unfinished = slice(start - own[0], end - own[0]), None
        for (top, bottom), (pixels, logits) in zip(
            pairwise([*tops, shape[0]]), predictor.logits(tiles, overlap=overlap), strict=True
        ):
            if unfinished is not None:
                logits[:, : unfinished.shape[1]] += unfinished
            rows, unfinished = slice(bottom - top), logits[:, bottom - top :]
            windows = (down[top:bottom, None] * along[start:end]).to(logits.device)
            yield Strip(
                Box(top, start, bottom - top, end - start),
                Pixels(pixels.image[:, rows, columns], pixels.labels[rows, columns]),
                logits[:, rows, columns] / windows,
            )


def _with_corners(pixels: Pixels, lefts: list[int], width: int) -> tuple[Pixels, list[Corner]]:
    """Windows with no data at all are passed over."""
    has_data = (pixels.labels != NO_DATA).any(axis=0)
    needed = [left for left in lefts if has_data[left : left + width].any()]
    return pixels, [(0, left) for left in needed or lefts[:1]]


class Rescaled:
    """A scene with `factor` times as many pixels each way. They are means of smaller pixels, or are
    interpolated between larger ones. Pixels with no data have no say in either."""

    def __init__(
        self, read: Callable[[Box], Pixels], shape: tuple[int, int], bands: int, factor: float
    ) -> None:
        self._read, self._bands, self._own_shape = read, bands, shape
        height, width = (max(round(side * factor), 1) for side in shape)
        self.shape, self._side = (height, width), max(int(SIDE * min(factor, 1)), 1)

    def read(self, box: Box) -> Pixels:
        sums = np.zeros((self._bands + 1, box.height, box.width), np.float32)
        for piece in abutting(box.height, box.width, self._side):
            top, down = self._weights(0, box.row + piece.row, piece.height)
            left, across = self._weights(1, box.col + piece.col, piece.width)
            image, labels = self._read(Box(top, left, down.shape[1], across.shape[1]))
            has_data = labels != NO_DATA
            layers = np.concatenate([np.where(has_data, image, 0), has_data[None]], dtype="float32")
            # Sparse, also because BLAS's threads would fight the model's for the cores.
            down, across = scipy.sparse.csr_array(down), scipy.sparse.csr_array(across)
            for total, layer in zip(sums, layers, strict=True):
                total[piece.slices] = down @ layer @ across.T
        has_data = sums[-1] > 0
        image = sums[:-1] / np.where(has_data, sums[-1], 1)
        return Pixels(image, np.where(has_data, 0, NO_DATA).astype(np.uint8))

    def on_own_grid(self, strips: Iterable[Strip]) -> Iterator[Strip]:
        """Each of the scene's pixels takes the logits at its centre."""
        centres = [
            (np.arange(own) + 0.5) * new / own
            for own, new in zip(self._own_shape, self.shape, strict=True)
        ]
        for box, _, logits in strips:
            (top, bottom), (left, right) = (
                np.searchsorted(places, [span.start, span.stop]).tolist()
                for places, span in zip(centres, box.slices, strict=True)
            )
            for piece in abutting(bottom - top, right - left, 2 * SIDE):
                own = piece._replace(row=top + piece.row, col=left + piece.col)
                rows = _interpolated(logits, 1, centres[0][own.slices[0]] - box.row)
                found = _interpolated(rows, 2, centres[1][own.slices[1]] - box.col)
                yield Strip(own, self._read(own), found)

    def _weights(self, axis: int, start: int, number: int) -> tuple[int, np.ndarray]:
        """The first of the scene's pixels that some new ones need, and each one's share in each.

        A new pixel takes what it covers. One that is widened to an old pixel's size interpolates.
        """
        length = self._own_shape[axis]
        step = length / self.shape[axis]
        centres, reach = (np.arange(start, start + number)[:, None] + 0.5) * step, max(step, 1) / 2
        first = max(math.floor(centres[0, 0] - reach), 0)
        edges = np.arange(first, min(math.ceil(centres[-1, 0] + reach), length))
        shared = np.minimum(centres + reach, edges + 1) - np.maximum(centres - reach, edges)
        return first, shared.clip(0).astype(np.float32)


def _interpolated(values: Tensor, axis: int, places: np.ndarray) -> Tensor:
    """Linearly between the centres of pixels. Beyond the outer ones, their own values stand."""
    last = values.shape[axis] - 1
    at = torch.as_tensor(places - 0.5, dtype=values.dtype, device=values.device).clamp(0, last)
    before, after = (values.index_select(axis, own.long()) for own in (at.floor(), at.ceil()))
    return before.lerp(after, at.frac().view(-1, *[1] * (values.ndim - 1 - axis)))
