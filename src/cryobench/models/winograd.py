"""Winograd's F(4x4, 3x3): a 3x3 convolution with a quarter of the multiplications.

A 4x4 block of output depends on a 6x6 block of input. Seen as polynomials, that block and the
kernel are evaluated at 36 points, multiplied there, and interpolated back. So channels are mixed
36 times for 16 pixels, and not 144 times.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

OUT, IN = 4, 6
# And infinity. These round less than the usual 0, 1, -1, 2, -2.
POINTS = (0, 1, -1, 0.5, -2)
# Blocks at once: enough for a quick product, and few enough for memory to be reused.
BLOCKS_AT_ONCE = 400
# Few enough to stay in the processor's cache.
BLOCKS_IN_A_STRIP = 128

# Below these, moving the data or spreading the kernel costs more than is saved.
FEWEST_CHANNELS = 64
FEWEST_PIXELS = 1024
ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")


@cache
def _transforms(dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """For flattened input blocks, kernels and output blocks."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(POINTS, terms, increasing=True), np.eye(terms)[-1]])

    matrices = np.linalg.inv(evaluation(IN)).T, evaluation(3), evaluation(OUT).T
    inputs, kernels, outputs = (torch.tensor(np.kron(m, m), dtype=dtype) for m in matrices)
    return inputs, kernels, outputs


def spread_kernel(weight: Tensor) -> Tensor:
    """(out, in, 3, 3) to one (in, out) matrix for each point."""
    spread = _transforms(weight.dtype)[1] @ weight.reshape(-1, 9).T
    return spread.view(IN * IN, *weight.shape[:2]).mT


class _Part(NamedTuple):
    """Some images of a batch, and the rows of blocks from `first` up to `last` in them."""

    images: slice
    first: int
    last: int


def _parts(images: Tensor, in_strips: bool) -> list[_Part]:
    rows, cols = (-(-side // OUT) for side in images.shape[-2:])
    blocks = BLOCKS_IN_A_STRIP if in_strips else BLOCKS_AT_ONCE
    step = max(1, blocks * OUT * OUT // images[0, 0].numel())
    height = max(1, blocks // cols) if in_strips else rows
    return [
        _Part(slice(start, start + step), first, min(first + height, rows))
        for start in range(0, len(images), step)
        for first in range(0, rows, height)
    ]


def _spread_blocks(images: Tensor, part: _Part, side: int, transform: Tensor) -> Tensor:
    """(N, C, H, W) to (points, blocks, C). Blocks of input overlap, and those of output do not."""
    rim, (height, width) = (side - OUT) // 2, images.shape[-2:]
    top, bottom = part.first * OUT - rim, part.last * OUT + rim
    padding = 0, 0, rim, rim + -width % OUT, max(-top, 0), max(bottom - height, 0)
    padded = F.pad(images[part.images, :, max(top, 0) : bottom].movedim(1, -1), padding)
    blocks = padded.unfold(1, side, OUT).unfold(2, side, OUT).permute(4, 5, 0, 1, 2, 3)
    return (transform @ blocks.reshape(side * side, -1)).view(IN * IN, -1, images.shape[1])


class _Convolution(torch.autograd.Function):
    """With its own gradients, because autograd would keep every spread block."""

    @staticmethod
    def forward(
        context: Any, images: Tensor, weight: Tensor, bias: Tensor, kernel: Tensor, in_strips: bool
    ) -> Tensor:
        context.save_for_backward(images, weight)
        context.in_strips = in_strips
        into, _, back = _transforms(images.dtype)
        height, width = images.shape[-2:]
        rows, cols, channels = -(-height // OUT), -(-width // OUT), len(weight)
        result = images.new_empty(len(images), rows, OUT, cols, OUT, channels)
        for part in _parts(images, in_strips):
            out = result[part.images, part.first : part.last]
            blocks = back @ (_spread_blocks(images, part, IN, into) @ kernel).flatten(1)
            blocks = blocks.view(OUT, OUT, *out.shape[:2], cols, channels)
            torch.add(blocks.permute(2, 3, 0, 4, 1, 5), bias, out=out)
        # Detached, or autograd would take it for a view, and refuse a ReLU in place.
        return result.flatten(3, 4).flatten(1, 2)[:, :height, :width].movedim(-1, 1).detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (images, weight), (gradient,) = context.saved_tensors, gradients
        into, kernels, back = _transforms(images.dtype)
        spread = weight.new_zeros(IN * IN, *weight.shape[:2])
        for part in _parts(images, context.in_strips):
            own = _spread_blocks(gradient, part, OUT, back.T)
            spread.baddbmm_(own.mT, _spread_blocks(images, part, IN, into))
        of_weight = (spread.flatten(1).T @ kernels).view(weight.shape)
        of_images = None
        if context.needs_input_grad[0]:
            turned, no_bias = weight.flip(2, 3), weight.new_zeros(())
            kernel = spread_kernel(turned).mT
            of_images = convolve(
                gradient, turned.transpose(0, 1), no_bias, kernel, context.in_strips
            )
        return of_images, of_weight, gradient.sum(dim=(0, 2, 3)), None, None


def convolve(
    images: Tensor, weight: Tensor, bias: Tensor, kernel: Tensor, in_strips: bool = False
) -> Tensor:
    """`F.conv2d(images, weight, bias, padding=1)`, given the weight's `spread_kernel`.

    `in_strips` is quicker for large maps. It rounds otherwise, so UPerNet does not use it.
    """
    return _Convolution.apply(images, weight, bias, kernel, in_strips)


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
    kernel = spread_kernel(weight.detach()).contiguous()
    return convolve(images, weight, bias, kernel, in_strips=True)
