"""The windows that a probe trains on. They never move, so each is encoded only once."""

import math
from itertools import product

from cryobench.core.boxes import Box

# Another row of windows is not worth its cost for a rim of less than this share of one.
RIM = 0.3


def fixed_corners(tile: Box, window: tuple[int, int]) -> list[tuple[int, int]]:
    rows, cols = map(_offsets, (tile.height, tile.width), window)
    return list(product(rows, cols))


def _offsets(length: int, size: int) -> list[int]:
    """Side by side in the middle, or overlapping evenly if they would not fit."""
    number = max(1, math.ceil(length / size - RIM))
    if number == 1 or number * size <= length:
        margin = max(length - number * size, 0) // 2
        return [margin + index * size for index in range(number)]
    return [index * (length - size) // (number - 1) for index in range(number)]
