"""Find the layers to read in a vector file or a zip of them, and refuse one that is damaged."""

import os
import re
import struct
import threading
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import IO, NamedTuple

from cryobench.core.documents import MOST_EXPANSION, most_unpacked
from cryobench.core.errors import DataError, unknown
from cryobench.geo.vectors.validation import Validity, validate_json, validate_xml

KML_SUFFIXES = (".kml", ".kmz")
JSON_SUFFIXES = (".geojson", ".json")
VECTOR_SUFFIXES = (".gpkg", ".shp", ".zip", *JSON_SUFFIXES, *KML_SUFFIXES)
SHAPEFILE_PARTS = (".dbf", ".prj", ".shx", ".cpg")
# Those whose headers say how long they are.
SIZED_PARTS = (".shp", ".shx", ".dbf")
SHP_HEADER_BYTES = 100
# Of a zip. The padded text of a small .dbf may shrink far more than outlines do.
MOST_MEMBERS, MOST_BYTES, ALWAYS_ALLOWED_BYTES = 10_000, 10**10, 10**8

# Warning filters and GDAL's options belong to the process, not to a thread.
_in_use = threading.RLock()


class VectorLayer(NamedTuple):
    """`member` is its file's path in the zip, if any."""

    address: str
    member: str
    index_in_file: int
    name: str
    geometry: str
    validity: Validity

    @property
    def is_kml_folder(self) -> bool:
        return self.address.lower().endswith(KML_SUFFIXES)


@contextmanager
def ogr() -> Iterator[ModuleType]:
    """pyogrio, with GDAL's and GEOS's messages kept off the terminal for as long as the block runs.

    Its errors are RuntimeErrors. It is loaded late, because it may load pandas.
    """
    import pyogrio

    with _in_use, warnings.catch_warnings(action="ignore"):
        # It catches GDAL's messages only in the thread that imported it. In others GDAL logs them.
        log = pyogrio.get_gdal_config_option("CPL_LOG")
        pyogrio.set_gdal_config_options({"CPL_LOG": log or os.devnull})
        try:
            yield pyogrio
        finally:
            pyogrio.set_gdal_config_options({"CPL_LOG": log})


def files_of(path: Path) -> list[Path]:
    """All that a vector file's meaning depends on, whether or not they exist."""
    companions = [path.with_suffix(s) for x in SHAPEFILE_PARTS for s in (x, x.upper())]
    return [path, *companions, path.with_name(f"{path.name}-wal")]


def chosen_layers(path: Path, wanted: str | None, kind: str = "") -> list[VectorLayer]:
    """One layer, or the folders of one KML file. Polygons are preferred, after any of `kind`,
    which is Point or Line."""
    layers = []
    for address, member, validity in _addresses(path):
        # To name GeoJSON's one layer, GDAL would parse all of it once more.
        is_lone = validity.features is not None and not member and wanted is None
        with ogr() as pyogrio:
            listed = [(path.stem, "Unknown")] if is_lone else pyogrio.list_layers(address)
        layers += [
            # GDAL numbers the KML folders that share a name.
            VectorLayer(address, member, index, re.sub(r" \(#\d+\)$", "", name), geometry, validity)
            for index, (name, geometry) in enumerate(listed)
            if geometry
        ]
    if not layers:
        raise DataError(f"{path} has no layer with geometry. Export the polygons again")
    names = [_full_name(layer, layers) for layer in layers]
    if wanted is not None:
        named = [layer for layer, name in zip(layers, names, strict=True) if name == wanted]
        if not named:
            raise DataError(f"{path}: {unknown('layer', wanted, dict.fromkeys(names))}")
        return named
    areas = [x for x in layers if not re.search("Point|Line", x.geometry)] or layers
    areas = [x for x in layers if kind and kind in x.geometry] or areas
    if len(areas) > 1 and not (areas[0].is_kml_folder and len({x.address for x in areas}) == 1):
        raise DataError(f"{path} has the layers {', '.join(names)}. Name one with `layer`")
    return areas


def _full_name(layer: VectorLayer, layers: list[VectorLayer]) -> str:
    """With its folder in the zip, where another file's layer has the same name."""
    twins = [x for x in layers if x.name == layer.name and x.member != layer.member]
    if not twins:
        return layer.name
    folder = PurePosixPath(layer.member).parent
    shares_folder = any(PurePosixPath(twin.member).parent == folder for twin in twins)
    return str((PurePosixPath(layer.member) if shares_folder else folder) / layer.name)


