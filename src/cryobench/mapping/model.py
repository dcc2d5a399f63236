"""An exported model, ready to predict."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cryobench.core.errors import SettingsError
from cryobench.core.progress import log, task
from cryobench.experiment.exports import File, ModelRecord
from cryobench.inference.streaming import Strip, strips
from cryobench.inference.windows import Predictor
from cryobench.mapping.scenes import Imagery, Scene, open_scene
from cryobench.mapping.survey import Thumbnail, doubts

if TYPE_CHECKING:
    from cryobench.mapping.maps import Map

MOST_OVERLAP = 0.75


class Model:
    """Made by `load_model`. An image is a path, a list of paths whose bands make one scene, or an
    array of (bands, height, width). An array has no scale tags, so apply a file's to it first.

    `bands` names an image's bands in its order, as `--bands` does. `nodata` gives fill values
    that are not tagged, and `overlap` is the least share of a window that blends into the next.
    """

    def __init__(self, record: ModelRecord, predictor: Predictor) -> None:
        self._record, self._predictor = record, predictor

    @property
    def bands(self) -> tuple[str, ...]:
        return self._record.bands

    @property
    def classes(self) -> tuple[str, ...]:
        return self._record.classes

    def predict(
        self,
        image: Imagery,
        bands: Sequence[str] | None = None,
        *,
        probabilities: bool = False,
        nodata: Sequence[float] | float | None = None,
        overlap: float = 0.0,
    ) -> np.ndarray:
        """Each pixel's index in `classes`, with 255 for no data. Or, for `probabilities`, an array
        of (classes, height, width) with NaN for no data."""
        with self._mapping(image, bands, nodata, overlap, None) as mapping:
            shape = (len(self.classes),) * probabilities + mapping.scene.shape
            result = np.empty(shape, np.float32 if probabilities else np.uint8)
            for strip, classes in mapping:
                result[..., *strip.box.slices] = strip.probabilities if probabilities else classes
        return result

    def write_map(
        self,
        image: File | Sequence[File],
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
    ) -> "Map":
        """Write `<folder>/<stem>.tif` and what else is asked for, as `cryobench predict` does."""
        from cryobench.mapping.maps import Wanted, write_map

        with self._mapping(image, bands, nodata, overlap, pixel_size) as mapping:
            return write_map(
                mapping, Path(folder), Wanted(probabilities, polygons, areas, quicklook)
            )

    @contextmanager
    def _mapping(
        self,
        image: Imagery,
        bands: Sequence[str] | None,
        nodata: Sequence[float] | float | None,
        overlap: float,
        pixel_size: float | None,
    ) -> Iterator["ScenePass"]:
        if not 0 <= overlap <= MOST_OVERLAP:
            raise SettingsError(f"--overlap is a share from 0 to {MOST_OVERLAP}, not {overlap:g}")
        if pixel_size is not None and not 0 < pixel_size < np.inf:
            raise SettingsError(f"--pixel-size is a length in metres, not {pixel_size:g}")
        given = bands.split(",") if isinstance(bands, str) else () if bands is None else bands
        # rasterio gives None for each band that has no name.
        names = [str(name or "").strip() for name in given]
        fills = None if nodata is None else np.ravel(nodata).tolist()
        opened = open_scene(image, self._record, names if any(names) else None, fills)
        with opened as scene, self._predictor.arithmetic.in_force():
            yield ScenePass(self._record, self._predictor, scene, overlap, pixel_size)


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
        height, width = self.scene.shape
        with task(f"map {self.scene.name}", height * width) as advance:
            for strip in self._strips:
                classes = strip.classes
                self.thumbnail.add(strip.box, strip.pixels.image, classes)
                yield strip, classes
                advance(classes.size)
        for doubt in (*self.scene.warnings, *doubts(self.model, self.thumbnail, self.metres)):
            self.warn(doubt)

    def warn(self, warning: str) -> None:
        self.warnings.append(warning)
        log.warning("%s: %s", self.scene.name, warning)
