"""A scene's bands as the model's: which is which, and in what units. Neither is ever guessed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cryobench.core.bands import WAVELENGTHS, canonical, in_words
from cryobench.core.errors import DataError
from cryobench.core.progress import count
from cryobench.geo.images import landsat_band_names
from cryobench.geo.products.landsat import SURFACE_REFLECTANCE
from cryobench.geo.products.names import (
    as_landsats,
    could_be_landsats,
    landsat_called,
    landsat_of,
    renumbered,
)
from cryobench.geo.products.product import REFLECTANCE, Product
from cryobench.geo.rasters import Layer
from cryobench.geo.values import Origin
from cryobench.inference.distribution import judged_bands
from cryobench.inference.exports import ModelRecord

LEVELS = {1: "at the top of the atmosphere (Level 1)", 2: "at the surface (Level 2)"}
# The most that fractions, 8-bit values and reflectance x 10,000 reach.
FRACTION, BYTE, SCALED_REFLECTANCE = 2, 255, 12_000
# A mean below this is of decibels. Indices, such as NDWI, stay above it.
DECIBELS_BELOW = -3


class Naming(NamedTuple):
    """`names` are the bands to read, and `wanted` are the model's in the same terms."""

    names: Sequence[str]
    wanted: Sequence[str]
    warnings: list[str]


def name_bands(layers: Sequence[Layer], model: ModelRecord, given: Sequence[str] | None) -> Naming:
    """`given` is --bands. The layers' own names are changed where they would mislead."""
    warnings: list[str] = []
    wanted, given = _in_one_numbering(layers, model, given, warnings)
    names = _names_in_files(layers, wanted, given, warnings) or _by_position(layers, wanted, given)
    return Naming(names, wanted, warnings)


def _covers(names: Sequence[str], wanted: Sequence[str]) -> bool:
    return {*map(canonical, wanted)} <= {*map(canonical, names)}


def _own_names(layers: Sequence[Layer]) -> list[str]:
    return [name for layer in layers for name in layer.names if name]


def _in_one_numbering(
    layers: Sequence[Layer], model: ModelRecord, given: Sequence[str] | None, warnings: list[str]
) -> tuple[Sequence[str], Sequence[str] | None]:
    """The model's bands and `given`, with Landsat's numbers as common names on both sides."""
    sensor, own = landsat_of(layers[0].path.name), _own_names(layers)
    meanings = model.meanings
    if sensor is None:
        if renumbered(model.bands, meanings) and not _covers(given or own, meanings):
            if _covers(given or own, model.bands) and model.origin:
                warnings.append(f"its band numbers are read as {model.origin.sensors[0]}'s")
            return model.bands, given
        return meanings, given

    # A model that did not record its sensor may count as this file does, or as Sentinel-2.
    if model.origin is None and _covers(given or own, model.bands):
        meant = as_landsats(sensor, model.bands, [layer.path.name for layer in layers])
        if changed := renumbered(model.bands, meant):
            warnings.append(
                f"in {sensor.name}, {', '.join(f'{b} is {m}' for b, m in changed)}, and the model "
                "does not say whose numbers it was trained on. Check that, or export it again"
            )
        if given or meant != list(model.bands):
            return model.bands, given
    if given:
        meant = as_landsats(sensor, given, [layer.path.name for layer in layers])
        if not _covers(meant, meanings) and not renumbered(model.bands, meanings):
            return model.bands, given
        given = meant
    for layer in layers:
        layer.names = landsat_band_names(layer)
    if changed := renumbered(own, _own_names(layers)) if model.origin is None else []:
        warnings.append(
            f"its band numbers are read as {sensor.name}'s: "
            f"{', '.join(f'{b} is {m}' for b, m in changed)}. If the model was trained on such "
            "files by an earlier version, which took them for Sentinel-2's, train it again"
        )
    return meanings, given


def _names_in_files(
    layers: Sequence[Layer], wanted: Sequence[str], given: Sequence[str] | None, warnings: list[str]
) -> Sequence[str]:
    """`wanted` if the files name them all. Names that `given` replaces are cleared."""
    own = _own_names(layers)
    spelt = list(map(canonical, own))
    if given and len(given) in _band_counts(layers):
        if sorted(spelt) != sorted(map(canonical, given)):
            if own:
                warnings.append(f"--bands replaces its own names, {', '.join(own)}")
            for layer in layers:
                layer.names = ()
            return ()
        if spelt != list(map(canonical, given)):
            warnings.append(f"it names its bands {', '.join(own)}, so --bands is not used")
    if any(spelt.count(canonical(band)) != 1 for band in wanted):
        return ()
    # Landsat numbers its bands otherwise.
    pairs = ((band, own[spelt.index(canonical(band))]) for band in wanted)
    if aliases := [f"{b} from {n}" for b, n in pairs if n[1:].isdigit() and not b[1:].isdigit()]:
        warnings.append(
            f"numbered bands are read as Sentinel-2's: {', '.join(aliases)}. If they are "
            "another sensor's, name them with --bands"
        )
    return wanted


