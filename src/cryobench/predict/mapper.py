"""Run a model over one scene or mosaic, and note what the user should know of the result."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cryobench.core.errors import DataError
from cryobench.core.labels import NOT_PREDICTED
from cryobench.core.progress import log, task
from cryobench.inference.exports import UNFIT, ModelRecord
from cryobench.inference.streaming import Rescaled, Strip, strips
from cryobench.inference.windows import Predictor
from cryobench.predict.bands import wrong_units
from cryobench.predict.checks import Thumbnail, doubts
from cryobench.predict.mosaic import Mosaic
from cryobench.predict.scenes import Scene

# Projections alone change the size of a pixel by nearly this much.
SAME_SIZE_RATIO = 1.1
MOST_ENLARGED = 20
NOTHING_CLEAR = (
    "it has no clear pixel: all of it is flagged as cloud, so nothing was observed. If that is "
    "snow or water, choose fewer flags with --clouds"
)


class PassOptions(NamedTuple):
    """`pixel_size` is for a scene that has none. `force` maps one that is in the wrong units."""

    overlap: float
    pixel_size: float | None
    temperature: float
    force: bool


class ScenePass:
    """One pass over a scene. Iterating gives each strip with its classes, and then warns, or raises
    if the scene's values show it to be in other units than the model's.

    After that, `unfamiliar` is the share of its pixels that is unlike any in training.
    """

    def __init__(
        self, model: ModelRecord, predictor: Predictor, scene: Scene | Mosaic, options: PassOptions
    ) -> None:
        self.model, self.scene, self._force = model, scene, options.force
        self.temperature = options.temperature
        sizes = scene.georeference.sizes(*np.divide(scene.shape, 2))
        self.pixel_size = options.pixel_size if sizes is None else None
        self.thumbnail = Thumbnail(scene.shape, len(model.bands))
        # That the model is unfit is said once, when it is loaded.
        self.warnings = [UNFIT.format(reason) for reason in model.unfit]
        self.unfamiliar: float | None = None
        self.settings: dict[str, Any] = {
            "model": model.tensors_sha256[:12],
            "overlap": options.overlap,
            "flips": predictor.flips,
            "precision": predictor.arithmetic.precision,
            "temperature": options.temperature,
        } | ({"pixel_size": self.pixel_size} if self.pixel_size else {})
        depth = max(len(model.bands), len(model.classes))
        run = partial(strips, predictor, depth=depth, overlap=options.overlap)
        factor = self._factor(self.pixel_size if sizes is None else float(np.sqrt(sizes[2])))
        if factor == 1:
            self._strips = run(scene.read, scene.shape)
        else:
            rescaled = Rescaled(scene.read, scene.shape, len(model.bands), factor)
            self._strips = rescaled.on_own_grid(run(rescaled.read, rescaled.shape))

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
        values = self.thumbnail.values
        scene = self.scene
        samples = scene.samples if isinstance(scene, Mosaic) else {scene.name: values}
        for name, own in samples.items():
            self._mind_units(name, own)
        if self.model.familiar and values.size:
            self.unfamiliar = self.model.familiar.unfamiliar_share(values)
        found = doubts(self.model, values, self.unfamiliar)
        for doubt in (*self.scene.warnings, *([NOTHING_CLEAR] if is_overcast else found)):
            self.warn(doubt)

    def _mind_units(self, name: str, values: np.ndarray) -> None:
        if not (wrong := wrong_units(self.model, values)):
            return
        if not self._force:
            raise DataError(
                f"{name} is not in the model's units: {wrong}. Convert it, or tag its scale. If "
                "its units are right, give --force"
            )
        self.warn(f"it was mapped by force, though it is not in the model's units: {wrong}")

    def _factor(self, metres: float | None) -> float:
        """By how much to enlarge a scene, so that its pixels are of a size seen in training."""
        if not (metres and self.model.pixel_metres):
            return 1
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
        self.warn(f"{sizes}, so it is resampled to that{lacks}")
        return factor

    def warn(self, warning: str) -> None:
        self.warnings.append(warning)
        log.warning("%s: %s", self.scene.name, warning)
