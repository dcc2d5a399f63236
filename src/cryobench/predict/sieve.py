"""The sieve, which removes the patches of a map that are too small to be believed."""

import math
import re
from typing import NamedTuple

import numpy as np
import rasterio.features
import scipy
from rasterio.io import DatasetWriter
from rasterio.windows import Window

from cryobench.core.errors import DataError, SettingsError
from cryobench.core.labels import NOT_PREDICTED
from cryobench.core.tiling import Box, abutting
from cryobench.geo.surface import Surface

SQUARE_METRES = {"km2": 1e6, "ha": 1e4, "m2": 1.0}
# A patch whose neighbours are all too small goes only once they have.
PASSES = 2
TILE, WIDEST_MARGIN = 3072, 1024
# Gaps between scan lines are up to 14 px wide.
WIDEST_GAP = 16


class LeastArea(NamedTuple):
    """The smallest patch that is kept."""

    amount: float
    unit: str

    def __str__(self) -> str:
        return f"{self.amount:g} {self.unit}"

    def pixels(self, surface: Surface) -> int:
        if self.unit != "px" and not surface.has_size:
            raise DataError(
                f"--min-area {self} needs the pixel size, and this scene is not georeferenced. "
                "Give --pixel-size, or a number of pixels, as in --min-area 20px"
            )
        each = 1 if self.unit == "px" else surface.central_size[2] / SQUARE_METRES[self.unit]
        if (pixels := math.ceil(self.amount / each - 1e-6)) >= math.prod(surface.shape):
            raise DataError(f"--min-area {self} is more than the whole scene. Check its unit")
        return pixels


def least_area(given: float | str | None) -> LeastArea | None:
    """From a number of km2, or one with a unit: 5000m2, 0.5 ha, 20px."""
    if given is None:
        return None
    text = str(given).lower().replace("²", "2").replace("^", "")
    found = re.fullmatch(r"\s*((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*(km2|ha|m2|px)?\s*", text)
    if not (found and math.isfinite(amount := float(found[1]))):
        raise SettingsError(
            f"--min-area is a number of km2, such as 0.01, or has a unit, as in 5000m2, 0.5ha or "
            f"20px. It cannot be '{given}'"
        )
    return LeastArea(amount, found[2] or "km2") if amount else None


def sieve(file: DatasetWriter, pixels: int) -> int:
    """Each patch of fewer pixels takes the class of its largest neighbour, and no data stays as it
    is. Returns how many pixels changed."""
    margin, changed = min(pixels, WIDEST_MARGIN), 0
    whole = Box(0, 0, *file.shape)
    for _ in range(PASSES if pixels > 1 else 0):
        for box in abutting(whole.height, whole.width, TILE):
            wide = box.widened(margin).overlap(whole) or box
            before = file.read(1, window=Window.from_slices(*wide.slices))
            after = _sieved(before, pixels)
            if pixels > margin:
                np.copyto(after, before, where=_running_on(before, wide, whole))
            own = box.within(wide).slices
            if differing := np.count_nonzero(after[own] != before[own]):
                file.write(after[own], 1, window=Window.from_slices(*box.slices))
                changed += int(differing)
    return changed


def _sieved(classes: np.ndarray, pixels: int) -> np.ndarray:
    if pixels >= classes.size:
        return classes.copy()
    is_hidden, joined = classes == NOT_PREDICTED, classes.copy()
    # A lake that a narrow gap cuts in two is one patch. The rarest class is joined last.
    counts = np.bincount(classes[~is_hidden]) if is_hidden.any() else np.zeros(0)
    for value in np.argsort(-counts)[: np.count_nonzero(counts)]:
        for size in (WIDEST_GAP + 1, 1), (1, WIDEST_GAP + 1):
            closed = scipy.ndimage.grey_closing(
                (classes == value).view(np.uint8), size, mode="constant"
            )
            joined[is_hidden & (closed > 0)] = value
    sieved = rasterio.features.sieve(joined, pixels, mask=joined != NOT_PREDICTED)
    return np.where(is_hidden, classes, sieved)


def _running_on(classes: np.ndarray, box: Box, whole: Box) -> np.ndarray:
    """The patches that the box cuts, whose size cannot be seen in it."""
    rows, cols = box.slices
    rim = np.zeros(classes.shape, bool)
    rim[0], rim[-1] = rows.start > 0, rows.stop < whole.height
    rim[:, 0] |= cols.start > 0
    rim[:, -1] |= cols.stop < whole.width
    found = np.zeros_like(rim)
    for value in np.unique(classes[rim]):
        found |= scipy.ndimage.binary_propagation(rim & (classes == value), mask=classes == value)
    return found
