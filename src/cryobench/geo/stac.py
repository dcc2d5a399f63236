"""STAC: the items that a document leads to, and each as a product with its bands calibrated."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import pystac

from cryobench.core.bands import USUAL_NUMBERING, band_kind, common, wavelength_of
from cryobench.core.diagnostics import Diagnostic
from cryobench.core.documents import parse_json
from cryobench.core.errors import DataError
from cryobench.geo import sensors
from cryobench.geo.assets import RASTERS, Asset, Document, asset_at, fetch, is_url, resolved, shown
from cryobench.geo.dates import Acquisition, Moment
from cryobench.geo.sensors.declaration import (
    REFLECTANCE,
    Product,
    ProductBand,
    QualityBand,
    Scaling,
    Sensor,
    band_number,
)
from cryobench.geo.values import Units

LINKS_TO_ITEMS = ("item", "child", "items")
# Pages, or catalogues one inside another, in a row.
MOST_PAGES, MOST_ITEMS = 100, 10_000

# The property in which `search` notes the outline of the area that was asked for.
AREA = "cryobench:area"

PICTURES = {"thumbnail", "overview", "visual"}
# By `common` name.
OPTICAL = (*(f"B{number}" for number in range(1, 13)), "B8A", "PAN")
# Noise takes dark water a little below zero. An offset that is added twice takes it to -0.1.
LEAST_REFLECTANCE = -0.03
NO_SCALE = Diagnostic(
    "no scale", "it gives no scale, so its values are as stored. Check their units"
)
IN_RADIANCE = Diagnostic(
    "no metadata",
    "it gives radiance, so its values are digital numbers, not reflectance. Use a product of "
    "reflectance",
)
_RADIANCE = re.compile(r"watt|w ?/|w m")
_BACKSCATTER: dict[str, Units] = {"db": "decibels", "decibel": "decibels", "amplitude": "amplitude"}

Found = tuple[str, dict[str, Any] | DataError]


def stac_items(start: str) -> list[Found]:
    """Each item with the address of its document, or what kept that document from being read.

    Past a limit all are refused, because the first pages alone would pass for the whole search.
    """

    def refusal(fact: str) -> DataError:
        return DataError(f"{shown(start)} {fact}. Narrow the search, or give it in parts")

    found: list[tuple[int, Found]] = []
    # Depth first, which meets the limit soonest. Each link has those that led to it.
    waiting: list[tuple[_Link, ...]] = [(_Link(start),)]
    seen = {_Link(start)}
    while waiting:
        address, body = here = (trail := waiting.pop())[-1]
        if len(trail) > MOST_PAGES:
            raise refusal(f"leads on for more than {MOST_PAGES} pages, which is the limit")
        try:
            content = fetch(address, body and json.loads(body))
            items, links, is_page = _contents(here, parse_json(content, shown(address)))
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


class _Link(NamedTuple):
    """`body` is the JSON of a POST."""

    address: str
    body: str | None = None


def _contents(page: _Link, document: Any) -> tuple[list[dict[str, Any]], list[_Link], bool]:
    """Its items, the links that it leads on by, and whether it is a page of a search."""
    document, address = document if isinstance(document, dict) else {}, page.address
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

    def followed(link: dict[str, Any]) -> _Link:
        target = resolved(str(link["href"]), address)
        if str(link.get("method")).upper() != "POST":
            return _Link(target)
        if link.get("merge") and page.body is None:
            raise DataError(
                f"{shown(address)} is one page of a search, whose next page needs the question "
                "that was asked. Find the scenes with `cryobench search`"
            )
        asked = json.loads(page.body or "{}") if link.get("merge") else {}
        return _Link(target, json.dumps(asked | dict(link.get("body") or {}), sort_keys=True))

    relations = ("next",) if is_page else LINKS_TO_ITEMS
    onward = [followed(x) for x in links if x.get("rel") in relations and x.get("href")]
    return features, onward, is_page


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


def stac_product(address: str, document: dict[str, Any], with_metadata: bool = True) -> Product:
    """Without its publisher's metadata, which is a download, it may be in digital numbers."""
    try:
        item = pystac.Item.from_dict(document, migrate=False)
        return _product(address, item, with_metadata)
    except (pystac.STACError, pystac.STACTypeError, KeyError, TypeError, ValueError) as error:
        raise DataError(
            f"{shown(address)}: {document.get('id', 'an item')} is not a valid STAC item "
            f"({type(error).__name__}: {error}). Correct it, or leave it out"
        ) from error


