"""Vary a training crop as another acquisition of the same ground might.

It works in the bands' own units, before they are standardised. Pixels with no data keep that
label throughout, so whatever is done to their values is thrown away.
"""

import numpy as np
import torch
from torch.nn import functional as F

from cryobench.core.labels import NO_DATA, Pixels
from cryobench.inference.records import Normalisation
from cryobench.models.spec import AugmentSpec

# Backscatter is never negative in linear units, and nearly always is in decibels.
HIGHEST_MEAN_IN_DECIBELS = -1.0


def log_uniform(most: float, rng: np.random.Generator) -> float:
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


def turned(crop: Pixels, rng: np.random.Generator, may_transpose: bool) -> Pixels:
    """One of the eight flips and quarter turns, or of the four that keep its shape."""
    down, along, transposes = rng.random(3) < 0.5

    def turn(values: np.ndarray) -> np.ndarray:
        flipped = values[..., :: -1 if down else 1, :: -1 if along else 1]
        return (flipped.swapaxes(-1, -2) if transposes and may_transpose else flipped).copy()

    return Pixels(turn(crop.image), turn(crop.labels))


def relit(
    crop: Pixels, spec: AugmentSpec, usual: Normalisation, rng: np.random.Generator
) -> Pixels:
    """Gain is about each band's mean and offset in its deviations, so neither depends on units."""
    image = crop.image.astype(np.float32)
    looks = spec.speckle and spec.speckle**-2
    for band in spec.radar:
        # Fully developed speckle: gamma-distributed with a mean of 1.
        noise = rng.gamma(looks, 1 / looks, crop.labels.shape)
        if usual.mean[band] < HIGHEST_MEAN_IN_DECIBELS:
            image[band] += 10 * np.log10(noise)
        else:
            image[band] *= noise
    for bands in spec.sensors:
        gain, offset = log_uniform(spec.gain, rng), rng.uniform(-spec.offset, spec.offset)
        for band in bands:
            mean = usual.mean[band]
            image[band] = gain * (image[band] - mean) + mean + offset * usual.std[band]
    return Pixels(image, crop.labels)
