"""The heads that a study can name, and the `model:` block. The networks are in models/heads/."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator

from cryobench.config.training import Side
from cryobench.config.values import Count, Section, one_of

NARROWEST_LIGHT = 4
TREES = 32


@dataclass(frozen=True)
class Head:
    """A way from an encoder's maps to logits, which are then resized to the image.

    Settings and tables call it `name`, and keys `kind`. `builder` is `module:function` in
    models/heads/, and takes the shapes, the width and the number of classes. `as_published` builds
    it with its layers in their published order, for counting. With one that `keeps_features`,
    the frozen encoder's maps are kept on disk for each window, in training and in mapping.
    """

    name: str
    kind: str
    builder: str
    width: Callable[["ModelSettings"], int]
    as_published: str = ""
    smallest_batch: int = 1
    most_plain_maps: int | None = None
    keeps_features: bool = False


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
LINEAR = Head("linear", "linear", "small:LinearHead", lambda _: 0)
# What `linear` means over features that are computed once.
DAMPED_LINEAR = Head("linear", "damped linear", "small:DampedLinearHead", lambda _: 0)
LIGHT = Head(
    "light",
    "light",
    "small:LightHead",
    lambda model: max(model.decoder_channels // 4, NARROWEST_LIGHT),
)
UNET_WITH_STEM = Head("unet", "unet with stem", "unet:UNetHead", lambda model: model.unet_width)
LEAN = Head("lean", "lean", "unet:LeanHead", lambda model: model.unet_width)
# What `unet` means for an encoder that is itself the first half of a U-Net.
MIRROR = Head("unet", "unet", "unet:MirrorHead", lambda model: model.unet_width)
FOREST = Head("trees", "trees", "baselines:Forest", lambda _: TREES)
THRESHOLD = Head("cuts", "cuts", "baselines:Threshold", lambda _: 0)
LOGISTIC = Head("logistic", "logistic", "baselines:Logistic", lambda _: 0, keeps_features=True)

HEADS = {head.name: head for head in (UPERNET, LINEAR, LIGHT, UNET_WITH_STEM, LEAN)}
HEAD_KINDS = {
    head.kind: head
    for head in (*HEADS.values(), MIRROR, DAMPED_LINEAR, FOREST, THRESHOLD, LOGISTIC)
}
HeadName = Annotated[str, AfterValidator(one_of("head", HEADS))]


class ModelSettings(Section):
    head: HeadName = "upernet"
    """Or `linear`, `light`, `lean` or `unet`."""
    decoder_channels: Count = 512
    """UPerNet's width. The `light` head has a quarter of it. Narrower is faster."""
    unet_width: Count = 64
    """The width of the first level of the U-Net, and of the `lean` and `unet` heads."""
    window: Side | None = None
    """Validate, test and map in windows of up to this side, and not in those of a crop. An encoder
    of a fixed size ignores it. Changing it trains the models again."""
