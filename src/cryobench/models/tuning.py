"""`speed.winograd`: any network's wide 3x3 convolutions, by Winograd's method on a CPU."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cryobench.models.heads import winograd

# Below these, moving the data or spreading the kernel costs more than is saved.
FEWEST_CHANNELS = 64
FEWEST_PIXELS = 1024
ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")


class WinogradConvolutions(TorchFunctionMode):
    """Within the block, they give the same values but for rounding. The model is not changed."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is torch.conv2d:
            given = dict(zip(ARGUMENTS, args, strict=False), **(kwargs or {}))
            if _pays(given):
                images, weight, bias = (given.get(name) for name in ARGUMENTS[:3])
                return _convolved(images, weight, bias)
        return func(*args, **(kwargs or {}))


def _pays(given: Mapping[str, Any]) -> bool:
    images, weight = given["input"], given["weight"]
    steps = (given.get(name, int(name != "padding")) for name in ARGUMENTS[3:])
    return (
        all(value in (1, (1, 1), [1, 1]) for value in steps)
        and weight.shape[2:] == (3, 3)
        and min(weight.shape[:2]) >= FEWEST_CHANNELS
        and images.ndim == 4
        and images[:, 0].numel() >= FEWEST_PIXELS
        and images.is_cpu
        # Its rounding would be too coarse in bf16.
        and not torch.is_autocast_enabled("cpu")
    )


def _convolved(images: Any, weight: Any, bias: Tensor | None) -> Tensor:
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    kernel = winograd.spread_kernel(weight.detach()).contiguous()
    return winograd.convolve(images, weight, bias, kernel, in_strips=True)
