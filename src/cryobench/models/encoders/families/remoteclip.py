"""RemoteCLIP: the image tower of CLIP ViT-B/32, with the exact GELU of its official README."""

from typing import Any

from torch import nn

from cryobench.models.encoders.declaration import EncoderConfig
from cryobench.models.encoders.families._layouts import (
    State,
    prefixed,
    renamed,
    tensors_in,
    under,
    without,
)
from cryobench.models.encoders.families._transformer import (
    TappedViT,
    layer_norm,
    plain_vit,
)

TO_TIMM = {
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


def build(config: EncoderConfig) -> nn.Module:
    vit = plain_vit(3, 768, 12, 12, patch_size=32, pre_norm=True, norm_layer=layer_norm(1e-5))
    return TappedViT(vit, config.taps)


def convert(checkpoint: Any, config: EncoderConfig) -> State:
    # Not timm's own filter, which would resample a misshapen table where we must refuse it.
    visual = without(under(tensors_in(checkpoint), "visual."), r"ln_post\.|proj$")
    leading = {"cls_token": (1, 1), "pos_embed": (1,)}
    state = {
        k: t.reshape(*leading.get(k, ()), *t.shape) for k, t in renamed(visual, TO_TIMM).items()
    }
    return prefixed(state, "vit.")
