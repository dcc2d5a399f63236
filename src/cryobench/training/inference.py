"""Sliding-window inference: the logits of overlapping windows are averaged."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice, product

import numpy as np
import torch
from torch import Tensor, nn

from cryobench.datasets.declaration import Box, Pixels
from cryobench.errors import DivergedError
from cryobench.training.inputs import Inputs


def window_offsets(length: int, size: int) -> list[int]:
    """As few windows as cover `length`, evenly spaced from one edge to the other."""
    offsets = np.linspace(0, max(length - size, 0), math.ceil(length / size))
    return np.rint(offsets).astype(int).tolist()


class _Canvas:
    """A tile's summed logits. The sum has the same argmax as the mean."""

    def __init__(self, pixels: Pixels, window: tuple[int, int]) -> None:
        self.pixels = pixels
        rows, cols = map(window_offsets, pixels.labels.shape, window)
        self.corners = list(product(rows, cols))
        self.remaining = len(self.corners)
        self.logits = torch.empty(0)

    def add(self, corner: tuple[int, int], logits: Tensor) -> None:
        if self.remaining == len(self.corners):
            self.logits = logits.new_zeros(len(logits), *self.pixels.labels.shape)
        rows, cols = Box(*corner, *logits.shape[1:]).slices
        covered = self.logits[:, rows, cols]
        covered += logits[:, : covered.shape[1], : covered.shape[2]]
        self.remaining -= 1

    def mask(self) -> np.ndarray:
        if not self.logits.isfinite().all():
            raise DivergedError("the model's output is not finite")
        return self.logits.max(dim=0).indices.to(torch.uint8).cpu().numpy()


@torch.no_grad()
def predict_tiles(
    model: nn.Module, tiles: Iterable[Pixels], inputs: Inputs, batch_size: int, device: torch.device
) -> Iterator[tuple[Pixels, np.ndarray]]:
    """Each tile with its predicted class indices, in order. Batches run across tiles."""
    model.eval()
    canvases = (_Canvas(pixels, inputs.window) for pixels in tiles)
    windows = ((canvas, corner) for canvas in canvases for corner in canvas.corners)
    while batch := list(islice(windows, batch_size)):
        images = np.stack([inputs.at(canvas.pixels, *corner).image for canvas, corner in batch])
        outputs = model(torch.from_numpy(images).to(device))
        for (canvas, corner), logits in zip(batch, outputs, strict=True):
            canvas.add(corner, logits)
            if not canvas.remaining:
                yield canvas.pixels, canvas.mask()
