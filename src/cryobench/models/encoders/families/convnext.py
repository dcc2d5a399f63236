"""timm's ConvNeXt-T up to a stride of 16. Its last stage holds half of the weights, and on a small
crop has hardly a pixel left to work on."""

from typing import Any

from timm.models.convnext import ConvNeXt
from torch import Tensor, nn

from cryobench.models.encoders.declaration import EncoderConfig
from cryobench.models.encoders.families.parts import tensors_in, without
from cryobench.models.layers import quick_layout

DEPTHS, WIDTHS = (3, 3, 9), (96, 192, 384)


class ThreeStages(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        # timm builds four stages, so the last is left empty.
        whole = ConvNeXt(depths=(*DEPTHS, 0), dims=(*WIDTHS, 1), num_classes=0)
        self.stem, self.stages = whole.stem, whole.stages[: len(DEPTHS)]
        self.first_stage = [self.stem, self.stages[0]]

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [self.stem(images.to(memory_format=quick_layout(images)))]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]


def build(config: EncoderConfig) -> nn.Module:
    return ThreeStages()


def convert(checkpoint: Any, config: EncoderConfig) -> dict[str, Tensor]:
    return without(tensors_in(checkpoint), r"stages\.3\.|head\.")
