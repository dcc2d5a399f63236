"""Map a scene at another pixel size than its own, and give the result on the scene's own grid."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from cryobench.core.boxes import Box
from cryobench.core.labels import NO_DATA
from cryobench.core.pixels import Pixels
from cryobench.core.tiling import abutting
from cryobench.inference.streaming import Strip

# Of the pieces that are read at once, in pixels of the finer grid.
SIDE = 512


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
            sums[:, *piece.slices] = down @ layers @ across.T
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
