"""Heads: from an encoder's feature maps to class logits. config/heads.py declares them."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Shapes:
    """What a head is built for: (channels, height, width) of the image and of each map."""

    image: Sequence[int]
    maps: Sequence[Sequence[int]]

    @property
    def widths(self) -> list[int]:
        return [shape[0] for shape in self.maps]

    @property
    def is_plain(self) -> bool:
        """The maps are all of one size, as a ViT's are, and not a pyramid."""
        return len({tuple(shape[1:]) for shape in self.maps}) == 1
