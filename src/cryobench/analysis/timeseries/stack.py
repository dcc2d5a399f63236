"""The dated maps of a folder, read on one grid."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import numpy as np
import shapely
from affine import Affine

from cryobench.core.errors import DataError
from cryobench.core.labels import NOT_PREDICTED
from cryobench.core.parallel import allow_open_files
from cryobench.core.progress import count, few
from cryobench.core.tiling import Box
from cryobench.geo.images import open_layer
from cryobench.geo.rasters import (
    GRID_TOLERANCE,
    Grid,
    Layer,
    Regridded,
    around,
    box_on,
    corners,
    near_grid,
    outline_on,
)
from cryobench.geo.surface import Georeference, Surface
from cryobench.predict import map_files
from cryobench.predict.map_files import MapFile, class_values, tagged_classes

MOST_MAPS = 3000
# Of a map, with others of its date. Neighbouring tiles share less.
MOST_OVERLAP = 0.6
DATE_ADVICE = "Put the date in a file's name, as in lake_2021-08-30.tif"
_YEAR = re.compile(r"(?<![A-Za-z0-9])(19[5-9]\d|20\d\d)(?:[-_](0[1-9]|1[0-2]))?(?![A-Za-z0-9])")
# These do not change the class of a pixel.
IDLE_SETTINGS = ("zones", "buffer", "temperature")


@dataclass(frozen=True)
class _Placed:
    """A map on the common grid, where it fills `box`. `layer` has the size of that."""

    file: MapFile
    layer: Layer
    box: Box
    outline: shapely.Polygon


class Stack:
    """Maps of one date are joined, and the first by name wins where both observed."""

    def __init__(self, folder: Path, stack: ExitStack, pixel_size: float | None) -> None:
        self.warnings: list[str] = []
        maps = _open_maps(folder, stack, pixel_size, self.warnings)
        # The names of the maps of change that an earlier series wrote.
        self.changes = {file.path.name for file in maps if map_files.CHANGE in file.tags}
        by_date = self._dated([file for file in maps if file.path.name not in self.changes], folder)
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
        self.surface, placed = _on_one_grid(files, pixel_size)
        self._placed = [[placed[file] for file in own] for own in self.files]
        self._mind_overlaps()
        # What can pass for change, and so goes with every trend.
        self.differences = list(self._differences(files))
        self._told = [
            list(
                dict.fromkeys(
                    w for f in own for w in f.tags.get(map_files.WARNINGS, "").split("; ") if w
                )
            )
            for own in self.files
        ]

    def read(self, index: int, box: Box) -> np.ndarray:
        """The classes of one date."""
        found = np.full((box.height, box.width), NOT_PREDICTED, np.uint8)
        for placed in self._placed[index]:
            if shared := box.overlap(placed.box):
                values = class_values(placed.layer, shared.within(placed.box), len(self.classes))
                own = found[shared.within(box).slices]
                np.copyto(own, values, where=own == NOT_PREDICTED)
        return found

    def footprint(self, index: int) -> shapely.Geometry:
        """Of one date's maps, in columns and rows."""
        return shapely.union_all([placed.outline for placed in self._placed[index]])

    def unfamiliar(self, index: int) -> float:
        return max(float(file.tags.get(map_files.UNFAMILIAR, 0)) for file in self.files[index])

    def warnings_of(self, index: int) -> list[str]:
        """Those that one date's maps were made with."""
        return self._told[index]

    def map_warnings(self, indices: Sequence[int]) -> list[str]:
        """Those of some dates' maps, each once with its dates. Of warnings that differ only in
        their figures, the first speaks for the rest."""
        by_kind: dict[str, dict[int, str]] = defaultdict(dict)
        for index in indices:
            for warning in self._told[index]:
                by_kind[re.sub(r"\d[\d.,]*", "0", warning)].setdefault(index, warning)
        found = []
        for texts in by_kind.values():
            (first, *others), text = [str(self.dates[n]) for n in texts], next(iter(texts.values()))
            if len(set(texts.values())) > 1:
                found.append(f"{first}, and likewise {few(others)}: {text}")
            else:
                days = "every date" if len(texts) == len(indices) else few([first, *others])
                found.append(f"{days}: {text}")
        return found

    def _dated(self, files: Sequence[MapFile], folder: Path) -> dict[date, list[MapFile]]:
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
            raise DataError(f"{folder} has {has} by `predict`, and a series needs two.{lacking}")
        if undated:
            self.warnings.append(f"left out, for lack of a date: {few(undated)}. {DATE_ADVICE}")
        if rough:
            self.warnings.append(f"dated to the middle of their year or month: {few(rough)}")
        return by_date

    def _mind_overlaps(self) -> None:
        for day, (first, *others) in zip(self.dates, self._placed, strict=True):
            covering, names = first.outline, [first.file.path.name]
            for later in others:
                name = later.file.path.name
                if (later.outline & covering).area > MOST_OVERLAP * later.outline.area:
                    both = f"{few(names)} and {name} show the same ground"
                    if not (first.file.date and later.file.date):
                        raise DataError(
                            f"{both}, and their names give one year or month. {DATE_ADVICE}"
                        )
                    self.warnings.append(
                        f"{both} on {day}, so the last only fills gaps. If it should replace the "
                        "others, move those away"
                    )
                covering, names = covering | later.outline, [*names, name]

    def _differences(self, files: Sequence[MapFile]) -> Iterator[str]:
        def making(file: MapFile) -> dict[str, object]:
            side = f"{np.sqrt(file.surface.central_size[2]):.2g}"
            model = file.tags.get(map_files.MODEL, "")[:12]
            return file.settings | {
                "model": model,
                "pixel size": side,
                "cloud_mask": "cloud_mask" in file.settings,
            }

        makings = list(map(making, files))
        for key in dict.fromkeys(key for own in makings for key in own if key not in IDLE_SETTINGS):
            values = [str(own.get(key)) for own in makings]
            [(usual, _)] = Counter(values).most_common(1)
            if odd := [
                f.path.name for f, value in zip(files, values, strict=True) if value != usual
            ]:
                yield f"the {key} of {few(odd)} is not that of the rest, which can pass for change"
        if not self.surface.is_on_earth:
            yield "the maps are not georeferenced, and are taken to show one place"


