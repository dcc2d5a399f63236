"""Stored pixels to model input. Training, validation and test all go through here."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import torch

from cryobench.core.bands import Channel
from cryobench.core.boxes import Box
from cryobench.core.errors import DataError
from cryobench.core.labels import IGNORED, NO_DATA
from cryobench.core.pixels import Pixels
from cryobench.datasets.statistics import Normalisation

# Even fresh snow is not this far from what a model was trained on.
MOST_DEVIATIONS_OFF = 10
MOST_TIMES_SMALLER = 50


class Inputs:
    """Picks an encoder's bands and standardises them. Absent bands, pixels with no data and
    padding are all 0, which is the band's mean."""

    def __init__(
        self, channels: Sequence[Channel], normalisation: Normalisation, window: tuple[int, int]
    ) -> None:
        self.window, self.normalisation = window, normalisation
        self._channels = len(channels)
        self._empty = [slot for slot, c in enumerate(channels) if c.index is None]
        self._runs = list(_runs(channels))
        moments = torch.tensor([_moments(c, normalisation) for c in channels], dtype=torch.float32)
        self._mean, self._std = moments.T[:, :, None, None]

    def batch(self, crops: Sequence[tuple[Pixels, tuple[int, int]]]) -> Pixels:
        """The windows with these top left corners, padded right and bottom if a tile is smaller.

        Each band goes from its memory map straight to its place, with no copy between.
        """
        images = np.empty((len(crops), self._channels, *self.window), np.float32)
        labels = np.full((len(crops), *self.window), IGNORED, np.uint8)
        images[:, self._empty] = 0
        for image, own_labels, (pixels, corner) in zip(images, labels, crops, strict=True):
            rows, cols = Box(*corner, *self.window).slices
            found, source = pixels.labels[rows, cols], pixels.image[:, rows, cols]
            height, width = found.shape
            image[:, height:], image[:, :, width:] = 0, 0
            values = torch.from_numpy(image)[:, :height, :width]
            for slots, bands in self._runs:
                part = values[slots]
                torch.sub(torch.from_numpy(source[bands]), self._mean[slots], out=part)
                part /= self._std[slots]
            own_labels[:height, :width] = found
            if (absent := own_labels == NO_DATA).any():
                image[:, absent], own_labels[absent] = 0, IGNORED
        return Pixels(images, labels)


def _runs(channels: Sequence[Channel]) -> Iterator[tuple[slice, slice]]:
    """Slots and the bands that fill them, as slices: one copy of many bands uses every core."""
    filled = [(slot, c.index) for slot, c in enumerate(channels) if c.index is not None]
    for _, run in groupby(enumerate(filled), lambda e: (e[1][0] - e[0], e[1][1] - e[0])):
        (slot, band), *rest = (pair for _, pair in run)
        yield slice(slot, slot + 1 + len(rest)), slice(band, band + 1 + len(rest))


def _moments(channel: Channel, found: Normalisation) -> tuple[float | None, float]:
    if channel.index is None:
        return 0, 1
    if channel.std:
        return channel.mean, channel.std
    return found.mean[channel.index], found.std[channel.index]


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
