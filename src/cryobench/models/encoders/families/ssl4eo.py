"""SSL4EO-S12: ViT-S/16 from MoCo, DINO and MAE, and a BEiT of that size from Data2Vec."""

from typing import Any

from timm.models.beit import Beit
from torch import nn

from cryobench.models.encoders.declaration import EncoderConfig, VariantAbsentError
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
    plain_vit,
)


def build_vit(config: EncoderConfig) -> nn.Module:
    return TappedViT(plain_vit(len(config.bands), 384, 12, 6), config.taps)


def build_beit(config: EncoderConfig) -> nn.Module:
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