def _open_maps(
    folder: Path, stack: ExitStack, pixel_size: float | None, warnings: list[str]
) -> list[MapFile]:
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder. Name the one that `predict` wrote its maps in")
    paths = [
        path
        for path in sorted(folder.iterdir())
        if re.fullmatch(r"(?i)[^.].*(?<!\.probabilities)(?<!\.doubt)\.tiff?", path.name)
    ]
    if len(paths) > MOST_MAPS:
        raise DataError(f"{folder} has {len(paths):,} rasters, and the limit is {MOST_MAPS:,}")
    allow_open_files()
    layers = [stack.enter_context(open_layer(path, None, [1])) for path in paths]
    if plain := [own.path.name for own in layers if own.count == 1 and not tagged_classes(own)]:
        warnings.append(
            f"left out, since they do not name their classes as a map does: {few(plain)}"
        )
    return [MapFile(layer, metres=pixel_size) for layer in layers if tagged_classes(layer)]


def _on_one_grid(
    files: Sequence[MapFile], pixel_size: float | None
) -> tuple[Surface, dict[MapFile, _Placed]]:
    """That of most of them, extended to hold them all."""
    first = files[0]
    if lacking := [file for file in files if not (file.layer.grid and file.layer.grid.crs)]:
        places = {
            (file.shape, file.layer.grid, repr(file.surface.where.gcps and file.path))
            for file in files
        }
        if len(places) > 1 or any(file.surface.where.rpcs for file in lacking):
            raise DataError(
                f"{lacking[0].path} has no coordinate system and transform, and the maps do not "
                "share one grid, so their ground cannot be matched. Warp the scenes to a map "
                "projection, or give them one size"
            )
        box = Box(0, 0, *first.shape)
        return first.surface, {
            file: _Placed(file, file.layer, box, shapely.Polygon(file.footprint)) for file in files
        }

    grids = {file: file.layer.grid for file in files if file.layer.grid}
    kinds = {file: (g.crs, g.transform.a, g.transform.e) for file, g in grids.items()}
    [(usual, _)] = Counter(kinds.values()).most_common(1)
    base = next(grids[file] for file in files if kinds[file] == usual)
    grids = {file: near_grid(grid, base) for file, grid in grids.items()}
    boxes = {file: box_on(grids[file], file.shape, base, file.path.name) for file in files}
    whole = around(list(boxes.values()), "series")
    common = Grid(base.crs, base.transform @ Affine.translation(whole.col, whole.row))

    def placed(file: MapFile) -> _Placed:
        own, box, layer = grids[file], boxes[file].within(whole), file.layer
        there = Grid(common.crs, common.transform @ Affine.translation(box.col, box.row))
        outline = outline_on(file.footprint, own, common, file.path.name)
        moved = [~there.transform @ own.transform @ tuple(xy) for xy in corners(file.shape)]
        if (
            own.crs != there.crs
            or not np.allclose(moved, corners(box[2:]), 0, GRID_TOLERANCE)
            or file.shape != box[2:]
        ):
            layer = Regridded(layer, own, there, (box.height, box.width))
        return _Placed(file, layer, box, outline)

    surface = Surface(Georeference(*common), (whole.height, whole.width), pixel_size)
    return surface, {file: placed(file) for file in files}
