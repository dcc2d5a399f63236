"""The expanding half of the U-Net baseline, which mirrors its encoder level by level."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cryobench.models.heads.catalogue import Shapes
from cryobench.models.layers import double_conv, doubling


class MirrorHead(nn.Module):
    """Doubles the deepest map step by step, and joins it with the encoder's map of each size."""

    def __init__(self, widths: Sequence[int], classes: int) -> None:
        super().__init__()
        self.ups, self.blocks = nn.ModuleList(), nn.ModuleList()
        width = widths[-1]
        for level in reversed(range(len(widths) - 1)):
            narrower = widths[max(level - 1, 0)]
            self.ups.append(doubling(width))
            self.blocks.append(double_conv(widths[level] + width, narrower))
            width = narrower
        self.classifier = nn.Conv2d(width, classes, 1)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        features = maps[-1]
        for up, block, skip in zip(self.ups, self.blocks, reversed(maps[:-1]), strict=True):
            features = up(features)
            # Pooling an odd size dropped its last row or column.
            rows, cols = skip.shape[2] - features.shape[2], skip.shape[3] - features.shape[3]
            if rows or cols:
                features = F.pad(features, (0, cols, 0, rows))
            features = block(torch.cat([skip, features], dim=1))
        return self.classifier(features)


def build(shapes: Shapes, width: int, classes: int) -> nn.Module:
    return MirrorHead(shapes.widths, classes)
