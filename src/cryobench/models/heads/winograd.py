"""A 3x3 convolution with a quarter of the multiplications: Winograd's F(4x4, 3x3), after Lavin and
Gray (2016). cuDNN picks such methods itself, but torch has none for a CPU.

A 4x4 block of output depends on a 6x6 block of input. Seen as polynomials, that block and the
kernel are evaluated at 36 points, multiplied there, and interpolated back. So channels are mixed
36 times for 16 pixels, and not 144 times.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

OUT, IN = 4, 6
# And infinity. These round less than the usual 0, 1, -1, 2, -2.
POINTS = (0, 1, -1, 0.5, -2)
# Blocks at once: enough for a quick product, and few enough for memory to be reused.
BLOCKS_AT_ONCE = 400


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


def _spread_blocks(images: Tensor, side: int, transform: Tensor) -> Tensor:
    """(N, C, H, W) to (points, blocks, C). Blocks of input overlap, and those of output do not."""
    rim, (height, width) = (side - OUT) // 2, images.shape[-2:]
    padding = 0, 0, rim, rim + -width % OUT, rim, rim + -height % OUT
    padded = F.pad(images.movedim(1, -1), padding)
    blocks = padded.unfold(1, side, OUT).unfold(2, side, OUT).permute(4, 5, 0, 1, 2, 3)
    return (transform @ blocks.reshape(side * side, -1)).view(IN * IN, -1, images.shape[1])


def _images_at_once(images: Tensor) -> int:
    return max(1, BLOCKS_AT_ONCE * OUT * OUT // images[0, 0].numel())


class _Convolution(torch.autograd.Function):
    """With its own gradients, because autograd would keep every spread block."""

    @staticmethod
    def forward(
        context: Any, images: Tensor, weight: Tensor, bias: Tensor, kernel: Tensor
    ) -> Tensor:
        context.save_for_backward(images, weight)
        into, _, back = _transforms(images.dtype)
        height, width = images.shape[-2:]
        rows, cols, channels = -(-height // OUT), -(-width // OUT), len(weight)
        result = images.new_empty(len(images), rows, OUT, cols, OUT, channels)
        step = _images_at_once(images)
        for part, out in zip(images.split(step), result.split(step), strict=True):
            blocks = back @ (_spread_blocks(part, IN, into) @ kernel).flatten(1)
            blocks = blocks.view(OUT, OUT, -1, rows, cols, channels).permute(2, 3, 0, 4, 1, 5)
            torch.add(blocks, bias, out=out)
        return result.flatten(3, 4).flatten(1, 2)[:, :height, :width].movedim(-1, 1)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor, Tensor, None]:
        (images, weight), (gradient,) = context.saved_tensors, gradients
        into, kernels, back = _transforms(images.dtype)
        spread, step = weight.new_zeros(IN * IN, *weight.shape[:2]), _images_at_once(images)
        for part, own in zip(images.split(step), gradient.split(step), strict=True):
            spread.baddbmm_(_spread_blocks(own, OUT, back.T).mT, _spread_blocks(part, IN, into))
        of_weight = (spread.flatten(1).T @ kernels).view(weight.shape)
        of_images = None
        if context.needs_input_grad[0]:
            turned, no_bias = weight.flip(2, 3), weight.new_zeros(())
            kernel = spread_kernel(turned).mT
            of_images = convolve(gradient, turned.transpose(0, 1), no_bias, kernel)
        return of_images, of_weight, gradient.sum(dim=(0, 2, 3)), None


def convolve(images: Tensor, weight: Tensor, bias: Tensor, kernel: Tensor) -> Tensor:
    """`F.conv2d(images, weight, bias, padding=1)`, given the weight's `spread_kernel`."""
    return _Convolution.apply(images, weight, bias, kernel)
