"""Landsat Collection 2, Levels 1 and 2: its files, and the calibration in its MTL."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from cryobench.core.bands import common
from cryobench.core.documents import parse_json, parse_xml
from cryobench.core.errors import DataError
from cryobench.geo.products.names import band_number, date_in, landsat_of, product_part
from cryobench.geo.products.product import (
    REFLECTANCE,
    Asset,
    Package,
    Product,
    ProductBand,
    QualityBand,
)

# The same for every Level 2 product of Collection 2.
SURFACE_REFLECTANCE = 2.75e-5, -0.2
SURFACE_TEMPERATURE = 0.00341802, 149.0
RASTERS, MTLS = (".tif", ".tiff"), (".txt", ".xml", ".json")


class Mtl:
    """A product's metadata. A key is looked up in its group, because a Level 2 file also holds
    Level 1's values under the same keys."""

    def __init__(self, shown: str, content: bytes) -> None:
        self._shown = shown
        try:
            self._groups = _groups(content.decode("utf-8-sig").strip(), shown)
        except (ValueError, KeyError) as error:
            raise DataError(f"{shown} is not an MTL file ({error}). Download it again") from error

    def number(self, group: str, key: str) -> float:
        try:
            return float(self._groups[group][key])
        except (KeyError, ValueError):
            raise DataError(
                f"{self._shown} has no {key} in {group}, as an MTL of Collection 2 should. "
                "Download it again"
            ) from None

    def rescaling(self, group: str, quantity: str, band: object) -> tuple[float, float]:
        scale, offset = (self.number(group, f"{quantity}_{p}_BAND_{band}") for p in ("MULT", "ADD"))
        return scale, offset

    def sun(self) -> float:
        """The sine of the sun's elevation."""
        if (degrees := self.number("IMAGE_ATTRIBUTES", "SUN_ELEVATION")) <= 0:
            raise DataError(
                f"{self._shown} has the sun at {degrees:g} degrees, so the scene has no "
                "reflectance. Use a scene taken by day"
            )
        return math.sin(math.radians(degrees))


def _groups(text: str, shown: str) -> dict[str, dict[str, str]]:
    if text.startswith("{"):
        return parse_json(text.encode(), shown)["LANDSAT_METADATA_FILE"]
    if text.startswith("<"):
        return {g.tag: {e.tag: e.text or "" for e in g} for g in parse_xml(text.encode(), shown)}
    groups: dict[str, dict[str, str]] = {}
    group: dict[str, str] = {}
    for key, value in re.findall(r'(\w+) *= *"?([^"\r\n]*)', text):
        if key == "GROUP":
            group = groups.setdefault(value.strip(), {})
        else:
            group[key] = value
    return groups


def landsat_files(package: Package) -> dict[str, list[str]]:
    """The files of each product that a folder or archive holds, by its id."""
    found: dict[str, list[str]] = {}
    for name in package.names:
        if part := product_part(PurePosixPath(name).name):
            found.setdefault(part.product, []).append(name)
    return found


def packaged_landsat(package: Package, identity: str, names: Sequence[str]) -> Product:
    parts = [(part, n) for n in names if (part := product_part(PurePosixPath(n).name))]
    rasters = {p.part: package.asset(name) for p, name in parts if p.ending in RASTERS}
    mtls = [name for p, name in parts if p.part == "MTL" and p.ending in MTLS][-1:]
    mtl = Mtl(str(package.path / mtls[0]), package.read(mtls[0])) if mtls else None
    address = package.path if identity in package.path.name else package.path / identity
    return landsat_product(identity, str(address), rasters, mtl, tuple(map(package.file, mtls)))


def landsat_product(
    identity: str,
    address: str,
    rasters: Mapping[str, Asset],
    mtl: Mtl | None,
    metadata: tuple[Path, ...],
) -> Product:
    """`rasters` are by the part of their name that follows the id."""
    sensor, level = landsat_of(identity), int(identity[6])
    if sensor is None:
        raise DataError(f"{address} is from an instrument with no optical bands. Leave it out")
    bands = {}
    for part, asset in rasters.items():
        number = band_number(part) or 0
        meaning = sensor.bands.get(number, "")
        is_thermal = meaning.startswith("tir")
        if not meaning or (is_thermal and level == 1):
            continue
        if is_thermal:
            group = "LEVEL2_SURFACE_TEMPERATURE_PARAMETERS"
            rule = mtl.rescaling(group, "TEMPERATURE", part) if mtl else SURFACE_TEMPERATURE
        else:
            rule = _reflectance(mtl, level, number)
        bands[common(meaning)] = ProductBand(part, asset, *rule)
    is_raw = level == 1 and not mtl
    note = (
        "it has no MTL file, so its values are digital numbers, not reflectance. Put the MTL "
        "beside its bands"
        if is_raw
        else "it has no MTL file, so Collection 2's usual scale and offset are used"
    )
    return Product(
        name=identity,
        address=address,
        sensor=sensor.name,
        level=level,
        date=date_in(identity),
        units="digital numbers" if is_raw else "reflectance",
        bands=bands,
        quality=QualityBand("QA_PIXEL", rasters["QA_PIXEL"]) if "QA_PIXEL" in rasters else None,
        metadata=metadata,
        notes=() if mtl else (note,),
    )


def _reflectance(mtl: Mtl | None, level: int, number: int) -> tuple[float, float]:
    if level == 2:
        group = "LEVEL2_SURFACE_REFLECTANCE_PARAMETERS"
        scale, offset = mtl.rescaling(group, "REFLECTANCE", number) if mtl else SURFACE_REFLECTANCE
        return scale * REFLECTANCE, offset * REFLECTANCE
    if mtl is None:
        return 1.0, 0.0
    scale, offset = mtl.rescaling("LEVEL1_RADIOMETRIC_RESCALING", "REFLECTANCE", number)
    return scale * REFLECTANCE / mtl.sun(), offset * REFLECTANCE / mtl.sun()
