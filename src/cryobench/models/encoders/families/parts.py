"""What the families are made from: tapped transformers, and the steps of their converters.

No step changes the checkpoint that it is given. timm takes seconds to import, so it waits until a
transformer is built.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cryobench.core.errors import WeightsError
from cryobench.core.progress import log
from cryobench.models.layers import resize

State = dict[str, Tensor]

VIT_PARTS = ("cls_token", "pos_embed", "patch_embed", "blocks")
# What masked pre-training needs beyond the encoder, and a final norm that no tap reads.
MAE_EXTRAS = r"mask_token|decoder|norm\."


def layer_norm(eps: float, bias: bool = True) -> Any:
    return partial(nn.LayerNorm, eps=eps, bias=bias)


def blocks(depth: int, width: int, heads: int, **options: Any) -> nn.ModuleList:
    from timm.models.vision_transformer import Block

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
    from timm.models.vision_transformer import VisionTransformer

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


def tensors_in(checkpoint: Any, nesting: str = "") -> State:
    """The state dict under `nesting`, or at the top as in copies that hold only the encoder."""
    found = checkpoint.get(nesting, checkpoint) if isinstance(checkpoint, Mapping) else None
    items = found.items() if isinstance(found, Mapping) else ()
    state = {key: value for key, value in items if isinstance(value, Tensor)}
    if not state:
        raise WeightsError(
            f"it has no tensors under '{nesting}'" if nesting else "it has no tensors"
        )
    return state


def under(state: State, prefix: str) -> State:
    return {key.removeprefix(prefix): t for key, t in state.items() if key.startswith(prefix)}


def without(state: State, pattern: str) -> State:
    return {key: tensor for key, tensor in state.items() if not re.match(pattern, key)}


def encoder_parts(state: State, parts: Sequence[str], extras: str) -> State:
    """For files with no prefix to tell the encoder from the rest.

    Everything within `parts` is kept, so a stray tensor there fails the load. Other modules are
    pre-training's; those that `extras` does not foresee are named in a warning.
    """
    kept = {key: tensor for key, tensor in state.items() if key.split(".")[0] in parts}
    others = {key.split(".")[0] for key in without(state, extras) if key not in kept}
    if kept and others:
        log.warning("not part of the encoder, and left out: %s", ", ".join(sorted(others)))
    return kept


def renamed(state: State, rules: Mapping[str, str]) -> State:
    """Apply each regular expression to each key, in order."""
    result: State = {}
    for original, tensor in state.items():
        key = original
        for pattern, replacement in rules.items():
            key = re.sub(pattern, replacement, key)
        if key in result:
            raise WeightsError(f"it holds {original} under two names")
        result[key] = tensor
    return result


def prefixed(state: State, prefix: str) -> State:
    return {prefix + key: tensor for key, tensor in state.items()}


def fused_attention(state: State) -> State:
    """Separate q, k and v projections as the one that timm's blocks have."""
    state = dict(state)
    for query in [key for key in state if ".attn.q." in key]:
        names = [query.replace(".q.", f".{part}.") for part in "qkv"]
        # Otherwise they stay as they are, and the strict load names them.
        if all(name in state and state[name].shape == state[query].shape for name in names):
            state[query.replace(".q.", ".qkv.")] = torch.cat([state.pop(name) for name in names])
    return state
