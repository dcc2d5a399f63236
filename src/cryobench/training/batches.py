"""An epoch: one random crop of each training tile, or each fixed window, in a random order."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from cryobench.core.labels import IGNORED
from cryobench.core.pixels import Pixels
from cryobench.datasets.manifest import Tile
from cryobench.datasets.patches import Patches
from cryobench.inference.inputs import Inputs
from cryobench.training.crops import Cropper
from cryobench.training.fixed_windows import fixed_corners
from cryobench.training.spec import AugmentSpec, TrainingSpec


class Batches:
    """The batches of each epoch. They depend only on the seed and the step's place, so a
    training can resume at any step."""

    def __init__(
        self, patches: Patches, tiles: Sequence[Tile], inputs: Inputs, spec: TrainingSpec
    ) -> None:
        self._patches, self._tiles, self._inputs, self._spec = patches, tiles, inputs, spec
        self.steps_per_epoch = spec.steps_per_epoch(len(tiles))
        self.scheduled_steps = spec.scheduled_steps(len(tiles))
        is_plain = not spec.data.rare_crops and spec.data.augment == AugmentSpec()
        self._cropper = None if is_plain else Cropper(patches, tiles, inputs, spec.data)

    def epoch(self, number: int, first_step: int = 0) -> Iterator[Pixels]:
        rng = np.random.RandomState([self._spec.optimisation.seed, number])
        batches = self._fixed if self._spec.data.fixed_windows else self._random
        return batches(rng, number, first_step)

    def _order(self, rng: np.random.RandomState, items: int) -> np.ndarray:
        """This drops a last partial batch, or repeats items to fill the steps."""
        shape = self.steps_per_epoch, self._spec.optimisation.batch_size
        return np.resize(rng.permutation(items), shape)

    @cached_property
    def _windows(self) -> list[tuple[Tile, tuple[int, int]]]:
        window = self._inputs.window
        return [(tile, at) for tile in self._tiles for at in fixed_corners(tile.box, window)]

    def _fixed(self, rng: np.random.RandomState, number: int, first_step: int) -> Iterator[Pixels]:
        for indices in self._order(rng, len(self._windows))[first_step:]:
            chosen = (self._windows[index] for index in indices)
            yield self._inputs.batch([(self._patches.read(tile), at) for tile, at in chosen])

    def _random(self, rng: np.random.RandomState, number: int, first_step: int) -> Iterator[Pixels]:
        order = self._order(rng, len(self._tiles))
        places = rng.random_sample((*order.shape, 2))
        starts = rng.random_sample(order.shape)
        for step in range(first_step, self.steps_per_epoch):
            chosen = [self._tiles[index] for index in order[step]]
            if self._cropper:
                own = np.random.default_rng([self._spec.optimisation.seed, number, step])
                tiles = [self._cropper.crop(tile, own) for tile in chosen]
            else:
                tiles = list(map(self._patches.read, chosen))
            shapes = [tile.labels.shape for tile in tiles]
            spare = np.maximum(np.subtract(shapes, self._inputs.window), 0)
            corners = (places[step] * (spare + 1)).astype(int).tolist()
            batch = self._inputs.batch(list(zip(tiles, corners, strict=True)))
            if self._spec.data.label_share < 1:
                for labels, shape, start in zip(batch.labels, shapes, starts[step], strict=True):
                    _withhold(labels[: shape[0], : shape[1]], self._spec.data.label_share, start)
            yield batch


def _withhold(labels: np.ndarray, share: float, start: float) -> None:
    """Keep one run of rows. Scattered pixels would tell nearly as much as all of them."""
    position = (np.arange(labels.size) - int(start * labels.size)) % labels.size
    labels[position.reshape(labels.shape) >= round(share * labels.size)] = IGNORED
