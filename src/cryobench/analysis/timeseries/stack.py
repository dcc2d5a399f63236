"""The dated maps of a folder, read on one grid."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from datetime import date
from pathlib import Path
from statistics import mode

import numpy as np
import shapely

from cryobench.core.diagnostics import Diagnostic
from cryobench.core.errors import DataError, SettingsError
from cryobench.core.labels import NOT_PREDICTED
from cryobench.core.parallel import allow_open_files
from cryobench.core.text import count, few
from cryobench.core.tiling import Box
from cryobench.geo.images import open_layer
from cryobench.geo.rasters import Layer
from cryobench.geo.sensors import date_in
from cryobench.geo.surface import Georeference, Surface
from cryobench.predict import map_files
from cryobench.predict.map_files import MapFile, class_values, tagged_classes
from cryobench.predict.mosaic import Piece, first_wins, on_one_grid

MOST_MAPS = 3000
# Of a map, with others of its date. Neighbouring tiles share less.
MOST_OVERLAP = 0.6
DATE_ADVICE = "Put the date in a file's name, as in lake_2021-08-30.tif"
_YEAR = re.compile(r"(?<![A-Za-z0-9])(19[5-9]\d|20\d\d)(?:[-_](0[1-9]|1[0-2]))?(?![A-Za-z0-9])")
_RASTER = re.compile(r"(?i)[^.].*(?<!\.probabilities)(?<!\.doubt)\.tiff?")
# These settings do not change the class of a pixel.
IDLE = ("zones", "buffer", "temperature")


class Stack:
    """`files` are by date. Those of one date are joined, and the first by name wins.

    `differences` between them can pass for change, and so go with every trend. `changes` names the
    maps of change that an earlier series wrote.
    """

    def __init__(self, folder: Path, resources: ExitStack, pixel_size: float | None) -> None:
        self.folder, self.diagnostics = folder, list[Diagnostic]()
        maps = self._open(resources, pixel_size)
        self.changes = {file.path.name for file in maps if map_files.CHANGE in file.tags}
        by_date = self._dated([file for file in maps if file.path.name not in self.changes])
        self.dates = sorted(by_date)
        self.days = np.array([day.toordinal() for day in self.dates], float)
        self.files = [by_date[day] for day in self.dates]
        files = [file for own in self.files for file in own]
        self.first, self.classes = files[0], files[0].classes
        if others := [file.path.name for file in files if file.classes != self.classes]:
            raise DataError(
                f"{few(others)} in {folder} do not have the classes of {self.first.path.name}, "
                f"{', '.join(self.classes)}. Keep each kind of map in a folder of its own"
            )
        self.surface, pieces = _placed(files, pixel_size)
        # `area_scale` is the size of that unit in the unit of `pixel_areas`.
        units = ("m", "km2", 1e6) if self.surface.has_size else ("px", "px", 1.0)
        self.length_unit, self.area_unit, self.area_scale = units
        self._pieces = dict(zip(files, pieces, strict=True))
        self._outlines = {file: self._pieces[file].outline(file.footprint) for file in files}
        # By date, in columns and rows.
        self.footprints = [shapely.union_all([*map(self._outlines.get, own)]) for own in self.files]
        self._mind_overlaps()
        self.differences = list(self._differences(files))
        # By date, the warnings that its maps were made with.
        tags = ("; ".join(f.tags.get(map_files.WARNINGS, "") for f in own) for own in self.files)
        self.told = [list(filter(None, dict.fromkeys(tag.split("; ")))) for tag in tags]

    def read(self, index: int, box: Box) -> np.ndarray:
        """The classes of one date."""

        def read(layer: Layer, own: Box) -> tuple[np.ndarray, np.ndarray]:
            values = class_values(layer, own, len(self.classes))
            return values, values == NOT_PREDICTED

        found = np.full((box.height, box.width), NOT_PREDICTED, np.uint8)
        first_wins((self._pieces[file] for file in self.files[index]), box, found, read)
        return found

    def indices(self, days: Sequence[date | str], option: str) -> list[int]:
        """Of the dates that the user gave in an option. One may be given alone."""
        found = []
        for day in [days] if isinstance(days, str | date) else days:
            if (wanted := date_in(str(day))) is None:
                raise SettingsError(f"{option}: '{day}' is not a date such as {self.dates[0]}")
            nearest = self.dates[np.abs(self.days - wanted.toordinal()).argmin()]
            if nearest != wanted:
                raise SettingsError(f"{option}: no map is of {wanted}. The nearest is of {nearest}")
            found.append(self.dates.index(wanted))
        return found

    def warn(self, code: str, message: str) -> None:
        self.diagnostics.append(Diagnostic(code, message))

    def map_diagnostics(self, indices: Sequence[int]) -> Iterator[Diagnostic]:
        """Those of some dates' maps, each once with its dates. Of those that differ only in their
        figures, the first speaks for the rest."""
        by_kind: dict[str, dict[int, str]] = defaultdict(dict)
        for index in indices:
            for warning in self.told[index]:
                by_kind[re.sub(r"\d[\d.,]*", "0", warning)].setdefault(index, warning)
        for texts in by_kind.values():
            (first, *others), text = [str(self.dates[n]) for n in texts], next(iter(texts.values()))
            if len(set(texts.values())) > 1:
                days = f"{first}, and likewise {few(others)}"
            else:
                days = "every date" if len(texts) == len(indices) else few([first, *others])
            yield Diagnostic("of a map", f"{days}: {text}")

    def _open(self, resources: ExitStack, pixel_size: float | None) -> list[MapFile]:
        if not (folder := self.folder).is_dir():
            raise DataError(
                f"{folder} is not a folder. Name the one that `predict` wrote its maps in"
            )
        paths = [path for path in sorted(folder.iterdir()) if _RASTER.fullmatch(path.name)]
        if len(paths) > MOST_MAPS:
            raise DataError(f"{folder} has {len(paths):,} rasters, and the limit is {MOST_MAPS:,}")
        allow_open_files()
        layers = [resources.enter_context(open_layer(path, None, [1])) for path in paths]
        if plain := few([x.path.name for x in layers if x.count == 1 and not tagged_classes(x)]):
            message = f"left out, since they do not name their classes as a map does: {plain}"
            self.warn("left out", message)
        return [MapFile(layer, metres=pixel_size) for layer in layers if tagged_classes(layer)]

    def _dated(self, files: Sequence[MapFile]) -> dict[date, list[MapFile]]:
        by_date, rough, undated = defaultdict(list), [], []
        for file in files:
            if day := file.date:
                by_date[day].append(file)
            elif len(found := _YEAR.findall(file.path.stem)) == 1:
                [(year, month)] = found
                by_date[date(int(year), int(month or 7), 15 if month else 1)].append(file)
                rough.append(file.path.name)
            else:
                undated.append(file.path.name)
        if len(by_date) < 2:
            lacking = f" {few(undated)}: no date. {DATE_ADVICE}" if undated else ""
            has = f"{count(len(files), 'map')} of {count(len(by_date), 'date')}"
            raise DataError(
                f"{self.folder} has {has} by `predict`, and a series needs two.{lacking}"
            )
        if undated:
            self.warn("left out", f"left out, for lack of a date: {few(undated)}. {DATE_ADVICE}")
        if rough:
            self.warn("rough date", f"dated to the middle of their year or month: {few(rough)}")
        return by_date

    def _mind_overlaps(self) -> None:
        for day, (first, *others) in zip(self.dates, self.files, strict=True):
            covering, names = self._outlines[first], [first.path.name]
            for later in others:
                outline, both = self._outlines[later], f"{few(names)} and {later.path.name}"
                if (outline & covering).area > MOST_OVERLAP * outline.area:
                    if not (first.date and later.date):
                        raise DataError(
                            f"{both} show the same ground, and their names give one year or "
                            f"month. {DATE_ADVICE}"
                        )
                    self.warn(
                        "same ground",
                        f"{both} show the same ground on {day}, so the last only fills gaps. If "
                        "it should replace the others, move those away",
                    )
                covering, names = covering | outline, [*names, later.path.name]

    def _differences(self, files: Sequence[MapFile]) -> Iterator[Diagnostic]:
        makings = {
            file.path.name: {
                **file.settings,
                "model": file.tags.get(map_files.MODEL, "")[:12],
                "pixel size": f"{np.sqrt(file.surface.central_size[2]):.2g}",
                "cloud_mask": "cloud_mask" in file.settings,
            }
            for file in files
        }
        for key in dict.fromkeys(k for own in makings.values() for k in own if k not in IDLE):
            values = {name: str(own.get(key)) for name, own in makings.items()}
            usual = mode(values.values())
            if odd := few([name for name, value in values.items() if value != usual]):
                message = f"the {key} of {odd} is not that of the rest, which can pass for change"
                yield Diagnostic("unlike maps", message)
        if not self.surface.is_on_earth:
            message = "the maps are not georeferenced, and are taken to show one place"
            yield Diagnostic("no place", message)


def _placed(files: Sequence[MapFile], pixel_size: float | None) -> tuple[Surface, list[Piece]]:
    """The grid of most of them, extended to hold them all, and each one's piece of it."""
    layers = [file.layer for file in files]
    grids = [layer.grid for layer in layers if layer.grid and layer.grid.crs]
    if lacking := [file for file in files if not (file.layer.grid and file.layer.grid.crs)]:
        places = {(f.shape, f.layer.grid, repr(f.surface.where.gcps and f.path)) for f in files}
        if len(places) > 1 or any(file.surface.where.rpcs for file in lacking):
            raise DataError(
                f"{lacking[0].path} has no coordinate system and transform, and the maps do not "
                "share one grid, so their ground cannot be matched. Warp the scenes to a map "
                "projection, or give them one size"
            )
        return files[0].surface, [Piece(x, Box(0, 0, *x.shape), shapely.Polygon) for x in layers]
    kinds = [(grid.crs, grid.transform.a, grid.transform.e) for grid in grids]
    names, base = [file.path.name for file in files], grids[kinds.index(mode(kinds))]
    grid, shape, pieces = on_one_grid(layers, names, base, "series")
    return Surface(Georeference(*grid), shape, pixel_size), pieces
