"""Small steps from which the converters are made. None changes the checkpoint that it is given."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from cryobench.core.errors import WeightsError
from cryobench.core.progress import log

State = dict[str, Tensor]

VIT_PARTS = ("cls_token", "pos_embed", "patch_embed", "blocks")
# What masked pre-training needs beyond the encoder, and a final norm that no tap reads.
MAE_EXTRAS = r"mask_token|decoder|norm\."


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
