"""Tell which kind of labels a file holds, and read it once for all the images that it serves."""

import threading
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from cryobench.core.documents import json_keys
from cryobench.core.errors import DataError
from cryobench.geo.images import LabelRules
from cryobench.geo.labels.classes import ShapeMask
from cryobench.geo.labels.drawn import Coco, LabelMe, read_drawn
from cryobench.geo.labels.outlines import Outlines
from cryobench.geo.rasters import Layer
from cryobench.geo.vectors.sources import files_of

FILES_KEPT = 4
GEOGRAPHIC_KEYS = {"features", "coordinates", "geometry", "geometries", "arcs"}

_loading = threading.Lock()


@dataclass(frozen=True)
class _Request:
    """Equal for as long as the file and the rules stay as they are."""

    path: Path
    stamp: str
    rules: LabelRules = field(compare=False)


def shape_mask(path: Path, image: Layer, rules: LabelRules) -> ShapeMask:
    """An image's labels from a file of polygons, LabelMe or COCO."""
    times = [file.stat().st_ctime_ns for file in files_of(path) if file.exists()]
    with _loading:
        found = _loaded(_Request(path, f"{rules} {times}", rules))
    if isinstance(found, str):
        raise DataError(found)
    return found.on(image)


@lru_cache(FILES_KEPT)
def _loaded(request: _Request) -> Outlines | LabelMe | Coco | str:
    """A refusal is kept too, or each of a thousand images would read the file to get it."""
    path, rules = request.path, request.rules
    try:
        if path.suffix.lower() == ".json":
            keys = json_keys(path.read_bytes(), path)
            if GEOGRAPHIC_KEYS.isdisjoint(map(str.lower, keys)):
                return read_drawn(path, keys, rules)
        return Outlines(path, rules)
    except DataError as error:
        return str(error)
