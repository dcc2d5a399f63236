"""The sensors that are known, and what the name of a file says: its sensor, product and date.

To add one, declare a `Sensor` in a module of this folder, and list it in `SENSORS`.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from pathlib import Path
from typing import NamedTuple

from cryobench.core.bands import common
from cryobench.core.errors import DataError
from cryobench.geo.assets import Asset
from cryobench.geo.sensors import landsat, sentinel2
from cryobench.geo.sensors.declaration import (
    IndexedFolder,
    NamedFiles,
    Product,
    ProductBand,
    QualityBand,
    Sensor,
    calendar_date,
)

SENSORS = [*landsat.SENSORS, sentinel2.SENSOR]
UNKNOWN = Sensor("")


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
    listed = (s for s in SENSORS if _starts(identity, s.item_ids) or _starts(platform, s.platforms))
    return next(listed, Sensor(platform))


def _starts(text: str, pattern: str) -> bool:
    return bool(pattern and re.match(pattern, text))


def sensor_called(name: str) -> Sensor:
    return next((sensor for sensor in SENSORS if sensor.name == name), Sensor(name))


def may_be_renumbered(bands: Sequence[str]) -> bool:
    """Which bands these are depends on their sensor."""
    return any(sensor.may_number(bands) for sensor in SENSORS)


def date_in(name: str) -> date | None:
    """The first date in a name: 2015-07-10, 20150710, or a sensor's year and day."""
    for sensor in SENSORS:
        if sensor.day_in_names and (found := re.search(sensor.day_in_names, name)):
            with suppress(ValueError):
                return datetime.strptime(found[1], "%Y%j").date()
    return calendar_date(name)


def layouts() -> list[NamedFiles | IndexedFolder]:
    return list(dict.fromkeys(sensor.layout for sensor in SENSORS if sensor.layout))


def product_part(name: str) -> ProductPart | None:
    for layout in layouts():
        if isinstance(layout, NamedFiles) and (found := layout.files.fullmatch(name)):
            # Where the letter case does not matter, one product must not become two.
            identity = found["id"].upper() if layout.files.flags & re.IGNORECASE else found["id"]
            level = int(digit) if (digit := found.groupdict().get("level")) else None
            part, ending = found["part"].upper(), found["ending"].lower()
            return ProductPart(identity, part, ending, level, layout)
    return None


def stored_product(
    any_part: ProductPart, address: str, rasters: Mapping[str, Asset], metadata: tuple[Path, ...]
) -> Product:
    """A product of `NamedFiles` before its layout calibrates it. `rasters` are by part."""
    identity = any_part.product
    if (sensor := sensor_of(identity)) is UNKNOWN:
        raise DataError(f"{address} is from an instrument with no optical bands. Leave it out")
    bands = {
        common(meaning): ProductBand(part, asset, fills=sensor.fills)
        for part, asset in rasters.items()
        if (meaning := sensor.meaning(part))
    }
    flagged = (QualityBand(q, a) for q in sensor.quality if (a := rasters.get(q.name.upper())))
    return Product(
        name=identity,
        address=address,
        sensor=sensor,
        level=any_part.level,
        date=date_in(identity),
        units="digital numbers",
        bands=bands,
        quality=next(flagged, None),
        metadata=metadata,
    )
