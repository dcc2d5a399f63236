"""TerraMind 1.0 large: one transformer over the tokens of all modalities, then their mean."""

from typing import Any

import torch
from timm.layers import SwiGLU
from torch import Tensor, nn

from cryobench.core.errors import WeightsError
from cryobench.models.encoders.declaration import EncoderConfig, VariantAbsentError
from cryobench.models.encoders.families.parts import (
    State,
    as_map,
    blocks,
    encoder_parts,
    layer_norm,
    prefixed,
    renamed,
    tapped,
    tensors_in,
    under,
    without,
)

WIDTH, HIDDEN, PATCH, TOKENS = 1024, 2730, 16, 14 * 14
NORM = layer_norm(1e-6, bias=False)

# Each modality's name in the checkpoint, and its number of bands.
MODALITIES = {"optical": ("untok_sen2l2a@224", 12), "sar": ("untok_sen1grd@224", 2)}
NORM_BIASES = r"(encoder\.\d+\.norm[12]|encoder_norm)\.bias$"
TO_TIMM = {r"\.mlp\.fc1\.": ".mlp.fc1_g.", r"\.mlp\.fc3\.": ".mlp.fc1_x."}


def _modalities(variant: str) -> list[str]:
    return list(MODALITIES) if variant == "joint" else [variant]


class Embedding(nn.Module):
    def __init__(self, bands: int) -> None:
        super().__init__()
        self.proj = nn.Linear(PATCH * PATCH * bands, WIDTH, bias=False)
        self.pos_emb = nn.Parameter(0.02 * torch.randn(1, TOKENS, WIDTH))
        self.mod_emb = nn.Parameter(0.02 * torch.randn(1, 1, WIDTH))

    def forward(self, images: Tensor) -> Tensor:
        # A patch is flattened by row, column and then band.
        patches = images.unfold(2, PATCH, PATCH).unfold(3, PATCH, PATCH).movedim(1, -1)
        return self.proj(patches.flatten(3).flatten(1, 2)) + self.pos_emb + self.mod_emb


class TerraMind(nn.Module):
    def __init__(self, modalities: list[str], taps: tuple[int, ...]) -> None:
        super().__init__()
        self.taps = taps
        self.bands = [MODALITIES[name][1] for name in modalities]
        self.embeddings = nn.ModuleList(Embedding(bands) for bands in self.bands)
        self.encoder = blocks(
            24,
            WIDTH,
            16,
            mlp_ratio=HIDDEN / WIDTH,
            mlp_layer=SwiGLU,
            act_layer=nn.SiLU,
            proj_bias=False,
            norm_layer=NORM,
        )
        self.encoder_norm = NORM(WIDTH)

    def forward(self, images: Tensor) -> list[Tensor]:
        parts = zip(self.embeddings, images.split(self.bands, dim=1), strict=True)
        tokens = torch.cat([embed(part) for embed, part in parts], dim=1)
        *early, last = tapped(self.encoder, tokens, self.taps)
        found = (*early, self.encoder_norm(last))
        return [as_map(tokens.unflatten(1, (-1, TOKENS)).mean(dim=1)) for tokens in found]


def build(config: EncoderConfig) -> nn.Module:
    return TerraMind(_modalities(config.variant), config.taps)


def convert(checkpoint: Any, config: EncoderConfig) -> State:
    tensors = tensors_in(checkpoint)
    state = without(tensors, NORM_BIASES)
    if any(tensors[key].any() for key in tensors.keys() - state.keys()):
        raise WeightsError("its norms have biases, which TerraMind's do not")
    state = encoder_parts(
        state, ("encoder", "encoder_norm"), "encoder_embeddings|decoder|mask_token"
    )
    for index, modality in enumerate(_modalities(config.variant)):
        name = MODALITIES[modality][0]
        embedding = under(tensors, f"encoder_embeddings.{name}.")
        if not embedding:
            raise VariantAbsentError(f"it has no embedding for {name}")
        state |= prefixed(embedding, f"embeddings.{index}.")
    return renamed(state, TO_TIMM)
