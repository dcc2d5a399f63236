"""The GeoPackage of a sample: written for the labeller, and checked when it comes back."""

import sqlite3
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import shapely

from cryobench.core.errors import DataError, bullets, unknown
from cryobench.core.labels import IGNORED, NOT_PREDICTED, Legend
from cryobench.core.progress import count, few, log
from cryobench.geo.labels.classes import STRAY, labels_of
from cryobench.geo.vectors.features import Features, as_text
from cryobench.geo.vectors.overlay import shapes_in_pixels
from cryobench.geo.vectors.writing import writing_geopackage
from cryobench.mapping.map_files import MapFile, values_at

LAYER, NUMBER, REFERENCE, MAP = "points", "point", "reference", "map"
# In pixels. Saving in another format or system moves a point by less.
FURTHEST_FROM_CENTRE = 0.25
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


def write_points(path: Path, file: MapFile, rows: np.ndarray, cols: np.ndarray, key: str) -> None:
    points = file.surface.on_map(shapely.points(cols + 0.5, rows + 0.5))
    fields: dict[str, np.ndarray] = {
        NUMBER: np.arange(1, len(rows) + 1, dtype=np.int32),
        REFERENCE: np.full(len(rows), None, object),
        # A field, because a layer's metadata is lost when it is saved anew.
        MAP: np.full(len(rows), f"{file.path.stem} {key}", object),
    }
    how = f"Set `{REFERENCE}` to what lies at each point: {', '.join(file.classes)}."
    with writing_geopackage(path, file.surface.where.map_crs) as package:
        package.add(LAYER, "Point", points, fields, how)
        with closing(sqlite3.connect(package.path)) as database, database:
            database.executescript(_SCHEMA_EXTENSION)
            column = (
                "INSERT INTO gpkg_data_columns VALUES (?, ?, NULL, NULL, NULL, NULL, 'classes')"
            )
            database.execute(column, (LAYER, REFERENCE))
            database.executemany(
                "INSERT INTO gpkg_data_column_constraints (constraint_name, constraint_type, "
                "value, description) VALUES ('classes', 'enum', ?, ?)",
                [(name, name) for name in file.classes],
            )


class Points:
    """A sample on its map. `mapped` is the map's class at each of its `rows` and `cols`."""

    def __init__(self, features: Features, file: MapFile, key: str, field: str) -> None:
        self._features, self._file, self.field = features, file, field
        numbers = features.column(NUMBER)
        self._numbers = np.array(list(map(as_text, features.ids if numbers is None else numbers)))
        is_ours = self._check_origin(key)

        shapes = features.shapes
        is_point = (shapely.get_dimensions(shapes) == 0) & (
            shapely.get_num_coordinates(shapes) == 1
        )
        places = np.full((len(shapes), 2), np.nan)
        placed = shapes_in_pixels(features, shapes[is_point], file.surface)
        places[is_point] = shapely.get_coordinates(placed)
        is_inside = np.all((places >= 0) & (places < file.shape[::-1]), axis=1)
        self.cols, self.rows = np.where(is_inside, places.T, 0).astype(int)
        self.mapped = values_at(file.read, self.rows, self.cols)

        is_placed = is_inside & (self.mapped != NOT_PREDICTED)
        with np.errstate(invalid="ignore"):
            is_moved = (np.abs(places % 1 - 0.5) > FURTHEST_FROM_CENTRE).any(axis=1)
        is_copy = np.ones(len(shapes), bool)
        is_copy[np.unique(self.rows * file.shape[1] + self.cols, return_index=True)[1]] = False
        faults = {
            "outside the map. Are they another map's?": ~is_inside,
            "on ground that the map did not observe. Are they another map's?": is_inside
            & ~is_placed,
            "moved since the draw, and no longer random. Put them back": is_ours
            & is_placed
            & is_moved,
            "on the pixel of an earlier point. Delete them": is_ours & is_placed & is_copy,
        }
        self._refuse([f"{self.named(at)}: {fault}" for fault, at in faults.items() if at.any()])

    def named(self, chosen: np.ndarray) -> str:
        return f"{count(int(chosen.sum()), 'point')} ({few(self._numbers[chosen].tolist(), 12)})"

    @property
    def first(self) -> tuple[int, int]:
        """The pixel of the first point, which tells this draw from another of the same map."""
        index = min(range(len(self.rows)), key=lambda n: (len(self._numbers[n]), self._numbers[n]))
        return int(self.rows[index]), int(self.cols[index])

    @property
    def deleted(self) -> list[str]:
        """The numbers that are missing. The order is random, so the first few are a sample too."""
        if self._features.column(MAP) is None or self._features.column(NUMBER) is None:
            return []
        present = {int(number) for number in self._numbers if number.isdecimal()}
        last = min(max(present, default=0), 10**6)
        return [str(number) for number in range(1, last) if number not in present]

    @property
    def has_labels(self) -> bool:
        column = self._features.column(self.field)
        return column is not None and any(map(as_text, column))

    def labels(self, classes: Sequence[str]) -> np.ndarray:
        """By a class's name in any letter case, or its value. IGNORED where there is none."""
        texts = np.array(list(map(as_text, self._features.values(self.field))))
        labels = labels_of(texts, Legend({name: [n] for n, name in enumerate(classes)}))
        labels[texts == ""] = IGNORED
        misspelt = dict.fromkeys(texts[labels == STRAY].tolist())
        problems = ((text, unknown("label", text, classes)) for text in misspelt)
        self._refuse([f"{self.named(texts == text)}: {problem}" for text, problem in problems])
        return labels

    def _check_origin(self, key: str) -> bool:
        path, origins = self._features.path, self._features.column(MAP)
        if origins is None:
            log.warning(
                "%s is not from `cryobench sample`. The intervals hold only if its points are "
                "random within each class of this map",
                path,
            )
            return False
        others = defaultdict[str, np.ndarray](lambda: np.zeros(len(origins), bool))
        for index, origin in enumerate(map(as_text, origins)):
            stem, _, own = origin.rpartition(" ")
            if own != key:
                others[stem][index] = True
        problems = [
            f"{self.named(at)}: drawn from another map, {stem}"
            f"{' as it was before it changed' * (stem == self._file.path.stem)}. Give that map, "
            "or draw new points"
            if stem
            else f"{self.named(at)}: added by hand, and so not random. Delete them"
            for stem, at in others.items()
        ]
        self._refuse(problems)
        return True

    def _refuse(self, problems: list[str]) -> None:
        if problems:
            raise DataError(
                bullets(f"{self._features.path} cannot assess {self._file.path}", problems)
            )
