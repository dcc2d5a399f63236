"""UPerNet (Xiao et al., 2018), with a neck that makes a pyramid of a plain encoder's maps."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cryobench.models.heads import Shapes
from cryobench.models.layers import ConvBnRelu, doubling, resize

POOL_BINS = (1, 2, 3, 6)
DROPOUT = 0.1


class UPerNet(nn.Module):
    """The paper's head, with its layers in their published order.

    `widths` are the encoder's maps, shallow to deep. `plain` says that they are of one size.
    """

    def __init__(self, widths: Sequence[int], classes: int, channels: int, plain: bool) -> None:
        super().__init__()
        self.neck = nn.ModuleList(
            _rescaler(level, width) if plain else nn.Identity()
            for level, width in enumerate(widths)
        )
        self.pyramid_pooling = PyramidPooling(widths[-1], channels)
        self.laterals = nn.ModuleList(ConvBnRelu(width, channels, 1) for width in widths[:-1])
        self.smoothing = nn.ModuleList(ConvBnRelu(channels, channels, 3) for _ in widths[:-1])
        self.fusion = ConvBnRelu(len(widths) * channels, channels, 3)
        self.dropout = nn.Dropout2d(DROPOUT)
        self.classifier = nn.Conv2d(channels, classes, 1)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        """Logits at the size of the finest level."""
        maps = [rescale(features) for rescale, features in zip(self.neck, maps, strict=True)]
        top_down = self.pyramid_pooling(maps[-1])
        levels = [top_down]
        for level in reversed(range(len(self.laterals))):
            lateral = self.laterals[level](maps[level])
            top_down = lateral + resize(top_down, lateral.shape[-2:])
            levels.insert(0, self.smoothing[level](top_down))
        finest = levels[0].shape[-2:]
        fused = self.fusion(torch.cat([resize(level, finest) for level in levels], dim=1))
        return self.classifier(self.dropout(fused))


def _rescaler(level: int, width: int) -> nn.Module:
    """By 4, 2, 1 and 1/2, from shallow to deep."""
    if level == 0:
        return nn.Sequential(doubling(width), nn.BatchNorm2d(width), nn.GELU(), doubling(width))
    if level == 1:
        return doubling(width)
    return nn.Identity() if level == 2 else nn.MaxPool2d(2)


class PyramidPooling(nn.Module):
    """Gives the deepest map the context of the whole window, at four scales."""

    def __init__(self, width: int, channels: int) -> None:
        super().__init__()
        self.branches = nn.ModuleList(ConvBnRelu(width, channels, 1) for _ in POOL_BINS)
        self.bottleneck = ConvBnRelu(width + len(POOL_BINS) * channels, channels, 3)

    def forward(self, features: Tensor) -> Tensor:
        pooled = [
            resize(branch(average_into_bins(features, bins)), features.shape[-2:])
            for bins, branch in zip(POOL_BINS, self.branches, strict=True)
        ]
        return self.bottleneck(torch.cat([features, *pooled], dim=1))


def average_into_bins(features: Tensor, bins: int) -> Tensor:
    """Adaptive average pooling as two products: MPS has it only for sizes that `bins` divides."""

    def averaging(length: int) -> Tensor:
        position = torch.arange(length, device=features.device)
        index = torch.arange(bins, device=features.device)[:, None]
        overlaps = ((position + 1) * bins > index * length) & (
            position * bins < (index + 1) * length
        )
        weights = overlaps.to(features.dtype)
        return weights / weights.sum(dim=1, keepdim=True)

    return averaging(features.shape[-2]) @ features @ averaging(features.shape[-1]).T


def build(shapes: Shapes, width: int, classes: int) -> nn.Module:
    return UPerNet(shapes.widths, classes, width, shapes.is_plain)
