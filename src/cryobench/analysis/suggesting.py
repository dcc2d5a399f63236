"""The places that are most worth labelling next, found in some scenes and written for a GIS."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import shapely

from cryobench.analysis.candidates import BESIDE, Pool, beside, doubts_of
from cryobench.analysis.contact_sheet import surroundings, write_sheet
from cryobench.core.errors import DataError, File, SettingsError
from cryobench.core.labels import Pixels
from cryobench.core.progress import log, said_once
from cryobench.core.text import count
from cryobench.core.tiling import Box
from cryobench.geo.extents import in_pixels
from cryobench.geo.objects import Shapes
from cryobench.geo.sources import UnopenedScene
from cryobench.geo.surface import Surface
from cryobench.geo.vectors.writing import require_geopackage, writing_geopackage
from cryobench.inference.exports import ModelRecord
from cryobench.inference.labelled import Looks
from cryobench.predict.scenes import Imagery, ReadOptions, open_for_model, scenes_to_join
from cryobench.storage.guard import OverwriteGuard

if TYPE_CHECKING:
    from cryobench.predict.model import Model
    from cryobench.predict.prediction import Prediction

LAYER, RANK, CLASS, SCENE = "points", "rank", "class", "scene"
MOST_POINTS = 500


class _Place(NamedTuple):
    stem: str
    surface: Surface
    row: int
    col: int
    surroundings: Pixels

    def coordinates(self, in_degrees: bool) -> np.ndarray:
        """Of the pixel's centre."""
        convert = self.surface.degrees if in_degrees else self.surface.where.to_map
        return np.ravel(convert(*np.add([[self.col], [self.row]], 0.5)))


@said_once()
def suggest(
    model: "Model | File",
    scenes: "Imagery | Sequence[Imagery]",
    points: int,
    out: File,
    *,
    bands: Sequence[str] | None = None,
    nodata: Sequence[float] | float | None = None,
    clouds: Sequence[str] | None = None,
    cloud_mask: File | None = None,
    layers: Mapping[str, File | np.ndarray] | None = None,
    area: "Shapes | None" = None,
    device: str = "auto",
    trust_code: bool = False,
    force: bool = False,
) -> Path:
    """Find the pixels that are most worth labelling next, and write them as points.

    This is what `cryobench suggest` does. The model doubts them, and they look unlike each other
    and unlike its labels. Fill in the field `class`, and add the file to the dataset's `masks`.
    A picture of each place is written beside it, as a .png of the same name.

    Args:
        model: An exported model's folder, or what `load_model` gives.
        scenes: A georeferenced scene as for `Model.predict`, or a list of them. A list inside that
            list holds the bands of one scene.
        points: How many to find in all the scenes together, up to 500.
        out: The GeoPackage to write, in a folder that exists. Its name must end in .gpkg.
        bands: As for `Model.predict`.
        nodata: As for `Model.predict`.
        clouds: As for `Model.predict`.
        cloud_mask: As for `Model.write_map`.
        layers: As for `Model.write_map`.
        area: Polygons, as a file or a GeoDataFrame. Only the rectangle round them is searched.
        device: As for `load_model`, if `model` is a folder.
        trust_code: As for `load_model`, if `model` is a folder.
        force: Replace a file that you made or filled in, which then goes to the folder kept/.
            Also search a scene that seems to be in other units than the model's.

    Returns:
        The path of the GeoPackage.

    Raises:
        CryobenchError: If a scene cannot be mapped or is not georeferenced, or if `points` is over
            the limit or more than there are unlabelled pixels. Also if `out` is not a .gpkg, or
            exists and is not as this function left it.

    Example:
        cryobench.suggest("model", ["scenes/july.tif", "scenes/august.tif"], 30, "next.gpkg")
    """
    out = Path(out)
    guard = _guard(points, out, force)

    # Only now, since torch takes seconds to import and the errors above need not wait for it.
    from cryobench.predict.model import Model, load_model, read_options
    from cryobench.predict.prediction import PredictOptions

    reading = read_options(bands, nodata, clouds, cloud_mask, layers, area=area)
    if not isinstance(model, Model):
        model = load_model(model, device, trust_code=trust_code)
    record, listed = model.record, scenes_to_join(scenes, model.record)
    # Each scene is opened before any is mapped, so that a bad one costs no wait.
    surfaces = [_surface(scene, record, reading) for scene in listed]
    _require_points(points, sum(math.prod(own.shape) for own in surfaces))
    looks = Looks(record.spec, record.normalisation)
    if record.labelled is None:
        log.warning(
            "the model has no note of its labels, so some places may be labelled already, or like "
            "those that are. For that, export it again"
        )
    pool = Pool(points, looks)
    for number, scene in enumerate(listed):
        with model._predicting([scene], reading, PredictOptions(None, None, force)) as prediction:
            for found in _doubts(prediction, looks):
                pool.add(number, *found)

    _require_points(points, len(pool.held.doubts))
    labelled = record.labelled.described(looks) if record.labelled else np.zeros(0)
    places = _places(pool.best(points, labelled), listed, record, reading)
    _warn_of_shared_ground(places, surfaces)
    with guard.replacing(first=out.name) as (_, made):
        _write_points(made / out.name, places, record.classes)
        around, stems = [own.surroundings for own in places], [own.stem for own in places]
        write_sheet(made / sheet_of(out).name, around, stems, record.meanings)
    return out


