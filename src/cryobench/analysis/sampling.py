"""Random points in each class of a map: drawn, written for the labeller, and read back."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import shapely

from cryobench.core.errors import DataError, File, SettingsError, bullets, unknown
from cryobench.core.labels import IGNORED, NOT_PREDICTED, Legend
from cryobench.core.progress import log, progress_bar
from cryobench.core.text import count, few
from cryobench.core.tiling import Box
from cryobench.geo.labels.classes import STRAY, labels_of
from cryobench.geo.objects import Raster, as_file, naming_objects
from cryobench.geo.surface import BLOCK
from cryobench.geo.vectors.features import Features, as_text
from cryobench.geo.vectors.placing import shapes_in_pixels
from cryobench.geo.vectors.writing import require_geopackage, writing_geopackage
from cryobench.metrics.stratified import ENOUGH_POINTS, FEWEST_POINTS, allocate
from cryobench.predict.map_files import MapFile, open_map, tiles, values_at
from cryobench.predict.records import note_sample
from cryobench.predict.zonal import WHOLE, Areas
from cryobench.storage.guard import replacing

LAYER, NUMBER, REFERENCE, MAP = "points", "point", "reference", "map"
MOST_POINTS = 100_000
# In pixels. Saving in another format or system moves a point by less.
FURTHEST_FROM_CENTRE = 0.25


@naming_objects()
def sample(
    map_file: Raster, points: int, out: File, *, seed: int = 0, classes: Sequence[str] = ()
) -> Path:
    """Draw random points in each class of a map, to label by eye and then give to `assess`.

    This is what `cryobench sample` does. Each point has an empty field `reference` for its true
    class, and nothing in the file tells its mapped class. From then on, `predict` does not change
    that map without `force`.

    Args:
        map_file: A map made by `cryobench predict` or `Model.write_map`, or a DataArray of
            classes, such as `Model.predict` gives.
        points: How many to draw, up to 100,000. Each class gets at least 30 if there are enough,
            and the rest go by the square root of its area.
        out: The GeoPackage to write. Its name must end in .gpkg.
        seed: Another seed gives other points.
        classes: The names of the map's values, in order, if the map has lost them.

    Returns:
        The path of the GeoPackage.

    Raises:
        CryobenchError: If `out` exists, since it may hold labels, or is not a .gpkg. Also if the
            map cannot be read, if `points` is over the limit or under two for each mapped class,
            or if `seed` is negative.

    Example:
        cryobench.sample("maps/scene.tif", 300, "points.gpkg")
    """
    out = Path(out)
    if not 0 < points <= MOST_POINTS or seed < 0:
        raise SettingsError(f"-n is from 1 to {MOST_POINTS:,} points, and --seed is from 0 up")
    require_geopackage(out)
    _require_absent(out)
    with open_map(map_file := as_file(map_file, "map"), classes) as file:
        rows, cols, key = draw(file, points, np.random.default_rng(seed))
        with replacing(out.parent) as (_, made):
            _write_points(made / out.name, file, rows, cols, key)
            # Again, since a large map takes minutes to read.
            _require_absent(out)
    for found in file.diagnostics:
        log.warning("%s: %s", map_file, found)
    note_sample(map_file, out)
    return out


def _require_absent(out: Path) -> None:
    if out.exists():
        raise SettingsError(f"{out} exists, and may hold labels. Name another file, or delete it")


def draw(
    file: MapFile, points: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, str]:
    """Rows and columns in random order, and the map's key.

    Each pixel draws a lot, which is smaller for a larger pixel, and each class keeps its lowest.
    So all ground is equally likely within a class, also where pixels differ in size.
    """
    lots = [np.zeros(0)] * len(file.classes)
    places = [np.zeros((0, 2), int)] * len(file.classes)

    def draw_lots(box: Box, classes: np.ndarray) -> None:
        drawn, areas = rng.standard_exponential(classes.shape), file.surface.areas_by_block(box)
        for index, kept in enumerate(lots):
            highest = kept.max() * areas.max() if len(kept) == points else np.inf
            found = np.flatnonzero((classes == index) & (drawn <= highest))
            rows, cols = np.divmod(found, box.width)
            joined = np.concatenate([kept, drawn[rows, cols] / areas[rows // BLOCK, cols // BLOCK]])
            lowest = np.argpartition(joined, min(points, len(joined)) - 1)[:points]
            new = np.column_stack([rows, cols]) + box[:2]
            lots[index], places[index] = joined[lowest], np.vstack([places[index], new])[lowest]

    key = read_strata(file, areas := Areas(file.surface, file.classes), draw_lots)
    pixels, sizes = areas.pixels[WHOLE, :-1], areas.sizes[WHOLE, :-1]
    present = np.count_nonzero(pixels)
    if points < FEWEST_POINTS * present:
        raise SettingsError(
            f"-n {points} is too few: each of the map's {present} classes needs {FEWEST_POINTS} "
            f"points, and should have {ENOUGH_POINTS}"
        )
    if points < ENOUGH_POINTS * present:
        log.warning("with under %d points for each class, intervals are wide", ENOUGH_POINTS)
    if points > pixels.sum():
        log.warning("the map has only %s, and each is a point", count(pixels.sum(), "pixel"))
    given = allocate(points, sizes, pixels)
    chosen = [own[np.argsort(lot)[:n]] for own, lot, n in zip(places, lots, given, strict=True)]
    rows, cols = rng.permutation(np.vstack(chosen)).T
    return rows, cols, key


def read_strata(
    file: MapFile, areas: Areas, each_tile: Callable[[Box, np.ndarray], None] = lambda *_: None
) -> str:
    """Tallies a map in `areas`, and returns its key. That is of its pixels and its place, so
    mapping a scene again in the same way keeps it."""
    height, width = file.shape
    corners = file.surface.where.to_map(np.array([0.0, width]), np.array([0.0, height]))
    digest = hashlib.sha256(repr([f"{x:.7g}" for x in np.ravel(corners)]).encode())
    with progress_bar(f"read {file.path.name}", height * width) as advance:
        for box in tiles(file.shape):
            classes = file.read(box)
            areas.add(box, classes)
            digest.update(classes.tobytes())
            each_tile(box, classes)
            advance(classes.size)
    if not areas.pixels[WHOLE, :-1].any():
        raise DataError(f"no pixel of {file.path} has a class, so it has no area to estimate")
    if not np.isfinite(areas.sizes[WHOLE, :-1]).all():
        raise DataError(f"a part of {file.path} is off the Earth. Crop it to its data")
    return digest.hexdigest()[:10]


def _write_points(path: Path, file: MapFile, rows: np.ndarray, cols: np.ndarray, key: str) -> None:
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
        package.offer_classes(LAYER, REFERENCE, file.classes)


class Points:
    """A sample on its map. `mapped` is the map's class at each of its `rows` and `cols`."""

    def __init__(self, features: Features, file: MapFile, key: str, field: str) -> None:
        self._features, self._file, self.field = features, file, field
        numbers = features.column(NUMBER)
        self._numbers = np.array(list(map(as_text, features.ids if numbers is None else numbers)))
        is_ours = self._check_origin(key)

        shapes, corners = features.shapes, shapely.get_num_coordinates(features.shapes)
        is_point = (shapely.get_dimensions(shapes) == 0) & (corners == 1)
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
        is_hidden, is_drawn = is_inside & ~is_placed, is_ours & is_placed
        faults = {
            "outside the map. Are they another map's?": ~is_inside,
            "on ground that the map did not observe. Are they another map's?": is_hidden,
            "moved since the draw, and no longer random. Put them back": is_drawn & is_moved,
            "on the pixel of an earlier point. Delete them": is_drawn & is_copy,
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
        stems, _, keys = np.char.rpartition(list(map(as_text, origins)), " ").T
        is_other = keys != key
        others = {stem: is_other & (stems == stem) for stem in dict.fromkeys(stems[is_other])}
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
            heading = f"{self._features.path} cannot assess {self._file.path}"
            raise DataError(bullets(heading, problems))
