"""A STAC item as a product: which asset is which band, and how it is calibrated."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import pystac

from cryobench.core.bands import common
from cryobench.core.errors import DataError
from cryobench.geo.products import landsat, sentinel2
from cryobench.geo.products.names import Landsat, band_number, landsat_of, product_part
from cryobench.geo.products.product import REFLECTANCE, Asset, Product, ProductBand, QualityBand
from cryobench.geo.products.remote import asset_at, fetch, is_url, resolved, shown

RASTERS = (".tif", ".tiff", ".jp2", ".vrt")
PICTURES = {"thumbnail", "overview", "visual"}

OPTICAL = (*sentinel2.BANDS, "PAN")
OFFSET_APPLIED = ("earthsearch:boa_offset_applied", "sentinel:boa_offset_applied")
BASELINE = ("s2:processing_baseline", "sentinel:processing_baseline", "processing:version")
# Noise takes dark water a little below zero. An offset that is added twice takes it to -0.1.
LEAST_REFLECTANCE = -0.03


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


def stac_product(address: str, document: dict[str, Any]) -> Product:
    try:
        item = pystac.Item.from_dict(document, migrate=False)
        return _product(address, item)
    except (pystac.STACError, pystac.STACTypeError, KeyError, TypeError, ValueError) as error:
        raise DataError(
            f"{shown(address)}: {document.get('id', 'an item')} is not a valid STAC item "
            f"({type(error).__name__}: {error}). Correct it, or leave it out"
        ) from error


def _product(address: str, item: pystac.Item) -> Product:
    entries = [entry for key in item.assets for entry in asset_bands(address, item, key)]
    platform = str(item.properties.get("platform") or item.properties.get("constellation") or "")
    taken = item.datetime or item.common_metadata.start_datetime
    bare = Product(
        # An id becomes a file's name.
        name=re.sub(r'[/\\:*?"<>|]|^\.', "_", item.id),
        address=shown(address),
        sensor=platform,
        level=None,
        date=taken.date() if taken else None,
        units=None,
        bands={},
        quality=quality_band(entries),
        metadata=() if is_url(address) else (Path(address),),
    )
    if product := _from_landsats_files(address, item, entries, bare):
        return product
    sensor = landsat_of(item.id) or _landsat_platform(platform)
    if re.match(r"sentinel.?2", platform, re.IGNORECASE) or re.match(r"S2[A-D]_", item.id):
        bare = replace(bare, sensor=sentinel2.SENSOR)
    named = f"{item.id} {item.collection_id}".upper()
    level = 1 if "L1C" in named else 2 if "L2" in named else None
    return _calibrated(replace(bare, level=level), item, entries, sensor)


def _landsat_platform(platform: str) -> Landsat | None:
    found = re.fullmatch(r"landsat.?([4-9])", platform, re.IGNORECASE)
    return landsat_of(f"L{'TTTECC'[int(found[1]) - 4]}0{found[1]}_") if found else None


def _from_landsats_files(
    address: str, item: pystac.Item, entries: list[AssetBand], bare: Product
) -> Product | None:
    """Assets that keep the names that Landsat gave them are read as the product that they are."""
    parts = [(part, entry) for entry in entries if (part := product_part(entry.file_name))]
    if not parts:
        return None
    identity, mtl = parts[0][0].product, None
    # Level 2 has one calibration throughout, and an item gives Level 1's only as radiance.
    mtls = [a.href for a in item.assets.values() if "_MTL." in a.href and "_L1" in identity]
    if mtls:
        where = resolved(mtls[0], address)
        mtl = landsat.Mtl(shown(where), fetch(where))
    rasters = {part.part: entry.asset for part, entry in parts}
    found = landsat.landsat_product(identity, bare.address, rasters, mtl, bare.metadata)
    if found.level == 1:
        return replace(found, name=bare.name)
    stated = {entry.asset: entry.fields for _, entry in parts if entry.fields.get("scale")}
    bands = dict(found.bands)
    for key, band in found.bands.items():
        if key in OPTICAL and (fields := stated.get(band.asset)):
            scale, offset = (REFLECTANCE * fields.get(name, 0) for name in ("scale", "offset"))
            bands[key] = band._replace(scale=scale, offset=offset)
    return replace(found, name=bare.name, bands=bands, notes=())


def _calibrated(
    bare: Product, item: pystac.Item, entries: list[AssetBand], sensor: Landsat | None
) -> Product:
    bands: dict[str, ProductBand] = {}
    has_scale, notes = [], set()
    is_sentinel2 = bare.sensor == sentinel2.SENSOR
    for entry in sorted(entries, key=fineness):
        key = _meaning(entry, sensor, is_sentinel2)
        if key in bands or (bare.quality and entry.asset == bare.quality.asset):
            continue
        scale: Any = entry.fields.get("scale")
        offset: Any = entry.fields.get("offset")
        fills = tuple(float(v) for v in [entry.fields.get("nodata")] if v is not None)
        factor = 1
        if key in OPTICAL:
            if is_sentinel2:
                if offset and any(item.properties.get(name) for name in OFFSET_APPLIED):
                    notes.add("the item says that its offset was applied, so it is not added again")
                offset = _sentinel2_offset(bare, item, scale, offset)
                scale, fills = scale or 1 / REFLECTANCE, fills + sentinel2.FILLS
            elif sensor:
                fills += (0,)
                if not scale and bare.level == 2:
                    scale, offset = landsat.SURFACE_REFLECTANCE
            if not scale:
                notes.add("it gives no scale, so its values are as stored. Check their units")
            has_scale.append(bool(scale))
            factor = REFLECTANCE if scale else 1
        is_doubtful = key in OPTICAL and not sensor and scale and (offset or 0) < 0
        bands[key] = ProductBand(
            entry.own_name,
            entry.asset,
            round(float(scale or 1) * factor, 12),
            round(float(offset or 0) * factor, 9),
            fills,
            entry.position,
            is_counts=key in OPTICAL and (is_sentinel2 or bool(offset)),
            least=(LEAST_REFLECTANCE - offset) / scale if is_doubtful else None,
        )
    return replace(
        bare,
        sensor=sensor.name if sensor else bare.sensor,
        units="reflectance" if has_scale and all(has_scale) else None,
        bands=bands,
        notes=tuple(notes),
    )


def _meaning(entry: AssetBand, sensor: Landsat | None, is_sentinel2: bool) -> str:
    own = entry.own_name
    own = sensor.bands.get(band_number(own) or 0, own) if sensor else own
    # Sentinel-2's three red edge bands share one common name, so its numbers come first.
    if is_sentinel2 and common(own) in sentinel2.BANDS:
        return common(own)
    key = common(entry.fields.get("common_name") or own)
    return "B8" if sensor and key == "B8A" else key


def _sentinel2_offset(
    bare: Product, item: pystac.Item, scale: float | None, offset: float | None
) -> float:
    """An item that describes no scaling is taken to hold ESA's own values."""
    if any(item.properties.get(name) for name in OFFSET_APPLIED):
        return 0.0
    if offset is not None:
        return offset
    baselines = [float(item.properties[name]) for name in BASELINE if name in item.properties]
    baselines += [int(found) / 100 for found in re.findall(r"_N(\d{4})_", item.id)]
    has_offset = bool(baselines) and baselines[0] >= sentinel2.FIRST_BASELINE_WITH_OFFSET
    if has_offset if scale else not baselines:
        found = f"a scale and no offset for baseline {baselines[0]:05.2f}" if scale else "no offset"
        raise DataError(
            f"{bare} gives {found}, so it is not clear whether its values are 1,000 too high. In a "
            "copy of the item, set each band's `offset` under `raster:bands` to -0.1 or to 0"
        )
    return sentinel2.USUAL_OFFSET / REFLECTANCE if has_offset else 0.0