def _addresses(path: Path) -> list[tuple[str, str, Validity]]:
    """GDAL's name for each vector file, its path in the zip, and what is broken in it."""
    suffix = path.suffix.lower()
    if suffix not in (".zip", ".kmz", ".shz"):
        for part in files_of(path)[1:] if suffix == ".shp" else ():
            if part.exists():
                with part.open("rb") as file:
                    _refuse_if_cut(str(part), part.name, file, part.stat().st_size)
        with path.open("rb") as file:
            return [(str(path), "", _validated(str(path), path.name, file, path.stat().st_size))]
    # A .json in a download is more often its metadata than its outlines.
    readable = (".kml",) if suffix == ".kmz" else (".gpkg", ".shp", ".geojson", ".kml")
    found = {}
    with _opened_zip(path) as archive:
        for member in sorted(archive.infolist(), key=lambda member: member.filename):
            is_hidden = re.search(r"(^|/)(__MACOSX/|\.[^/.])", name := member.filename)
            if is_hidden or not name.lower().endswith((*readable, *SIZED_PARTS)):
                continue
            with archive.open(member) as file:
                if name.lower().endswith(readable):
                    found[name] = _validated(f"{name} in {path}", name, file, member.file_size)
                else:
                    _refuse_if_cut(f"{name} in {path}", name, file, member.file_size)
    if not found:
        raise DataError(
            f"{path} holds no file that ends in {', '.join(readable)}, and an archive inside it is "
            "not opened. Unpack it, and give the outlines' own path"
        )
    if suffix == ".zip":
        return [(f"/vsizip/{{{path}}}/{name}", name, own) for name, own in found.items()]
    broken = [fault for own in found.values() for fault in own.broken]
    unclosed = [name for own in found.values() for name in own.unclosed]
    return [(str(path), "", Validity(None, broken, unclosed))]


@contextmanager
def _opened_zip(path: Path) -> Iterator[zipfile.ZipFile]:
    def past(limit: str) -> DataError:
        return DataError(f"{path} {limit}. Unpack it, and give the outlines' own path")

    too_many = past(f"holds more than {MOST_MEMBERS:,} files, which is the limit")
    if _stated_members(path) > MOST_MEMBERS:
        raise too_many
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
            if len(archive.infolist()) > MOST_MEMBERS:
                raise too_many
            if size > most_unpacked(path.stat().st_size, ALWAYS_ALLOWED_BYTES, MOST_BYTES):
                raise past(
                    f"unpacks to {size / 1e6:,.0f} MB. The limit is {MOST_BYTES / 1e9:g} GB, and "
                    f"beyond {ALWAYS_ALLOWED_BYTES / 1e6:g} MB, {MOST_EXPANSION} times its own size"
                )
            # GDAL does not check a member's checksum unless it reads it to the end.
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"{damaged} fails its checksum")
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise DataError(f"{path} is cut short or damaged ({error}). Replace it") from error
    except RuntimeError as error:
        raise past("has a password, or is compressed in a way that cannot be read") from error


def _stated_members(path: Path) -> int:
    """From the record that ends a zip, because to list a million members takes seconds."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 22, 0))
        record = file.read()
    number = int.from_bytes(record[10:12], "little") if record.startswith(b"PK\5\6") else 0
    # Some writers fill the whole record with ones, and state everything in Zip64's.
    return 0 if number == 0xFFFF and record[12:16] == b"\xff" * 4 else number


def _validated(shown: str, name: str, file: IO[bytes], size: int) -> Validity:
    """GDAL tells a format of text by its content, whatever the file is called."""
    _refuse_if_cut(shown, name, file, size)
    file.seek(0)
    start = file.read(1024).lstrip(b"\xef\xbb\xbf\x1e \t\r\n")[:1]
    file.seek(0)
    if start == b"{" or name.lower().endswith(JSON_SUFFIXES):
        return validate_json(file.read(), shown)
    if start == b"<" or name.lower().endswith(".kml"):
        return validate_xml(file.read(), shown)
    return Validity()


def _refuse_if_cut(shown: str, name: str, file: IO[bytes], size: int) -> None:
    """GDAL reads what is left of a shapefile's parts without complaint."""
    suffix = PurePosixPath(name).suffix.lower()
    if suffix not in SIZED_PARTS:
        return
    header = file.read(32).ljust(32, b"\0")
    if suffix == ".dbf":
        records, start, length = struct.unpack_from("<IHH", header, 4)
        expected = max(start + records * length, len(header))
    else:
        expected = max(2 * struct.unpack_from(">I", header, 24)[0], SHP_HEADER_BYTES)
    if size < expected:
        raise DataError(f"{shown} is cut short: it has {size:,} bytes of {expected:,}. Replace it")
