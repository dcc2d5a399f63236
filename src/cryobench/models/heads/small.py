"""The small heads: a linear one, which shows what an encoder's features hold without any help,
and a narrow feature pyramid."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cryobench.models.heads import Shapes
from cryobench.models.layers import ConvBnRelu, resize

TINY_VARIANCE = 1e-12
# Maps of one size are made a pyramid by these factors, shallow to deep.
PLAIN_SCALES = (4, 2, 1)
# No level is made finer than this stride.
FINEST_STRIDE = 2


class LinearHead(nn.Module):
    """One linear classifier over all the maps, each standardised and resized to the finest.

    Resizing is linear too, so each map is classified while it is still small.
    """

    def __init__(self, shapes: Shapes, width: int, classes: int) -> None:
        super().__init__()
        self.levels = nn.ModuleList(
            nn.Sequential(
                nn.BatchNorm2d(channels, affine=False),
                nn.Conv2d(channels, classes, 1, bias=level == 0),
            )
            for level, channels in enumerate(shapes.widths)
        )

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        logits, *coarser = (level(m) for level, m in zip(self.levels, maps, strict=True))
        return sum((resize(part, logits.shape[-2:]) for part in coarser), logits)


class _DampedClassifier(nn.Conv2d):
    """Standardises by the moments of all batches so far, and then classifies.

    Each deviation gets the typical one added in quadrature. Batch norm would blow a channel that
    seldom fires up to the size of the rest, and the classifier would then follow its noise.
    """

    mean: Tensor
    variance: Tensor
    batches: Tensor

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__(channels, classes, 1)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("variance", torch.ones(channels))
        self.register_buffer("batches", torch.zeros(()))

    def forward(self, features: Tensor) -> Tensor:
        if self.training:
            self._note(features.detach().to(self.mean.dtype))
        scale = (self.variance + self.variance.sqrt().mean() ** 2 + TINY_VARIANCE).rsqrt()
        centred = features - self.mean[:, None, None]
        return F.conv2d(centred, self.weight * scale[:, None, None], self.bias)

    def _note(self, features: Tensor) -> None:
        mean = features.mean(dim=(0, 2, 3))
        variance = (features - mean[:, None, None]).square_().mean(dim=(0, 2, 3))
        self.batches += 1
        share = 1 / self.batches
        self.variance.lerp_(variance + (1 - share) * (mean - self.mean) ** 2, share)
        self.mean.lerp_(mean, share)


class DampedLinearHead(LinearHead):
    """The linear head for features that are computed once."""

    def __init__(self, shapes: Shapes, width: int, classes: int) -> None:
        super().__init__(shapes, width, classes)
        self.levels = nn.ModuleList(_DampedClassifier(n, classes) for n in shapes.widths)


class LightHead(nn.Module):
    """A feature pyramid (Lin et al., 2017), for a small share of UPerNet's operations. From the
    deepest map to the finest, it narrows each, adds what came before, and convolves."""

    def __init__(self, shapes: Shapes, width: int, classes: int) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(ConvBnRelu(channels, width, 1) for channels in shapes.widths)
        self.smoothing = nn.ModuleList(ConvBnRelu(width, width, 3) for _ in shapes.widths)
        self.classifier = nn.Conv2d(width, classes, 1)
        most = max(shapes.image[1] // shapes.maps[0][1] // FINEST_STRIDE, 1)
        scales = PLAIN_SCALES if shapes.is_plain else ()
        self.scales = [min(scale, most) for scale in scales] + [1] * len(shapes.maps)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        above: list[Tensor] = []
        for level in reversed(range(len(maps))):
            size = [side * self.scales[level] for side in maps[level].shape[-2:]]
            total = resize(self.laterals[level](maps[level]), size)
            above = [self.smoothing[level](sum((resize(part, size) for part in above), total))]
        return self.classifier(above[0])
