"""Draw random points in each class of a map, for labelling by eye."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cryobench.core.boxes import Box
from cryobench.core.errors import SettingsError, StoreError
from cryobench.core.progress import count, log
from cryobench.experiment.exports import File
from cryobench.mapping.accuracy.points import write_points
from cryobench.mapping.accuracy.strata import read_strata
from cryobench.mapping.map_files import MapFile, open_map
from cryobench.mapping.map_records import note_sample
from cryobench.metrics.stratified import ENOUGH_POINTS, FEWEST_POINTS, allocate
from cryobench.storage.replacing import replacing

MOST_POINTS = 100_000


def sample(
    map_file: File, points: int, out: File, *, seed: int = 0, classes: Sequence[str] = ()
) -> Path:
    """Draw random points in each class of a map, to label by eye and then give to `assess`.

    This is what `cryobench sample` does. Each point has an empty field `reference` for its true
    class, and nothing in the file tells its mapped class. From then on, `predict` does not change
    that map without `force`.

    Args:
        map_file: A map made by `cryobench predict` or `Model.write_map`.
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
    if out.suffix.lower() != ".gpkg":
        raise SettingsError(f"{out} will be a GeoPackage. Give it a name that ends in .gpkg")
    _require_absent(out)
    with open_map(Path(map_file), classes) as file:
        rows, cols, key = draw(file, points, np.random.default_rng(seed))
        try:
            with replacing(out.parent) as (_, made):
                write_points(made / out.name, file, rows, cols, key)
                # Again, since a large map takes minutes to read.
                _require_absent(out)
        except OSError as error:
            raise StoreError(f"cannot write in {out.parent}: {error.strerror or error}") from error
        for warning in file.warnings:
            log.warning("%s: %s", map_file, warning)
    note_sample(Path(map_file), out)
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
        drawn = rng.standard_exponential(classes.shape) / file.surface.pixel_areas(box)
        highest = np.full(256, -np.inf)
        highest[: len(lots)] = [own.max() if len(own) == points else np.inf for own in lots]
        rows, cols = np.nonzero(drawn < highest[classes])
        for index in np.unique(found := classes[rows, cols]):
            own = rows[found == index], cols[found == index]
            joined = np.concatenate([lots[index], drawn[own]])
            lowest = np.argpartition(joined, min(points, len(joined)) - 1)[:points]
            new = np.column_stack(own) + box[:2]
            lots[index], places[index] = joined[lowest], np.vstack([places[index], new])[lowest]

    strata = read_strata(file, each_tile=draw_lots)
    present = np.count_nonzero(strata.pixels)
    if points < FEWEST_POINTS * present:
        raise SettingsError(
            f"-n {points} is too few: each of the map's {present} classes needs {FEWEST_POINTS} "
            f"points, and should have {ENOUGH_POINTS}"
        )
    if points < ENOUGH_POINTS * present:
        log.warning("with under %d points for each class, intervals are wide", ENOUGH_POINTS)
    if points > strata.pixels.sum():
        log.warning("the map has only %s, and each is a point", count(strata.pixels.sum(), "pixel"))
    given = allocate(points, strata.sizes, strata.pixels)
    chosen = [own[np.argsort(lot)[:n]] for own, lot, n in zip(places, lots, given, strict=True)]
    rows, cols = rng.permutation(np.vstack(chosen)).T
    return rows, cols, strata.key
