"""Stored pixels to model input. Training, validation and test all go through here."""

from collections.abc import Sequence

import numpy as np

from cryobench.bands import Channel
from cryobench.datasets.declaration import Box, Pixels
from cryobench.datasets.labels import IGNORED, NO_DATA
from cryobench.datasets.statistics import Normalisation
from cryobench.errors import DataError

# Even fresh snow is not this far from what a model was trained on.
MOST_DEVIATIONS_OFF = 10
MOST_TIMES_SMALLER = 50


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
        pairs = [
            (c.mean, c.std) if c.std else (normalisation.mean[c.index], normalisation.std[c.index])
            for c in channels
            if c.index is not None
        ]
        self._mean, self._std = np.array(pairs, np.float32).T[:, :, None, None]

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


def check_units(channels: Sequence[Channel], found: Normalisation, units: str) -> None:
    """A model's own statistics on data in other units would give a poor but plausible score."""
    for channel in channels:
        if channel.index is None or channel.mean is None or channel.std is None:
            continue
        mean, std = found.mean[channel.index], found.std[channel.index]
        far = max(abs(mean - channel.mean), std) > MOST_DEVIATIONS_OFF * channel.std
        # On a smaller scale, such as 0 to 1 for 0 to 255, all the values crowd near zero.
        if far or max(abs(mean), std) * MOST_TIMES_SMALLER < abs(channel.mean) + channel.std:
            raise DataError(
                f"band {channel.source} has mean {mean:.4g} and deviation {std:.4g}, but the "
                f"model's statistics are {channel.mean:.4g} and {channel.std:.4g}, in {units}. "
                "Convert the data to those units, or use `normalisation: dataset`"
            )
