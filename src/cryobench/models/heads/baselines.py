"""A random forest, a threshold and a logistic regression as heads, so that they are stored, tested
and mapped as a network is. The learners in training/ fill in their tensors."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from cryobench.models.encoders.families.pixels import RADII, LocalStatistics, local_mean
from cryobench.models.heads import Shapes
from cryobench.models.layers import resize

DEPTH = 12
# In a map's own pixels.
CONTEXT_RADIUS = 3
# So that the nodes which they have reached stay in the processor's cache.
PIXELS_AT_ONCE = 8192
LEAST_CHANCE = 1e-4
# Well above what standardising a band in float32, and undoing that, changes of it.
ROUNDING = 1e-5


def _fitted(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape), requires_grad=False)


class Forest(nn.Module):
    """Trees that are all complete to `DEPTH`, so that every pixel takes the same steps.

    A tree's root is node 1. From node n a pixel goes to 2n, or to 2n + 1 if its feature is above
    the node's threshold. The trees' votes are averaged, and multiplied by `prior`.
    """

    features: Tensor

    def __init__(self, shapes: Shapes, trees: int, classes: int) -> None:
        super().__init__()
        self.register_buffer("features", torch.zeros(trees, 2**DEPTH, dtype=torch.int64))
        self.thresholds, self.votes = _fitted(trees, 2**DEPTH), _fitted(trees, 2**DEPTH, classes)
        self.prior = _fitted(classes)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        pixels = maps[0].movedim(1, -1)
        rows = pixels.flatten(0, -2)
        parts = rows.split(PIXELS_AT_ONCE) if rows.is_cpu else [rows]
        chances = torch.cat([self._voted(part.T.contiguous()) for part in parts]) * self.prior
        logits = (chances / chances.sum(1, keepdim=True) + LEAST_CHANCE).log()
        return logits.view(*pixels.shape[:-1], -1).movedim(-1, 1)

    def _voted(self, values: Tensor) -> Tensor:
        """From (features, pixels) to (pixels, classes)."""
        nodes = self.features.new_ones(len(self.features), values.shape[1])
        for _ in range(DEPTH):
            asked = values.gather(0, self.features.gather(1, nodes))
            nodes = (asked > self.thresholds.gather(1, nodes)).long().add_(nodes, alpha=2)
        leaves = (nodes - 2**DEPTH)[..., None].expand(-1, -1, len(self.prior))
        return self.votes.gather(1, leaves).mean(0)


class Threshold(nn.Module):
    """Cuts one band, or the normalised difference of two, into an interval for each class.

    `bands` has the same number twice for a lone band. A value on a cut is in the interval below
    it. `mean` and `std` give the bands their own units back.
    """

    bands: Tensor

    def __init__(self, shapes: Shapes, width: int, classes: int) -> None:
        super().__init__()
        self.register_buffer("bands", torch.zeros(2, dtype=torch.int64))
        self.mean, self.std = _fitted(shapes.widths[0]), _fitted(shapes.widths[0])
        self.cuts, self.logits = _fitted(classes - 1), _fitted(classes, classes)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        return self.logits[self.intervals(maps[0].movedim(1, -1))].movedim(-1, 1)

    def intervals(self, pixels: Tensor) -> Tensor:
        """Of standardised pixels, whose bands are on the last axis."""
        return (self.index(pixels)[..., None] > self.cuts + self.precision() / 8).sum(-1)

    def index(self, pixels: Tensor) -> Tensor:
        """A difference is 0 where its bands add up to 0."""
        values = pixels.index_select(-1, self.bands) * self.std[self.bands] + self.mean[self.bands]
        first, second = values.unbind(-1)
        total = first + second
        difference = torch.where(total.abs() > self._rounding(), (first - second) / total, 0)
        return torch.where(self.bands[0] == self.bands[1], first, difference)

    def precision(self) -> Tensor:
        """Values of the index that lie closer than this may differ only by rounding."""
        return torch.where(self.bands[0] == self.bands[1], self._rounding(), ROUNDING)

    def _rounding(self) -> Tensor:
        return ROUNDING * (self.mean.abs() + self.std)[self.bands].max()


class Logistic(nn.Module):
    """Linear in the image's local statistics, the encoder's maps, and the local means of all but
    the deepest of those, each enlarged to the image.

    Means and enlarging are linear too, so they are taken of a few logits and not of many features.
    """

    reads_image = True

    def __init__(self, shapes: Shapes, width: int, classes: int) -> None:
        super().__init__()
        self.statistics = LocalStatistics(RADII)
        self.widths = [shapes.image[0] * (1 + 2 * len(RADII)), *shapes.widths, *shapes.widths[:-1]]
        self.weight, self.bias = _fitted(sum(self.widths), classes), _fitted(classes)

    def features(self, maps: Sequence[Tensor], images: Tensor) -> Iterator[Tensor]:
        return (local_mean(own, radius) for own, radius in self._parts(maps, images))

    def forward(self, maps: Sequence[Tensor], images: Tensor) -> Tensor:
        # The bias undoes the features' large means, which bf16 would not survive.
        with torch.autocast(images.device.type, enabled=False):
            logits = self.bias[:, None, None]
            parts = zip(self._parts(maps, images), self.weight.split(self.widths), strict=True)
            for (own, radius), weight in parts:
                part = local_mean((own.movedim(1, -1) @ weight).movedim(-1, 1), radius)
                logits = logits + resize(part.contiguous(), images.shape[-2:])
            return logits

    def _parts(self, maps: Sequence[Tensor], images: Tensor) -> list[tuple[Tensor, int]]:
        """Each with the radius of its mean."""
        exact = [own.to(torch.float32, memory_format=torch.channels_last) for own in maps]
        plain = [(own, 0) for own in (*self.statistics(images), *exact)]
        return plain + [(own, CONTEXT_RADIUS) for own in exact[:-1]]
