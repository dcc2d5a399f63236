"""The contracting half of the U-Net baseline."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F

from cryobench.models.encoders.declaration import EncoderConfig
from cryobench.models.layers import double_conv

# The deepest level does not double again.
WIDTH_FACTORS = (1, 2, 4, 8, 8)


class UNetEncoder(nn.Module):
    takes_any_layout = True

    def __init__(self, bands: int, width: int) -> None:
        super().__init__()
        widths = [bands, *(width * factor for factor in WIDTH_FACTORS)]
        self.levels = nn.ModuleList(double_conv(a, b) for a, b in pairwise(widths))

    def forward(self, images: Tensor) -> list[Tensor]:
        maps: list[Tensor] = []
        for level in self.levels:
            maps.append(level(F.max_pool2d(maps[-1], 2) if maps else images))
        return maps


def build(config: EncoderConfig) -> nn.Module:
    return UNetEncoder(len(config.bands), config.width)
