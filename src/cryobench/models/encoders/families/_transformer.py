"""What the transformer encoders share: taps, and sine-cosine tables."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from cryobench.models.layers import resize


def layer_norm(eps: float, bias: bool = True) -> Any:
    return partial(nn.LayerNorm, eps=eps, bias=bias)


def blocks(depth: int, width: int, heads: int, **options: Any) -> nn.ModuleList:
    return nn.ModuleList(Block(width, heads, **options) for _ in range(depth))


def tapped(
    layers: Iterable[nn.Module], tokens: Tensor, taps: Sequence[int], *more: Any
) -> list[Tensor]:
    """The tokens after each tap. Layers beyond the last are not run."""
    found = []
    for index, layer in zip(range(taps[-1] + 1), layers, strict=False):
        tokens = layer(tokens, *more)
        if index in taps:
            found.append(tokens)
    return found


def as_map(tokens: Tensor) -> Tensor:
    """(N, side x side, C) in row-major order to (N, C, side, side)."""
    side = math.isqrt(tokens.shape[1])
    return tokens.transpose(1, 2).unflatten(2, (side, side)).contiguous()


def whole_patches(images: Tensor, patch: int) -> Tensor:
    """Stretched to the nearest whole number of patches. Dropping the rest would shift the maps."""
    return resize(images, [patch * max(round(side / patch), 1) for side in images.shape[-2:]])


def sincos(width: int, positions: Tensor) -> Tensor:
    """For each position, width / 2 sines and then as many cosines."""
    frequencies = 1 / 10_000 ** (torch.arange(width // 2, dtype=positions.dtype) / (width / 2))
    angles = positions[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=1)


def grid_positions(side: int) -> tuple[Tensor, Tensor]:
    """The row and the column of each token."""
    index = torch.arange(side * side)
    return (index // side).float(), (index % side).float()


def plain_vit(bands: int, width: int, depth: int, heads: int, **options: Any) -> Any:
    return VisionTransformer(
        in_chans=bands, embed_dim=width, depth=depth, num_heads=heads, num_classes=0, **options
    )


class TappedViT(nn.Module):
    """A timm ViT or BEiT. `table` replaces its learned positions, for the patch tokens."""

    def __init__(
        self, vit: Any, taps: Sequence[int], norm_last: bool = False, table: Tensor | None = None
    ) -> None:
        super().__init__()
        self.vit, self.taps = vit, list(taps)
        if not norm_last:
            vit.norm = nn.Identity()
        if table is not None:
            del vit.pos_embed
            with_class_token = torch.cat([torch.zeros_like(table[:1]), table])
            vit.register_buffer("pos_embed", with_class_token[None], persistent=False)

    def forward(self, images: Tensor) -> list[Tensor]:
        *maps, last = self.vit.forward_intermediates(
            images, indices=self.taps, norm=False, stop_early=True, intermediates_only=True
        )
        return [*maps, self.vit.norm(last.movedim(1, -1)).movedim(-1, 1).contiguous()]
