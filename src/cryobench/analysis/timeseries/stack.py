"""The dated maps of a folder, read on one grid."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from copy import copy
from datetime import date
from pathlib import Path
from statistics import mode

import numpy as np
import shapely

from cryobench.analysis.timeseries.grouping import Dated, passes_of
from cryobench.core.diagnostics import Diagnostic, shared
from cryobench.core.errors import DataError, SettingsError
from cryobench.core.labels import NOT_PREDICTED
from cryobench.core.parallel import allow_open_files
from cryobench.core.text import count, few
from cryobench.core.tiling import Box
from cryobench.geo.dates import moments_in, overpass_dates, rough_date, settled
from cryobench.geo.images import open_layer, tagged_classes
from cryobench.geo.rasters import Layer
from cryobench.geo.surface import Georeference, Surface
from cryobench.predict import map_files
from cryobench.predict.map_files import MapFile, class_values
from cryobench.predict.mosaic import Piece, first_wins, on_one_grid

MOST_MAPS = 3000
# Of a map, with others of its date. Neighbouring tiles share less.
MOST_OVERLAP = 0.6
DATE_ADVICE = "Put the date in a file's name, as in lake_2021-08-30.tif"
_RASTER = re.compile(r"(?i)[^.].*(?<!\.probabilities)(?<!\.doubt)\.tiff?")
# These settings do not change the class of a pixel.
IDLE = ("zones", "buffer", "temperature")


class Folder:
    """The dated `maps` of a folder. `changes` names the maps of change that a series wrote."""

    def __init__(
        self, path: Path, resources: ExitStack, pixel_size: float | None, date_format: str | None
    ) -> None:
        self.path, self.pixel_size, self.diagnostics = path, pixel_size, list[Diagnostic]()
        files = self._open(resources)
        self.changes = {file.path.name for file in files if map_files.CHANGE in file.tags}
        self.maps = self._dated([f for f in files if f.path.name not in self.changes], date_format)

    def _open(self, resources: ExitStack) -> list[MapFile]:
        if not (folder := self.path).is_dir():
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
            self.diagnostics.append(Diagnostic("left out", message))
        return [MapFile(layer, metres=self.pixel_size) for layer in layers if tagged_classes(layer)]

    def _dated(self, files: Sequence[MapFile], written: str | None) -> list[Dated]:
        maps, undated, stems = [], [], [file.path.stem for file in files]
        taken = settled([file.taken for file in files], stems, written if files else None)
        for file, own, day in zip(files, taken, overpass_dates(taken), strict=True):
            if doubt := own.doubt(file.path.stem):
                raise DataError(f"{file.path}: {doubt}")
            if day:
                maps.append(Dated(file, own, day))
            elif middle := rough_date(file.path.stem):
                maps.append(Dated(file, own, middle, True))
            else:
                undated.append(file.path.name)
        if (days := len({own.date for own in maps})) < 2:
            lacking = f" {few(undated)}: no date. {DATE_ADVICE}" if undated else ""
            has = f"{count(len(files), 'map')} of {count(days, 'date')}"
            raise DataError(f"{self.path} has {has} by `predict`, and a series needs two.{lacking}")
        if undated:
            message = f"left out, for lack of a date: {few(undated)}. {DATE_ADVICE}"
            self.diagnostics.append(Diagnostic("left out", message))
        if rough := few([own.file.path.name for own in maps if own.is_rough]):
            message = f"dated to the middle of their year or month: {rough}"
            self.diagnostics.append(Diagnostic("rough date", message))
        return maps

    def check_dates(self, days: Sequence[date | str] | date | str, option: str) -> list[date]:
        """Those that the user gave in an option. One may be given alone."""
        found, known = [], sorted({own.date for own in self.maps})
        for day in [days] if isinstance(days, str | date) else days:
            if len(moments := moments_in(str(day))) != 1:
                raise SettingsError(f"{option}: '{day}' is not a date such as {known[0]}")
            wanted = moments[0].date
            if (nearest := min(known, key=lambda own: abs(own - wanted))) != wanted:
                raise SettingsError(f"{option}: no map is of {wanted}. The nearest is of {nearest}")
            found.append(wanted)
        return found


class Stack:
    """The maps of one place, whose outputs go to `folder`. `files` and `passes` are by date, and
    a day that has two passes is two dates. The maps of one are joined: the first by name wins.

    `differences` between them can pass for change, and so go with every trend.
    """

    def __init__(
        self, folder: Path, source: Folder, maps: Sequence[Dated], passes: str | None
    ) -> None:
        self.folder, self.changes, self.diagnostics = folder, source.changes, [*source.diagnostics]
        self.maps, by_date, pixel_size = maps, defaultdict(list), source.pixel_size
        for own, name in zip(maps, passes_of(maps, passes), strict=True):
            by_date[own.date, name].append(own.file)
        self.dates = [day for day, _ in sorted(by_date)]
        self.passes = np.array([name for _, name in sorted(by_date)])
        self.days = np.array([day.toordinal() for day in self.dates], float)
        self.files = [by_date[key] for key in sorted(by_date)]
        files = [file for own in self.files for file in own]
        self.first, self.classes = files[0], files[0].classes
        if others := [file.path.name for file in files if file.classes != self.classes]:
            raise DataError(
                f"{few(others)} in {source.path} do not have the classes of {files[0].path.name}, "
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
        self._mind_overlaps({own.file for own in maps if own.is_rough})
        each = ([f for n in own for f in self.files[n]] for own in self.by_pass.values())
        self.differences = list(dict.fromkeys(d for own in each for d in self._differences(own)))
        # By date, the warnings that its maps were made with. Any doubt of the date is settled.
        tags = ("; ".join(f.tags.get(map_files.WARNINGS, "") for f in own) for own in self.files)
        told = (dict.fromkeys(tag.split("; ")) for tag in tags)
        self.told = [[one for one in own if one and "--date-format" not in one] for own in told]

    def read(self, index: int, box: Box) -> np.ndarray:
        """The classes of one date."""

        def read(layer: Layer, own: Box) -> tuple[np.ndarray, np.ndarray]:
            values = class_values(layer, own, len(self.classes))
            return values, values == NOT_PREDICTED

        found = np.full((box.height, box.width), NOT_PREDICTED, np.uint8)
        first_wins((self._pieces[file] for file in self.files[index]), box, found, read)
        return found

    @property
    def by_pass(self) -> dict[str, np.ndarray]:
        """The indices of each one's dates."""
        return {
            name: np.flatnonzero(self.passes == name) for name in sorted({*self.passes.tolist()})
        }

    def only(self, indices: np.ndarray) -> "Stack":
        """Some of its dates, on the same grid."""
        part = copy(self)
        part.days, part.passes = self.days[indices], self.passes[indices]
        for name in ("dates", "files", "footprints", "told"):
            setattr(part, name, [getattr(self, name)[index] for index in indices])
        return part

    def indices(self, days: Sequence[date]) -> list[int]:
        return [index for index, day in enumerate(self.dates) if day in days]

    def warn(self, code: str, message: str) -> None:
        self.diagnostics.append(Diagnostic(code, message))

    def map_diagnostics(self, indices: Sequence[int]) -> Iterator[Diagnostic]:
        """Those of some dates' maps, each once with its dates."""
        told = ((str(self.dates[n]), warning) for n in indices for warning in self.told[n])
        return (Diagnostic("of a map", line) for line in shared(told, len(indices), "date"))

    def _mind_overlaps(self, rough: set[MapFile]) -> None:
        for day, (first, *others) in zip(self.dates, self.files, strict=True):
            covering, names = self._outlines[first], [first.path.name]
            for later in others:
                outline, both = self._outlines[later], f"{few(names)} and {later.path.name}"
                if (outline & covering).area > MOST_OVERLAP * outline.area:
                    if rough & {first, later}:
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
