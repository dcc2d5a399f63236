"""Trace a raster's patches as polygons, and write GeoPackages.

A polygon is given out as soon as a strip ends it, so memory holds one strip and the polygons that
run on into the next.
"""

import shutil
import sqlite3
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import rasterio.features
import shapely
from affine import Affine

from cryobench.core.errors import SettingsError
from cryobench.core.tiling import Box
from cryobench.geo.vectors.sources import ogr

PIXELS_AT_ONCE = 2**20
# A polygon is ended at a seam once it has more, and goes on as another. No GIS could draw it.
MOST_CORNERS = 2**20
# The GeoPackage standard's schema extension, from which QGIS makes a drop-down list.
_SCHEMA_EXTENSION = """
CREATE TABLE gpkg_data_columns (
    table_name TEXT NOT NULL, column_name TEXT NOT NULL, name TEXT, title TEXT, description TEXT,
    mime_type TEXT, constraint_name TEXT, PRIMARY KEY (table_name, column_name));
CREATE TABLE gpkg_data_column_constraints (
    constraint_name TEXT NOT NULL, constraint_type TEXT NOT NULL, value TEXT, min NUMERIC,
    min_is_inclusive BOOLEAN, max NUMERIC, max_is_inclusive BOOLEAN, description TEXT);
INSERT INTO gpkg_extensions
    SELECT name, NULL, 'gpkg_schema', 'http://www.geopackage.org/spec/#extension_schema',
    'read-write' FROM sqlite_master WHERE type = 'table' AND name LIKE 'gpkg_data_column%';
"""


class GeoPackage:
    """One that is being written. `path` is its scratch file."""

    def __init__(self, path: Path, crs: str | None) -> None:
        self.path, self._crs, self._begun = path, crs, set[str]()

    def add(
        self,
        layer: str,
        kind: str,
        shapes: np.ndarray,
        fields: Mapping[str, np.ndarray],
        description: str = "",
    ) -> None:
        """Make the layer, or go on with it. A GIS shows `description` as its comment."""
        is_new = layer not in self._begun
        self._begun.add(layer)
        with ogr() as pyogrio:
            try:
                pyogrio.raw.write(
                    str(self.path),
                    shapely.to_wkb(shapes),
                    list(fields.values()),
                    list(fields),
                    layer=layer,
                    driver="GPKG",
                    geometry_type=kind,
                    crs=self._crs,
                    append=not is_new,
                    layer_options={"DESCRIPTION": description} if is_new else None,
                    # QGIS's long-term releases warn of anything newer.
                    dataset_options={"VERSION": "1.3"},
                )
            except RuntimeError as error:
                raise OSError(str(error)) from error

    def offer_classes(self, layer: str, field: str, classes: Sequence[str]) -> None:
        """Have a GIS show this one field as a drop-down list."""
        with closing(sqlite3.connect(self.path)) as database, database:
            database.executescript(_SCHEMA_EXTENSION)
            database.execute(
                "INSERT INTO gpkg_data_columns (table_name, column_name, constraint_name) "
                "VALUES (?, ?, 'classes')",
                (layer, field),
            )
            database.executemany(
                "INSERT INTO gpkg_data_column_constraints (constraint_name, constraint_type, "
                "value, description) VALUES ('classes', 'enum', ?, ?)",
                [(name, name) for name in classes],
            )


def require_geopackage(out: Path) -> None:
    if out.suffix.lower() != ".gpkg":
        raise SettingsError(f"{out} will be a GeoPackage. Give it a name that ends in .gpkg")


@contextmanager
def writing_geopackage(target: Path, crs: str | None) -> Iterator[GeoPackage]:
    with tempfile.TemporaryDirectory() as scratch:
        # pyogrio would take a ! in the user's path for the end of an archive's name.
        package = GeoPackage(Path(scratch) / "plain.gpkg", crs)
        yield package
        shutil.move(package.path, target)


class _Piece(NamedTuple):
    """A part of a polygon. Its holes cannot reach a seam, so they are kept out of the joining."""

    shell: shapely.Polygon
    holes: list[np.ndarray]
    corners: int

    @property
    def whole(self) -> shapely.Polygon:
        holes = np.concatenate(self.holes)
        return shapely.polygons(self.shell.exterior, holes) if len(holes) else self.shell


def traced(
    read: Callable[[Box], np.ndarray], shape: tuple[int, int]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Batches of polygons in columns and rows, with their values. Pixels join along their sides.

    `read` gives int32 values, of which negative ones get no polygon.
    """
    (height, width), running = shape, defaultdict[int, list[_Piece]](list)
    rows = max(PIXELS_AT_ONCE // width, 1)
    for top in range(0, height, rows):
        box = Box(top, 0, min(rows, height - top), width)
        seam = top + rows if top + rows < height else None
        polygons, values = _polygons(read(box), top)
        _, tops, _, bottoms = shapely.bounds(polygons).T
        at_top = (tops == top) & (top > 0)
        at_seam, meeting, running = at_top | (bottoms == seam), running, defaultdict(list)
        for index in np.flatnonzero(at_seam):
            pieces = meeting if at_top[index] else running
            pieces[values[index]].append(_piece(polygons[index], []))
        ended, ended_values = [], []
        for value, own in meeting.items():
            for piece in _joined(own):
                if piece.shell.bounds[3] == seam and piece.corners <= MOST_CORNERS:
                    running[value].append(piece)
                else:
                    ended.append(piece.whole)
                    ended_values.append(value)
        yield (
            np.concatenate([polygons[~at_seam], np.array(ended, object)]),
            np.concatenate([values[~at_seam], np.array(ended_values, np.int32)]),
        )


def _polygons(strip: np.ndarray, top: int) -> tuple[np.ndarray, np.ndarray]:
    """Built in one call, which is many times quicker than one at a time."""
    numbers, corners, rings, values = list[float](), [0], [0], []
    found = rasterio.features.shapes(strip, strip >= 0, transform=Affine.translation(0, top))
    for outline, value in found:
        for ring in outline["coordinates"]:
            numbers.extend(chain.from_iterable(ring))
            corners.append(len(numbers) // 2)
        rings.append(len(corners) - 1)
        values.append(value)
    points, offsets = np.reshape(numbers, (-1, 2)), (np.array(corners), np.array(rings))
    polygons = shapely.from_ragged_array(shapely.GeometryType.POLYGON, points, offsets)
    return polygons, np.array(values, np.int32)


def _piece(polygon: shapely.Polygon, parts: list[_Piece]) -> _Piece:
    """`parts` are those whose shells it was joined from."""
    rings = shapely.get_rings(polygon)
    holes = [rings[1:], *(own for part in parts for own in part.holes if len(own))]
    in_holes = sum(part.corners - shapely.get_num_coordinates(part.shell) for part in parts)
    corners = int(in_holes + shapely.get_num_coordinates(polygon))
    return _Piece(shapely.polygons(rings[0]), holes, corners)


def _joined(pieces: list[_Piece]) -> list[_Piece]:
    shells = np.array([piece.shell for piece in pieces])
    unions = shapely.get_parts(shapely.disjoint_subset_union_all(shells))
    inner = shapely.STRtree(shapely.point_on_surface(shells))
    parts = defaultdict(list)
    for union, piece in inner.query(unions, "contains").T.tolist():
        parts[union].append(pieces[piece])
    return [own[0] if len(own) == 1 else _piece(unions[union], own) for union, own in parts.items()]
