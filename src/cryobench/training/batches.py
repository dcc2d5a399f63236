"""An epoch: one random crop of each training tile, in a random order."""

from collections.abc import Iterator, Sequence

import numpy as np

from cryobench.datasets.declaration import Pixels
from cryobench.datasets.manifest import Tile
from cryobench.datasets.patches import Patches
from cryobench.training.inputs import Inputs


class Batches:
    """An epoch depends only on the seed and its number, so training can resume at any step."""

    def __init__(
        self, patches: Patches, tiles: Sequence[Tile], inputs: Inputs, batch_size: int, seed: int
    ) -> None:
        self._patches, self._tiles, self._inputs = patches, tiles, inputs
        self._batch_size, self._seed = batch_size, seed
        self.steps_per_epoch = max(1, len(tiles) // batch_size)

    def epoch(self, number: int, first_step: int = 0) -> Iterator[Pixels]:
        rng = np.random.RandomState([self._seed, number])
        # This drops a last partial batch, or repeats tiles to fill the only one.
        order = np.resize(
            rng.permutation(len(self._tiles)), (self.steps_per_epoch, self._batch_size)
        )
        places = rng.random_sample((*order.shape, 2))
        for indices, batch_places in zip(order[first_step:], places[first_step:], strict=True):
            crops = [self._crop(*pair) for pair in zip(indices, batch_places, strict=True)]
            yield Pixels(np.stack([c.image for c in crops]), np.stack([c.labels for c in crops]))

    def _crop(self, index: int, place: np.ndarray) -> Pixels:
        pixels = self._patches.read(self._tiles[index])
        spare = np.maximum(np.subtract(pixels.labels.shape, self._inputs.window), 0)
        row, col = (place * (spare + 1)).astype(int)
        return self._inputs.at(pixels, row, col)
