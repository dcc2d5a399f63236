"""Prithvi-EO 1.0 and 2.0 for one date, where the 3D patch embedding is a 2D one."""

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
    under,
    without,
)
from cryobench.models.encoders.families._transformer import (
    TappedViT,
    grid_positions,
    layer_norm,
    plain_vit,
    sincos,
)


def build_v1(config: EncoderConfig) -> nn.Module:
    return _build(config, width=768, depth=12, heads=12)


def build_v2(config: EncoderConfig) -> nn.Module:
    return _build(config, width=1024, depth=24, heads=16)


def _build(config: EncoderConfig, width: int, depth: int, heads: int) -> nn.Module:
    rows, cols = grid_positions(14)
    space, time = 6 * width // 16, 4 * width // 16
    table = torch.cat([sincos(space, cols), sincos(space, rows), sincos(time, 0 * rows)], dim=1)
    vit = plain_vit(len(config.bands), width, depth, heads, norm_layer=layer_norm(1e-5))
    return TappedViT(vit, config.taps, table=table)


def convert(checkpoint: Any, config: EncoderConfig) -> State:
    state = tensors_in(checkpoint)
    state = under(state, "encoder.") or encoder_parts(state, VIT_PARTS, MAE_EXTRAS)
    # The stored table is for several dates.
    state = without(state, r"pos_embed$|norm\.")
    one_date = {k: t.squeeze(2) if k == "patch_embed.proj.weight" else t for k, t in state.items()}
    return prefixed(one_date, "vit.")
