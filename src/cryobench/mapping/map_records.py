"""What a folder of maps notes of each: its areas, its zones, and the samples drawn from it."""

import datetime
import json
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import rasterio
from rasterio.errors import RasterioError

from cryobench.core.errors import DataError, StoreError
from cryobench.core.hashing import file_sha256
from cryobench.core.progress import log
from cryobench.experiment.exports import AreaBias
from cryobench.mapping import map_files
from cryobench.mapping.areas import Areas, ZoneArea
from cryobench.mapping.map_files import MapFile, open_map
from cryobench.mapping.zones import KEPT, Zones, kept_zones
from cryobench.mapping.zoning import Zoning
from cryobench.storage import Record
from cryobench.storage.folder import FolderStore
from cryobench.storage.guard import NOT_NOTED, RECORDS, Written, checksum
from cryobench.storage.replacing import replacing

POLYGONS, QUICKLOOK = ".gpkg", ".quicklook.png"
PROBABILITIES, DOUBT = ".probabilities.tif", ".doubt.tif"
EXTRAS = POLYGONS, QUICKLOOK, PROBABILITIES, DOUBT


class MapRecord(Record):
    """A map's rows in the tables. `of_file` is the checksum of the raster that they are true of,
    and `zones_key` names its zones among the folder's records."""

    of_file: str
    date: datetime.date | None
    whole: ZoneArea
    zones: dict[str, ZoneArea]
    zones_key: str | None
    bias: AreaBias | None
    warnings: list[str]
    settings: dict[str, Any]


class Samples(Record):
    """The files of points that were drawn from a map, by name."""

    points: list[str]


def record_name(stem: str) -> str:
    return f"{RECORDS}/areas/{stem}.json"


def samples_name(stem: str) -> str:
    return f"{RECORDS}/samples/{stem}.json"


def zones_name(key: str) -> str:
    return f"{RECORDS}/zones/{key}/{KEPT}"


def note_sample(map_path: Path, points_path: Path) -> None:
    """Labels are of no use without the very map that their points were drawn from."""
    map_path = map_path.resolve()
    files, name = FolderStore(map_path.parent), samples_name(map_path.stem)
    # Where nothing can be written, the map cannot be replaced either.
    with suppress(StoreError):
        earlier = files.read_unless_damaged(name, Samples) or Samples(points=[])
        files.write(name, Samples(points=sorted({*earlier.points, points_path.name})))


def store_zones(files: FolderStore, zones: Zones) -> str:
    """Once for all the maps that share them. Returns their key."""
    key = zones.key
    if files.size(zones_name(key)) is None:
        with replacing(files.local_path(zones_name(key)).parent) as (_, made):
            zones.keep(made / KEPT)
    return key


def stored_zones(files: FolderStore, key: str | None) -> Zones | None:
    return kept_zones(files.local_path(zones_name(key)).parent) if key else None


def are_zones_mixed(files: FolderStore, key: str) -> bool:
    """Whether any map of the folder has other zones than these."""
    stems = (path.stem for path in files.folder.glob("*.tif"))
    records = (files.read_unless_damaged(record_name(stem), MapRecord) for stem in stems)
    return any(record and record.zones_key not in (None, key) for record in records)


def record_of(files: FolderStore, stem: str) -> MapRecord | None:
    """Of the map as it is now: one that was edited, or has no record, is measured. None if the file
    is no map."""
    name, found = record_name(stem), checksum(files, f"{stem}.tif")
    noted = files.read_unless_damaged(name, MapRecord)
    if found is None or (noted and noted.of_file == found):
        return noted if found else None
    path = files.local_path(f"{stem}.tif")
    has_tags = map_files.MODEL in _described(path)[0]
    if not (noted or has_tags):
        return None
    try:
        if noted and not has_tags:
            record = _as_edited(files, path, found, noted)
        else:
            record = _from_tags(files, path, found)
    except DataError as error:
        log.warning("%s. So the tables leave it out", error)
        return None
    files.write(name, record)
    return record


