"""Winograd's F(4x4, 3x3): a 3x3 convolution with a quarter of the multiplications.

A 4x4 block of output depends on a 6x6 block of input. Seen as polynomials, that block and the
kernel are evaluated at 36 points, multiplied there, and interpolated back. So channels are mixed
36 times for 16 pixels, and not 144 times.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from cryobench.models.products import has_slow_blas

OUT, IN = 4, 6
# And infinity. These round less than the usual 0, 1, -1, 2, -2.
POINTS = (0, 1, -1, 0.5, -2)
# Enough for a quick product, and few enough to take little memory.
PIXELS_AT_ONCE = 2**14

# Below these, moving the data or spreading the kernel costs more than is saved. Beside a slow BLAS,
# that moving is dearer.
FEWEST_CHANNELS, FEWEST_WITH_SLOW_BLAS = 128, 256
FEWEST_PIXELS = 400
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


def pays(images: Tensor, weight: Tensor) -> bool:
    """Whether it is quicker than the plain way. In bf16 its rounding would be too coarse."""
    is_eager_fp32 = not (torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"))
    return (
        images.is_cpu
        and is_eager_fp32
        and min(weight.shape[:2]) >= (FEWEST_WITH_SLOW_BLAS if has_slow_blas() else FEWEST_CHANNELS)
        and images[0, 0].numel() >= FEWEST_PIXELS
    )


def _parts(images: Tensor) -> tuple[Tensor, ...]:
    return images.split(max(1, PIXELS_AT_ONCE // images[0, 0].numel()))


def _spread_blocks(images: Tensor, side: int, transform: Tensor) -> Tensor:
    """(N, C, H, W) to (points, blocks, C). Blocks of input overlap, and those of output do not."""
    rim, (height, width) = (side - OUT) // 2, images.shape[-2:]
    padding = 0, 0, rim, rim + -width % OUT, rim, rim + -height % OUT
    padded = F.pad(images.movedim(1, -1), padding) if any(padding) else images.movedim(1, -1)
    blocks = padded.unfold(1, side, OUT).unfold(2, side, OUT).permute(4, 5, 0, 1, 2, 3)
    return (transform @ blocks.reshape(side * side, -1)).view(IN * IN, -1, images.shape[1])


class _Convolution(torch.autograd.Function):
    """With its own gradients, because those of overlapping blocks are slow in autograd."""

    @staticmethod
    def forward(
        context: Any, images: Tensor, weight: Tensor, bias: Tensor, kernel: Tensor
    ) -> Tensor:
        into, _, back = _transforms(images.dtype)
        height, width = images.shape[-2:]
        rows, cols, channels = -(-height // OUT), -(-width // OUT), len(weight)
        result = images.new_empty(len(images), rows, OUT, cols, OUT, channels)
        parts, kept = _parts(images), []
        for part, out in zip(parts, result.split(len(parts[0])), strict=True):
            spread = _spread_blocks(part, IN, into)
            kept += [spread] * context.needs_input_grad[1]
            blocks = back @ (spread @ kernel).flatten(1)
            blocks = blocks.view(OUT, OUT, len(part), rows, cols, channels)
            torch.add(blocks.permute(2, 3, 0, 4, 1, 5), bias, out=out)
        context.save_for_backward(weight, *kept)
        # Detached, or autograd would take it for a view, and refuse a ReLU in place.
        return result.flatten(3, 4).flatten(1, 2)[:, :height, :width].movedim(-1, 1).detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (weight, *kept), (gradient,) = context.saved_tensors, gradients
        _, kernels, back = _transforms(weight.dtype)
        spread = weight.new_zeros(IN * IN, *weight.shape[:2])
        for part, own in zip(kept, _parts(gradient), strict=False):
            spread.baddbmm_(_spread_blocks(own, OUT, back.T).mT, part)
        of_weight = (spread.flatten(1).T @ kernels).view(weight.shape)
        of_images = None
        if context.needs_input_grad[0]:
            turned, no_bias = weight.flip(2, 3), weight.new_zeros(())
            of_images = convolve(
                gradient, turned.transpose(0, 1), no_bias, spread_kernel(turned).mT
            )
        return of_images, of_weight, gradient.sum(dim=(0, 2, 3)), None


def convolve(images: Tensor, weight: Tensor, bias: Tensor, kernel: Tensor) -> Tensor:
    """`F.conv2d(images, weight, bias, padding=1)`, given the weight's `spread_kernel`."""
    return _Convolution.apply(images, weight, bias, kernel)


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
            images, weight, bias = given["input"], given["weight"], given.get("bias")
            steps = (given.get(name, int(name != "padding")) for name in ARGUMENTS[3:])
            is_usual = all(value in (1, (1, 1), [1, 1]) for value in steps) and images.ndim == 4
            if is_usual and weight.shape[2:] == (3, 3) and pays(images, weight):
                bias = weight.new_zeros(len(weight)) if bias is None else bias
                return convolve(images, weight, bias, spread_kernel(weight.detach()))
        return func(*args, **(kwargs or {}))
