"""The Swin encoders, GFM and SatlasNet, each with the converter of its checkpoint."""

from typing import Any

import timm
from torch import Tensor, nn
from torchvision.models import swin_v2_b

from cryobench.models.encoders.declaration import EncoderConfig
from cryobench.models.encoders.families.parts import (
    State,
    renamed,
    tapped,
    tensors_in,
    under,
    without,
)


class GfmSwin(nn.Module):
    """Swin-B at 192 px, tapped after each stage's patch merging as the original is."""

    def __init__(self) -> None:
        super().__init__()
        swin = timm.create_model(
            "swin_base_patch4_window7_224", img_size=192, window_size=6, drop_path_rate=0.1
        )
        self.patch_embed, self.layers = swin.patch_embed, swin.layers
        # timm leaves it off for Swin.
        for block in (block for stage in self.layers for block in stage.blocks):
            block.attn.fused_attn = True

    def forward(self, images: Tensor) -> list[Tensor]:
        # timm merges at the start of the next stage, so a tap falls in the middle of its stages.
        features, maps = self.layers[0](self.patch_embed(images)), []
        for stage in self.layers[1:]:
            maps.append(stage.downsample(features))
            features = stage.blocks(maps[-1])
        return [level.movedim(-1, 1).contiguous() for level in (*maps, features)]


def build_gfm(config: EncoderConfig) -> nn.Module:
    return GfmSwin()


def convert_gfm(checkpoint: Any, config: EncoderConfig) -> State:
    state = under(tensors_in(checkpoint, "model"), "encoder.")
    state = without(state, r"mask_token$|norm\.|.*\.(relative_position_index|attn_mask)$")
    one_stage_later = {
        rf"^layers\.{i}\.downsample": f"layers.{i + 1}.downsample" for i in (2, 1, 0)
    }
    return renamed(state, one_stage_later)


class SatlasNet(nn.Module):
    """torchvision's Swin-V2-B with a nine-band stem, for single images."""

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


def build_satlasnet(config: EncoderConfig) -> nn.Module:
    return SatlasNet(len(config.bands))


def convert_satlasnet(checkpoint: Any, config: EncoderConfig) -> State:
    state = renamed(under(tensors_in(checkpoint), "backbone."), {r"^(backbone\.)+": ""})
    return without(state, r"norm\.|head\.|.*\.relative_(coords_table|position_index)$")
