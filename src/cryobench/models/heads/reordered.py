"""UPerNet's own function and parameters, computed in a cheaper order.

1. The fusion layer and the pooling's bottleneck convolve maps that were first upsampled. Both
   steps are linear, so the channels are mixed while a map is still small, once for each of the
   kernel's nine taps. Only then are the taps upsampled, shifted and added. Bilinear upsampling
   is separable, so that is one small product for the columns and one for the rows.
2. The neck ends in a transposed convolution, and a 1x1 convolution follows at once. Their product
   is one transposed convolution.
3. On a CPU, the large 3x3 convolutions that remain are done by Winograd's method.

The private functions each take a convolution's weight and bias, and return what applies
them in the cheaper way. `ConvBnRelu.run` puts batch norm and ReLU after that.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cryobench.models import winograd
from cryobench.models.heads import Shapes
from cryobench.models.heads.upernet import POOL_BINS, UPerNet, average_into_bins
from cryobench.models.layers import Convolution, plain_convolution, quick_layout, resize


class ReorderedUPerNet(UPerNet):
    """The UPerNet that is trained and run. It gives what the plain one gives, sooner."""

    # Indexing a ModuleList would lose the blocks' type.
    laterals: Any
    smoothing: Any
    pyramid_pooling: Any

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        # Each step is then a plain matrix product over the channels.
        maps = [own.contiguous(memory_format=quick_layout(own)) for own in maps]
        top_down = self._pool(self.neck[-1](maps[-1]))
        levels = [top_down]
        for level in reversed(range(len(self.laterals))):
            lateral = self._lateral(level, maps[level])
            top_down = lateral + resize(top_down, lateral.shape[-2:])
            levels.insert(0, self.smoothing[level].run(_three_by_three, top_down))
        return self.classifier(self.dropout(self._convolve_together(self.fusion, levels)))

    def _pool(self, features: Tensor) -> Tensor:
        branches = zip(POOL_BINS, self.pyramid_pooling.branches, strict=True)
        pooled = [b.run(_one_by_one, average_into_bins(features, n)) for n, b in branches]
        return self._convolve_together(self.pyramid_pooling.bottleneck, [features, *pooled])

    def _convolve_together(self, block: Any, maps: Sequence[Tensor]) -> Tensor:
        return block.run(partial(_after_upsampling, [m.shape[1] for m in maps]), *maps)

    def _lateral(self, level: int, features: Tensor) -> Tensor:
        neck = self.neck[level]
        *first, last = neck if isinstance(neck, nn.Sequential) else [neck]
        for layer in first:
            features = layer(features)
        if isinstance(last, nn.ConvTranspose2d):
            return self.laterals[level].run(partial(_after_doubling, last), features)
        return self.laterals[level].run(_one_by_one, last(features))


def build(shapes: Shapes, width: int, classes: int) -> nn.Module:
    return ReorderedUPerNet(shapes.widths, classes, width, shapes.is_plain)


def _one_by_one(weight: Tensor, bias: Tensor) -> Convolution:
    return lambda x: F.linear(x.movedim(1, -1), weight.flatten(1), bias).movedim(-1, 1)


def _three_by_three(weight: Tensor, bias: Tensor) -> Convolution:
    kernel = None

    def apply(x: Tensor) -> Tensor:
        nonlocal kernel
        if not winograd.pays(x, weight):
            return plain_convolution(weight, bias)(x)
        kernel = winograd.spread_kernel(weight.detach()) if kernel is None else kernel
        return winograd.convolve(x, weight, bias, kernel)

    return apply


def _after_doubling(doubling: Any, weight: Tensor, bias: Tensor) -> Convolution:
    """Reordering 2. Each input pixel gives a 2x2 block of output."""
    mixing = weight.flatten(1)
    product = (mixing @ doubling.weight.permute(2, 3, 1, 0).contiguous()).flatten(0, 2)
    offset = (mixing @ doubling.bias + bias).repeat(4)

    def apply(x: Tensor) -> Tensor:
        blocks = F.linear(x.movedim(1, -1), product, offset).unflatten(-1, (2, 2, -1))
        return blocks.transpose(2, 3).flatten(3, 4).flatten(1, 2).movedim(-1, 1)

    return apply


def _after_upsampling(widths: list[int], weight: Tensor, bias: Tensor) -> Convolution:
    """Reordering 1: a 3x3 convolution over maps that are resized to the first and concatenated."""
    first, *others = weight.split(widths, dim=1)
    at_full_size = _three_by_three(first, bias)
    # For each map and row of the kernel: (kernel column x out, in).
    mixings = [part.permute(2, 3, 0, 1).flatten(1, 2) for part in others]

    def apply(full: Tensor, *small: Tensor) -> Tensor:
        result = at_full_size(full)
        if not small:
            return result
        number, channels, height, width = result.shape
        widened: list[Tensor] = []
        row_maps: list[Tensor] = []
        for x, mixing in zip(small, mixings, strict=True):
            columns = _shifted_upsampling(x.shape[3], width, result).permute(1, 2, 0).flatten(1)
            row_maps += _shifted_upsampling(x.shape[2], height, result).unbind()
            for kernel_row in mixing:
                taps = F.linear(x.movedim(1, -1), kernel_row).view(-1, 3 * x.shape[3], channels)
                wide = torch.bmm(columns.expand(len(taps), -1, -1), taps)
                widened.append(wide.view(number, -1, width * channels))
        rows = torch.cat(row_maps, dim=1).expand(number, -1, -1)
        total = (
            result.movedim(1, -1).reshape(number, height, -1).baddbmm(rows, torch.cat(widened, 1))
        )
        return total.view(number, height, width, channels).movedim(-1, 1)

    return apply


def _shifted_upsampling(small: int, large: int, like: Tensor) -> Tensor:
    """(3, large, small): linear interpolation, as each tap of a zero-padded kernel sees it."""
    identity = torch.eye(small, dtype=like.dtype, device=like.device)
    padded = F.pad(resize(identity[None, None], (large, small))[0, 0], (0, 0, 1, 1))
    return torch.stack([padded[tap : tap + large] for tap in range(3)]).to(like.dtype)
