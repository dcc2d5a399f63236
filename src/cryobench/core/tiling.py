"""Rectangles of pixels, and how an image is cut into those that are trained on and scored."""

import math
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

LARGEST_WHOLE_SIDE = 2048
TILE_SIDE = 512
FEWEST_BLOCKS_A_SIDE = 4

# Another row of windows is not worth its cost for a rim of less than this share of one.
RIM = 0.3


class Box(NamedTuple):
    """A rectangle of pixels."""

    row: int
    col: int
    height: int
    width: int

    @property
    def area(self) -> int:
        return self.height * self.width

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.row, self.row + self.height), slice(self.col, self.col + self.width)

    def overlap(self, other: "Box") -> "Box | None":
        """The pixels that both hold, if there are any."""
        top, left = max(self.row, other.row), max(self.col, other.col)
        height = min(self.row + self.height, other.row + other.height) - top
        width = min(self.col + self.width, other.col + other.width) - left
        return Box(top, left, height, width) if height > 0 and width > 0 else None

    def widened(self, margin: int) -> "Box":
        sides = self.height + 2 * margin, self.width + 2 * margin
        return Box(self.row - margin, self.col - margin, *sides)

    def within(self, other: "Box") -> "Box":
        """The same pixels, counted from the other's corner."""
        return self._replace(row=self.row - other.row, col=self.col - other.col)


def tiles(height: int, width: int) -> list[Box]:
    """The whole image, or 512 px tiles of a large one. Each pixel lies in exactly one."""
    if max(height, width) <= LARGEST_WHOLE_SIDE:
        return whole(height, width)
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


def window_offsets(length: int, size: int, overlap: float = 0.0) -> list[int]:
    """As few windows as cover `length` with this share of each in the next, evenly spaced from
    one edge to the other."""
    spare = max(length - size, 0)
    offsets = np.linspace(0, spare, 1 + math.ceil(spare / (size * (1 - overlap))))
    return np.rint(offsets).astype(int).tolist()


def fixed_corners(tile: Box, window: tuple[int, int]) -> list[tuple[int, int]]:
    """Of the windows that cover a tile when none is drawn at random."""
    rows, cols = map(_offsets, (tile.height, tile.width), window)
    return list(product(rows, cols))


def _offsets(length: int, size: int) -> list[int]:
    """Side by side in the middle, or overlapping evenly if they would not fit."""
    number = max(1, math.ceil(length / size - RIM))
    if number == 1 or number * size <= length:
        margin = max(length - number * size, 0) // 2
        return [margin + index * size for index in range(number)]
    return [index * (length - size) // (number - 1) for index in range(number)]