def sheet_of(out: Path) -> Path:
    return out.with_suffix(".png")


def _guard(points: int, out: Path, force: bool) -> OverwriteGuard:
    """Raises for all that can be told before a scene is read."""
    if not 0 < points <= MOST_POINTS:
        raise SettingsError(
            f"-n is from 1 to {MOST_POINTS} points, and not {points:,}. Several small rounds teach "
            "a model more than one large one"
        )
    require_geopackage(out)
    if not out.parent.is_dir():
        raise SettingsError(f"there is no folder {out.parent} to write {out.name} in. Make it")
    guard = OverwriteGuard(out.parent, out.name, force)
    guard.check([out.name, sheet_of(out).name])
    return guard


def _surface(listed: UnopenedScene, model: ModelRecord, reading: ReadOptions) -> Surface:
    with open_for_model(listed, model, reading) as scene:
        surface = Surface(scene.georeference, scene.shape)
        if not (surface.where.transform and surface.is_on_earth):
            raise DataError(
                f"{scene.name} is on no map grid, so points on it could not go back into `masks`. "
                "Georeference it, or warp it to a grid if it has only control points"
            )
        return surface


def _require_points(points: int, pixels: int) -> None:
    if points > pixels:
        raise DataError(
            f"-n is {points}, but there {'is' if pixels == 1 else 'are'} "
            f"{count(pixels, 'pixel')} to choose from, with data and away from the labels. Ask "
            "for fewer, or give other scenes"
        )


def _doubts(prediction: "Prediction", looks: Looks) -> Iterator[tuple[Box, Pixels, np.ndarray]]:
    """Of each strip, with NaN for the pixels that must not be suggested."""
    scene, labelled = prediction.scene, prediction.model.labelled
    assert scene.georeference.transform
    tiles = [
        (box, tile)
        for tile in (labelled.tiles if labelled else ())
        if (box := tile.box_in(scene.georeference.transform, scene.shape, scene.read, looks))
    ]
    for strip, _ in prediction:
        doubts = doubts_of(strip.probabilities(prediction.temperature))
        for box, tile in tiles:
            if near := strip.box.overlap(box.widened(BESIDE)):
                doubts[near.within(strip.box).slices][beside(near, box, tile.is_labelled())] = (
                    np.nan
                )
        yield strip.box, strip.pixels, doubts


def _places(
    chosen: np.ndarray, scenes: Sequence[UnopenedScene], model: ModelRecord, reading: ReadOptions
) -> list[_Place]:
    found = {}
    for number in np.unique(chosen[:, 0]):
        with open_for_model(scenes[number], model, reading) as scene:
            surface = Surface(scene.georeference, scene.shape)
            for rank in np.flatnonzero(chosen[:, 0] == number).tolist():
                _, row, col = chosen[rank].tolist()
                found[rank] = _Place(scene.stem, surface, row, col, surroundings(scene, row, col))
    return [found[rank] for rank in range(len(chosen))]


def _warn_of_shared_ground(places: Sequence[_Place], surfaces: Sequence[Surface]) -> None:
    degrees = np.array([place.coordinates(in_degrees=True) for place in places])
    scenes = np.zeros(len(places), int)
    for surface in surfaces:
        with np.errstate(invalid="ignore"):
            found = in_pixels(degrees, surface).T
        scenes += ((found >= 0) & (found < surface.shape[::-1])).all(axis=1)
    if shared := int(np.count_nonzero(scenes > 1)):
        log.warning(
            "several scenes cover the ground of %s, and in `masks` a point labels every image "
            "under it. Where the ground has changed, leave the point empty. Or suggest for one "
            "scene at a time, and list those files as in next/{stem}.gpkg",
            count(shared, "point"),
        )


def _write_points(path: Path, places: Sequence[_Place], classes: Sequence[str]) -> None:
    """In the scenes' own system, or in degrees if they have several: one layer has only one."""
    crs, *others = {place.surface.where.map_crs for place in places}
    points = shapely.points([place.coordinates(in_degrees=bool(others)) for place in places])
    fields: dict[str, np.ndarray] = {
        RANK: np.arange(1, len(places) + 1, dtype=np.int32),
        CLASS: np.full(len(places), None, object),
        SCENE: np.array([place.stem for place in places], object),
    }
    how = f"Set `{CLASS}` to what lies at each point in its `{SCENE}`: {', '.join(classes)}."
    with writing_geopackage(path, "EPSG:4326" if others else crs) as package:
        package.add(LAYER, "Point", points, fields, how)
        package.offer_classes(LAYER, CLASS, classes)
