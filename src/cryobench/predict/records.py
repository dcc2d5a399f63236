"""What a folder of maps notes of each map, and areas.csv and zones.csv, which are views of that.

Neither is ever parsed. An index notes how many bytes each map has in each, so a new map only adds
its own rows, and a changed one does not have the others' worked out again.
"""

import datetime
import json
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain, compress
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, NamedTuple

import rasterio
from pydantic import BaseModel
from rasterio.errors import RasterioError

from cryobench.core.diagnostics import Diagnosed, Diagnostic
from cryobench.core.errors import DataError, StoreError
from cryobench.core.progress import log
from cryobench.core.text import few
from cryobench.geo.rasters import gdal_settings
from cryobench.inference.exports import AreaBias
from cryobench.predict import map_files
from cryobench.predict.map_files import MapFile, open_map
from cryobench.predict.zonal import ZONES_USED, Areas, ZoneArea, Zones, Zoning, kept_zones
from cryobench.render.notebooks import Tabular
from cryobench.render.tables import CsvRow, csv_text
from cryobench.render.words import BIAS_COLUMNS, bias_columns, bias_in_words, percent
from cryobench.storage import Record, migrations
from cryobench.storage.folder import FolderStore
from cryobench.storage.guard import KEPT, RECORDS, checksum, folder_lock, keep, replacing

INDEX = f"{RECORDS}/tables.json"
# A name that is not UTF-8 has surrogates, and no table could hold it.
_RASTER = re.compile(r"[^\ud800-\udfff]+\.tif")


@dataclass(frozen=True)
class Map(Diagnosed, Tabular):
    """A map that was just made.

    `pixels` and `area_km2` are by class, and count the ground that was observed. `area_km2` is
    None if none was, or if the pixel size is not known.
    `observed` is the share of the scene's footprint that got a class, from 0 to 1.
    `unfamiliar` is the share of that which is unlike any pixel in training, if the model can tell.
    `bias` is the model's error in each class's area on held-out labels, if it was measured.
    `zones` has the areas of each zone by its name, and `settings` are those that made the map.
    It `may_hold_cloud` if it is of optical bands, and neither flags nor a mask hid any.
    """

    _TABLES: ClassVar = {
        "areas": ("class", "area_km2", "seen_km2", "pixels"),
        "zones": ("zone", "class", "area_km2", "seen_km2", "observed"),
    }

    path: Path
    pixels: dict[str, int]
    area_km2: dict[str, float] | None
    diagnostics: list[Diagnostic]
    date: datetime.date | None
    observed: float
    unfamiliar: float | None
    bias: AreaBias | None
    zones: dict[str, ZoneArea]
    settings: dict[str, Any]
    may_hold_cloud: bool = False

    def __fspath__(self) -> str:
        """So that it may stand for its file, as in `sample` and `assess`."""
        return str(self.path)

    def caption(self, classes: Sequence[str]) -> str:
        """What a reader of the areas must know."""
        seen = f"{percent(self.observed)} of the scene was observed."
        seen += " Cloud was not masked." * self.may_hold_cloud
        warnings = (f"Warning: {warning}." for warning in self.warnings)
        return " ".join([seen, bias_in_words(self.bias, classes), *warnings])

    def record(self, of_file: str, zones_key: str | None) -> "MapRecord":
        return MapRecord(
            of_file=of_file,
            date=self.date,
            whole=ZoneArea(self.pixels, self.area_km2, self.observed),
            zones=self.zones,
            zones_key=zones_key,
            bias=self.bias,
            warnings=self.warnings,
            settings=self.settings,
        )

    def _rows(self, table: str) -> Iterator[CsvRow]:
        own = AREAS if table == "areas" else ZONES
        rows = own.by_column(self.path.stem, self.record("", None))
        return ({column: row.get(column) for column in own.columns} for row in rows)

    def _sentences(self) -> list[str]:
        return [f"{self.path}: {self.caption(list(self.pixels))}"]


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


def _record_name(stem: str) -> str:
    return f"{RECORDS}/areas/{stem}.json"


def samples_name(stem: str) -> str:
    return f"{RECORDS}/samples/{stem}.json"


def zones_name(key: str) -> str:
    return f"{RECORDS}/zones/{key}/{ZONES_USED}"


def write_record(files: FolderStore, made: Map, zones_key: str | None) -> None:
    """`files` hold the map's raster."""
    record = made.record(checksum(files, made.path.name) or "", zones_key)
    files.write(_record_name(made.path.stem), record)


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
            zones.keep(made / ZONES_USED)
    return key


def stored_zones(files: FolderStore, key: str | None) -> Zones | None:
    return kept_zones(files.local_path(zones_name(key)).parent) if key else None


