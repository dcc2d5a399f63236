"""The encoders that are timm's plain ViT or BEiT, each with the converter of its checkpoint."""

from typing import Any

import torch
from timm.models.beit import Beit
from torch import nn

from cryobench.models.encoders.declaration import EncoderConfig, VariantAbsentError
from cryobench.models.encoders.families.parts import (
    MAE_EXTRAS,
    VIT_PARTS,
    State,
    TappedViT,
    encoder_parts,
    grid_positions,
    layer_norm,
    plain_vit,
    prefixed,
    renamed,
    sincos,
    tensors_in,
    under,
    without,
)

CLIP_TO_TIMM = {
    r"^class_embedding$": "cls_token",
    r"^positional_embedding$": "pos_embed",
    r"^conv1\.": "patch_embed.proj.",
    r"^ln_pre\.": "norm_pre.",
    r"^transformer\.resblocks\.": "blocks.",
    r"\.ln_(\d)\.": r".norm\1.",
    r"\.in_proj_": ".qkv.",
    r"\.out_proj\.": ".proj.",
    r"\.c_fc\.": ".fc1.",
    r"\.c_proj\.": ".fc2.",
}

LARGE_WIDTH = 1024


def build_baseline(config: EncoderConfig) -> nn.Module:
    """ViT-B/16 with random weights, a learned position table, and all the dataset's bands."""
    return TappedViT(plain_vit(len(config.bands), 768, 12, 12), config.taps, norm_last=True)


def build_prithvi_v1(config: EncoderConfig) -> nn.Module:
    return _prithvi(config, width=768, depth=12, heads=12)


def build_prithvi_v2(config: EncoderConfig) -> nn.Module:
    return _prithvi(config, width=1024, depth=24, heads=16)


def _prithvi(config: EncoderConfig, width: int, depth: int, heads: int) -> nn.Module:
    """Prithvi-EO for one date, where the 3D patch embedding is a 2D one."""
    rows, cols = grid_positions(14)
    space, time = 6 * width // 16, 4 * width // 16
    table = torch.cat([sincos(space, cols), sincos(space, rows), sincos(time, 0 * rows)], dim=1)
    vit = plain_vit(len(config.bands), width, depth, heads, norm_layer=layer_norm(1e-5))
    return TappedViT(vit, config.taps, table=table)


def convert_prithvi(checkpoint: Any, config: EncoderConfig) -> State:
    state = tensors_in(checkpoint)
    state = under(state, "encoder.") or encoder_parts(state, VIT_PARTS, MAE_EXTRAS)
    # The stored table is for several dates.
    state = without(state, r"pos_embed$|norm\.")
    one_date = {k: t.squeeze(2) if k == "patch_embed.proj.weight" else t for k, t in state.items()}
    return prefixed(one_date, "vit.")


def build_remoteclip(config: EncoderConfig) -> nn.Module:
    """The image tower of CLIP ViT-B/32, with the exact GELU of RemoteCLIP's own README."""
    vit = plain_vit(3, 768, 12, 12, patch_size=32, pre_norm=True, norm_layer=layer_norm(1e-5))
    return TappedViT(vit, config.taps)


def convert_remoteclip(checkpoint: Any, config: EncoderConfig) -> State:
    # Not timm's own filter, which would resample a misshapen table where we must refuse it.
    visual = without(under(tensors_in(checkpoint), "visual."), r"ln_post\.|proj$")
    leading = {"cls_token": (1, 1), "pos_embed": (1,)}
    state = {
        k: t.reshape(*leading.get(k, ()), *t.shape)
        for k, t in renamed(visual, CLIP_TO_TIMM).items()
    }
    return prefixed(state, "vit.")


def build_scale_mae(config: EncoderConfig) -> nn.Module:
    """ViT-L/16 whose position table is scaled by the ground resolution."""
    rows, cols = (config.options["resolution"] * index for index in grid_positions(14))
    table = torch.cat([sincos(LARGE_WIDTH // 2, cols), sincos(LARGE_WIDTH // 2, rows)], dim=1)
    return TappedViT(plain_vit(3, LARGE_WIDTH, 24, 16), config.taps, table=table)


def convert_scale_mae(checkpoint: Any, config: EncoderConfig) -> State:
    state = encoder_parts(tensors_in(checkpoint, "model"), VIT_PARTS, MAE_EXTRAS)
    return prefixed(without(state, "pos_embed$"), "vit.")


def build_ssl4eo(config: EncoderConfig) -> nn.Module:
    """The ViT-S/16 that SSL4EO-S12 trained by MoCo, DINO and MAE."""
    return TappedViT(plain_vit(len(config.bands), 384, 12, 6), config.taps)


def build_data2vec(config: EncoderConfig) -> nn.Module:
    """SSL4EO-S12's BEiT, of the size of ViT-S/16."""
    beit = Beit(
        in_chans=len(config.bands),
        embed_dim=384,
        depth=12,
        num_heads=6,
        init_values=0.1,
        use_abs_pos_emb=False,
        use_shared_rel_pos_bias=True,
        global_pool="token",
        num_classes=0,
    )
    return TappedViT(beit, config.taps)


def convert_moco(checkpoint: Any, config: EncoderConfig) -> State:
    return _without_head(tensors_in(checkpoint, "state_dict"), "module.base_encoder.")


def convert_dino(checkpoint: Any, config: EncoderConfig) -> State:
    return _without_head(tensors_in(checkpoint, "teacher"), "backbone.")


def _without_head(state: State, prefix: str) -> State:
    return prefixed(without(under(state, prefix) or state, r"head\.|norm\."), "vit.")


def convert_mae(checkpoint: Any, config: EncoderConfig) -> State:
    state = encoder_parts(tensors_in(checkpoint, "model"), VIT_PARTS, MAE_EXTRAS)
    stem = state.get("patch_embed.proj.weight")
    if stem is not None and stem.shape[1] != len(config.bands):
        raise VariantAbsentError(f"it is for {stem.shape[1]} bands, not {len(config.bands)}")
    return prefixed(state, "vit.")


def convert_data2vec(checkpoint: Any, config: EncoderConfig) -> State:
    state = without(tensors_in(checkpoint, "model"), r".*relative_position_index$")
    state = encoder_parts(state, (*VIT_PARTS, "rel_pos_bias"), MAE_EXTRAS + r"|lm_head\.")
    return prefixed(state, "vit.")
