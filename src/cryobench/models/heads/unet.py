"""The expanding half of a U-Net: two for any encoder, and one for the U-Net baseline's own."""

import math
from collections.abc import Sequence
from itertools import groupby, pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cryobench.models.heads import Shapes
from cryobench.models.layers import (
    ConvBnRelu,
    as_logits,
    double_conv,
    doubling,
    quick_layout,
    resize,
)


def _levels(shapes: Shapes, widths: Sequence[int]) -> tuple[list[int], list[tuple[int, int]]]:
    """The widths of the levels that are finer than any map, and for each other level those of its
    maps and of itself. `widths` go by how often the image has been halved."""

    def halvings(side: int) -> int:
        return round(math.log2(shapes.image[1] / side))

    def width_at(level: int) -> int:
        return widths[min(level, len(widths) - 1)]

    return [width_at(level) for level in range(halvings(shapes.maps[0][1]))], [
        (sum(shape[0] for shape in run), width_at(halvings(size[0])))
        for size, run in groupby(shapes.maps, lambda shape: tuple(shape[1:]))
    ]


def _by_level(maps: Sequence[Tensor]) -> list[Tensor]:
    """Maps of one size are joined, and make one level."""
    # Not groupby, which torch.compile cannot trace over sizes.
    runs: list[list[Tensor]] = []
    for features in maps:
        if not runs or runs[-1][0].shape[-2:] != features.shape[-2:]:
            runs.append([])
        runs[-1].append(features)
    return [torch.cat(run, 1) for run in runs]


class UNetHead(nn.Module):
    """An encoder's finest map is 4 to 32 times coarser than the image. So a small stem of the
    head's own reads the image, and gives the skip connections for the finer levels.

    Each level corrects the logits of the one below. Through the finest level alone, a short
    training learns far too slowly what only the coarse ones can see.
    """

    reads_image = True

    def __init__(self, shapes: Shapes, width: int, classes: int) -> None:
        super().__init__()
        stem, joined = _levels(shapes, [width * times for times in (1, 2, 4, 8, 16)])
        self.stem = nn.ModuleList(double_conv(*pair) for pair in pairwise([shapes.image[0], *stem]))
        self.laterals = nn.ModuleList(ConvBnRelu(*pair, 1) for pair in joined)
        widths = [*stem, *(narrowed for _, narrowed in joined)]
        self.blocks = nn.ModuleList(
            double_conv(own + below, own) for own, below in pairwise(widths)
        )
        self.classifiers = nn.ModuleList(nn.Conv2d(own, classes, 1) for own in widths)

    def forward(self, maps: Sequence[Tensor], images: Tensor) -> Tensor:
        # Convolutions of few channels on large maps are much faster in this order.
        images, *maps = (x.to(memory_format=quick_layout(x)) for x in (images, *maps))
        skips: list[Tensor] = []
        for block in self.stem:
            skips.append(block(F.max_pool2d(skips[-1], 2) if skips else images))
        skips += [narrow(own) for narrow, own in zip(self.laterals, _by_level(maps), strict=True)]
        features = skips.pop()
        logits = self.classifiers[-1](features)
        for level, skip in reversed(list(enumerate(skips))):
            size = skip.shape[-2:]
            features = self.blocks[level](torch.cat([skip, resize(features, size)], dim=1))
            logits = resize(logits, size) + self.classifiers[level](features)
        return logits


class _PixelNorm(nn.LayerNorm):
    """Over each pixel's channels."""

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features.movedim(1, -1)).movedim(-1, 1)


def _conv_norm_relu(inputs: int, outputs: int, kernel: int) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(convolution, _PixelNorm(outputs), nn.ReLU())


class LeanHead(nn.Module):
    """The same plan for less arithmetic. Each level adds the one below to its own features, rather
    than joining them, and convolves only once.

    Only the stem's levels have batch norm. On the coarse ones, a few crops would give it too few
    different pixels, and it would learn other statistics than a map is made with.
    """

    reads_image = True

    def __init__(self, shapes: Shapes, width: int, classes: int) -> None:
        super().__init__()
        stem, joined = _levels(shapes, [width * times for times in (1, 2, 4, 8, 12)])
        self.stem = nn.ModuleList(
            ConvBnRelu(*pair, 3) for pair in pairwise([shapes.image[0], *stem])
        )
        self.laterals = nn.ModuleList(
            nn.Sequential(_PixelNorm(wide), _conv_norm_relu(wide, own, 1)) for wide, own in joined
        )
        widths = [*stem, *(narrowed for _, narrowed in joined)]
        self.narrowing = nn.ModuleList(
            nn.Conv2d(below, own, 1, bias=False) for own, below in pairwise(widths)
        )
        self.blocks = nn.ModuleList(
            (ConvBnRelu if level < len(stem) else _conv_norm_relu)(own, own, 3)
            for level, own in enumerate(widths)
        )
        self.classifiers = nn.ModuleList(nn.Conv2d(own, classes, 1) for own in widths)

    def forward(self, maps: Sequence[Tensor], images: Tensor) -> Tensor:
        images, *maps = (x.to(memory_format=quick_layout(x)) for x in (images, *maps))
        skips: list[Tensor] = []
        for block in self.stem:
            skips.append(block(F.avg_pool2d(skips[-1], 2) if skips else images))
        skips += [narrow(own) for narrow, own in zip(self.laterals, _by_level(maps), strict=True)]
        features = self.blocks[-1](skips.pop())
        logits = as_logits(self.classifiers[-1](features))
        for level, skip in reversed(list(enumerate(skips))):
            size = skip.shape[-2:]
            features = self.blocks[level](skip + resize(self.narrowing[level](features), size))
            logits = resize(logits, size) + as_logits(self.classifiers[level](features))
        return logits


class MirrorHead(nn.Module):
    """Doubles the deepest map step by step, and joins it with the encoder's map of each size."""

    def __init__(self, shapes: Shapes, width: int, classes: int) -> None:
        super().__init__()
        self.ups, self.blocks = nn.ModuleList(), nn.ModuleList()
        widths, width = shapes.widths, shapes.widths[-1]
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
