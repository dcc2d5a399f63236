"""Cut an image into the tiles that are trained on and scored."""

import math
from itertools import pairwise

from cryobench.datasets.declaration import Box

LARGEST_WHOLE_SIDE = 2048
TILE_SIDE = 512
FEWEST_BLOCKS_A_SIDE = 4


def tiles(height: int, width: int) -> list[Box]:
    """The whole image, or 512 px tiles of a large one. Each pixel lies in exactly one."""
    if max(height, width) <= LARGEST_WHOLE_SIDE:
        return [Box(0, 0, height, width)]
    return _boxes([*range(0, height, TILE_SIDE), height], [*range(0, width, TILE_SIDE), width])


def blocks(height: int, width: int) -> list[Box]:
    """At least 4 x 4 blocks of nearly equal size, none larger than a tile."""

    def edges(length: int) -> list[int]:
        parts = max(FEWEST_BLOCKS_A_SIDE, math.ceil(length / TILE_SIDE))
        return sorted({length * part // parts for part in range(parts + 1)})

    return _boxes(edges(height), edges(width))


def _boxes(rows: list[int], cols: list[int]) -> list[Box]:
    return [
        Box(top, left, bottom - top, right - left)
        for top, bottom in pairwise(rows)
        for left, right in pairwise(cols)
    ]
