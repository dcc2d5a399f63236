"""STAC: the items that a document leads to, and each as a product with its bands calibrated."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import pystac

from cryobench.core.bands import common
from cryobench.core.diagnostics import Diagnostic
from cryobench.core.documents import parse_json
from cryobench.core.errors import DataError
from cryobench.geo import sensors
from cryobench.geo.assets import RASTERS, Asset, Document, asset_at, fetch, is_url, resolved, shown
from cryobench.geo.sensors.declaration import (
    REFLECTANCE,
    Product,
    ProductBand,
    QualityBand,
    Scaling,
    Sensor,
)

LINKS_TO_ITEMS = ("item", "child", "items")
# Pages, or catalogues one inside another, in a row.
MOST_PAGES, MOST_ITEMS = 100, 10_000

PICTURES = {"thumbnail", "overview", "visual"}
# By `common` name.
OPTICAL = (*(f"B{number}" for number in range(1, 13)), "B8A", "PAN")
# Noise takes dark water a little below zero. An offset that is added twice takes it to -0.1.
LEAST_REFLECTANCE = -0.03
NO_SCALE = Diagnostic(
    "no scale", "it gives no scale, so its values are as stored. Check their units"
)

Found = tuple[str, dict[str, Any] | DataError]


def stac_items(start: str) -> list[Found]:
    """Each item with the address of its document, or what kept that document from being read.

    Past a limit all are refused, because the first pages alone would pass for the whole search.
    """

    def refusal(fact: str) -> DataError:
        return DataError(f"{shown(start)} {fact}. Narrow the search, or give it in parts")

    found: list[tuple[int, Found]] = []
    # Depth first, which meets the limit soonest. Each address has those that led to it.
    waiting: list[tuple[str, ...]] = [(start,)]
    seen = {start}
    while waiting:
        address = (trail := waiting.pop())[-1]
        if len(trail) > MOST_PAGES:
            raise refusal(f"leads on for more than {MOST_PAGES} pages, which is the limit")
        try:
            items, links, is_page = _contents(address, parse_json(fetch(address), shown(address)))
        except DataError as error:
            found.append((len(trail), (address, error)))
            continue
        if is_page and set(links) & set(trail):
            raise refusal(f"never ends: the `next` of its page {len(trail)} is an earlier page")
        found += [(len(trail), (address, item)) for item in items]
        new = [link for link in dict.fromkeys(links) if link not in seen]
        seen.update(new)
        if max(len(found), len(seen) - 1) > MOST_ITEMS:
            raise refusal(f"lists more than {MOST_ITEMS:,} items or links, which is the limit")
        waiting += [(*trail, link) for link in reversed(new)]
    return [entry for _, entry in sorted(found, key=lambda pair: pair[0])]


def _contents(address: str, document: Any) -> tuple[list[dict[str, Any]], list[str], bool]:
    """Its items, the addresses that it leads on to, and whether it is a page of a search."""
    document = document if isinstance(document, dict) else {}
    is_page = document.get("type") == "FeatureCollection"
    if "stac_version" in document and document.get("type") == "Feature":
        return [document], [], False
    features, links = document.get("features") or [] if is_page else [], document.get("links") or []
    is_whole = all(
        isinstance(listed, list) and all(isinstance(entry, dict) for entry in listed)
        for listed in (features, links)
    )
    if not is_whole or not all("stac_version" in x for x in (features if is_page else [document])):
        raise DataError(f"{shown(address)} is not a STAC item or collection. Leave it out")
    relations = ("next",) if is_page else LINKS_TO_ITEMS
    links = [link for link in links if link.get("rel") in relations]
    if any(link.get("method", "GET") != "GET" for link in links):
        raise DataError(
            f"{shown(address)} is one page of a search, whose next page needs a POST. "
            "Save all of the search's items in one file"
        )
    return features, [resolved(str(x["href"]), address) for x in links if x.get("href")], is_page


class _AssetBand(NamedTuple):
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


def _asset_bands(address: str, item: pystac.Item, key: str) -> Iterator[_AssetBand]:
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
        yield _AssetBand(key, asset_at(resolved(asset.href, address)), position, fields)


def _fineness(entry: _AssetBand) -> tuple[object, ...]:
    """Sorts the best of a band's assets first: one that can be read, fine, and tiled."""
    in_name = re.search(r"_(\d\d)m\b", f"{entry.key} {entry.file_name}")
    metres = in_name[1] if in_name else entry.fields.get("spatial_resolution")
    is_elsewhere = entry.asset.file is None and not is_url(entry.asset.shown)
    return is_elsewhere, float(metres or 0), entry.file_name.endswith(".jp2")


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
    entries = [entry for key in item.assets for entry in _asset_bands(address, item, key)]
    # An id becomes a file's name.
    name = re.sub(r'[/\\:*?"<>|]|^\.', "_", item.id)
    metadata = () if is_url(address) else (Path(address),)
    if product := _from_named_files(address, item, entries, metadata):
        return replace(product, name=name)
    platform = str(item.properties.get("platform") or item.properties.get("constellation") or "")
    taken = item.datetime or item.common_metadata.start_datetime
    named, entries = f"{item.id} {item.collection_id}".upper(), sorted(entries, key=_fineness)
    bare = Product(
        name=name,
        address=shown(address),
        sensor=sensors.sensor_of_item(item.id, platform),
        level=1 if "L1C" in named else 2 if "L2" in named else None,
        date=taken.date() if taken else None,
        units=None,
        bands={},
        quality=next(_quality_bands(entries), None),
        metadata=metadata,
    )
    return _calibrated(bare, item, entries)