def are_zones_mixed(files: FolderStore, key: str) -> bool:
    """Whether any map of the folder has other zones than these."""
    records = (last_record(files, path.stem) for path in files.folder.glob("*.tif"))
    return any(record and record.zones_key not in (None, key) for record in records)


def last_record(files: FolderStore, stem: str) -> MapRecord | None:
    return files.read_unless_damaged(_record_name(stem), MapRecord)


def record_of(files: FolderStore, stem: str) -> MapRecord | None:
    """Of the map as it is now: one that was edited, or has no record, is measured. None if the file
    is no map."""
    found, noted = checksum(files, f"{stem}.tif"), last_record(files, stem)
    if found is None or (noted and noted.of_file == found):
        return noted if found else None
    path = files.local_path(f"{stem}.tif")
    try:
        if map_files.MODEL in tags_of(path)[0]:
            record = _from_tags(files, path, found)
        elif noted:
            record = _as_edited(files, path, found, noted)
        else:
            return None
    except DataError as error:
        log.warning("%s. So the tables leave it out", error)
        return None
    files.write(_record_name(stem), record)
    return record


def _from_tags(files: FolderStore, path: Path, of_file: str) -> MapRecord:
    with open_map(path) as file:
        key = file.tags.get(map_files.ZONES)
        zones = stored_zones(files, key)
        if not zones and "zones" in file.settings:
            zones = _only_zones(files.folder, checksum(files, ZONES_USED))
            key = store_zones(files, zones) if zones else None
        areas = _areas(file, zones)
        return MapRecord(
            of_file=of_file,
            date=file.date,
            whole=replace(areas.whole, observed=file.observed(sum(areas.whole.pixels.values()))),
            zones=areas.by_zone,
            zones_key=key,
            bias=file.bias,
            warnings=[found.message for found in file.diagnostics],
            settings=file.settings,
        )


@lru_cache(1)
def _only_zones(folder: Path, _checksum: str | None) -> Zones | None:
    """The folder's latest zones, if they are those of its maps that name no others."""
    tags = [tags_of(path)[0] for path in folder.glob("*.tif")]
    if not (zones := kept_zones(folder) if migrations.have_same_zones(tags) else None):
        log.warning(
            "the zones of some earlier maps in %s are not known, so zones.csv leaves those out. "
            "Map them again with --zones",
            folder,
        )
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
    for box in map_files.tiles(file.shape):
        areas.add(box, file.read(box))
    return areas


def tags_of(path: Path) -> tuple[dict[str, str], bool]:
    """A raster's tags, and whether it is as it was published."""
    with suppress(RasterioError), gdal_settings(), rasterio.open(path) as file:
        return file.tags(), map_files.is_as_published(file)
    return {}, False


class AreaTable(NamedTuple):
    """It has a row for each class of each map, or of each zone if it has a column for that."""

    name: str
    columns: tuple[str, ...]

    @property
    def header(self) -> bytes:
        return csv_text(self.columns, ()).encode()

    def rows(self, stem: str, record: MapRecord | None) -> bytes:
        found = self.by_column(stem, record) if record else ()
        return csv_text(self.columns, found).encode().removeprefix(self.header)

    def by_column(self, stem: str, record: MapRecord) -> Iterator[CsvRow]:
        of_map: CsvRow = {"scene": stem, "date": record.date}
        of_map |= {"warnings": "; ".join(record.warnings), "settings": json.dumps(record.settings)}
        of_class = {name: of_map | bias_columns(record.bias, name) for name in record.whole.pixels}
        for zone, area in (record.zones if "zone" in self.columns else {"": record.whole}).items():
            total = sum(area.pixels.values())
            for name, pixels in area.pixels.items():
                yield of_class[name] | {
                    "zone": zone,
                    "class": name,
                    "pixels": pixels,
                    "share": pixels / total if total else None,
                    "area_km2": area.whole_km2(name),
                    "seen_km2": area.area_km2[name] if area.area_km2 else None,
                    "observed": area.observed,
                }


_AREAS = "scene", "class", "pixels", "share", "area_km2", "warnings", "date", "observed"
_ZONES = "scene", "date", "zone", "class", "area_km2", "observed", "pixels"
AREAS = AreaTable("areas.csv", (*_AREAS, *BIAS_COLUMNS, "settings", "seen_km2"))
ZONES = AreaTable("zones.csv", (*_ZONES, *BIAS_COLUMNS, "seen_km2", "warnings"))
TABLES = AREAS, ZONES


class _Written(BaseModel):
    """A table as it was left. `lengths` are in bytes, one for each map of the index."""

    stamp: str
    checksum: int
    lengths: list[int]


