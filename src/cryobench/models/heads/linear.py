"""The linear head, which shows what an encoder's features hold without any help."""

from collections.abc import Sequence

from torch import Tensor, nn

from cryobench.models.heads.catalogue import Shapes
from cryobench.models.layers import resize


class LinearHead(nn.Module):
    """One linear classifier over all the maps, each standardised and resized to the finest.

    Resizing is linear too, so each map is classified while it is still small.
    """

    def __init__(self, shapes: Shapes, width: int, classes: int) -> None:
        super().__init__()
        self.levels = nn.ModuleList(
            nn.Sequential(
                nn.BatchNorm2d(channels, affine=False),
                nn.Conv2d(channels, classes, 1, bias=level == 0),
            )
            for level, channels in enumerate(shapes.widths)
        )

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        logits, *coarser = (level(m) for level, m in zip(self.levels, maps, strict=True))
        return sum((resize(part, logits.shape[-2:]) for part in coarser), logits)
