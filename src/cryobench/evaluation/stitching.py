"""Put a split's tiles together again, since a lake or a front can only be measured whole."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from cryobench.core.labels import IGNORED
from cryobench.core.tiling import Box
from cryobench.datasets.declaration import Dataset
from cryobench.datasets.manifest import SampleRecord, Tile
from cryobench.datasets.patches import Patches
from cryobench.geo.ground import PixelSize
from cryobench.metrics.shapes import front_pixels

# Finding connected pieces takes some 20 bytes a pixel, so a larger scene is measured in parts.
LONGEST_STITCHED_SIDE = 6144


@dataclass
class StitchedScene:
    """The tiles of one scene as one array. `size` is None where nothing is measured in metres."""

    dataset: Dataset
    source: SampleRecord
    patches: Patches
    tiles: Sequence[Tile]
    size: PixelSize | None

    @cached_property
    def truth(self) -> np.ndarray:
        """Each pixel's labelled class."""
        return self.stitch(lambda tile: self.patches.read(tile).labels)

    @cached_property
    def is_scored(self) -> np.ndarray:
        return self.truth < len(self.dataset.classes)

    def scored(self, mask: np.ndarray) -> np.ndarray:
        """Without what it says of unscored ground, which must not count for or against it."""
        return np.where(self.is_scored, mask, np.uint8(IGNORED))

    def stitch(self, read: Callable[[Tile], np.ndarray]) -> np.ndarray:
        """Where tiles overlap, the first wins."""
        box = bounds(self.tiles)
        whole = np.full(box[2:], IGNORED, np.uint8)
        for tile in reversed(self.tiles):
            row, col, height, width = tile.box
            whole[Box(row - box.row, col - box.col, height, width).slices] = read(tile)
        return whole

    def labelled_front(self) -> np.ndarray:
        """The (row, column) of its pixels: as it was drawn, or else from the labelled zones."""
        if (drawn := self.source.front) and self.truth.shape == self.source.shape:
            return np.column_stack([drawn.rows, drawn.cols])
        return self.front_in(self.truth)

    def front_in(self, mask: np.ndarray) -> np.ndarray:
        """Likewise for a mask's calving front. It needs a pixel size."""
        assert self.size
        ice, water = map(self.dataset.classes.index, (self.dataset.front or ())[:2])
        drawn = self.source.front
        box = drawn.box if drawn and self.truth.shape == self.source.shape else None
        front = front_pixels(mask[self._nearest_scored], ice, water, self.size.side, box)
        return np.argwhere(front & self.is_scored)

    @cached_property
    def _nearest_scored(self) -> Any:
        """An index. Taken as land, a stripe with no data would cut the sea, and hide some front."""
        if self.is_scored.all():
            return ...
        gaps = ~self.is_scored
        return tuple(
            scipy.ndimage.distance_transform_edt(gaps, return_distances=False, return_indices=True)
        )


def tiles_to_stitch(tiles: Sequence[Tile]) -> Iterator[list[Tile]]:
    """The tiles that are stitched together: those of one file and scene."""
    files = defaultdict(list)
    for tile in tiles:
        files[tile.sample, tile.scene].append(tile)
    for together in files.values():
        _, _, height, width = bounds(together)
        overlap = sum(tile.box.height * tile.box.width for tile in together) > height * width
        if max(height, width) <= LONGEST_STITCHED_SIDE or overlap:
            yield together
            continue
        squares = defaultdict(list)
        for tile in together:
            squares[tuple(at // LONGEST_STITCHED_SIDE for at in tile.box[:2])].append(tile)
        yield from squares.values()


def bounds(tiles: Sequence[Tile]) -> Box:
    boxes = np.array([tile.box for tile in tiles])
    start, end = boxes[:, :2].min(axis=0), (boxes[:, :2] + boxes[:, 2:]).max(axis=0)
    return Box(*start.tolist(), *(end - start).tolist())
