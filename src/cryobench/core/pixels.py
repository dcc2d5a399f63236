"""A piece of an image with its labels, as readers give it and as models take it."""

from typing import NamedTuple

import numpy as np

from cryobench.core.labels import NO_DATA


class Pixels(NamedTuple):
    """A piece of an image with its labels.

    `image` is (bands, height, width). `labels` is (height, width), coded as in labels.py.
    """

    image: np.ndarray
    labels: np.ndarray


class Decoded(NamedTuple):
    """As a reader gives it: `no_data` marks the pixels that the image lacks."""

    image: np.ndarray
    labels: np.ndarray
    no_data: np.ndarray


def combine(decoded: Decoded) -> Pixels:
    """Mark the pixels where any band lacks a value, and blank them so that no NaN spreads."""
    image, labels, no_data = decoded
    if image.dtype.kind == "f":
        with np.errstate(over="ignore"):
            image = image.astype(np.float32, copy=False)
        no_data = no_data | ~np.isfinite(image).all(axis=0)
    if no_data.any():
        image = np.where(no_data, image.dtype.type(0), image)
        labels = np.where(no_data, np.uint8(NO_DATA), labels)
    return Pixels(image, labels)
