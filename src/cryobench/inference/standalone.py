"""An exported model as one torch module, from a scene's values to probabilities.

Maps are made by windows.py and streaming.py, which are built for speed and for scenes that no
memory holds. This gives the same numbers in plain tensor operations, which torch can trace and
differentiate.
"""

from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cryobench.core.tiling import window_offsets
from cryobench.geo.derived import derived_bands
from cryobench.inference.exports import ModelRecord, input_bands, scene_bands
from cryobench.inference.windows import Inputs, blend, views


class Standalone(nn.Module):
    """From (batch, `bands`, height, width) to (batch, classes, height, width), at any size.

    A pixel that is not finite in some band has no data, and its probabilities are NaN. `networks`
    are the members of the ensemble, each from standardised channels to logits.
    """

    def __init__(
        self, record: ModelRecord, networks: Sequence[nn.Module], flips: bool, temperature: float
    ) -> None:
        super().__init__()
        self.bands, self.overlap = input_bands(record), record.inference.overlap
        self.window = Window(record, networks, flips, temperature)
        self.eval()

    @property
    def networks(self) -> nn.ModuleList:
        return self.window.networks

    def forward(self, image: Tensor) -> Tensor:
        if image.ndim != 4 or image.shape[1] != len(self.bands):
            raise ValueError(
                f"expected (batch, {len(self.bands)}, height, width) with the bands "
                f"{', '.join(self.bands)}; found {tuple(image.shape)}"
            )
        (height, width), (tall, wide) = image.shape[-2:], self.window.size
        beyond = 0, max(wide - width, 0), 0, max(tall - height, 0)
        image = F.pad(image.to(self.window.weights.dtype), beyond, value=torch.nan)
        sums = image.new_zeros(len(image), self.window.classes + 1, *image.shape[-2:])
        tops, lefts = map(window_offsets, (height, width), (tall, wide), [self.overlap] * 2)
        for top, left in product(tops, lefts):
            box = ..., slice(top, top + tall), slice(left, left + wide)
            sums[box] += self.window(image[box])
        return (sums[:, :-1] / sums[:, -1:])[..., :height, :width].softmax(dim=1)


class Window(nn.Module):
    """One window's calibrated logits times their weights in the blend, and then those weights."""

    mean: Tensor
    std: Tensor
    weights: Tensor

    def __init__(
        self, record: ModelRecord, networks: Sequence[nn.Module], flips: bool, temperature: float
    ) -> None:
        super().__init__()
        spec = record.spec.model.as_mapped
        self.networks, self.temperature = nn.ModuleList(networks), temperature
        self.size, self.classes = spec.window, len(record.classes)
        self._bands, self._derivation = input_bands(record), scene_bands(record)
        self._indices = [channel.index for channel in spec.encoder.channels]
        inputs = [
            Inputs(spec.encoder.channels, own, spec.window, spec.keeps_features)
            for own in (record.normalisation, *record.other_members)
        ]
        self.register_buffer("mean", torch.stack([own.mean for own in inputs]))
        self.register_buffer("std", torch.stack([own.std for own in inputs]))
        self.register_buffer("weights", blend(spec.window, record.inference.overlap))
        self._views = views(spec.window, flips)

    def forward(self, image: Tensor) -> Tensor:
        given = dict(zip(self._bands, image.unbind(1), strict=True))
        bands = derived_bands(self._derivation, given, lambda slope: given[slope.name], torch)
        has_data = torch.stack([*given.values(), *bands], 1).isfinite().all(1, keepdim=True)
        blank, found = torch.zeros_like(bands[0]), []
        channels = torch.stack([blank if n is None else bands[n] for n in self._indices], 1)
        for network, mean, std in zip(self.networks, self.mean, self.std, strict=True):
            standard = torch.where(has_data, (channels - mean) / std, 0)
            # In one batch, so that a trace holds each network once.
            seen = [_turned(_flipped(standard, axes), turns) for axes, turns in self._views]
            outputs = network(torch.cat(seen)).log_softmax(dim=1).split(len(image))
            for own, (axes, turns) in zip(outputs, self._views, strict=True):
                found.append(_flipped(_turned(own, turns), axes))
        # The log of the mean probability, but for a constant that the softmax takes away.
        logits = torch.stack(found).logsumexp(dim=0) if len(found) > 1 else found[0]
        logits = torch.where(has_data, logits / self.temperature, torch.nan)
        return torch.cat([logits, torch.ones_like(logits[:, :1])], 1) * self.weights


def _turned(values: Tensor, turns: bool) -> Tensor:
    return values.mT if turns else values


def _flipped(values: Tensor, axes: list[int]) -> Tensor:
    return values.flip(axes) if axes else values