class _Index(Record):
    """`maps` has the stamp of each raster by its stem, in the order of the tables."""

    maps: dict[str, str]
    tables: dict[str, _Written]


def check_tables(folder: Path, wanted: Sequence[AreaTable]) -> None:
    """A file of a table's name that never was that table is hers, and stays where it is."""
    files = FolderStore(folder)
    for table in wanted:
        if files.size(table.name) and not _is_ours(files, table, _read_index(files)):
            raise DataError(
                f"{folder / table.name} has other columns than cryobench's. Name another folder, "
                f"move it away, or give --force, which moves it to {folder / KEPT}"
            )


def update_tables(folder: Path, wanted: Sequence[AreaTable]) -> None:
    """Make these tables, and those that the folder already has, agree with its maps."""
    files = FolderStore(folder)
    with folder_lock(folder):
        before = _read_index(files)
        tables = [one for one in TABLES if one in wanted or _is_ours(files, one, before)]
        if not tables:
            return
        rasters = [entry for entry in os.scandir(folder) if _RASTER.fullmatch(entry.name)]
        now = {entry.name.removesuffix(".tif"): _stamp(entry) for entry in rasters}
        same = [stem for stem, stamp in before.maps.items() if now.get(stem) == stamp]
        fresh = sorted(now.keys() - {*same}, key=lambda stem: (now[stem].partition(" ")[0], stem))
        written = {table.name: _write_table(files, table, before, same, fresh) for table in tables}
        files.write(INDEX, _Index(maps={s: now[s] for s in (*same, *fresh)}, tables=written))


def _write_table(
    files: FolderStore, table: AreaTable, before: _Index, same: list[str], fresh: list[str]
) -> _Written:
    """For the maps that are the `same` as in the index `before`, and then the `fresh` ones."""
    name, path, noted = table.name, files.local_path(table.name), before.tables.get(table.name)
    is_intact = noted and (
        noted.stamp == _stamp(path) or str(noted.checksum) == checksum(files, name)
    )
    # In bytes, by the map's stem.
    earlier = dict(zip(before.maps, noted.lengths, strict=True)) if noted else {}

    def made(stems: Sequence[str]) -> Iterator[bytes]:
        return (table.rows(stem, record_of(files, stem)) for stem in stems)

    def copied(stems: set[str]) -> Iterator[bytes]:
        with path.open("rb") as file:
            file.seek(len(table.header))
            blocks = ((stem, file.read(length)) for stem, length in earlier.items())
            yield from (rows for stem, rows in blocks if stem in stems)

    if noted and is_intact and len(same) == len(before.maps):
        with files.explained("write", name), path.open("ab", buffering=0) as file:
            length = file.tell()
            try:
                crc, lengths = _add(file, made(fresh), noted.checksum)
            except BaseException:
                file.truncate(length)
                raise
        return _Written(stamp=_stamp(path), checksum=crc, lengths=noted.lengths + lengths)

    with files.writing(name) as scratch:
        with scratch.open("wb") as new:
            blocks = chain(
                [table.header], copied({*same}) if is_intact else made(same), made(fresh)
            )
            crc, (_, *lengths) = _add(new, blocks, 0)
        present = {*same, *compress(fresh, lengths[len(same) :])}
        if gone := [stem for stem, length in earlier.items() if length and stem not in present]:
            log.warning("%s no longer has rows for %s", name, few(gone))
        if path.exists() and (gone or not is_intact):
            keep(files, [name])
    return _Written(stamp=_stamp(path), checksum=crc, lengths=lengths)


def _add(file: BinaryIO, blocks: Iterator[bytes], crc: int) -> tuple[int, list[int]]:
    """Returns the file's checksum after them, and their lengths."""
    lengths = []
    for block in blocks:
        if file.write(block) != len(block):
            raise OSError("the disk is full")
        crc = zlib.crc32(block, crc)
        lengths.append(len(block))
    return crc, lengths


def _read_index(files: FolderStore) -> _Index:
    return files.read_unless_damaged(INDEX, _Index) or _Index(maps={}, tables={})


def _is_ours(files: FolderStore, table: AreaTable, index: _Index) -> bool:
    with suppress(FileNotFoundError), files.local_path(table.name).open("rb") as file:
        first = file.readline(1000)
        return table.name in index.tables or migrations.is_unindexed_table(first, table.columns)
    return False


def _stamp(file: Path | os.DirEntry[str]) -> str:
    """Changes whenever it is written, and starts with when."""
    with suppress(FileNotFoundError):
        found = file.stat()
        return f"{found.st_mtime_ns:020} {found.st_size}"
    return ""
