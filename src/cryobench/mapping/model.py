"""An exported model, ready to predict."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, cast

import numpy as np

from cryobench.config.training import MOST_OVERLAP
from cryobench.core.clouds import parse_flags
from cryobench.core.errors import DataError, SettingsError
from cryobench.experiment.exports import File, ModelRecord
from cryobench.geo.arrays.cubes import is_xarray
from cryobench.inference.windows import Predictor
from cryobench.mapping.finding import Imagery, Labelled, scenes_of, scenes_to_join
from cryobench.mapping.mosaic import Mosaic, open_mosaic
from cryobench.mapping.scene_pass import ScenePass
from cryobench.mapping.scenes import Reading, Scene, open_scene
from cryobench.mapping.specks import LeastArea, least_area
from cryobench.mapping.zones import Zones, as_zones

MOSAIC = "mosaic"

Opener = AbstractContextManager[Scene | Mosaic]


class Model:
    """Made by `load_model`. An image is a path or URL as for `cryobench predict`, a list of paths
    whose bands make one scene, an xarray DataArray or Dataset, or an array of (bands, height,
    width). A bare array has no scale tags, so apply a file's to it first.

    `bands` names an image's bands in its order, as `--bands` does. `nodata` gives fill values
    that are not tagged, and `overlap` is the least share of a window that blends into the next,
    by default that of the model's test score.
    `clouds` are the quality flags that hide a product's pixels, with [] for none, and
    `cloud_mask` is a raster of the caller's own that is 0 where the scene is clear.
    """

    def __init__(self, record: ModelRecord, predictor: Predictor, temperature: float = 1) -> None:
        self._record, self._predictor, self._temperature = record, predictor, temperature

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
        overlap: float | None = None,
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
            with self._mapping(open_scene(scene, self._record, reading), overlap, None) as mapping:
                shape = (len(self.classes),) * probabilities + mapping.scene.shape
                result = np.empty(shape, np.float32 if probabilities else np.uint8)
                for strip, classes in mapping:
                    found = strip.probabilities(self._temperature) if probabilities else classes
                    result[..., *strip.box.slices] = found
            results.append(result)
        if not is_xarray(image):
            return results[0]

        from cryobench.geo.arrays.results import on_coordinates_of

        return on_coordinates_of(cast("Labelled", image), results, self.classes)

    def write_map(
        self,
        image: "Imagery | Sequence[Imagery]",
        folder: File,
        bands: Sequence[str] | None = None,
        *,
        probabilities: bool = False,
        polygons: bool = False,
        areas: bool = False,
        quicklook: bool = False,
        nodata: Sequence[float] | float | None = None,
        overlap: float | None = None,
        pixel_size: float | None = None,
        clouds: Sequence[str] | None = None,
        cloud_mask: File | None = None,
        name: str | None = None,
        mosaic: bool = False,
        doubt: bool = False,
        zones: "Zones | File | None" = None,
        zone_field: str | None = None,
        min_area: float | str | None = None,
    ) -> Any:
        """Write `<folder>/<stem>.tif` and what else is asked for, as `cryobench predict` does.

        `name` replaces the stem. Returns a `Map`, or a list of them if the image holds several
        scenes, as the steps of a time dimension and the items of a collection are. With `mosaic`,
        those are joined into one map, and so are the items of a list.

        `zones` is a file of polygons whose names are in `zone_field`, or what `read_zones` gives.
        `min_area` is the smallest patch to keep, in km2 or as "5000m2" or "20px".
        """
        from cryobench.mapping.maps import Wanted, write_map

        reading, made = reading_of(bands, nodata, clouds, cloud_mask), []
        zones, least = as_zones(zones, zone_field), least_area(min_area)
        settings = _recorded(self._record, reading, zones, least)
        wanted = Wanted(probabilities, polygons, areas, quicklook, doubt, zones, least, settings)
        if name is not None and (not name or name != Path(name).name):
            raise DataError(f"'{name}' cannot name a map. Give a name with no folder in it")
        record, openers = self._record, list[Opener]()
        if mosaic:
            openers += [open_mosaic(scenes_to_join(image, record), name or MOSAIC, record, reading)]
        else:
            openers += [
                open_scene(s, record, reading)
                for s in scenes_of(cast("Imagery", image), record, name)
            ]
        for opened in openers:
            with self._mapping(opened, overlap, pixel_size) as mapping:
                made.append(write_map(mapping, Path(folder), wanted))
        return made if len(made) > 1 else made[0]

    @contextmanager
    def _mapping(
        self, opened: Opener, overlap: float | None, pixel_size: float | None
    ) -> Iterator[ScenePass]:
        overlap = self._record.inference.overlap if overlap is None else overlap
        if not 0 <= overlap <= MOST_OVERLAP:
            raise SettingsError(f"--overlap is a share from 0 to {MOST_OVERLAP}, not {overlap:g}")
        if pixel_size is not None and not 0 < pixel_size < np.inf:
            raise SettingsError(f"--pixel-size is a length in metres, not {pixel_size:g}")
        with opened as scene, self._predictor.arithmetic.in_force():
            yield ScenePass(
                self._record, self._predictor, scene, overlap, pixel_size, self._temperature
            )


def _recorded(
    record: ModelRecord, reading: Reading, zones: Zones | None, least: LeastArea | None
) -> dict[str, Any]:
    """Files go by name alone, because maps are shared."""
    settings = {
        "bands": reading.bands,
        "nodata": list(map(str, reading.nodata or ())) or None,
        "clouds": list(reading.flags(record)),
        "cloud_mask": reading.cloud_mask and Path(reading.cloud_mask).name,
        "min_area": least and str(least),
        "zones": zones and zones.path.name,
        "buffer": (zones and zones.buffer) or None,
    }
    return {key: value for key, value in settings.items() if value is not None}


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
