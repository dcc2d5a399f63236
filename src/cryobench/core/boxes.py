"""Rectangles of pixels."""

from typing import NamedTuple


class Box(NamedTuple):
    """A rectangle of pixels."""

    row: int
    col: int
    height: int
    width: int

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
