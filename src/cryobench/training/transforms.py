"""Vary a training crop as another acquisition of the same ground might.

config/training.py declares each augmentation. The sampler zooms as it cuts a crop, and `TRANSFORMS`
are what follows. They work in the bands' own units, before these are standardised. Pixels with no
data keep that label throughout, so whatever is done to their values is thrown away.
"""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional as F

from cryobench.config.training import AugmentSpec
from cryobench.core.labels import NO_DATA, Pixels
from cryobench.inference.windows import Inputs

Transform = Callable[[Pixels, AugmentSpec, Inputs, Generator], Pixels]

# Backscatter is never negative in linear units, and nearly always is in decibels.
HIGHEST_MEAN_IN_DECIBELS = -1.0


def augmented(crop: Pixels, spec: AugmentSpec, inputs: Inputs, rng: Generator) -> Pixels:
    """The crop is one from `resized`, whose image a transform may change in place."""
    for transform, settings in TRANSFORMS.items():
        if any(getattr(spec, name) for name in settings):
            crop = transform(crop, spec, inputs, rng)
    return crop


def log_uniform(most: float, rng: Generator) -> float:
    """A factor between 1 / (1 + most) and 1 + most, as often below 1 as above."""
    return float((1 + most) ** rng.uniform(-1, 1))


def resized(crop: Pixels, shape: tuple[int, int]) -> Pixels:
    """With a float32 image of its own. Labels are never blended, and nor is a pixel with one that
    has no data."""
    layers, has_data = crop.image.astype(np.float32, order="C"), crop.labels != NO_DATA
    if crop.labels.shape == shape:
        return Pixels(layers, crop.labels)
    if has_gaps := not has_data.all():
        layers = np.concatenate([layers * has_data, has_data[None]])
    taller = _with_rows(torch.from_numpy(layers), shape[0])
    image = _with_rows(_contiguous(taller.mT), shape[1]).mT
    image = image[:-1] / image[-1].clamp(min=1e-6) if has_gaps else image
    labels = torch.from_numpy(crop.labels.copy())[None, None]
    return Pixels(image.numpy(), F.interpolate(labels, shape, mode="nearest-exact")[0, 0].numpy())


def _with_rows(image: Tensor, rows: int) -> Tensor:
    """Antialiased linear interpolation, as weighted sums of whole rows. `F.interpolate` gives the
    same, and takes so long that a GPU would wait for it."""
    bands, own, width = image.shape
    taps, weights = _taps(bands, own, rows)
    summed = F.embedding_bag(taps, image.view(-1, width), mode="sum", per_sample_weights=weights)
    return summed.view(bands, rows, width)


@lru_cache(512)
def _taps(bands: int, own: int, rows: int) -> tuple[Tensor, Tensor]:
    """For each new row of each band, the old rows that it blends, and their weights."""
    centres, reach = (np.arange(rows)[:, None] + 0.5) * own / rows, max(own / rows, 1)
    taps = np.floor(centres - reach + 0.5).astype(int) + np.arange(math.ceil(2 * reach))
    weights = (1 - np.abs(taps + 0.5 - centres) / reach).clip(0) * ((taps >= 0) & (taps < own))
    weights = np.tile(weights / weights.sum(axis=1, keepdims=True), (bands, 1)).astype(np.float32)
    taps = taps.clip(0, own - 1) + own * np.arange(bands)[:, None, None]
    return torch.from_numpy(taps).flatten(0, 1).int(), torch.from_numpy(weights)


def _contiguous(image: Tensor) -> Tensor:
    """A shuffle of channels is a transposition, and several times as fast as `contiguous`."""
    if image.is_contiguous() or not image.mT.is_contiguous():
        return image.contiguous()
    flat = image.mT.view(len(image), 1, 1, -1).permute(0, 3, 1, 2)
    return F.channel_shuffle(flat, image.shape[-1]).view(image.shape)


def flips_and_turns(crop: Pixels, spec: AugmentSpec, inputs: Inputs, rng: Generator) -> Pixels:
    """One of the eight flips and quarter turns, or of the four that keep it inside the window."""
    down, along, transposes = rng.random(3) < 0.5
    axes = tuple(axis for axis, is_flipped in ((-2, down), (-1, along)) if is_flipped)
    image, labels = torch.from_numpy(crop.image), np.flip(crop.labels, axes)
    image = image.flip(axes) if axes else image
    if transposes and max(labels.shape) <= min(inputs.window):
        image, labels = image.mT, labels.T
    return Pixels(_contiguous(image).numpy(), labels)


def speckle(crop: Pixels, spec: AugmentSpec, inputs: Inputs, rng: Generator) -> Pixels:
    """Fully developed: gamma-distributed with a mean of 1."""
    looks = spec.speckle**-2
    for band in spec.radar:
        noise = rng.gamma(looks, 1 / looks, crop.labels.shape)
        if inputs.normalisation.mean[band] < HIGHEST_MEAN_IN_DECIBELS:
            crop.image[band] += 10 * np.log10(noise)
        else:
            crop.image[band] *= noise
    return crop


def radiometric_jitter(crop: Pixels, spec: AugmentSpec, inputs: Inputs, rng: Generator) -> Pixels:
    """Gain is about each band's mean and offset in its deviations, so neither depends on units."""
    for bands in spec.sensors:
        gain, offset = log_uniform(spec.gain, rng), rng.uniform(-spec.offset, spec.offset)
        for band in bands:
            mean, std = inputs.normalisation.mean[band], inputs.normalisation.std[band]
            crop.image[band] *= gain
            crop.image[band] += (1 - gain) * mean + offset * std
    return crop


def band_dropout(crop: Pixels, spec: AugmentSpec, inputs: Inputs, rng: Generator) -> Pixels:
    """Hidden bands hold their mean, as absent ones do."""
    for bands in spec.extras:
        for band in bands if rng.random() < spec.dropout else ():
            crop.image[band] = inputs.normalisation.mean[band]
    return crop


# Each runs only if one of its settings is on. They share a random stream, so their order is fixed.
TRANSFORMS: dict[Transform, tuple[str, ...]] = {
    flips_and_turns: ("flips",),
    speckle: ("speckle",),
    radiometric_jitter: ("gain", "offset"),
    band_dropout: ("dropout",),
}
# Or a model would be trained without it, and stored and described as if with it.
if _idle := set(AugmentSpec.declared()).difference(["scale"], *TRANSFORMS.values()):
    raise NotImplementedError(f"nothing in TRANSFORMS carries out train.augment.{min(_idle)}")
