"""Find the layers to read in a vector file or a zip of them, and refuse one that is cut short."""

import re
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

import pyogrio

from cryobench.core.errors import DataError, unknown

KML_SUFFIXES = (".kml", ".kmz")
JSON_SUFFIXES = (".geojson", ".json")
SHAPEFILE_PARTS = (".dbf", ".prj", ".shx", ".cpg")
SHP_HEADER_BYTES = 100


class VectorLayer(NamedTuple):
    """`member` is its file's path in the zip, if any."""

    address: str
    member: str
    index_in_file: int
    name: str
    geometry: str

    @property
    def is_kml_folder(self) -> bool:
        return self.address.lower().endswith(KML_SUFFIXES)


def files_of(path: Path) -> list[Path]:
    """All that a vector file's meaning depends on, whether or not they exist."""
    companions = [path.with_suffix(s) for x in SHAPEFILE_PARTS for s in (x, x.upper())]
    return [path, *companions, path.with_name(f"{path.name}-wal")]


def chosen_layers(path: Path, wanted: str | None, kind: str = "") -> list[VectorLayer]:
    """One layer, or the folders of one KML file. Polygons are preferred, after any of `kind`,
    which is Point or Line."""
    layers = [
        # GDAL numbers the KML folders that share a name.
        VectorLayer(address, member, index, re.sub(r" \(#\d+\)$", "", name), geometry)
        for address, member in _addresses(path)
        for index, (name, geometry) in enumerate(pyogrio.list_layers(address))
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


def _addresses(path: Path) -> list[tuple[str, str]]:
    """GDAL's name for each vector file, and its path in the zip."""
    suffix = path.suffix.lower()
    if suffix not in (".zip", ".kmz"):
        for part in files_of(path) if suffix == ".shp" else [path]:
            if part == path or part.exists():
                with part.open("rb") as file:
                    _refuse_if_cut(str(part), part.name, file, part.stat().st_size)
        return [(str(path), "")]
    with _opened_zip(path) as archive:
        members = [
            member
            for member in sorted(archive.infolist(), key=lambda member: member.filename)
            if not re.search(r"(^|/)(__MACOSX/|\.[^/.])", member.filename)
        ]
        for member in members:
            with archive.open(member) as file:
                name = member.filename
                _refuse_if_cut(f"{name} in {path}", name, file, member.file_size)
    if suffix == ".kmz":
        return [(str(path), "")]
    # A .json in a download is more often its metadata than its outlines.
    readable = (".gpkg", ".shp", ".geojson", ".kml")
    if not (names := [m.filename for m in members if m.filename.lower().endswith(readable)]):
        raise DataError(
            f"{path} holds no file that ends in {', '.join(readable)}. Unpack it, and give "
            "`masks` the labels' own path"
        )
    return [(f"/vsizip/{{{path}}}/{name}", name) for name in names]


@contextmanager
def _opened_zip(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            # GDAL does not check a member's checksum unless it reads it to the end.
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"{damaged} fails its checksum")
            yield archive
    except zipfile.BadZipFile as error:
        raise DataError(f"{path} is cut short or damaged ({error}). Replace it") from error


def _refuse_if_cut(shown: str, name: str, file: IO[bytes], size: int) -> None:
    """GDAL reads what is left of these formats without complaint."""
    suffix = PurePosixPath(name).suffix.lower()
    if suffix in JSON_SUFFIXES:
        file.seek(max(size - 1024, 0))
        if not file.read().rstrip(b" \t\r\n\0\x1a").endswith((b"}", b"]")):
            raise DataError(f"{shown} is cut short: its JSON stops in the middle. Replace it")
    if suffix not in (".shp", ".shx", ".dbf"):
        return
    header = file.read(32).ljust(32, b"\0")
    if suffix == ".dbf":
        records, start, length = struct.unpack_from("<IHH", header, 4)
        expected = max(start + records * length, len(header))
    else:
        expected = max(2 * struct.unpack_from(">I", header, 24)[0], SHP_HEADER_BYTES)
    if size < expected:
        raise DataError(f"{shown} is cut short: it has {size:,} bytes of {expected:,}. Replace it")
