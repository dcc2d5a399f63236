"""areas.csv and zones.csv: views of the records of all the maps in a folder.

Neither is ever parsed. An index notes how many bytes each map has in each, so a new map only adds
its own rows, and a changed one does not have the others' worked out again.
"""

import json
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from pydantic import BaseModel

from cryobench.core.errors import DataError
from cryobench.core.progress import few, log
from cryobench.mapping.areas import ZoneArea
from cryobench.mapping.caveats import BIAS_COLUMNS, bias_columns
from cryobench.mapping.map_records import MapRecord, record_of
from cryobench.render.tables import CsvRow, csv_text
from cryobench.storage import Record
from cryobench.storage.folder import FolderStore
from cryobench.storage.guard import KEPT, RECORDS, checksum, folder_lock, keep

INDEX = f"{RECORDS}/tables.json"
# A name that is not UTF-8 has surrogates, and no table could hold it.
_RASTER = re.compile(r"[^\ud800-\udfff]+\.tif")


class AreaTable(NamedTuple):
    """`parts` gives the pieces of a map that get rows, by the name of their zone."""

    name: str
    columns: tuple[str, ...]
    parts: Callable[[MapRecord], dict[str, ZoneArea]]

    @property
    def header(self) -> bytes:
        return csv_text(self.columns, ()).encode()

    def rows(self, stem: str, record: MapRecord | None) -> bytes:
        found = _rows(stem, record, self.parts(record)) if record else ()
        return csv_text(self.columns, found).encode().removeprefix(self.header)


AREAS = AreaTable(
    "areas.csv",
    (
        *("scene", "class", "pixels", "share", "area_km2", "warnings", "date", "observed"),
        *(*BIAS_COLUMNS, "settings", "seen_km2"),
    ),
    lambda record: {"": record.whole},
)
ZONES = AreaTable(
    "zones.csv",
    (
        *("scene", "date", "zone", "class", "area_km2", "observed", "pixels"),
        *(*BIAS_COLUMNS, "seen_km2", "warnings"),
    ),
    lambda record: record.zones,
)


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
        tables = [one for one in (AREAS, ZONES) if one in wanted or _is_ours(files, one, before)]
        if not tables:
            return
        rasters = [entry for entry in os.scandir(folder) if _RASTER.fullmatch(entry.name)]
        now = {entry.name.removesuffix(".tif"): _stamp(entry) for entry in rasters}
        same = [stem for stem, stamp in before.maps.items() if now.get(stem) == stamp]
        fresh = sorted(now.keys() - {*same}, key=lambda stem: (now[stem].partition(" ")[0], stem))
        view = _View(files, before, same, fresh)
        written = {table.name: view.write(table) for table in tables}
        files.write(INDEX, _Index(maps={s: now[s] for s in (*same, *fresh)}, tables=written))


class _View:
    """Writes tables, for maps that are the `same` as in the index `before` and `fresh` ones."""

    def __init__(
        self, files: FolderStore, before: _Index, same: list[str], fresh: list[str]
    ) -> None:
        self._files, self._before, self._same, self._fresh = files, before, same, fresh

    def write(self, table: AreaTable) -> _Written:
        files, name, noted = self._files, table.name, self._before.tables.get(table.name)
        path = files.local_path(name)
        is_intact = noted and (
            noted.stamp == _stamp(path) or str(noted.checksum) == checksum(files, name)
        )
        if noted and is_intact and len(self._same) == len(self._before.maps):
            with files.explained("write", name), path.open("ab", buffering=0) as file:
                length = file.tell()
                try:
                    crc, lengths = _add(file, self._made(table, self._fresh), noted.checksum)
                except BaseException:
                    file.truncate(length)
                    raise
            return _Written(stamp=_stamp(path), checksum=crc, lengths=noted.lengths + lengths)

        with files.writing(name) as scratch:
            with scratch.open("wb") as file:
                same = self._copied(table, noted) if noted and is_intact else None
                crc, _ = _add(file, iter([table.header]), 0)
                crc, lengths = _add(file, same or self._made(table, self._same), crc)
                crc, more = _add(file, self._made(table, self._fresh), crc)
            before = compress(self._before.maps, noted.lengths if noted else ())
            present = {*self._same, *compress(self._fresh, more)}
            if gone := [stem for stem in before if stem not in present]:
                log.warning("%s no longer has rows for %s", name, few(gone))
            if path.exists() and (gone or not is_intact):
                keep(files, [name])
        return _Written(stamp=_stamp(path), checksum=crc, lengths=lengths + more)

    def _made(self, table: AreaTable, stems: Sequence[str]) -> Iterator[bytes]:
        return (table.rows(stem, record_of(self._files, stem)) for stem in stems)

    def _copied(self, table: AreaTable, noted: _Written) -> Iterator[bytes]:
        same = {*self._same}
        with self._files.local_path(table.name).open("rb") as file:
            file.seek(len(table.header))
            for stem, length in zip(self._before.maps, noted.lengths, strict=True):
                rows = file.read(length)
                if stem in same:
                    yield rows


def _add(file: BinaryIO, blocks: Iterator[bytes], crc: int) -> tuple[int, list[int]]:
    """Returns the file's checksum after them, and their lengths."""
    lengths = []
    for block in blocks:
        if file.write(block) != len(block):
            raise OSError("the disk is full")
        crc = zlib.crc32(block, crc)
        lengths.append(len(block))
    return crc, lengths


def _rows(stem: str, record: MapRecord, parts: dict[str, ZoneArea]) -> Iterator[CsvRow]:
    of_map = {
        "scene": stem,
        "date": record.date,
        "warnings": "; ".join(record.warnings),
        "settings": json.dumps(record.settings),
    }
    of_class = {name: of_map | bias_columns(record.bias, name) for name in record.whole.pixels}
    for zone, area in parts.items():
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


def _read_index(files: FolderStore) -> _Index:
    return files.read_unless_damaged(INDEX, _Index) or _Index(maps={}, tables={})


def _is_ours(files: FolderStore, table: AreaTable, index: _Index) -> bool:
    """One from version 0.1 is in no index, and goes by the names in its first line."""
    with suppress(FileNotFoundError), files.local_path(table.name).open("rb") as file:
        first = file.readline(1000)
        return table.name in index.tables or all(n.encode() in first for n in table.columns[:6])
    return False


def _stamp(file: Path | os.DirEntry[str]) -> str:
    """Changes whenever it is written, and starts with when."""
    with suppress(FileNotFoundError):
        found = file.stat()
        return f"{found.st_mtime_ns:020} {found.st_size}"
    return ""
