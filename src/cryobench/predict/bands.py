import numpy as np

from cryobench.geo.sensors.declaration import REFLECTANCE
from cryobench.geo.sensors.landsat import SURFACE_REFLECTANCE
from cryobench.inference.distribution import judged_bands
from cryobench.inference.exports import ModelRecord

# The most that fractions, 8-bit values and reflectance x 10,000 reach.
FRACTION, BYTE, SCALED_REFLECTANCE = 2, 255, 12_000
# A mean below this is of decibels. Indices, such as NDWI, stay above it.
DECIBELS_BELOW = -3


def wrong_units(model: ModelRecord, values: np.ndarray) -> str | None:
    """What shows some (bands, pixels) to be in other units than those of training, if anything.

    Only what no ground and no cloud could give counts. The rest draws a warning at most.
    """
    used = (c.index for c in model.spec.model.encoder.channels if c.index is not None)
    bands = judged_bands(model.bands, used)
    if not (bands and values.size):
        return None
    if landsat := _wrong_landsat_units(model, values):
        return landsat
    low, middle, high, top = np.percentile(values[bands], [1, 50, 90, 99.9], axis=1)
    least, most = np.array(model.band_ranges)[bands].T
    mean, std = (np.take(own, bands) for own in (model.normalisation.mean, model.normalisation.std))
    typical, varies = np.abs(mean) + std, top > low
    is_fraction = varies & (np.maximum(top, -low) <= FRACTION)
    has_fractions = (values[bands] % 1 > 0).any(axis=1)
    ceilings = np.array([FRACTION, BYTE, SCALED_REFLECTANCE, np.inf])
    # A few of radar's pixels are a hundred times as bright as the rest.
    ceiling = ceilings[np.searchsorted(ceilings, np.where(typical <= 1, 1, most))]
    is_larger = (high > 2 * ceiling) | (middle > 1.3 * ceiling)
    # Water can be this dark, or a little below zero, in some bands, but not in all of them.
    is_negative = np.all(middle < DECIBELS_BELOW) | (middle < np.minimum(least, 0) - 3 * std)
    is_dark = np.all((top <= BYTE) & (4 * np.abs(top) < mean + std))
    signs = {
        "not in decibels": varies & (mean < DECIBELS_BELOW) & (mean + std < 0) & (low >= 0),
        "in decibels, or offset": is_negative & (least > -std) & (mean > 0),
        "on a larger scale": is_larger | (middle > 20 * np.maximum(most, typical)),
        "on a scale of 0 to 1": is_fraction & has_fractions & (typical > 20),
        "on a smaller scale": is_dark & varies & (typical > BYTE),
    }
    for sign, holds in signs.items():
        for n in np.flatnonzero(holds):
            return (
                f"{model.bands[bands[n]]} is from {low[n]:.4g} to {top[n]:.4g}, and in training "
                f"was from {least[n]:.4g} to {most[n]:.4g}, so it is {sign}"
            )
    return None


def _wrong_landsat_units(model: ModelRecord, values: np.ndarray) -> str | None:
    """Level 2's stored numbers overlap reflectance x 10,000, so only the kinds of pixel tell."""
    if not model.familiar or model.familiar.unfamiliar_share(values) < 0.5:
        return None
    scale, offset = np.multiply(SURFACE_REFLECTANCE, REFLECTANCE)
    stored, scaled = "Landsat's stored numbers", "reflectance x 10,000"
    for found, wanted, converted in (
        (stored, scaled, values * scale + offset),
        (scaled, stored, (values - offset) / scale),
    ):
        # An even cloud would pass for some dark and even ground.
        is_varied = np.median(converted.std(axis=1) / model.normalisation.std) > 0.3
        if is_varied and model.familiar.unfamiliar_share(converted) < 0.2:
            return f"its values are {found}, and those of training were {wanted}"
    return None
