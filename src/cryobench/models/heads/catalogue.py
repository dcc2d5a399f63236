"""The heads that a study can name. Declaring them loads no torch."""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cryobench.config.schema import ModelSettings

if TYPE_CHECKING:
    from torch import nn

NARROWEST_LIGHT = 4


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


@dataclass(frozen=True)
class Head:
    """A way from an encoder's maps to logits, which are then resized to the image.

    Settings and tables call it `name`, and keys `kind`. `builder` is `module:function` in this
    folder. `as_published` builds it with its layers in their published order, for counting.
    """

    name: str
    kind: str
    builder: str
    width: Callable[[ModelSettings], int]
    as_published: str = ""
    smallest_batch: int = 1
    most_plain_maps: int | None = None

    def build(self, shapes: Shapes, width: int, classes: int, plainly: bool = False) -> "nn.Module":
        builder = (plainly and self.as_published) or self.builder
        return pkgutil.resolve_name(f"{__package__}.{builder}")(shapes, width, classes)


UPERNET = Head(
    "upernet",
    "upernet",
    "reordered:build",
    lambda model: model.decoder_channels,
    as_published="upernet:build",
    # Its batch norm sees one pooled value of each image.
    smallest_batch=2,
    most_plain_maps=4,
)
LINEAR = Head("linear", "linear", "linear:LinearHead", lambda _: 0)
# What `linear` means in a probe.
DAMPED_LINEAR = Head("linear", "damped linear", "linear:DampedLinearHead", lambda _: 0)
LIGHT = Head(
    "light",
    "light",
    "light:LightHead",
    lambda model: max(model.decoder_channels // 4, NARROWEST_LIGHT),
)
UNET_WITH_STEM = Head("unet", "unet with stem", "unet:UNetHead", lambda model: model.unet_width)
# What `unet` means for an encoder that is itself the first half of a U-Net.
MIRROR = Head("unet", "unet", "mirror:build", lambda model: model.unet_width)

HEADS = {head.name: head for head in (UPERNET, LINEAR, LIGHT, UNET_WITH_STEM)}
HEAD_KINDS = {head.kind: head for head in (*HEADS.values(), MIRROR, DAMPED_LINEAR)}
