"""The black margins of a scene: regions that are 0 in every band and reach its edge.

They are fill that nobody tagged. A shadow may be as black, but lies within the scene.
"""

from collections.abc import Callable
from itertools import product

import numpy as np

from cryobench.core.tiling import Box

SIDE = 1024
# A speck on the edge is as likely to be dark water.
FEWEST_PIXELS = 8


class Margins:
    """Found by a flood from the edge, which reads only the tiles that it reaches.

    `is_blank` gives the pixels of a box that are black or have no data, since black fill often
    lies just inside a collar that is tagged.
    """

    def __init__(self, is_blank: Callable[[Box], np.ndarray], shape: tuple[int, int]) -> None:
        self._whole, self._is_blank = Box(0, 0, *shape), is_blank
        # At a bit for each pixel. Tiles share their last row and column with the next.
        self._blank: dict[Box, np.ndarray] = {}
        self._reached: dict[Box, np.ndarray] = {}
        inner = Box(1, 1, shape[0] - 2, shape[1] - 2)
        waiting = {tile for tile in self._tiles(self._whole) if tile.overlap(inner) != tile}
        while waiting:
            waiting |= self._flood(waiting.pop(), inner)
        del self._blank, self._is_blank

    def within(self, box: Box) -> np.ndarray:
        found = np.zeros(box[2:], bool)
        for tile in self._tiles(box):
            if tile in self._reached and (shared := tile.overlap(box)):
                own = _unpacked(self._reached[tile], tile)[shared.within(tile).slices]
                found[shared.within(box).slices] |= own
        return found

    def _tiles(self, box: Box) -> list[Box]:
        rows, cols = (
            range(max(span.start - 1, 0) // SIDE * SIDE, span.stop, SIDE) for span in box.slices
        )
        tiles = (Box(row, col, SIDE + 1, SIDE + 1) for row, col in product(rows, cols))
        return list(filter(None, map(self._whole.overlap, tiles)))

    def _flood(self, tile: Box, inner: Box) -> set[Box]:
        """Returns the neighbours that it has newly reached."""
        from scipy import ndimage

        if tile not in self._blank:
            self._blank[tile] = np.packbits(self._is_blank(tile))
        pieces, _ = ndimage.label(_unpacked(self._blank[tile], tile))
        on_edge, before = np.ones(tile[2:], bool), self.within(tile)
        if shared := tile.overlap(inner):
            on_edge[shared.within(tile).slices] = False
        is_margin = np.zeros(pieces.max() + 1, bool)
        is_margin[pieces[on_edge]] = True
        is_margin &= np.bincount(pieces.ravel()) >= FEWEST_PIXELS
        is_margin[pieces[before]], is_margin[0] = True, False
        reached = is_margin[pieces]
        self._reached[tile], new = np.packbits(reached), reached & ~before
        touching = ((other, other.overlap(tile)) for other in self._tiles(tile) if other != tile)
        return {other for other, own in touching if own and new[own.within(tile).slices].any()}


def _unpacked(bits: np.ndarray, tile: Box) -> np.ndarray:
    return np.unpackbits(bits, count=tile.area).view(bool).reshape(tile[2:])
