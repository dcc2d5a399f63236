"""Stored pixels to model input. Training, validation and test all go through here."""

from collections.abc import Sequence

import numpy as np

from cryobench.bands import Channel
from cryobench.datasets.declaration import Box, Pixels
from cryobench.datasets.labels import IGNORED, NO_DATA
from cryobench.datasets.statistics import Normalisation


class Inputs:
    """Picks an encoder's bands and standardises them. Absent bands, pixels with no data and
    padding are all 0, which is the band's mean."""

    def __init__(
        self, channels: Sequence[Channel], normalisation: Normalisation, window: tuple[int, int]
    ) -> None:
        self.window = window
        self._channels = len(channels)
        self._filled = [slot for slot, c in enumerate(channels) if c.index is not None]
        self._sources = [c.index for c in channels if c.index is not None]
        self._mean = np.array(normalisation.mean, np.float32)[self._sources, None, None]
        self._std = np.array(normalisation.std, np.float32)[self._sources, None, None]

    def at(self, pixels: Pixels, row: int, col: int) -> Pixels:
        """The window with this top left corner, padded right and bottom if the tile is smaller."""
        rows, cols = Box(row, col, *self.window).slices
        found = pixels.labels[rows, cols]
        height, width = found.shape
        values = (pixels.image[self._sources, rows, cols] - self._mean) / self._std
        values[:, found == NO_DATA] = 0

        image = np.zeros((self._channels, *self.window), np.float32)
        image[self._filled, :height, :width] = values
        labels = np.full(self.window, IGNORED, np.uint8)
        labels[:height, :width] = np.where(found == NO_DATA, IGNORED, found)
        return Pixels(image, labels)
