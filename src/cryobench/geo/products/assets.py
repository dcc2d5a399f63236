"""The bands that a STAC item's assets hold, in either version of STAC's vocabulary."""

import re
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import pystac

from cryobench.geo.products.product import Asset, QualityBand
from cryobench.geo.products.remote import asset_at, is_url, resolved

RASTERS = (".tif", ".tiff", ".jp2", ".vrt")
PICTURES = {"thumbnail", "overview", "visual"}


class AssetBand(NamedTuple):
    """One band of an asset. `fields` are without their extensions' prefixes."""

    key: str
    asset: Asset
    position: int
    fields: Mapping[str, Any]

    @property
    def file_name(self) -> str:
        return PurePosixPath(urlsplit(self.asset.shown).path).name

    @property
    def own_name(self) -> str:
        return re.sub(r"_\d\dm$", "", str(self.fields.get("name") or self.key))


def asset_bands(address: str, item: pystac.Item, key: str) -> Iterator[AssetBand]:
    asset = item.assets[key]
    is_raster = urlsplit(asset.href).path.lower().endswith(RASTERS) or re.search(
        "tiff|jp2", asset.media_type or ""
    )
    roles = {*(asset.roles or ())}
    if not is_raster or key in PICTURES or (roles & PICTURES and "data" not in roles):
        return
    # STAC 1.1 has one list of bands, and 1.0 has one for each extension.
    lists = [asset.extra_fields.get(name) or [] for name in ("eo:bands", "raster:bands", "bands")]
    for position in range(max(1, *map(len, lists))):
        described = [asset.extra_fields, *(x[position] for x in lists if position < len(x))]
        fields = {
            name.rpartition(":")[2]: value
            for part in described
            if isinstance(part, dict)
            for name, value in part.items()
        }
        yield AssetBand(key, asset_at(resolved(asset.href, address)), position, fields)


def fineness(entry: AssetBand) -> tuple[object, ...]:
    """Sorts the best of a band's assets first: one that can be read, fine, and tiled."""
    in_name = re.search(r"_(\d\d)m\b", f"{entry.key} {entry.file_name}")
    metres = in_name[1] if in_name else entry.fields.get("spatial_resolution")
    is_elsewhere = entry.asset.file is None and not is_url(entry.asset.shown)
    return is_elsewhere, float(metres or 0), entry.file_name.endswith(".jp2")


def quality_band(entries: list[AssetBand]) -> QualityBand | None:
    for entry in sorted(entries, key=fineness):
        if entry.key.upper().startswith("QA_PIXEL") or "QA_PIXEL" in entry.file_name:
            return QualityBand("QA_PIXEL", entry.asset)
        if re.match(r"SCL(\b|_)", entry.key.upper()):
            return QualityBand("SCL", entry.asset)
    return None
