"""GFM: Swin-B at 192 px, tapped after each stage's patch merging as the original is."""

from typing import Any

import timm
from torch import Tensor, nn

from cryobench.models.encoders.declaration import EncoderConfig
from cryobench.models.encoders.families._layouts import (
    State,
    renamed,
    tensors_in,
    under,
    without,
)


class GfmSwin(nn.Module):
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


def build(config: EncoderConfig) -> nn.Module:
    return GfmSwin()


def convert(checkpoint: Any, config: EncoderConfig) -> State:
    state = under(tensors_in(checkpoint, "model"), "encoder.")
    state = without(state, r"mask_token$|norm\.|.*\.(relative_position_index|attn_mask)$")
    one_stage_later = {
        rf"^layers\.{i}\.downsample": f"layers.{i + 1}.downsample" for i in (2, 1, 0)
    }
    return renamed(state, one_stage_later)
