"""An exported model, ready to predict."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import numpy as np

from cryobench.core.clouds import parse_flags
from cryobench.core.errors import DataError, SettingsError
from cryobench.core.labels import NOT_PREDICTED
from cryobench.core.progress import log, task
from cryobench.experiment.exports import File, ModelRecord
from cryobench.geo.arrays.cubes import is_xarray
from cryobench.inference.streaming import Strip, strips
from cryobench.inference.windows import Predictor
from cryobench.mapping.finding import Imagery, Labelled, UnopenedScene, scenes_of
from cryobench.mapping.scenes import Reading, Scene, open_scene
from cryobench.mapping.survey import Thumbnail, doubts

MOST_OVERLAP = 0.75
NOTHING_CLEAR = (
    "it has no clear pixel: all of it is flagged as cloud, so nothing was observed. If that is "
    "snow or water, choose fewer flags with --clouds"
)


class Model:
    """Made by `load_model`. An image is a path or URL as for `cryobench predict`, a list of paths
    whose bands make one scene, an xarray DataArray or Dataset, or an array of (bands, height,
    width). A bare array has no scale tags, so apply a file's to it first.

    `bands` names an image's bands in its order, as `--bands` does. `nodata` gives fill values
    that are not tagged, and `overlap` is the least share of a window that blends into the next.
    `clouds` are the quality flags that hide a product's pixels, with [] for none, and
    `cloud_mask` is a raster of the caller's own that is 0 where the scene is clear.
    """

    def __init__(self, record: ModelRecord, predictor: Predictor) -> None:
        self._record, self._predictor = record, predictor

    @property
    def bands(self) -> tuple[str, ...]:
        return self._record.bands

    @property
    def classes(self) -> tuple[str, ...]:
        return self._record.classes

    @property
    def record(self) -> ModelRecord:
        """What model.json holds."""
        return self._record

    def predict(
        self,
        image: Imagery,
        bands: Sequence[str] | None = None,
        *,
        probabilities: bool = False,
        nodata: Sequence[float] | float | None = None,
        overlap: float = 0.0,
        clouds: Sequence[str] | None = None,
        cloud_mask: File | None = None,
    ) -> Any:
        """Each pixel's index in `classes`, with 255 for no data. Or, for `probabilities`, an array
        of (classes, height, width) with NaN for no data.

        An xarray object gives a DataArray on its own coordinates, with its time dimension.
        """
        scenes, results = scenes_of(image, self._record), []
        if len(scenes) > 1 and not is_xarray(image):
            raise DataError(
                f"{scenes[0]} is one of {len(scenes)} scenes. Use write_map, which maps each, or "
                "open an array with xarray and pass that"
            )
        reading = reading_of(bands, nodata, clouds, cloud_mask)
        for scene in scenes:
            with self._mapping(scene, reading, overlap, None) as mapping:
                shape = (len(self.classes),) * probabilities + mapping.scene.shape
                result = np.empty(shape, np.float32 if probabilities else np.uint8)
                for strip, classes in mapping:
                    found = strip.probabilities if probabilities else classes
                    result[..., *strip.box.slices] = found
            results.append(result)
        if not is_xarray(image):
            return results[0]

        from cryobench.geo.arrays.results import on_coordinates_of

        return on_coordinates_of(cast("Labelled", image), results, self.classes)

    def write_map(
        self,
        image: Imagery,
        folder: File,
        bands: Sequence[str] | None = None,
        *,
        probabilities: bool = False,
        polygons: bool = False,
        areas: bool = False,
        quicklook: bool = False,
        nodata: Sequence[float] | float | None = None,
        overlap: float = 0.0,
        pixel_size: float | None = None,
        clouds: Sequence[str] | None = None,
        cloud_mask: File | None = None,
        name: str | None = None,
    ) -> Any:
        """Write `<folder>/<stem>.tif` and what else is asked for, as `cryobench predict` does.

        `name` replaces the stem. Returns a `Map`, or a list of them if the image holds several
        scenes, as the steps of a time dimension and the items of a collection are.
        """
        from cryobench.mapping.maps import Wanted, write_map

        wanted, made = Wanted(probabilities, polygons, areas, quicklook), []
        reading = reading_of(bands, nodata, clouds, cloud_mask)
        for scene in scenes_of(image, self._record, name):
            with self._mapping(scene, reading, overlap, pixel_size) as mapping:
                made.append(write_map(mapping, Path(folder), wanted))
        return made if len(made) > 1 else made[0]

    @contextmanager
    def _mapping(
        self, listed: UnopenedScene, reading: Reading, overlap: float, pixel_size: float | None
    ) -> Iterator["ScenePass"]:
        if not 0 <= overlap <= MOST_OVERLAP:
            raise SettingsError(f"--overlap is a share from 0 to {MOST_OVERLAP}, not {overlap:g}")
        if pixel_size is not None and not 0 < pixel_size < np.inf:
            raise SettingsError(f"--pixel-size is a length in metres, not {pixel_size:g}")
        opened = open_scene(listed, self._record, reading)
        with opened as scene, self._predictor.arithmetic.in_force():
            yield ScenePass(self._record, self._predictor, scene, overlap, pixel_size)


def reading_of(
    bands: Sequence[str] | None,
    nodata: Sequence[float] | float | None,
    clouds: Sequence[str] | None,
    cloud_mask: File | None,
) -> Reading:
    """From the options as a user may spell them."""
    given = bands.split(",") if isinstance(bands, str) else () if bands is None else bands
    # rasterio gives None for each band that has no name.
    names = [str(name or "").strip() for name in given]
    try:
        flags = parse_flags(clouds)
    except ValueError as error:
        raise SettingsError(f"--clouds: {error}") from error
    fills = None if nodata is None else np.ravel(nodata).tolist()
    return Reading(names if any(names) else None, fills, flags, cloud_mask)


class ScenePass:
    """One pass over a scene. Iterating gives each strip with its classes, and then warns."""

    def __init__(
        self,
        model: ModelRecord,
        predictor: Predictor,
        scene: Scene,
        overlap: float,
        pixel_size: float | None,
    ) -> None:
        self.model, self.scene = model, scene
        sizes = scene.georeference.sizes(*np.divide(scene.shape, 2))
        # The side of a pixel at the centre. A given size is only for a scene that has none.
        self.metres = pixel_size if sizes is None else float(np.sqrt(sizes[2]))
        self.pixel_size = pixel_size if sizes is None else None
        self.thumbnail = Thumbnail(scene.shape, len(model.bands))
        self.warnings: list[str] = []
        depth = max(len(model.bands), len(model.classes))
        self._strips = strips(predictor, scene.read, scene.shape, depth, overlap)

    def __iter__(self) -> Iterator[tuple[Strip, np.ndarray]]:
        (height, width), is_blank = self.scene.shape, True
        with task(f"map {self.scene.name}", height * width) as advance:
            for strip in self._strips:
                classes = strip.classes
                self.thumbnail.add(strip.box, strip.pixels.image, classes)
                is_blank = is_blank and bool((classes == NOT_PREDICTED).all())
                yield strip, classes
                advance(classes.size)
        is_overcast = is_blank and self.scene.hides_cloud and self.scene.footprint_pixels > 0
        found = [NOTHING_CLEAR] if is_overcast else doubts(self.model, self.thumbnail, self.metres)
        for doubt in (*self.scene.warnings, *found):
            self.warn(doubt)

    def warn(self, warning: str) -> None:
        self.warnings.append(warning)
        log.warning("%s: %s", self.scene.name, warning)
