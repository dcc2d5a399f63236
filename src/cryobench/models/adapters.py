"""Low-rank adapters (LoRA; Hu et al., 2021) on the projections of an encoder's attention.

They are parametrisations of the weights, not wrappers of the layers. Swin, BEiT and torch's own
attention read a layer's weight without calling the layer, and would pass a wrapper by in silence.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from cryobench.core.errors import CryobenchError
from cryobench.models.spec import AdapterSpec


class LowRank(nn.Module):
    """Adds the product of two thin matrices to a weight. It starts by adding nothing."""

    def __init__(self, weight: Tensor, spec: AdapterSpec) -> None:
        super().__init__()
        outputs, inputs = weight.shape
        bound = 1 / math.sqrt(inputs)
        self.down = nn.Parameter(torch.empty(spec.rank, inputs).uniform_(-bound, bound))
        self.up = nn.Parameter(torch.zeros(outputs, spec.rank))
        self.scale = spec.alpha / spec.rank

    def forward(self, weight: Tensor) -> Tensor:
        # In the weight's own precision, so that merging changes no logit under bf16 either.
        with torch.autocast("cpu" if weight.is_meta else weight.device.type, enabled=False):
            return torch.addmm(weight, self.up, self.down, alpha=self.scale)


def attention_weights(encoder: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Each projection of attention, as a layer and the name of its weight.

    Attention is known by its name: that of its class, or the one it has in the encoder.
    """
    seen: set[nn.Module] = set()
    for path, block in encoder.named_modules():
        if "attention" in type(block).__name__.lower() or path.endswith(("attn", "attention")):
            for layer in (layer for layer in block.modules() if layer not in seen):
                seen.add(layer)
                if isinstance(layer, nn.Linear):
                    yield layer, "weight"
                elif isinstance(layer, nn.MultiheadAttention) and layer.in_proj_weight is not None:
                    yield layer, "in_proj_weight"


def add_adapters(encoder: nn.Module, spec: AdapterSpec) -> None:
    if not (weights := list(attention_weights(encoder))):
        raise CryobenchError("the encoder has no attention, so it takes no adapters")
    for layer, name in weights:
        parametrize.register_parametrization(layer, name, LowRank(getattr(layer, name), spec))


def adapter_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """By their names in the model's state dict."""
    return {
        f"{path}.{name}": parameter
        for path, module in model.named_modules()
        if isinstance(module, LowRank)
        for name, parameter in module.named_parameters()
    }


def merge_adapters(encoder: nn.Module) -> None:
    """Fold each adapter into its weight, which leaves the plain encoder with the same output."""
    for layer, name in list(attention_weights(encoder)):
        if parametrize.is_parametrized(layer, name):
            parametrize.remove_parametrizations(layer, name)