def _band_counts(layers: Sequence[Layer]) -> set[int]:
    """With and without alpha. One band may have been saved as grey RGB, and a palette shows 3."""
    total = sum(layer.count for layer in layers)
    opaque = total - sum(layer.alpha is not None for layer in layers)
    return {total, opaque, 1 if opaque == 3 else 3 if layers[0].palette is not None else total}


def _by_position(
    layers: Sequence[Layer], wanted: Sequence[str], given: Sequence[str] | None
) -> Sequence[str]:
    where = " with ".join(str(layer.path) for layer in layers)
    takes = f"the model takes {count(len(wanted), 'band')}: {', '.join(wanted)}"
    own = _own_names(layers)
    total, may_fit = sum(layer.count for layer in layers), _band_counts(layers)
    if given is not None:
        spelt = list(map(canonical, given))
        if len(given) not in may_fit:
            raise DataError(f"{where} has {count(total, 'band')}, but --bands names {len(given)}")
        if lacking := [band for band in wanted if spelt.count(canonical(band)) != 1]:
            raise DataError(f"{where}: --bands must name {', '.join(lacking)} once, as {takes}")
        return given
    if len(wanted) == 1 and 1 in may_fit and not {*map(canonical, own)} & WAVELENGTHS.keys():
        return wanted
    has = f"{where} has {count(total, 'band')} ({', '.join(own) or 'with no name'}), and {takes}"
    if total < len(wanted) and len(wanted) not in may_fit:
        raise DataError(f"{has}. If they are in several files, give those with --stack")
    example = [*wanted, *(f"other{n}" for n in range(1, total - len(wanted) + 1))]
    raise DataError(f"{has}. Name the file's bands in its order, as in --bands {','.join(example)}")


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


def in_units_of(model: ModelRecord, product: Product) -> Product:
    """Its `notes` gain what the user should check."""
    origin = model.origin or Origin()
    if origin.units == "digital numbers":
        product = _in_digital_numbers(origin, product)
    elif origin.units and product.units == "digital numbers":
        raise DataError(
            f"{product} has no MTL file, so its values are digital numbers, and the model was "
            "trained on reflectance. Put the MTL beside its bands"
        )
    doubts = (*differences(origin, product.sensor, product.level), *_doubts(model, product))
    return replace(product, notes=(*product.notes, *doubts))


def _in_digital_numbers(origin: Origin, product: Product) -> Product:
    """Level 2 stores reflectance alike for every Landsat. Level 1 is each sensor's own."""
    is_landsat = landsat_called(product.sensor) is not None
    if origin.levels == (2,) and is_landsat and product.level == 2:
        return product.uncalibrated()
    if origin.levels == (2,) and product.units == "reflectance":
        scale, offset = SURFACE_REFLECTANCE
        return product.rescaled(1 / (REFLECTANCE * scale), -offset / scale)
    if product.sensor in origin.sensors and product.level in origin.levels:
        return product.uncalibrated()
    raise DataError(
        f"{product} cannot be put in the units that the model was trained on: the digital numbers "
        f"of {' and '.join(origin.sensors)}, Level {origin.levels[0]}. Train on whole products "
        "with their MTL files, which are read as reflectance"
    )


def differences(origin: Origin, sensor: str, level: int | None) -> Iterator[str]:
    if sensor and origin.sensors and sensor not in origin.sensors:
        yield (
            f"the sensor differs: it is from {sensor}, and the model was trained on "
            f"{' and '.join(origin.sensors)}. Check the map against the image"
        )
    if level and origin.levels and level not in origin.levels:
        yield f"it is measured {LEVELS[level]}, and in training {LEVELS[origin.levels[0]]}"


def _doubts(model: ModelRecord, product: Product) -> Iterator[str]:
    units = model.origin and model.origin.units
    if not units and product.units == "reflectance":
        least, most = (f(edge for edges in model.band_ranges for edge in edges) for f in (min, max))
        yield (
            "it is read as reflectance x 10,000, and the model was trained on plain rasters whose "
            f"units are not known (from {least:.5g} to {most:.5g}). If those were others, such as "
            "digital numbers, this map is wrong: train on products, or give such files with --stack"
        )
    if model.origin is None and landsat_called(product.sensor) and could_be_landsats(model.bands):
        pairs = (f"{band} is {in_words(band)}" for band in model.bands)
        yield f"the model's band numbers are taken for Sentinel-2's: {', '.join(pairs)}"
