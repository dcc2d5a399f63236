"""Mask values to class indices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cryobench.datasets.declaration import Pixels
from cryobench.errors import DataError

# Neither is trained on or scored. Only NO_DATA is also kept out of the band statistics.
NO_DATA = 254
IGNORED = 255

MOST_VALUES_SHOWN = 8


@dataclass(frozen=True)
class Legend:
    """`classes` gives each class's values in the mask files, in the order of its index."""

    classes: Mapping[str, Sequence[int]]
    ignore: Sequence[int] = ()

    def decode(self, mask: np.ndarray, absent: np.ndarray, path: Path) -> np.ndarray:
        """`absent` marks the file's own nodata. A declared value wins over it, because GIS
        tools often tag the background value as nodata."""
        labels = np.full(mask.shape, IGNORED, np.uint8)
        for index, values in enumerate(self.classes.values()):
            labels[np.isin(mask, values)] = index
        stray = (labels == IGNORED) & ~absent & ~np.isin(mask, self.ignore)
        if stray.any():
            raise DataError(self._undeclared(mask[stray], path))
        return labels

    def _undeclared(self, stray: np.ndarray, path: Path) -> str:
        values, counts = np.unique(stray, return_counts=True)
        found = [f"{v:g} ({n:,} px)" for v, n in zip(values, counts, strict=True)]
        if len(found) > MOST_VALUES_SHOWN:
            found[MOST_VALUES_SHOWN:] = [f"and {len(found) - MOST_VALUES_SHOWN} more"]
        declared = ", ".join(f"{name}: {list(values)}" for name, values in self.classes.items())
        return (
            f"{path} holds undeclared mask values {', '.join(found)}; the classes are {declared}. "
            "Add each value to a class under `classes`, or list it under `ignore`"
        )


def combine(image: np.ndarray, no_data: np.ndarray, labels: np.ndarray) -> Pixels:
    """Mark the pixels where any band lacks a value, and blank them so that no NaN spreads."""
    if image.dtype.kind == "f":
        with np.errstate(over="ignore"):
            image = image.astype(np.float32)
        no_data = no_data | ~np.isfinite(image).all(axis=0)
    if no_data.any():
        image = np.where(no_data, image.dtype.type(0), image)
        labels = np.where(no_data, np.uint8(NO_DATA), labels)
    return Pixels(image, labels)


def class_pixels(labels: np.ndarray, classes: int) -> list[int]:
    return np.bincount(labels.ravel(), minlength=classes)[:classes].tolist()
