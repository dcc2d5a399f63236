"""SpectralGPT+: a ViT-B over cubes of 3 bands x 8 x 8 px, its band groups stacked as channels."""

from typing import Any

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from cryobench.models.encoders.declaration import EncoderConfig
from cryobench.models.encoders.families.parts import (
    MAE_EXTRAS,
    State,
    as_map,
    encoder_parts,
    fused_attention,
    layer_norm,
    renamed,
    tapped,
    tensors_in,
)

WIDTH, DEPTH, GROUPS, POSITIONS = 768, 12, 4, 16 * 16
CUBE = (3, 8, 8)
# Stochastic depth of the last block, in fine-tuning.
DROP_PATH = 0.5


class SpectralGpt(nn.Module):
    def __init__(self, taps: tuple[int, ...]) -> None:
        super().__init__()
        self.taps = taps
        self.patch_embed = nn.Conv3d(1, WIDTH, CUBE, stride=CUBE)
        self.pos_embed_spatial = nn.Parameter(0.02 * torch.randn(1, POSITIONS, WIDTH))
        self.pos_embed_temporal = nn.Parameter(0.02 * torch.randn(1, GROUPS, WIDTH))
        self.blocks = nn.ModuleList(
            Block(
                WIDTH,
                12,
                qkv_bias=True,
                norm_layer=layer_norm(1e-6),
                drop_path=DROP_PATH * index / (DEPTH - 1),
            )
            for index in range(DEPTH)
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        cubes = self.patch_embed(images[:, None]).flatten(3).movedim(1, -1)
        cubes = cubes + self.pos_embed_spatial[:, None] + self.pos_embed_temporal[:, :, None]
        return [
            as_map(tokens.unflatten(1, (GROUPS, POSITIONS)).transpose(1, 2).flatten(2))
            for tokens in tapped(self.blocks, cubes.flatten(1, 2), self.taps)
        ]


def build(config: EncoderConfig) -> nn.Module:
    return SpectralGpt(config.taps)


def convert(checkpoint: Any, config: EncoderConfig) -> State:
    parts = ("patch_embed", "pos_embed_spatial", "pos_embed_temporal", "blocks")
    state = encoder_parts(tensors_in(checkpoint, "model"), parts, MAE_EXTRAS)
    return renamed(fused_attention(state), {r"^patch_embed\.proj\.": "patch_embed."})