def _product(address: str, item: pystac.Item, with_metadata: bool) -> Product:
    # A corrected product may keep the name of the raw one that it was made from.
    if (reason := sensors.refusal(item.id)) and "rtc" not in str(item.collection_id).lower():
        raise DataError(f"{item.id} {reason}")
    entries = [entry for key in item.assets for entry in _asset_bands(address, item, key)]
    metadata, facts = () if is_url(address) else (Path(address),), item.properties
    if not (product := _from_named_files(address, item, entries, metadata, with_metadata)):
        platform = str(facts.get("platform") or facts.get("constellation") or "")
        named, entries = f"{item.id} {item.collection_id}".upper(), sorted(entries, key=_fineness)
        bare = Product(
            name=item.id,
            address=shown(address),
            sensor=sensors.sensor_of_item(item.id, platform),
            level=1 if re.search("L1[CT]", named) else 2 if "L2" in named else None,
            taken=sensors.acquisition_in(item.id),
            units=None,
            bands={},
            quality=next(_quality_bands(entries), None),
            metadata=metadata,
        )
        product = _calibrated(bare, item, entries)
    when, taken = item.datetime or item.common_metadata.start_datetime, product.taken
    is_radar = "radar" in map(band_kind, product.bands)
    track = facts.get("sat:relative_orbit")
    orbit = taken.orbit or (f"track {track}" if track else str(facts.get("sat:orbit_state") or ""))
    moments = (Moment.of(when),) if when else taken.moments
    return replace(
        product,
        name=file_stem(item.id),
        taken=Acquisition(moments, product.sensor.name, orbit, is_radar),
        area=tuple(map(tuple, facts[AREA]["coordinates"])) if AREA in facts else (),
    )


def file_stem(identity: str) -> str:
    """An item's id, as it can name a file."""
    return re.sub(r'[/\\:*?"<>|]|^\.', "_", identity)


def _quality_bands(entries: list[_AssetBand]) -> Iterator[QualityBand]:
    """Of any sensor, since an item need not say which its own is."""
    kinds = [kind for sensor in sensors.SENSORS for kind in sensor.quality if kind.in_items]
    for entry in entries:
        called = f"{entry.key.upper()} {entry.file_name}"
        yield from (QualityBand(k, entry.asset) for k in kinds if re.search(k.in_items, called))


def _from_named_files(
    address: str,
    item: pystac.Item,
    entries: list[_AssetBand],
    metadata: tuple[Path, ...],
    with_metadata: bool,
) -> Product | None:
    """Assets that keep the names that their publisher gave them are read as its product."""
    parts = [(part, entry) for entry in entries if (part := sensors.product_part(entry.file_name))]
    if not parts:
        return None
    # NASA lists each file twice, and its bucket is closed outside its own region.
    best_last = sorted(parts, key=lambda pair: _fineness(pair[1]), reverse=True)
    first, rasters = parts[0][0], {part.part: entry.asset for part, entry in best_last}
    stored = sensors.stored_product(first, shown(address), rasters, metadata)
    if not (stored.level == 2 and stored.sensor.surface_scaling):
        # What an item states may be for radiance, so the publisher's metadata is needed.
        links = (asset.href for asset in item.assets.values())
        named = ((x, sensors.product_part(PurePosixPath(urlsplit(x).path).name)) for x in links)
        where = next((resolved(x, address) for x, part in named if part and part.is_metadata), "")
        document = Document(shown(where), fetch(where)) if where and with_metadata else None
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
    sensor, scalings, guessed = bare.sensor, [], []
    backscatter: Units | None = None
    for entry in entries:
        key = _meaning(entry, sensor)
        if key in bands or (bare.quality and entry.asset == bare.quality.asset):
            continue
        is_optical = key in OPTICAL
        scaling = Scaling(entry.fields.get("scale"), entry.fields.get("offset"))
        fills = tuple(float(v) for v in [entry.fields.get("nodata")] if v is not None)
        unit = str(entry.fields.get("unit") or "").lower()
        if is_optical:
            scaling, fills = _to_reflectance(bare, item, scaling), fills + sensor.fills
            scaling = Scaling(None, None, (IN_RADIANCE,)) if _RADIANCE.search(unit) else scaling
            scalings.append(scaling)
            if band_number(entry.own_name) and not (sensor.bands or "common_name" in entry.fields):
                guessed.append(entry.own_name)
        elif sensor.is_radar and band_kind(key) == "radar":
            backscatter, fills = _BACKSCATTER.get(unit, "power"), fills + sensor.fills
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
    told = list(dict.fromkeys(one for found in scalings for one in found.diagnostics))
    if guessed:
        message = (
            f"its sensor is not known, so {', '.join(guessed)} are read as {USUAL_NUMBERING}'s. If "
            "they are not, give each a `common_name` in a copy of the item"
        )
        told.append(Diagnostic("band numbers", message))
    units = "digital numbers" if IN_RADIANCE in told else backscatter
    if scalings and all(found.scale for found in scalings):
        units = "reflectance"
    return replace(bare, units=units, bands=bands, diagnostics=tuple(told))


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
    own = sensor.meaning(re.sub(r"(?i)^(gamma|sigma)0_", "", entry.own_name))
    stated = entry.fields.get("common_name")
    # Some catalogues put words of their own there, such as "yellow/green".
    key = common(stated if stated and (wavelength_of(stated) or not own) else own or entry.own_name)
    return sensor.stand_ins.get(key, key)
