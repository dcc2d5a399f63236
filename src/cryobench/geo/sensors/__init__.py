"""The sensors that are known, and what the name of a file says: its sensor, product and date.

To add one, declare a `Sensor` in a module of this folder, and list it in `SENSORS`.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from cryobench.core.bands import common
from cryobench.core.errors import DataError
from cryobench.geo.assets import Asset
from cryobench.geo.dates import Acquisition, Moment, moments_in
from cryobench.geo.sensors import aster, hls, landsat, planetscope, sentinel1, sentinel2
from cryobench.geo.sensors.declaration import (
    IndexedFolder,
    NamedFiles,
    Product,
    ProductBand,
    QualityBand,
    Sensor,
)

SENSORS = [
    *landsat.SENSORS,
    sentinel2.SENSOR,
    *hls.SENSORS,
    *sentinel1.SENSORS,
    aster.SENSOR,
    planetscope.SENSOR,
]
UNKNOWN = Sensor("")

_AS_A_WORD = r"(?<![A-Za-z0-9])(?:{})(?![A-Za-z0-9])"
_DIRECTIONS = {"ascending": "(?i:asc|ascending)", "descending": "DES|(?i:de?sc|descending)"}
# MODIS and VIIRS, whose later date is that of processing.
_OTHER_DATES = {r"\.A(\d{7})\.": "%Y%j"}


class ProductPart(NamedTuple):
    """One file of a product of `NamedFiles`, such as `SR_B4` with `.tif`."""

    product: str
    part: str
    ending: str
    level: int | None
    layout: NamedFiles

    @property
    def is_metadata(self) -> bool:
        return self.part == self.layout.metadata.upper()

    @property
    def bands(self) -> list[str]:
        """The common names of those that it holds."""
        return list(
            filter(None, map(sensor_of(self.product).meaning, self.layout.bands_in(self.part)))
        )


def sensor_of(name: str) -> Sensor:
    """The first that a file or product is named after, or else `UNKNOWN`."""
    found = {s: m.start() for s in SENSORS if s.in_names and (m := re.search(s.in_names, name))}
    first, *others = [s for s in found if found[s] == min(found.values())] or [UNKNOWN]
    if others:
        raise ValueError(f"{first.name} and {others[0].name} in SENSORS both claim the name {name}")
    return first


def sensor_of_item(identity: str, platform: str) -> Sensor:
    """Of a STAC item. One that is not known is called after its platform."""
    if (named := sensor_of(identity)) is not UNKNOWN:
        return named
    listed = (s for s in SENSORS if s.platforms and re.match(s.platforms, platform))
    return next(listed, Sensor(platform))


def sensor_called(name: str) -> Sensor:
    return next((sensor for sensor in SENSORS if sensor.name == name), Sensor(name))


def refusal(name: str) -> str:
    """Why a product of this name cannot be used, and what to do. Empty if it can."""
    reasons = (pair for sensor in SENSORS for pair in sensor.refusals.items())
    return next((reason for pattern, reason in reasons if re.fullmatch(pattern, name)), "")


def may_be_renumbered(bands: Sequence[str]) -> bool:
    """Which bands these are depends on their sensor."""
    return any(sensor.may_number(bands) for sensor in SENSORS)


def acquisition_in(name: str) -> Acquisition:
    """What a name says of when and how its scene was taken. A provider's own form comes first."""

    def has(word: str) -> bool:
        return bool(word and re.search(_AS_A_WORD.format(word), name))

    if (sensor := sensor_of(name)) is UNKNOWN:
        sensor = next((own for own in SENSORS if has(own.nickname)), UNKNOWN)
    track = sensor.orbit_in_names and re.search(sensor.orbit_in_names, name)
    orbit = f"track {int(track[1])}" if track else ""
    orbit = orbit or next((way for way, word in _DIRECTIONS.items() if has(word)), "")
    moments = moments_in(name)
    for forms in (*(own.dates_in_names for own in SENSORS), _OTHER_DATES):
        if moment := _by_form(name, forms):
            moments = (moment,)
            break
    return Acquisition(moments, sensor.name, orbit, sensor.is_radar if sensor.name else None)


def _by_form(name: str, forms: Mapping[str, str]) -> Moment | None:
    for pattern, written in forms.items():
        if found := re.search(pattern, name):
            with suppress(ValueError):
                return Moment.of(datetime.strptime(found[1], written))
    return None


def layouts() -> list[NamedFiles | IndexedFolder]:
    return list(dict.fromkeys(sensor.layout for sensor in SENSORS if sensor.layout))


def product_part(name: str) -> ProductPart | None:
    for layout in layouts():
        if isinstance(layout, NamedFiles) and (found := layout.files.fullmatch(name)):
            # Where the letter case does not matter, one product must not become two.
            identity = found["id"].upper() if layout.files.flags & re.IGNORECASE else found["id"]
            level = int(digit) if (digit := found.groupdict().get("level")) else layout.level
            part, ending = (found["part"] or "").upper(), found["ending"].lower()
            return ProductPart(identity, part, ending, level, layout)
    return None


def refuse_twins(first: Asset, second: Asset) -> None:
    """Both claim one place in a product, and may be of other ground or in other units."""
    if first != second:
        raise DataError(
            f"{first.shown} and {second.shown} are two versions of one product's file. Give each "
            "version a folder of its own, and name that"
        )


def stored_product(
    any_part: ProductPart, address: str, rasters: Mapping[str, Asset], metadata: tuple[Path, ...]
) -> Product:
    """A product of `NamedFiles` before its layout calibrates it. `rasters` are by part."""
    identity = any_part.product
    if (sensor := sensor_of(identity)) is UNKNOWN:
        raise DataError(f"{address} is from an instrument with no optical bands. Leave it out")
    bands: dict[str, ProductBand] = {}
    for part, asset in sorted(rasters.items()):
        for position, own in enumerate(any_part.layout.bands_in(part)):
            if meaning := sensor.meaning(own):
                band = ProductBand(own, asset, fills=sensor.fills, position=position)
                refuse_twins(bands.setdefault(common(meaning), band).asset, asset)
    flagged = (QualityBand(q, a) for q in sensor.quality if (a := rasters.get(q.name.upper())))
    return Product(
        name=identity,
        address=address,
        sensor=sensor,
        level=any_part.level,
        taken=acquisition_in(identity),
        units="digital numbers",
        bands=bands,
        quality=next(flagged, None),
        metadata=metadata,
        saturation=rasters.get(sensor.saturation) if sensor.saturation else None,
    )
