"""Cut training crops that seek out rare classes, or that are augmented."""

from collections.abc import Sequence

import numpy as np

from cryobench.core.boxes import Box
from cryobench.core.pixels import Pixels
from cryobench.datasets.manifest import Tile
from cryobench.datasets.patches import Patches
from cryobench.inference.inputs import Inputs
from cryobench.training import augmenting
from cryobench.training.spec import DataSpec


class Cropper:
    """Cuts one crop at a time, no larger than the window. All its chance comes from `rng`."""

    def __init__(
        self, patches: Patches, tiles: Sequence[Tile], inputs: Inputs, spec: DataSpec
    ) -> None:
        self._patches, self._tiles, self._inputs, self._spec = patches, tiles, inputs, spec
        self._pixels = np.array([tile.class_pixels for tile in tiles], np.float64)
        totals = self._pixels.sum(axis=0)
        self._rare = np.flatnonzero((totals > 0) & (totals < totals[totals > 0].mean()))

    def crop(self, tile: Tile, rng: np.random.Generator) -> Pixels:
        """Of `tile`, unless it is one of those that seek a rare class wherever that is."""
        spec, window, spot = self._spec.augment, self._inputs.window, None
        if len(self._rare) and rng.random() < self._spec.rare_crops:
            pixels, spot = self._rare_pixel(rng)
        else:
            pixels = self._patches.read(tile)
        size = np.array(pixels.labels.shape)
        shape = np.minimum(window, size)
        # It cannot zoom out beyond the tile.
        zoom = min(augmenting.log_uniform(spec.scale, rng), *(size / shape))
        span = np.maximum(np.rint(shape * zoom).astype(int), 1)
        if spot is None:
            corner = rng.integers(size - span + 1)
        else:
            corner = np.clip(spot - rng.integers(span), 0, size - span)
        rows, cols = Box(*corner, *span).slices
        crop = Pixels(pixels.image[:, rows, cols], pixels.labels[rows, cols])
        crop = augmenting.resized(crop, (int(shape[0]), int(shape[1])))
        if spec.flips:
            crop = augmenting.turned(crop, rng, may_transpose=max(shape) <= min(window))
        return augmenting.relit(crop, spec, self._inputs.normalisation, rng)

    def _rare_pixel(self, rng: np.random.Generator) -> tuple[Pixels, np.ndarray | None]:
        """Each rare class is as likely as another, and so is each of its pixels."""
        wanted = rng.choice(self._rare)
        chances = self._pixels[:, wanted] / self._pixels[:, wanted].sum()
        pixels = self._patches.read(self._tiles[rng.choice(len(self._tiles), p=chances)])
        # A fold's gap may have cut them off.
        if not len(places := np.flatnonzero(pixels.labels == wanted)):
            return pixels, None
        return pixels, np.array(divmod(rng.choice(places), pixels.labels.shape[1]))
