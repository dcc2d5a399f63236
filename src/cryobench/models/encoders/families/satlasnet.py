"""SatlasNet: torchvision's Swin-V2-B with a nine-band stem, for single images."""

from typing import Any

from torch import Tensor, nn
from torchvision.models import swin_v2_b

from cryobench.models.encoders.declaration import EncoderConfig
from cryobench.models.encoders.families._layouts import (
    State,
    renamed,
    tensors_in,
    under,
    without,
)
from cryobench.models.encoders.families._transformer import (
    tapped,
)


class SatlasNet(nn.Module):
    def __init__(self, bands: int) -> None:
        super().__init__()
        self.features = swin_v2_b().features
        self.features[0][0] = nn.Conv2d(bands, 128, kernel_size=4, stride=4)
        # These follow from the window size, and files may or may not hold them.
        for module in self.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                module.register_buffer(name, buffer, persistent=False)

    def forward(self, images: Tensor) -> list[Tensor]:
        stages = tapped(self.features, images, (1, 3, 5, 7))
        return [stage.movedim(-1, 1).contiguous() for stage in stages]


def build(config: EncoderConfig) -> nn.Module:
    return SatlasNet(len(config.bands))


def convert(checkpoint: Any, config: EncoderConfig) -> State:
    state = renamed(under(tensors_in(checkpoint), "backbone."), {r"^(backbone\.)+": ""})
    return without(state, r"norm\.|head\.|.*\.relative_(coords_table|position_index)$")