def _quality_bands(entries: list[_AssetBand]) -> Iterator[QualityBand]:
    """Of any sensor, since an item need not say which its own is."""
    kinds = [kind for sensor in sensors.SENSORS for kind in sensor.quality if kind.in_items]
    for entry in entries:
        called = f"{entry.key.upper()} {entry.file_name}"
        yield from (QualityBand(k, entry.asset) for k in kinds if re.search(k.in_items, called))


def _from_named_files(
    address: str, item: pystac.Item, entries: list[_AssetBand], metadata: tuple[Path, ...]
) -> Product | None:
    """Assets that keep the names that their publisher gave them are read as its product."""
    parts = [(part, entry) for entry in entries if (part := sensors.product_part(entry.file_name))]
    if not parts:
        return None
    first, rasters = parts[0][0], {part.part: entry.asset for part, entry in parts}
    stored = sensors.stored_product(first, shown(address), rasters, metadata)
    if not (stored.level == 2 and stored.sensor.surface_scaling):
        # What an item states may be for radiance, so the publisher's metadata is needed.
        links = (asset.href for asset in item.assets.values())
        where = next((resolved(x, address) for x in links if f"_{first.layout.metadata}." in x), "")
        document = Document(shown(where), fetch(where)) if where else None
        return first.layout.calibrate(stored, document)
    found = first.layout.calibrate(stored, None)
    stated = {entry.asset: entry.fields for _, entry in parts if entry.fields.get("scale")}
    bands = dict(found.bands)
    for key, band in found.bands.items():
        if key in OPTICAL and (fields := stated.get(band.asset)):
            scale, offset = (REFLECTANCE * fields.get(name, 0) for name in ("scale", "offset"))
            bands[key] = band._replace(scale=scale, offset=offset)
    return replace(found, bands=bands, diagnostics=())


def _calibrated(bare: Product, item: pystac.Item, entries: list[_AssetBand]) -> Product:
    """Each band is from the first of the `entries` that is it."""
    bands: dict[str, ProductBand] = {}
    sensor, scalings = bare.sensor, []
    for entry in entries:
        key = _meaning(entry, sensor)
        if key in bands or (bare.quality and entry.asset == bare.quality.asset):
            continue
        is_optical = key in OPTICAL
        scaling = Scaling(entry.fields.get("scale"), entry.fields.get("offset"))
        fills = tuple(float(v) for v in [entry.fields.get("nodata")] if v is not None)
        if is_optical:
            scaling, fills = _to_reflectance(bare, item, scaling), fills + sensor.fills
            scalings.append(scaling)
        scale, offset = float(scaling.scale or 1), float(scaling.offset or 0)
        is_reflectance = is_optical and scaling.scale
        may_be_applied = is_reflectance and offset < 0 and not sensor.has_sure_offset
        factor = REFLECTANCE if is_reflectance else 1
        bands[key] = ProductBand(
            entry.own_name,
            entry.asset,
            round(scale * factor, 12),
            round(offset * factor, 9),
            fills,
            entry.position,
            is_counts=is_optical and (sensor.stores_counts or bool(offset)),
            least=(LEAST_REFLECTANCE - offset) / scale if may_be_applied else None,
        )
    return replace(
        bare,
        units="reflectance" if scalings and all(found.scale for found in scalings) else None,
        bands=bands,
        diagnostics=tuple(dict.fromkeys(d for found in scalings for d in found.diagnostics)),
    )


def _to_reflectance(bare: Product, item: pystac.Item, stated: Scaling) -> Scaling:
    sensor = bare.sensor
    if sensor.item_scaling:
        return sensor.item_scaling(bare, item.properties, stated)
    if stated.scale:
        return stated
    if bare.level == 2 and sensor.surface_scaling:
        return Scaling(*sensor.surface_scaling)
    return stated._replace(diagnostics=(NO_SCALE,))


def _meaning(entry: _AssetBand, sensor: Sensor) -> str:
    # Three red edge bands may share one `common_name`, so the usual numbers come first.
    if not sensor.has_own_numbers and common(entry.own_name) in sensor.bands:
        return common(entry.own_name)
    own = sensor.meaning(entry.own_name) or entry.own_name
    key = common(entry.fields.get("common_name") or own)
    return sensor.stand_ins.get(key, key)
