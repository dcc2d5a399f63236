"""A product in the units that a model was trained on, and what to say where that is in doubt."""

from collections.abc import Iterator
from dataclasses import replace

from cryobench.core.bands import in_words
from cryobench.core.errors import DataError
from cryobench.experiment.exports import ModelRecord
from cryobench.geo.products.landsat import SURFACE_REFLECTANCE
from cryobench.geo.products.names import could_be_landsats, landsat_called
from cryobench.geo.products.product import REFLECTANCE, Product
from cryobench.geo.values import Origin

LEVELS = {1: "at the top of the atmosphere (Level 1)", 2: "at the surface (Level 2)"}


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
