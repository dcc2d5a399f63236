"""From what a file calls its shapes to the dataset's classes, and from shapes to pixels."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from cryobench.core.diagnostics import Diagnostic
from cryobench.core.errors import DataError
from cryobench.core.labels import IGNORED, NO_DATA, Legend
from cryobench.core.tiling import Box
from cryobench.geo.images import LabelRules
from cryobench.geo.vectors.placing import Placed

# The label of a value that names no class.
STRAY = -1
# What lies outside all shapes, and in holes. No class has this index.
UNCOVERED = NO_DATA
MOST_VALUES_SHOWN = 8


def _plain(value: object) -> str:
    return unicodedata.normalize("NFC", str(value)).strip().casefold()


def labels_of(values: Iterable[object], legend: Legend) -> np.ndarray:
    """Each value's class, by the class's name in any letter case or by its value."""
    names = {_plain(name): index for index, name in enumerate(legend.classes)}

    def label(value: object) -> int:
        text = _plain(value).removesuffix(".0")
        is_code = text.removeprefix("-").isdecimal()
        found = legend.meaning(int(text)) if is_code else names.get(text)
        return STRAY if found is None else found

    return np.array([label(value) for value in values], int)


def refuse_strays(path: Path, what: str, strays: Iterable[object], legend: Legend) -> None:
    if found := Counter(map(str, strays)):
        listed = ", ".join(f"'{v}' ({n:,})" for v, n in found.most_common(MOST_VALUES_SHOWN))
        raise DataError(
            f"{path}: {what} that are neither a class's name nor its value: {listed}. The classes "
            f"are {', '.join(legend.classes)}. Add them under `classes`"
        )


class Spots(NamedTuple):
    """Points and lines, which are drawn over polygons. `labels` are of all in the file."""

    placed: Placed
    labels: np.ndarray


@dataclass(frozen=True)
class ShapeMask:
    """An image's labels from shapes: a pixel takes the class of the last one over its centre.

    `has_first_class` is true if the file draws that class anywhere. `entry` names the part of a
    file that belongs to this image alone, if there is one.
    """

    files: Sequence[Path]
    placed: Placed
    labels: np.ndarray
    rules: LabelRules
    has_first_class: bool
    diagnostics: Sequence[Diagnostic]
    entry: str = ""
    spots: Spots | None = None
    kind: Literal["drawing", "polygons", "spots", "empty"] = "drawing"
    # The refusal, if it has features and not the `field`. None if it has nothing to tell by.
    lacks_field: str | None = None

    def drawn(self, box: Box) -> np.ndarray:
        """UNCOVERED where there is no shape."""
        labels = np.full((box.height, box.width), UNCOVERED, np.uint8)
        self.placed.burn(box, self.labels, labels)
        if self.spots:
            self.spots.placed.burn(box, self.spots.labels, labels, all_touched=True)
        return labels

    def read(self, box: Box, complete: np.ndarray | None = None) -> np.ndarray:
        """Ground that is not drawn has a class only where the shapes are `complete`."""
        labels = self.drawn(box)
        if complete is not None:
            labels[(labels == UNCOVERED) & ~complete] = IGNORED
        if (uncovered := labels == UNCOVERED).any():
            labels[uncovered] = self._outside()
        return labels

    def _outside(self) -> int:
        outside, classes = self.rules.outside, list(self.rules.legend.classes)
        if outside is not None:
            return classes.index(outside) if outside in classes else IGNORED
        if self.has_first_class:
            raise DataError(
                f"{self.files[0]} has polygons of '{classes[0]}' too, so it is not clear what lies "
                "outside all polygons. Set `outside: ignore`, or `outside:` to a class"
            )
        return 0
