"""Pictures of scenes and masks: which bands are shown, their stretch, and each class's colour."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import ImageColor

from cryobench.core.bands import RGB, canonical
from cryobench.core.labels import NO_DATA, Pixels

# Okabe and Ito's palette, which colour-blind readers can tell apart. Blue comes second, because
# the first class is usually land and the second water or ice.
COLOURS = ("#e69f00", "#0072b2", "#009e73", "#f0e442", "#cc79a7", "#56b4e9", "#d55e00")
NOT_SCORED = "#bbbbbb"


def class_colours(classes: int) -> list[str]:
    if classes <= len(COLOURS):
        return list(COLOURS[:classes])
    shades = (colorsys.hsv_to_rgb(i / classes, 0.7, 0.95 - 0.3 * (i % 2)) for i in range(classes))
    return ["#" + bytes(round(255 * part) for part in shade).hex() for shade in shades]


def palette(classes: int) -> np.ndarray:
    """A row of red, green and blue for each of 256 values. Those that are no class are grey."""
    colours = [*class_colours(classes), *[NOT_SCORED] * (256 - classes)]
    return np.array([ImageColor.getrgb(colour) for colour in colours], np.uint8)


def shown_bands(bands: Sequence[str]) -> list[int]:
    """True colour where there is any, and otherwise the first band in grey."""
    names = [canonical(band) for band in bands]
    return [names.index(band) for band in RGB] if set(RGB) <= set(names) else [0]


def stretched(pixels: Pixels, bands: list[int]) -> np.ndarray:
    values, valid = pixels.image[bands].astype(np.float32), pixels.labels != NO_DATA
    low, high = np.percentile(values[:, valid], [1, 99]) if valid.any() else (0, 1)
    grey = 255 * np.clip((values - low) / ((high - low) or 1), 0, 1)
    picture = np.broadcast_to(grey, (3, *valid.shape)).transpose(1, 2, 0).astype(np.uint8)
    picture[~valid] = ImageColor.getrgb(NOT_SCORED)
    return picture
