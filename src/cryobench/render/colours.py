"""The colour of each class, the same in reports and maps."""

import colorsys

import numpy as np
from PIL import ImageColor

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
