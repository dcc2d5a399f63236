"""ConvNeXt-T up to a stride of 16. Its last stage holds half of the weights, and on a small crop
has hardly a pixel left to work on.

The tensors have the names of timm's, which is not used: it takes longer to import than a round of
corrections takes to fit.
"""

from collections import OrderedDict
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cryobench.models.encoders.declaration import EncoderConfig
from cryobench.models.encoders.families.parts import tensors_in, without
from cryobench.models.layers import Foldable, as_computed, quick_layout

DEPTHS, WIDTHS = (3, 3, 9), (96, 192, 384)
EPSILON, FIRST_SCALE, FIRST_DEVIATION = 1e-6, 1e-6, 0.02


class ChannelNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.movedim(1, -1)).movedim(-1, 1)


class Block(Foldable):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.full([width], FIRST_SCALE))
        self.conv_dw = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.norm = nn.LayerNorm(width, EPSILON)
        widening, narrowing = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(OrderedDict(fc1=widening, act=nn.GELU(), fc2=narrowing))

    def forward(self, features: Tensor) -> Tensor:
        mixed = self.conv_dw(features).movedim(1, -1)
        if not self.is_folded:
            return (self.mlp(self.norm(mixed)) * self.gamma).movedim(-1, 1) + features
        first, second = self.once("mlp", self._joined)
        wide = F.linear(F.layer_norm(mixed, self.gamma.shape, eps=EPSILON), *first)
        change = F.linear(torch.ops.aten.gelu_(wide), *second).movedim(-1, 1)
        return features.to(self.gamma.dtype) + change

    def _joined(self) -> list[list[Tensor]]:
        """The norm's scale and shift go into the first layer, and gamma into the second."""
        norm, (first, _, second) = self.norm, cast(list[nn.Linear], self.mlp)
        shift = (first.weight * norm.bias).sum(dim=1)
        widening = first.weight * norm.weight, first.bias + shift
        narrowing = second.weight * self.gamma[:, None], second.bias * self.gamma
        return [list(map(as_computed, layer)) for layer in (widening, narrowing)]


def _stage(before: int, width: int, depth: int) -> nn.Module:
    halving = [ChannelNorm(before, EPSILON), nn.Conv2d(before, width, 2, 2)] if before else []
    blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
    return nn.Sequential(OrderedDict(downsample=nn.Sequential(*halving), blocks=blocks))


class ThreeStages(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, WIDTHS[0], 4, 4), ChannelNorm(WIDTHS[0], EPSILON))
        self.stages = nn.ModuleList(map(_stage, (0, *WIDTHS), WIDTHS, DEPTHS))
        self.first_stage = [self.stem, self.stages[0]]
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.normal_(layer.weight, std=FIRST_DEVIATION)
                nn.init.zeros_(layer.bias)

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [self.stem(images.to(memory_format=quick_layout(images)))]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]


def build(config: EncoderConfig) -> nn.Module:
    return ThreeStages()


def convert(checkpoint: Any, config: EncoderConfig) -> dict[str, Tensor]:
    return without(tensors_in(checkpoint), r"stages\.3\.|head\.")
