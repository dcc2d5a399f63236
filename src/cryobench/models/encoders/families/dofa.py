"""DOFA: a ViT-B/16 whose patch kernel is generated from the wavelengths of its bands."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cryobench.models.encoders.declaration import EncoderConfig
from cryobench.models.encoders.families.parts import (
    VIT_PARTS,
    State,
    as_map,
    blocks,
    encoder_parts,
    layer_norm,
    renamed,
    sincos,
    tapped,
    tensors_in,
)

WIDTH, PATCH = 768, 16
WAVE_WIDTH, WEIGHT_TOKENS = 128, 128
KERNEL_SCALE = 0.01

TO_OURS = {
    r"^patch_embed\.(weight_generator|fclayer)\.": "patch_embed.",
    r"\.transformer_encoder\.layers\.0\.": ".mixer.",
}


class GeneratedPatches(nn.Module):
    waves: Tensor

    def __init__(self, wavelengths: tuple[float, ...]) -> None:
        super().__init__()
        nanometres = 1000 * torch.tensor(wavelengths, dtype=torch.float32)
        self.register_buffer("waves", sincos(WAVE_WIDTH, nanometres), persistent=False)
        self.w1, self.w2 = nn.Linear(WAVE_WIDTH, WAVE_WIDTH), nn.Linear(WAVE_WIDTH, WAVE_WIDTH)
        self.weight_tokens = nn.Parameter(0.02 * torch.randn(WEIGHT_TOKENS, WAVE_WIDTH))
        self.bias_token = nn.Parameter(0.02 * torch.randn(1, WAVE_WIDTH))
        self.mixer = nn.TransformerEncoderLayer(WAVE_WIDTH, 4, dropout=0.0, activation="gelu")
        self.fc_weight = nn.Linear(WAVE_WIDTH, PATCH * PATCH * WIDTH)
        self.fc_bias = nn.Linear(WAVE_WIDTH, WIDTH)

    def forward(self, images: Tensor) -> Tensor:
        waves = self.waves + self.w2(self.w1(self.waves).relu()).relu()
        mixed = self.mixer(torch.cat([self.weight_tokens, waves, self.bias_token]))
        kernel = self.fc_weight(mixed[WEIGHT_TOKENS:-1] + waves).view(-1, PATCH, PATCH, WIDTH)
        kernel, bias = KERNEL_SCALE * kernel.movedim(-1, 0), KERNEL_SCALE * self.fc_bias(mixed[-1])
        # The padding shifts every patch by a pixel, but the weights were trained with it.
        return F.conv2d(images, kernel, bias, stride=PATCH, padding=1).flatten(2).transpose(1, 2)


class Dofa(nn.Module):
    def __init__(self, wavelengths: tuple[float, ...], taps: tuple[int, ...]) -> None:
        super().__init__()
        self.taps = taps
        self.patch_embed = GeneratedPatches(wavelengths)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, WIDTH))
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, 1 + 14 * 14, WIDTH))
        self.blocks = blocks(12, WIDTH, 12, qkv_bias=True, norm_layer=layer_norm(1e-6))
        self.norm = nn.LayerNorm(WIDTH, eps=1e-6)

    def forward(self, images: Tensor) -> list[Tensor]:
        tokens = torch.cat(
            [self.cls_token.expand(len(images), -1, -1), self.patch_embed(images)], 1
        )
        *early, last = tapped(self.blocks, tokens + self.pos_embed, self.taps)
        return [as_map(found[:, 1:]) for found in (*early, self.norm(last))]


def build(config: EncoderConfig) -> nn.Module:
    return Dofa(config.wavelengths, config.taps)


def convert(checkpoint: Any, config: EncoderConfig) -> State:
    state = encoder_parts(tensors_in(checkpoint), (*VIT_PARTS, "norm"), r"mask_token|projector\.")
    return renamed(state, TO_OURS)
