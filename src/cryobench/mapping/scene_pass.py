"""Run a model over one scene or mosaic, and note what the user should know of the result."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cryobench.core.labels import NOT_PREDICTED
from cryobench.core.progress import log, task
from cryobench.experiment.exports import ModelRecord
from cryobench.inference.streaming import Strip, strips
from cryobench.inference.windows import Predictor
from cryobench.mapping.mosaic import Mosaic
from cryobench.mapping.scenes import Scene
from cryobench.mapping.survey import Thumbnail, doubts

NOTHING_CLEAR = (
    "it has no clear pixel: all of it is flagged as cloud, so nothing was observed. If that is "
    "snow or water, choose fewer flags with --clouds"
)


class ScenePass:
    """One pass over a scene. Iterating gives each strip with its classes, and then warns.

    After that, `unfamiliar` is the share of its pixels that is unlike any in training.
    """

    def __init__(
        self,
        model: ModelRecord,
        predictor: Predictor,
        scene: Scene | Mosaic,
        overlap: float,
        pixel_size: float | None,
        temperature: float,
    ) -> None:
        self.model, self.scene, self.temperature = model, scene, temperature
        sizes = scene.georeference.sizes(*np.divide(scene.shape, 2))
        # The side of a pixel at the centre. A given size is only for a scene that has none.
        self.metres = pixel_size if sizes is None else float(np.sqrt(sizes[2]))
        self.pixel_size = pixel_size if sizes is None else None
        self.thumbnail = Thumbnail(scene.shape, len(model.bands))
        self.warnings: list[str] = []
        self.unfamiliar: float | None = None
        self.settings: dict[str, Any] = {
            "model": model.tensors_sha256[:12],
            "overlap": overlap,
            "flips": predictor.flips,
            "precision": predictor.arithmetic.precision,
            "temperature": temperature,
        } | ({"pixel_size": self.pixel_size} if self.pixel_size else {})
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
        values = self.thumbnail.values
        if self.model.familiar and values.size:
            self.unfamiliar = self.model.familiar.unfamiliar_share(values)
        found = doubts(self.model, values, self.metres, self.unfamiliar)
        for doubt in (*self.scene.warnings, *([NOTHING_CLEAR] if is_overcast else found)):
            self.warn(doubt)

    def warn(self, warning: str) -> None:
        self.warnings.append(warning)
        log.warning("%s: %s", self.scene.name, warning)
