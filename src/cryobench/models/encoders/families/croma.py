"""CROMA large: optical and radar transformers with 2D ALiBi, and a third that joins them."""

from typing import Any

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn import functional as F

from cryobench.models.encoders.declaration import EncoderConfig, VariantAbsentError
from cryobench.models.encoders.families.parts import (
    State,
    as_map,
    blocks,
    grid_positions,
    layer_norm,
    prefixed,
    renamed,
    tapped,
    tensors_in,
)

WIDTH, HEADS, PATCH, SIDE = 1024, 16, 8, 15
OPTICAL_BANDS, RADAR_BANDS = 12, 2
NORM = layer_norm(1e-5)

PARTS = {
    "optical": ("s2_encoder",),
    "sar": ("s1_encoder",),
    "joint": ("s2_encoder", "s1_encoder", "joint_encoder"),
}
TO_OURS = {
    # A joint layer is self-attention, cross-attention and an MLP; the others have no middle part.
    r"^(joint_encoder\.layers\.\d+)\.1\.": r"\1.cross.",
    r"^(joint_encoder\.layers\.\d+)\.2\.": r"\1.1.",
    r"\.transformer\.": ".",
    r"\.0\.input_norm\.": ".norm1.",
    r"\.0\.to_qkv\.": ".attn.qkv.",
    r"\.0\.to_out\.": ".attn.proj.",
    r"\.1\.input_norm\.": ".norm2.",
    r"\.1\.net\.0\.": ".mlp.fc1.",
    r"\.1\.net\.3\.": ".mlp.fc2.",
}


def alibi() -> Tensor:
    """What each head adds to its logits: minus its slope times the distance between patches."""
    rows, cols = grid_positions(SIDE)
    distances = torch.hypot(rows[:, None] - rows, cols[:, None] - cols)
    slopes = 2 ** (-torch.arange(1, HEADS + 1) / 2)
    return -slopes[None, :, None, None] * distances


class Tower(nn.Module):
    def __init__(self, bands: int, depth: int) -> None:
        super().__init__()
        self.linear_input = nn.Linear(bands * PATCH * PATCH, WIDTH)
        self.layers = blocks(depth, WIDTH, HEADS, norm_layer=NORM)
        self.norm_out = NORM(WIDTH)

    def forward(self, images: Tensor, bias: Tensor, taps: tuple[int, ...] = ()) -> list[Tensor]:
        """With no taps, just the full depth."""
        tokens = self.linear_input(F.unfold(images, PATCH, stride=PATCH).transpose(1, 2))
        *early, last = tapped(self.layers, tokens, taps or [len(self.layers) - 1], bias)
        return [*early, self.norm_out(last)]


class CrossAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.input_norm = NORM(WIDTH)
        self.to_q, self.to_k, self.to_v = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.to_out = nn.Linear(WIDTH, WIDTH)

    def forward(self, tokens: Tensor, context: Tensor, bias: Tensor) -> Tensor:
        tokens, context = self.input_norm(tokens), self.input_norm(context)
        query, key, value = (
            part.unflatten(2, (HEADS, -1)).transpose(1, 2)
            for part in (self.to_q(tokens), self.to_k(context), self.to_v(context))
        )
        attended = F.scaled_dot_product_attention(query, key, value, attn_mask=bias)
        return self.to_out(attended.transpose(1, 2).flatten(2))


class JointLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        block = Block(WIDTH, HEADS, norm_layer=NORM)
        self.norm1, self.attn, self.norm2, self.mlp = (
            block.norm1,
            block.attn,
            block.norm2,
            block.mlp,
        )
        self.cross = CrossAttention()

    def forward(self, tokens: Tensor, context: Tensor, bias: Tensor) -> Tensor:
        tokens = tokens + self.attn(self.norm1(tokens), attn_mask=bias)
        tokens = tokens + self.cross(tokens, context, bias)
        return tokens + self.mlp(self.norm2(tokens))


class Joiner(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(JointLayer() for _ in range(12))
        self.norm_out = NORM(WIDTH)

    def forward(
        self, radar: Tensor, optical: Tensor, bias: Tensor, taps: tuple[int, ...]
    ) -> list[Tensor]:
        *early, last = tapped(self.layers, radar, taps, optical, bias)
        return [*early, self.norm_out(last)]


class Croma(nn.Module):
    """The joint variant takes the optical bands first."""

    bias: Tensor

    def __init__(self, variant: str, taps: tuple[int, ...]) -> None:
        super().__init__()
        self.variant, self.taps = variant, taps
        self.register_buffer("bias", alibi(), persistent=False)
        if variant != "sar":
            self.s2_encoder = Tower(OPTICAL_BANDS, depth=24)
        if variant != "optical":
            self.s1_encoder = Tower(RADAR_BANDS, depth=12)
        if variant == "joint":
            self.joint_encoder = Joiner()

    def forward(self, images: Tensor) -> list[Tensor]:
        if self.variant == "joint":
            [optical] = self.s2_encoder(images[:, :OPTICAL_BANDS], self.bias)
            [radar] = self.s1_encoder(images[:, OPTICAL_BANDS:], self.bias)
            found = self.joint_encoder(radar, optical, self.bias, self.taps)
        else:
            tower = self.s1_encoder if self.variant == "sar" else self.s2_encoder
            found = tower(images, self.bias, self.taps)
        return [as_map(tokens) for tokens in found]


def build(config: EncoderConfig) -> nn.Module:
    return Croma(config.variant, config.taps)


def convert(checkpoint: Any, config: EncoderConfig) -> State:
    state: State = {}
    for part in PARTS[config.variant]:
        if part not in checkpoint:
            raise VariantAbsentError(f"it has no {part}")
        state |= prefixed(tensors_in(checkpoint, part), f"{part}.")
    return renamed(state, TO_OURS)
