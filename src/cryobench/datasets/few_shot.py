"""Stratified subsets of the training tiles."""

import math
from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction

from cryobench.core.hashing import seeded_order
from cryobench.datasets.manifest import Tile

BINS = 3


def stratum(class_pixels: Sequence[int]) -> tuple[int, ...]:
    """For each class: -1 if absent, or else the third (closed on the right) of its share."""
    total = max(sum(class_pixels), 1)
    return tuple(-(-BINS * pixels // total) - 1 for pixels in class_pixels)


def few_shot_subset(tiles: Sequence[Tile], fraction: float, seed: int) -> list[Tile]:
    """A prefix of one seeded order in each stratum, so a smaller fraction lies within a larger."""
    strata = defaultdict(list)
    for tile in seeded_order(tiles, seed, lambda tile: tile.name):
        strata[stratum(tile.class_pixels)].append(tile.name)
    # Exact, because 0.29 * 100 is below 29 in floating point.
    share = Fraction(str(fraction))
    chosen = {
        name
        for names in strata.values()
        for name in names[: max(1, math.floor(share * len(names)))]
    }
    return [tile for tile in tiles if tile.name in chosen]
