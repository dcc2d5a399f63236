"""Cut an image into the tiles that are trained on and scored."""

import math
from itertools import pairwise

from cryobench.core.boxes import Box

LARGEST_WHOLE_SIDE = 2048
TILE_SIDE = 512
FEWEST_BLOCKS_A_SIDE = 4


def tiles(height: int, width: int) -> list[Box]:
    """The whole image, or 512 px tiles of a large one. Each pixel lies in exactly one."""
    if max(height, width) <= LARGEST_WHOLE_SIDE:
        return [Box(0, 0, height, width)]
    return abutting(height, width, TILE_SIDE)


def whole(height: int, width: int) -> list[Box]:
    return [Box(0, 0, height, width)]


def abutting(height: int, width: int, side: int) -> list[Box]:
    return _boxes([*range(0, height, side), height], [*range(0, width, side), width])


def flush_grid(height: int, width: int, side: int) -> list[Box]:
    """The paper's grid: whole tiles, and a last one flush with the far edge that overlaps."""

    def offsets(length: int) -> list[int]:
        return sorted({*range(0, length - side + 1, side), max(length - side, 0)})

    size = min(side, height), min(side, width)
    return [Box(row, col, *size) for row in offsets(height) for col in offsets(width)]


def blocks(height: int, width: int, a_side: int = FEWEST_BLOCKS_A_SIDE) -> list[Box]:
    """At least `a_side` blocks each way, of nearly equal size and none larger than a tile."""

    def edges(length: int) -> list[int]:
        parts = max(a_side, math.ceil(length / TILE_SIDE))
        return sorted({length * part // parts for part in range(parts + 1)})

    return _boxes(edges(height), edges(width))


def without_overlaps(boxes: list[Box]) -> list[Box]:
    """Of each box of a grid, the part that no earlier one covers."""

    def starts(spans: set[tuple[int, int]]) -> dict[int, int]:
        ordered = [(0, 0), *sorted(spans)]
        return {start: max(start, sum(before)) for before, (start, _) in pairwise(ordered)}

    top = starts({(box.row, box.height) for box in boxes})
    left = starts({(box.col, box.width) for box in boxes})
    return [
        Box(top[row], left[col], row + height - top[row], col + width - left[col])
        for row, col, height, width in boxes
    ]


def _boxes(rows: list[int], cols: list[int]) -> list[Box]:
    return [
        Box(top, left, bottom - top, right - left)
        for top, bottom in pairwise(rows)
        for left, right in pairwise(cols)
    ]