def _from_tags(files: FolderStore, path: Path, of_file: str) -> MapRecord:
    with open_map(path) as file:
        key = file.tags.get(map_files.ZONES)
        zones = stored_zones(files, key)
        if not zones and "zones" in file.settings:
            zones = _only_zones(files.folder, checksum(files, KEPT))
            key = store_zones(files, zones) if zones else None
        areas = _areas(file, zones)
        return MapRecord(
            of_file=of_file,
            date=file.date,
            whole=replace(areas.whole, observed=file.observed(sum(areas.whole.pixels.values()))),
            zones=areas.by_zone,
            zones_key=key,
            bias=file.bias,
            warnings=file.warnings,
            settings=file.settings,
        )


@lru_cache(1)
def _only_zones(folder: Path, _checksum: str | None) -> Zones | None:
    """Maps without a record name only the file of their zones, and the folder has only the latest.
    Those are theirs if no map shows that there were others."""
    tags = [_described(path)[0] for path in folder.glob("*.tif")]
    settings = [json.loads(own.get(map_files.SETTINGS, "{}")) for own in tags]
    kinds = {(own["zones"], own.get("buffer")) for own in settings if "zones" in own}
    keys = {own[map_files.ZONES] for own in tags if map_files.ZONES in own}
    was_warned = any("zones or buffer are not" in own.get(map_files.WARNINGS, "") for own in tags)
    if len(kinds) > 1 or len(keys) > 1 or was_warned or not (zones := kept_zones(folder)):
        log.warning(
            "the zones of some earlier maps in %s are not known, so zones.csv leaves those out. "
            "Map them again with --zones",
            folder,
        )
        return None
    return zones


def _as_edited(files: FolderStore, path: Path, of_file: str, noted: MapRecord) -> MapRecord:
    """For a map that a GIS saved without its tags. All but the areas is as `noted`."""
    with open_map(path, tuple(noted.whole.pixels), noted.settings.get("pixel_size")) as file:
        areas = _areas(file, stored_zones(files, noted.zones_key))
    whole, zones = areas.whole, areas.by_zone
    if before := sum(noted.whole.pixels.values()):
        observed = noted.whole.observed * sum(whole.pixels.values()) / before
        whole = replace(whole, observed=min(observed, 1))
    changes: dict[str, Any] = {"of_file": of_file, "whole": whole, "zones": zones}
    if (whole.pixels, zones) != (noted.whole.pixels, noted.zones):
        changes |= {"bias": None, "warnings": [*dict.fromkeys([*noted.warnings, map_files.EDITED])]}
    return noted.model_copy(update=changes)


def _areas(file: MapFile, zones: Zones | None) -> Areas:
    areas = Areas(file.surface, file.classes, Zoning(zones, file.surface) if zones else None)
    for box in file.tiles:
        areas.add(box, file.read(box))
    return areas


def written_by_tags(path: Path) -> Written | None:
    """What the guard would have noted of a map of version 0.1, or of one that was copied alone."""
    tags, is_intact = _described(path)
    if map_files.SCENE not in tags:
        return None
    checksums = {path.name: NOT_NOTED if is_intact else "edited"}
    hashes, files = json.loads(tags.get("EXTRAS_SHA256", "{}")), FolderStore(path.parent)
    for name in (path.stem + ending for ending in EXTRAS):
        if name in hashes and (found := checksum(files, name)):
            is_intact = file_sha256(path.with_name(name)) == hashes[name]
            checksums[name] = found if is_intact else "edited"
        elif map_files.PIXELS in tags:
            checksums[name] = NOT_NOTED
    return Written(source=tags[map_files.SCENE], checksums=checksums)


def _described(path: Path) -> tuple[dict[str, str], bool]:
    """A raster's tags, and whether it is as it was published."""
    with suppress(RasterioError), rasterio.open(path) as file:
        return file.tags(), map_files.is_as_published(file)
    return {}, False
