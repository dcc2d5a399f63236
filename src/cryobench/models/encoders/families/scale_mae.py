"""Scale-MAE: ViT-L/16 whose position table is scaled by the ground resolution."""

from typing import Any

import torch
from torch import nn

from cryobench.models.encoders.declaration import EncoderConfig
from cryobench.models.encoders.families._layouts import (
    MAE_EXTRAS,
    VIT_PARTS,
    State,
    encoder_parts,
    prefixed,
    tensors_in,
    without,
)
from cryobench.models.encoders.families._transformer import (
    TappedViT,
    grid_positions,
    plain_vit,
    sincos,
)

WIDTH = 1024


def build(config: EncoderConfig) -> nn.Module:
    rows, cols = (config.options["resolution"] * index for index in grid_positions(14))
    table = torch.cat([sincos(WIDTH // 2, cols), sincos(WIDTH // 2, rows)], dim=1)
    return TappedViT(plain_vit(3, WIDTH, 24, 16), config.taps, table=table)


def convert(checkpoint: Any, config: EncoderConfig) -> State:
    state = encoder_parts(tensors_in(checkpoint, "model"), VIT_PARTS, MAE_EXTRAS)
    return prefixed(without(state, "pos_embed$"), "vit.")
