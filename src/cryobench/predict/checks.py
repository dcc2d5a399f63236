"""How a mapped scene differs from what the model was trained on.

`values` are some of its pixels, as (bands, pixels). `unfamiliar` is what `out_of_distribution`
gives for them.
"""

from collections.abc import Iterator

import numpy as np

from cryobench.core.diagnostics import Diagnostic
from cryobench.geo.sensors import SENSORS
from cryobench.geo.sensors.declaration import REFLECTANCE
from cryobench.inference.distribution import MOST_PIXELS_JUDGED, WARN_SHARE, judged_bands
from cryobench.inference.exports import ModelRecord

WARN_DEVIATIONS_OFF, WARN_TIMES_WIDER, WARN_TIMES_SMALLER = 3, 5, 10
WARN_SHARE_OF_ZEROS = 0.02
# The most that fractions, 8-bit values and reflectance x 10,000 reach.
FRACTION, BYTE, SCALED_REFLECTANCE = 2, 255, 12_000
# A mean below this is of decibels. Indices, such as NDWI, stay above it.
DECIBELS_BELOW = -3


def out_of_distribution(model: ModelRecord, values: np.ndarray) -> float | None:
    """The share that is unlike any pixel in training. None if the model cannot tell."""
    return model.familiar.share_outside(values) if model.familiar and values.size else None


def differences(
    model: ModelRecord, values: np.ndarray, unfamiliar: float | None
) -> Iterator[Diagnostic]:
    if not values.size:
        yield Diagnostic("no data", "it has no data, or next to none")
        return
    means, stds = model.normalisation.mean, model.normalisation.std
    far = ", ".join(
        f"{name} {band.mean():.4g} ± {band.std():.4g} (in training {mean:.4g} ± {std:.4g})"
        for name, band, mean, std in zip(model.bands, values, means, stds, strict=True)
        if abs(band.mean() - mean) > WARN_DEVIATIONS_OFF * std
        or band.std() > WARN_TIMES_WIDER * std
        # On a smaller scale, such as 0 to 1 for 0 to 255, all the values crowd near zero.
        or (np.abs(band).max() * WARN_TIMES_SMALLER < abs(mean) + std and band.mean() != mean)
    )
    if far:
        message = f"its values are far from those seen in training: {far}. Check their units"
        yield Diagnostic("units", message)
    if unfamiliar and unfamiliar > WARN_SHARE:
        yield Diagnostic(
            "out of distribution",
            f"{100 * unfamiliar:.0f} % of its pixels are unlike any in training, so their classes "
            "are guesses. Look for cloud or haze, an added offset, or ground that training lacked",
        )
    for name, band, (least, _) in zip(model.bands, values, model.band_ranges, strict=True):
        if least > 0 and (share := np.mean(band == 0)) > WARN_SHARE_OF_ZEROS:
            yield Diagnostic(
                "zeros",
                f"{name} is 0 in {100 * share:.0f} % of the pixels that were mapped, and never was "
                "in training. If they have no data, make them NaN, or give --nodata=0",
            )
            break


def wrong_units(
    model: ModelRecord, values: np.ndarray, unfamiliar: float | None = None
) -> str | None:
    """What shows the values to be in other units than those of training, if anything.

    Only what no ground and no cloud could give counts. The rest draws a warning at most.
    """
    used = (c.index for c in model.spec.model.encoder.channels if c.index is not None)
    derivation = model.origin and model.origin.derivation
    # An index has no units.
    indices = {f.name for f in derivation.formulas if f.kind != "decibels"} if derivation else ()
    bands = judged_bands(model.bands, (n for n in used if model.bands[n] not in indices))
    if not (bands and values.size):
        return None
    if (unfamiliar or 0) >= 0.5 and (mixed_up := _wrong_product_units(model, values)):
        return mixed_up
    judged = values[bands, :: -(-values.shape[1] // MOST_PIXELS_JUDGED)]
    low, middle, high, top = np.percentile(judged, [1, 50, 90, 99.9], axis=1)
    least, most = np.array(model.band_ranges)[bands].T
    mean, std = (np.take(own, bands) for own in (model.normalisation.mean, model.normalisation.std))
    typical, varies = np.abs(mean) + std, top > low
    is_fraction = varies & (np.maximum(top, -low) <= FRACTION)
    has_fractions = (judged % 1 > 0).any(axis=1)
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


def _wrong_product_units(model: ModelRecord, values: np.ndarray) -> str | None:
    """Level 2's stored numbers overlap reflectance x 10,000, so only the kinds of pixel tell."""
    scalings = {own.surface_scaling: own.family for own in SENSORS if own.surface_scaling}
    for scaling, family in scalings.items():
        scale, offset = np.multiply(scaling, REFLECTANCE)
        stored, scaled = f"{family}'s stored numbers", "reflectance x 10,000"
        for found, wanted, converted in (
            (stored, scaled, values * scale + offset),
            (scaled, stored, (values - offset) / scale),
        ):
            # An even cloud would pass for some dark and even ground.
            is_varied = np.median(converted.std(axis=1) / model.normalisation.std) > 0.3
            if is_varied and (out_of_distribution(model, converted) or 0) < 0.2:
                return f"its values are {found}, and those of training were {wanted}"
    return None
