"""The batches of an epoch: a crop of each training tile, or each of its fixed windows."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, zip_longest

import numpy as np

from cryobench.config.training import AugmentSpec
from cryobench.core.labels import IGNORED, Pixels
from cryobench.core.tiling import Box, fixed_corners
from cryobench.datasets.manifest import Tile
from cryobench.datasets.patches import Patches
from cryobench.inference.windows import Inputs
from cryobench.models.spec import DataSpec, TrainingSpec
from cryobench.training import transforms

# Of a tile. With more labels than this, hardly any crop would miss them.
WELL_LABELLED = 0.9
MOST_PIXELS_READ = 2**23
# Of the crops, if there are corrections. They are too small to be met by chance.
CORRECTED_CROPS = 0.25


class Cropper:
    """Cuts one crop at a time, no larger than the window. All its chance comes from `rng`."""

    def __init__(
        self, patches: Patches, tiles: Sequence[Tile], inputs: Inputs, spec: DataSpec
    ) -> None:
        self._patches, self._tiles, self._inputs, self._spec = patches, tiles, inputs, spec
        self._pixels = np.array([tile.class_pixels for tile in tiles], np.float64)
        totals = self._pixels.sum(axis=0)
        self._rare = np.flatnonzero((totals > 0) & (totals < totals[totals > 0].mean()))
        self._corrections = [(tile, at) for tile in tiles for at in tile.corrections]

    def crop(self, tile: Tile, rng: np.random.Generator) -> Pixels:
        """Of `tile`, unless it is one of those that seek a correction or a rare class."""
        spec, window, spot = self._spec.augment, self._inputs.window, None
        if self._corrections and rng.random() < CORRECTED_CROPS:
            tile, at = self._corrections[rng.integers(len(self._corrections))]
            pixels, spot = self._patches.read(tile), np.array(divmod(at, tile.box.width))
        elif len(self._rare) and rng.random() < self._spec.rare_crops:
            pixels, spot = self._rare_pixel(rng)
        else:
            pixels = self._patches.read(tile)
            if self._spec.labelled_crops and sum(tile.class_pixels) < WELL_LABELLED * tile.box.area:
                spot = _any_of(pixels.labels < len(tile.class_pixels), rng)
        size = np.array(pixels.labels.shape)
        shape = np.minimum(window, size)
        # It cannot zoom out beyond the tile.
        zoom = min(transforms.log_uniform(spec.scale, rng), *(size / shape))
        span = np.maximum(np.rint(shape * zoom).astype(int), 1)
        if spot is None:
            corner = rng.integers(size - span + 1)
        else:
            corner = np.clip(spot - rng.integers(span), 0, size - span)
        rows, cols = Box(*corner, *span).slices
        crop = Pixels(pixels.image[:, rows, cols], pixels.labels[rows, cols])
        crop = transforms.resized(crop, (int(shape[0]), int(shape[1])))
        return transforms.augmented(crop, spec, self._inputs, rng)

    def _rare_pixel(self, rng: np.random.Generator) -> tuple[Pixels, np.ndarray | None]:
        """Each rare class is as likely as another, and so is each of its pixels."""
        wanted = rng.choice(self._rare)
        chances = self._pixels[:, wanted] / self._pixels[:, wanted].sum()
        pixels = self._patches.read(self._tiles[rng.choice(len(self._tiles), p=chances)])
        return pixels, _any_of(pixels.labels == wanted, rng)


def _any_of(wanted: np.ndarray, rng: np.random.Generator) -> np.ndarray | None:
    """A row and a column. None if a fold's gap has cut them all off."""
    places = np.flatnonzero(wanted)
    return np.array(divmod(rng.choice(places), wanted.shape[1])) if len(places) else None


def some_tiles(tiles: Sequence[Tile], rng: np.random.Generator) -> list[Tile]:
    """Of a large dataset, the classes take turns at picking a tile that has them."""
    order, classes = rng.permutation(len(tiles)), range(len(tiles[0].class_pixels))
    having = ([at for at in order if tiles[at].class_pixels[index]] for index in classes)
    picked = [tiles[at] for at in dict.fromkeys(chain(*zip_longest(*having))) if at is not None]
    enough = np.searchsorted(np.cumsum([tile.box.area for tile in picked]), MOST_PIXELS_READ)
    return picked[: max(int(enough) + 1, len(classes))]


class Batches:
    """The batches of each epoch. They depend only on the seed and the step's place, so a
    training can resume at any step."""

    def __init__(
        self, patches: Patches, tiles: Sequence[Tile], inputs: Inputs, spec: TrainingSpec
    ) -> None:
        self.patches, self.tiles, self._inputs, self._spec = patches, tiles, inputs, spec
        self.steps_per_epoch = spec.steps_per_epoch(len(tiles))
        self.scheduled_steps = spec.scheduled_steps(len(tiles))
        is_aimed = spec.data.rare_crops or spec.data.labelled_crops
        is_plain = not is_aimed and spec.data.augment == AugmentSpec()
        self._cropper = None if is_plain else Cropper(patches, tiles, inputs, spec.data)
        fixed = tiles if spec.data.fixed_windows else ()
        self._windows = [(t, at) for t in fixed for at in fixed_corners(t.box, inputs.window)]
        self._draws = lru_cache(2)(self._draw)

    def epoch(self, number: int, first_step: int = 0) -> Iterator[Pixels]:
        start = number * self.steps_per_epoch
        return map(self.batch, range(start + first_step, start + self.steps_per_epoch))

    def batch(self, steps_taken: int) -> Pixels:
        """Several threads may ask at once, in any order."""
        number, step = divmod(steps_taken, self.steps_per_epoch)
        indices, places, starts = (drawn[step] for drawn in self._draws(number))
        if self._windows:
            fixed = (self._windows[index] for index in indices)
            return self._inputs.batch([(self.patches.read(tile), at) for tile, at in fixed])
        chosen = [self.tiles[index] for index in indices]
        if self._cropper:
            own = np.random.default_rng([self._spec.optimisation.seed, number, step])
            tiles = [self._cropper.crop(tile, own) for tile in chosen]
        else:
            tiles = list(map(self.patches.read, chosen))
        shapes = [tile.labels.shape for tile in tiles]
        spare = np.maximum(np.subtract(shapes, self._inputs.window), 0)
        corners = (places * (spare + 1)).astype(int).tolist()
        batch = self._inputs.batch(list(zip(tiles, corners, strict=True)))
        if self._spec.data.label_share < 1:
            for labels, shape, start in zip(batch.labels, shapes, starts, strict=True):
                _withhold(labels[: shape[0], : shape[1]], self._spec.data.label_share, start)
        return batch

    def _draw(self, epoch: int) -> tuple[np.ndarray, ...]:
        """For each crop of each step: its tile or window, its place, and its first row of labels.
        The order drops a last partial batch, or repeats items to fill the steps."""
        rng = np.random.RandomState([self._spec.optimisation.seed, epoch])
        shape = self.steps_per_epoch, self._spec.optimisation.batch_size
        order = np.resize(rng.permutation(len(self._windows or self.tiles)), shape)
        return order, rng.random_sample((*shape, 2)), rng.random_sample(shape)


def _withhold(labels: np.ndarray, share: float, start: float) -> None:
    """Keep one run of rows. Scattered pixels would tell nearly as much as all of them."""
    position = (np.arange(labels.size) - int(start * labels.size)) % labels.size
    labels[position.reshape(labels.shape) >= round(share * labels.size)] = IGNORED
