"""Vary a training crop as another acquisition of the same ground might.

config/training.py declares each augmentation. The sampler zooms as it cuts a crop, and `TRANSFORMS`
are what follows. They work in the bands' own units, before these are standardised. Pixels with no
data keep that label throughout, so whatever is done to their values is thrown away.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.random import Generator
from torch.nn import functional as F

from cryobench.config.training import AugmentSpec
from cryobench.core.labels import NO_DATA, Pixels
from cryobench.inference.windows import Inputs

Transform = Callable[[Pixels, AugmentSpec, Inputs, Generator], Pixels]

# Backscatter is never negative in linear units, and nearly always is in decibels.
HIGHEST_MEAN_IN_DECIBELS = -1.0


def augmented(crop: Pixels, spec: AugmentSpec, inputs: Inputs, rng: Generator) -> Pixels:
    """A transform is given a float32 image of its own, which it may change in place."""
    crop = Pixels(crop.image.astype(np.float32), crop.labels)
    for transform, settings in TRANSFORMS.items():
        if any(getattr(spec, name) for name in settings):
            crop = transform(crop, spec, inputs, rng)
    return crop


def log_uniform(most: float, rng: Generator) -> float:
    """A factor between 1 / (1 + most) and 1 + most, as often below 1 as above."""
    return float((1 + most) ** rng.uniform(-1, 1))


def resized(crop: Pixels, shape: tuple[int, int]) -> Pixels:
    """Labels are never blended, and nor is a pixel with one that has no data."""
    if crop.labels.shape == shape:
        return crop
    has_data = torch.from_numpy(crop.labels != NO_DATA)[None]
    layers = torch.cat([torch.from_numpy(crop.image.astype(np.float32)) * has_data, has_data])
    blended = F.interpolate(layers[None], shape, mode="bilinear", antialias=True)[0]
    labels = F.interpolate(torch.tensor(crop.labels)[None, None], shape, mode="nearest-exact")
    return Pixels((blended[:-1] / blended[-1].clamp(min=1e-6)).numpy(), labels[0, 0].numpy())


def flips_and_turns(crop: Pixels, spec: AugmentSpec, inputs: Inputs, rng: Generator) -> Pixels:
    """One of the eight flips and quarter turns, or of the four that keep it inside the window."""
    down, along, transposes = rng.random(3) < 0.5
    may_transpose = max(crop.labels.shape) <= min(inputs.window)

    def turn(values: np.ndarray) -> np.ndarray:
        flipped = values[..., :: -1 if down else 1, :: -1 if along else 1]
        return (flipped.swapaxes(-1, -2) if transposes and may_transpose else flipped).copy()

    return Pixels(turn(crop.image), turn(crop.labels))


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
            crop.image[band] = gain * (crop.image[band] - mean) + mean + offset * std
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
