"""What is noted of a scene while it is mapped: a small copy, and how it differs from training."""

import math
from collections.abc import Iterator

import numpy as np

from cryobench.core.labels import NO_DATA, NOT_PREDICTED, Pixels
from cryobench.core.tiling import Box
from cryobench.inference.distribution import WARN_SHARE
from cryobench.inference.exports import ModelRecord

LONGEST_SIDE = 1000
WARN_DEVIATIONS_OFF = 3
WARN_TIMES_WIDER = 5
WARN_TIMES_SMALLER = 10
WARN_SHARE_OF_ZEROS = 0.02


class Thumbnail:
    """Every nth pixel."""

    def __init__(self, shape: tuple[int, int], bands: int, side: int = LONGEST_SIDE) -> None:
        self.step = math.ceil(max(shape) / side)
        small = tuple(math.ceil(length / self.step) for length in shape)
        self.image = np.zeros((bands, *small), np.float32)
        self.classes = np.full(small, NOT_PREDICTED, np.uint8)

    def add(self, box: Box, image: np.ndarray, classes: np.ndarray) -> None:
        self._put(self.image, box, image)
        self.add_classes(box, classes)

    def add_classes(self, box: Box, classes: np.ndarray) -> None:
        self._put(self.classes, box, classes)

    def _put(self, small: np.ndarray, box: Box, values: np.ndarray) -> None:
        step = self.step
        taken = values[..., -box.row % step :: step, -box.col % step :: step]
        small[..., *Box(-(-box.row // step), -(-box.col // step), *taken.shape[-2:]).slices] = taken

    @property
    def values(self) -> np.ndarray:
        """Of the pixels that were mapped, as (bands, pixels)."""
        return self.image[:, self.classes != NOT_PREDICTED].astype(np.float64)

    @property
    def pixels(self) -> Pixels:
        return Pixels(self.image, np.where(self.classes == NOT_PREDICTED, NO_DATA, 0))


def doubts(model: ModelRecord, values: np.ndarray, unfamiliar: float | None) -> Iterator[str]:
    """How the scene differs from what the model was trained on. `values` are a thumbnail's, and
    `unfamiliar` is the share of them that is like no training pixel."""
    if not values.size:
        yield "it has no data, or next to none"
        return
    far = [
        f"{name} {band.mean():.4g} ± {band.std():.4g} (in training {mean:.4g} ± {std:.4g})"
        for name, band, mean, std in zip(
            model.bands, values, model.normalisation.mean, model.normalisation.std, strict=True
        )
        if abs(band.mean() - mean) > WARN_DEVIATIONS_OFF * std
        or band.std() > WARN_TIMES_WIDER * std
        # On a smaller scale, such as 0 to 1 for 0 to 255, all the values crowd near zero.
        or (np.abs(band).max() * WARN_TIMES_SMALLER < abs(mean) + std and band.mean() != mean)
    ]
    if far:
        yield f"its values are far from those seen in training: {', '.join(far)}. Check their units"
    if unfamiliar and unfamiliar > WARN_SHARE:
        yield (
            f"{100 * unfamiliar:.0f} % of its pixels are unlike any in training, so their classes "
            "are guesses. Look for cloud or haze, an added offset, or ground that training lacked"
        )
    for name, band, (least, _) in zip(model.bands, values, model.band_ranges, strict=True):
        if least > 0 and (share := np.mean(band == 0)) > WARN_SHARE_OF_ZEROS:
            yield (
                f"{name} is 0 in {100 * share:.0f} % of the pixels that were mapped, and never was "
                "in training. If they have no data, make them NaN, or give --nodata=0"
            )
            break
