"""What the models that are no networks are shown of each pixel. Nothing here is learnt."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cryobench.models.encoders.declaration import EncoderConfig

RADII = (1, 4, 12)


class LocalStatistics(nn.Module):
    """The bands, and then each one's mean and deviation in squares of these radii."""

    def __init__(self, radii: tuple[int, ...]) -> None:
        super().__init__()
        self.radii = radii

    def forward(self, images: Tensor) -> list[Tensor]:
        # Pooling is several times as fast in this order.
        powers = torch.cat([images, images**2], 1).contiguous(memory_format=torch.channels_last)
        features = [images]
        for radius in self.radii:
            mean, square = local_mean(powers, radius).chunk(2, 1)
            features += [mean, (square - mean**2).clamp(min=0).sqrt()]
        return [torch.cat(features, 1)]


def local_mean(values: Tensor, radius: int) -> Tensor:
    """At an edge, of the part of the square that is there."""
    if not radius:
        return values
    side = 2 * radius + 1
    down = F.avg_pool2d(values, (side, 1), 1, (radius, 0), count_include_pad=False)
    return F.avg_pool2d(down, (1, side), 1, (0, radius), count_include_pad=False)


def local_statistics(config: EncoderConfig) -> nn.Module:
    return LocalStatistics(RADII)


def bands_alone(config: EncoderConfig) -> nn.Module:
    return LocalStatistics(radii=())
