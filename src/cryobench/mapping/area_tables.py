"""areas.csv and zones.csv, which gather the rows of every scene that is mapped into a folder."""

import csv
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from filelock import FileLock

from cryobench.core.errors import StoreError
from cryobench.mapping.caveats import BIAS_COLUMNS
from cryobench.render.tables import inert
from cryobench.storage.folder import FolderStore


@dataclass(frozen=True)
class SceneTable:
    """A file that has only its first `fewest` columns or more gains the rest."""

    name: str
    columns: tuple[str, ...]
    fewest: int

    def is_in(self, folder: Path, is_wanted: bool) -> bool:
        """Another file of its name is left alone, and refused if this one `is_wanted`."""
        if not (path := folder / self.name).exists():
            return False
        header = tuple(next(self._lines(path), self.columns))
        is_ours = len(header) >= self.fewest and header == self.columns[: len(header)]
        if is_wanted and not is_ours:
            raise StoreError(f"{path} has other columns than cryobench's. Move it away")
        return is_ours

    def has_others(self, folder: Path, scene: str) -> bool:
        lines = (
            islice(self._lines(folder / self.name), 1, None) if self.is_in(folder, False) else ()
        )
        return any(line and line[0] != inert(scene) for line in lines)

    def replace_rows(self, folder: Path, scene: str, rows: Iterable[Mapping[str, object]]) -> None:
        """Those of other scenes are kept."""
        with FileLock(folder / f".{self.name}.lock"):
            lines = self._lines(folder / self.name) if self.is_in(folder, True) else iter(())
            next(lines, None)
            others = (
                [*line, *[""] * (len(self.columns) - len(line))]
                for line in lines
                if line and line[0] != inert(scene)
            )
            own = ([scene, *map(row.get, self.columns[1:])] for row in rows)
            with (
                FolderStore(folder).writing(self.name) as path,
                path.open("w", encoding="utf-8", newline="") as file,
            ):
                new = ([inert(value) for value in line] for line in own)
                csv.writer(file).writerows(chain([self.columns], others, new))

    @staticmethod
    def _lines(path: Path) -> Iterator[list[str]]:
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            yield from csv.reader(file)


AREAS = SceneTable(
    "areas.csv",
    (
        *("scene", "class", "pixels", "share", "area_km2", "warnings", "date", "observed"),
        *BIAS_COLUMNS,
        "settings",
    ),
    fewest=6,
)
ZONES = SceneTable(
    "zones.csv",
    ("scene", "date", "zone", "class", "area_km2", "observed", "pixels", *BIAS_COLUMNS),
    fewest=6,
)
