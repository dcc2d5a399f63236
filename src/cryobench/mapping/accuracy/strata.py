"""A map's classes as the strata of a sample."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cryobench.core.boxes import Box
from cryobench.core.errors import DataError
from cryobench.core.progress import task
from cryobench.mapping.areas import Areas
from cryobench.mapping.map_files import MapFile
from cryobench.mapping.zoning import Zoning


@dataclass(frozen=True)
class Strata:
    """`key` is of the map's pixels and place, so mapping a scene again in the same way keeps it."""

    areas: Areas
    key: str

    @property
    def pixels(self) -> np.ndarray:
        return self.areas.pixels[-1, :-1]

    @property
    def sizes(self) -> np.ndarray:
        return self.areas.sizes[-1, :-1]


def read_strata(
    file: MapFile,
    zoning: Zoning | None = None,
    each_tile: Callable[[Box, np.ndarray], None] = lambda *_: None,
) -> Strata:
    areas, (height, width) = Areas(file.surface, file.classes, zoning), file.shape
    corners = file.surface.where.to_map(np.array([0.0, width]), np.array([0.0, height]))
    digest = hashlib.sha256(repr([f"{x:.7g}" for x in np.ravel(corners)]).encode())
    with task(f"read {file.path.name}", height * width) as advance:
        for box in file.tiles:
            classes = file.read(box)
            areas.add(box, classes)
            digest.update(classes.tobytes())
            each_tile(box, classes)
            advance(classes.size)
    strata = Strata(areas, digest.hexdigest()[:10])
    if not strata.pixels.any():
        raise DataError(f"no pixel of {file.path} has a class, so it has no area to estimate")
    if not np.isfinite(strata.sizes).all():
        raise DataError(f"a part of {file.path} is off the Earth. Crop it to its data")
    return strata
