"""Run a model over one scene or mosaic, and note what the user should know of the result."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from cryobench.config.training import MOST_OVERLAP
from cryobench.core.diagnostics import Diagnostic
from cryobench.core.errors import DataError, SettingsError
from cryobench.core.labels import NOT_PREDICTED, Pixels
from cryobench.core.progress import progress_bar, warn
from cryobench.core.tiling import Box
from cryobench.geo.rasters import for_any_thread
from cryobench.geo.scenes import Scene
from cryobench.geo.surface import Surface
from cryobench.inference.exports import UNFIT, ModelRecord
from cryobench.inference.streaming import Rescaled, Strip, strips
from cryobench.inference.windows import Predictor
from cryobench.predict.checks import differences, out_of_distribution, wrong_units
from cryobench.predict.map_files import Thumbnail, check_pixel_size
from cryobench.predict.mosaic import Mosaic

THUMBNAIL_SIDE = 1000
# Projections alone change the size of a pixel by nearly this much.
SAME_SIZE_RATIO = 1.1
MOST_ENLARGED = 20
NOTHING_CLEAR = Diagnostic(
    "no data",
    "it has no clear pixel: all of it is flagged as cloud, so nothing was observed. If that is "
    "snow or water, choose fewer flags with --clouds",
)


@dataclass(frozen=True)
class PredictOptions:
    """`overlap` is None for the model's own. `pixel_size` is for a scene that has none, and `force`
    maps one that seems to be in the wrong units."""

    overlap: float | None
    pixel_size: float | None
    force: bool

    def __post_init__(self) -> None:
        if (overlap := self.overlap) is not None and not 0 <= overlap <= MOST_OVERLAP:
            raise SettingsError(f"--overlap is a share from 0 to {MOST_OVERLAP}, not {overlap:g}")
        check_pixel_size(self.pixel_size)


class Prediction:
    """A model's classes for one scene. Iterating makes them, and gives each strip with its classes.

    The scene is checked at the end, which raises if it is in other units than the model's. After
    that, `unfamiliar` is the share of its pixels that is out of the training distribution.
    `settings` are those that make the map.
    """

    def __init__(
        self,
        model: ModelRecord,
        predictor: Predictor,
        temperature: float,
        scene: Scene | Mosaic,
        options: PredictOptions,
    ) -> None:
        self.model, self.temperature, self.scene = model, temperature, scene
        self.surface = Surface(scene.georeference, scene.shape, options.pixel_size)
        self.thumbnail = Thumbnail(scene.shape, len(model.bands), THUMBNAIL_SIDE)
        # That the model is unfit is said once, when it is loaded.
        self.diagnostics = [
            Diagnostic("unfit", UNFIT.format(why), severity="misleading") for why in model.unfit
        ]
        self.unfamiliar: float | None = None
        self._force = options.force
        overlap = model.inference.overlap if options.overlap is None else options.overlap
        self.settings: dict[str, Any] = {
            "model": model.tensors_sha256[:12],
            "overlap": overlap,
            "flips": predictor.flips,
            "precision": predictor.arithmetic.precision,
            "temperature": temperature,
        }
        if self.surface.given_metres:
            self.settings["pixel_size"] = self.surface.given_metres
        depth = max(len(model.bands), len(model.classes))
        run = partial(strips, predictor, depth=depth, overlap=overlap)
        self._reading, self._is_closed = threading.Lock(), False
        read = for_any_thread(self._read)
        if (factor := self._enlargement()) == 1:
            self._strips = run(read, scene.shape)
        else:
            rescaled = Rescaled(read, scene.shape, len(model.bands), factor)
            self._strips = rescaled.on_own_grid(run(rescaled.read, rescaled.shape))

    def __iter__(self) -> Iterator[tuple[Strip, np.ndarray]]:
        (height, width), is_blank = self.scene.shape, True
        with progress_bar(f"map {self.scene.name}", height * width) as advance:
            for strip in self._strips:
                classes = strip.classes
                self.thumbnail.add(strip.box, strip.pixels.image, classes)
                is_blank = is_blank and bool((classes == NOT_PREDICTED).all())
                yield strip, classes
                advance(classes.size)
        self._check(is_blank)

    def close(self) -> None:
        """Before its scene is closed, which a thread may still be reading."""
        with self._reading:
            self._is_closed = True

    def _read(self, box: Box) -> Pixels:
        with self._reading:
            if self._is_closed:
                raise DataError(f"{self.scene.name} is closed")
            return self.scene.read(box)

    def warn(self, found: Diagnostic) -> None:
        self.diagnostics.append(replace(found, subject=self.scene.name))
        warn(self.diagnostics[-1])

    def _enlargement(self) -> float:
        """The factor that gives the scene pixels of a size that was seen in training."""
        if not (self.surface.has_size and self.model.pixel_metres):
            return 1
        metres = float(np.sqrt(self.surface.central_size[2]))
        nearest = float(np.clip(metres, *self.model.pixel_metres))
        if 1 / SAME_SIZE_RATIO <= (factor := metres / nearest) <= SAME_SIZE_RATIO:
            return 1
        sizes = f"its pixel size is {metres:.3g} m, and the nearest in training was {nearest:.3g} m"
        if factor > MOST_ENLARGED and not self._force:
            raise DataError(
                f"{self.scene.name}: {sizes}. The limit is {MOST_ENLARGED} times that. Check its "
                "georeferencing, or train on scenes like it"
            )
        self.settings["resampled_to"] = float(f"{nearest:.3g}")
        lacks = ". It lacks the detail that the model was tested with" * (factor > 1)
        self.warn(Diagnostic("resampled", f"{sizes}, so it is resampled to that{lacks}"))
        return factor

    def _check(self, is_blank: bool) -> None:
        model, scene, values = self.model, self.scene, self.thumbnail.values
        self.unfamiliar = out_of_distribution(model, values)
        if isinstance(scene, Mosaic):
            for name, own in scene.samples.items():
                self._check_units(name, own, out_of_distribution(model, own))
        else:
            self._check_units(scene.name, values, self.unfamiliar)
        is_overcast = is_blank and scene.hides_cloud and scene.footprint_pixels > 0
        of_values = [NOTHING_CLEAR] if is_overcast else differences(model, values, self.unfamiliar)
        for found in (*scene.diagnostics, *of_values):
            self.warn(found)

    def _check_units(self, name: str, values: np.ndarray, unfamiliar: float | None) -> None:
        if not (wrong := wrong_units(self.model, values, unfamiliar)):
            return
        fact = f"is not in the model's units: {wrong}"
        if not self._force:
            raise DataError(
                f"{name} {fact}. Convert it, or tag its scale. If its units are right, give --force"
            )
        self.warn(Diagnostic("units", f"it was mapped by force, though it {fact}"))
