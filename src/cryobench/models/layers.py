"""Layers that heads and encoders share, and a stem that takes more bands than it was made for."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cryobench.config.training import LayerKind
from cryobench.core.bands import RGB, canonical
from cryobench.core.errors import CryobenchError

T = TypeVar("T")
Convolution = Callable[..., Tensor]
# From a convolution's weight and bias to the function that applies them.
Maker = Callable[[Tensor, Tensor], Convolution]


class Foldable(nn.Module):
    """A block that inference can do in fewer steps, with weights that are prepared only once."""

    is_folded = False

    def fold(self, is_folded: bool) -> None:
        self.is_folded = is_folded
        self.prepared: dict[object, Any] = {}

    def once(self, name: object, prepare: Callable[[], T]) -> T:
        if name not in self.prepared:
            self.prepared[name] = prepare()
        return self.prepared[name]


@contextmanager
def folded(model: nn.Module) -> Iterator[None]:
    """Within this block no weight may change."""
    blocks = [module for module in model.modules() if isinstance(module, Foldable)]
    blocks = [block for block in blocks if not block.is_folded]
    for block in blocks:
        block.fold(True)
    try:
        yield
    finally:
        for block in blocks:
            block.fold(False)


def with_batch_norm(convolution: Any, norm: Any) -> tuple[Tensor, Tensor]:
    """The weight and bias of both as one: in inference, batch norm is a scale and a shift."""
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    bias = 0 if convolution.bias is None else convolution.bias
    shift = (bias - norm.running_mean) * scale + norm.bias
    return convolution.weight * scale[:, None, None, None], shift


def as_computed(weight: Tensor) -> Tensor:
    """In the type and the layout into which each use would otherwise copy it."""
    kind = weight.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
    layout = quick_layout(weight) if weight.ndim == 4 else torch.contiguous_format
    return weight.to(dtype).contiguous(memory_format=layout)


class ConvBnRelu(nn.Sequential, Foldable):
    """A convolution, batch norm and ReLU."""

    def __init__(self, inputs: int, outputs: int, kernel: int) -> None:
        # Batch norm makes the bias redundant, but the published parameter counts include it.
        super().__init__(
            nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
        )

    def forward(self, features: Tensor) -> Tensor:
        return self.run(plain_convolution, features)

    def run(self, make: Maker, *inputs: Tensor) -> Tensor:
        """Training makes the convolution anew in each step, so gradients reach its parameters."""
        layers: list[Any] = list(self)
        convolution, norm, relu = layers
        if not self.is_folded:
            return relu(norm(make(convolution.weight, convolution.bias)(*inputs)))
        layer = self.once("layer", lambda: make(*map(as_computed, with_batch_norm(*layers[:2]))))
        return relu(layer(*inputs))


def plain_convolution(weight: Tensor, bias: Tensor) -> Convolution:
    return partial(F.conv2d, weight=weight, bias=bias, padding=weight.shape[-1] // 2)


def layers_of(network: nn.Module, kinds: Sequence[LayerKind]) -> list[nn.Module]:
    """A network has a first stage only if it says which layers that is."""

    def kind(layer: nn.Module) -> LayerKind | None:
        if isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels > 1:
            return "depthwise"
        return "batch_norm" if isinstance(layer, nn.BatchNorm2d) else None

    first = getattr(network, "first_stage", []) if "first_stage" in kinds else []
    return [*first, *(layer for layer in network.modules() if kind(layer) in kinds)]


def quick_layout(features: Tensor) -> torch.memory_format:
    """Channels last suits convolutions, but on MPS some versions get its gradients wrong."""
    return torch.contiguous_format if features.is_mps else torch.channels_last


def as_logits(values: Tensor) -> Tensor:
    """In at least fp32, and a class at a time, in which order a few are enlarged soonest."""
    exact = torch.promote_types(values.dtype, torch.float32)
    return values.to(exact, memory_format=torch.contiguous_format).contiguous()


def double_conv(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(ConvBnRelu(inputs, outputs, 3), ConvBnRelu(outputs, outputs, 3))


def doubling(width: int) -> nn.ConvTranspose2d:
    return nn.ConvTranspose2d(width, width, kernel_size=2, stride=2)


def resize(features: Tensor, size: Sequence[int]) -> Tensor:
    if tuple(features.shape[-2:]) == tuple(size):
        return features
    return F.interpolate(features, size=tuple(size), mode="bilinear", align_corners=False)


@torch.no_grad()
def widen(encoder: nn.Module, bands: Sequence[str]) -> None:
    """Give the first layer an input for each band.

    Red, green and blue keep their own kernels, and any other band gets the mean of the three.
    Zeros would hide it from a frozen encoder. All are scaled by 3 / bands, so that the layer's
    output stays as large as it was in pre-training.
    """
    found = [m for m in encoder.modules() if isinstance(m, nn.Conv2d) and m.in_channels == len(RGB)]
    if len(found) != 1 or found[0].groups != 1:
        raise CryobenchError(
            f"`bands: all` widens the one convolution that takes 3 channels, and this encoder has "
            f"{len(found)}. Set `bands: own` in its block under `encoders`"
        )
    [layer] = found
    colours = dict(zip(RGB, layer.weight.unbind(1), strict=True))
    kernels = [colours.get(canonical(band), layer.weight.mean(dim=1)) for band in bands]
    layer.weight = nn.Parameter(torch.stack(kernels, dim=1) * (len(RGB) / len(bands)))
    layer.in_channels = len(bands)
    # transformers' embeddings check their input against this.
    for module in encoder.modules():
        if layer in module.modules() and hasattr(module, "num_channels"):
            vars(module)["num_channels"] = len(bands)
