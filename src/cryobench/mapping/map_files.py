"""Read a finished map: its classes, where it lies, and what its tags say of its making."""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import date
from functools import reduce
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import shapely

from cryobench.core.boxes import Box
from cryobench.core.errors import DataError, SettingsError
from cryobench.core.labels import NOT_PREDICTED
from cryobench.core.tiling import abutting
from cryobench.datasets.declaration import FrontClasses
from cryobench.experiment.exports import AreaBias
from cryobench.geo.georeference import Georeference
from cryobench.geo.products.names import date_in
from cryobench.geo.reading.extents import corners
from cryobench.geo.reading.layers import Layer, open_layer
from cryobench.geo.reading.masks import CLASS_TAG
from cryobench.geo.surface import Surface

MODEL, SETTINGS, BIAS, FRONT = "MODEL_SHA256", "SETTINGS", "AREA_BIAS", "FRONT"
DATE, OBSERVED, UNFAMILIAR, WARNINGS = "DATE", "OBSERVED", "UNFAMILIAR", "WARNINGS"
FOOTPRINT, TRAINED_ON = "FOOTPRINT_PIXELS", "TRAINED_ON"
# A key of the scene, because maps are shared and a path may say more than its owner would.
SCENE = "SCENE_KEY"
ZONES, PIXELS = "ZONES_KEY", "PIXELS_CRC"
EDITED = "the map was edited since it was made, and is counted as it is now"
# Marks a map of gain and loss, which is of no one date.
CHANGE = "CHANGE"
TILE = 1024
# Enough for a strip of a wide scene. GDAL would otherwise keep all that it reads and writes.
GDAL_CACHE_BYTES = 2**28


def tagged_classes(layer: Layer) -> tuple[str, ...]:
    tags = layer.file.tags() if layer.file else {}
    return tuple(takewhile(bool, (tags.get(CLASS_TAG.format(n), "") for n in count())))


def is_as_published(file: rasterio.DatasetReader) -> bool:
    """Any edit by GDAL breaks the layout of a Cloud-Optimized GeoTIFF, and flags it so."""
    return file.tags(ns="IMAGE_STRUCTURE").get("LAYOUT") == "COG"


def pixels_checksum(tiles: Iterable[np.ndarray]) -> str:
    """Tells a map that was edited from one that was only saved again."""
    return str(reduce(lambda crc, tile: zlib.crc32(tile.tobytes(), crc), tiles, 0))


class MapFile:
    """An open map. `classes` and `metres` are for one whose tags do not give them."""

    def __init__(
        self, layer: Layer, classes: Sequence[str] = (), metres: float | None = None
    ) -> None:
        self.layer, self.path, self.shape = layer, layer.path, layer.shape
        own = tagged_classes(layer)
        self.classes = own or tuple(classes)
        if layer.count != 1 or not layer.file or not self.classes:
            raise DataError(
                f"{self.path} is not a map of classes by cryobench. Give the .tif that `predict` "
                "wrote. If you edited that, name its values from 0 up, as in --classes land,lake"
            )
        if classes and own and own != tuple(classes):
            raise DataError(f"{self.path} has the classes {', '.join(own)}. Leave out --classes")
        self.tags: dict[str, str] = layer.file.tags()
        self.settings: dict[str, Any] = json.loads(self.tags.get(SETTINGS, "{}"))
        if metres is not None and not 0 < metres < np.inf:
            raise SettingsError(f"--pixel-size is a length in metres, not {metres:g}")
        metres = metres or self.settings.get("pixel_size")
        self.surface = Surface(Georeference.of(layer.file), self.shape, metres)
        if self._is_edited:
            # These describe the model's own pixels.
            self.tags = {key: own for key, own in self.tags.items() if key not in (BIAS, OBSERVED)}
            self.tags[WARNINGS] = "; ".join(filter(None, (self.tags.get(WARNINGS), EDITED)))

    @property
    def _is_edited(self) -> bool:
        if SCENE not in self.tags or is_as_published(self.layer.file):
            return False
        return self.tags.get(PIXELS) != pixels_checksum(map(self.read, self.tiles))

    @property
    def date(self) -> date | None:
        with suppress(KeyError, ValueError):
            return date.fromisoformat(self.tags[DATE])
        return date_in(self.path.name)

    @property
    def warnings(self) -> list[str]:
        """Its tag of warnings whole, since one warning may itself hold a semicolon."""
        return list(filter(None, [self.tags.get(WARNINGS)]))

    @property
    def bias(self) -> AreaBias | None:
        if BIAS not in self.tags:
            return None
        return AreaBias.model_validate_json(self.tags[BIAS]).up_to_date(self.classes, self.front)

    @property
    def front(self) -> FrontClasses | None:
        return FrontClasses(*json.loads(self.tags[FRONT])) if FRONT in self.tags else None

    @property
    def footprint(self) -> np.ndarray:
        """Its corners as (column, row). A product's leaves out its collar."""
        return (
            np.array(json.loads(self.tags[FOOTPRINT]))
            if FOOTPRINT in self.tags
            else corners(self.shape)
        )

    def observed(self, pixels: int) -> float:
        """The share of its footprint, given how many pixels have a class."""
        whole = max(shapely.Polygon(self.footprint).area, pixels, 1)
        return float(self.tags.get(OBSERVED, pixels / whole))

    def read(self, box: Box) -> np.ndarray:
        return class_values(self.layer, box, len(self.classes))

    @property
    def tiles(self) -> list[Box]:
        return abutting(*self.shape, TILE)


def class_values(layer: Layer, box: Box, classes: int) -> np.ndarray:
    """Class indices, with NOT_PREDICTED for no data. A GIS may have saved them in any type."""
    stored, hidden = layer.read([0], box)
    values = stored[0]
    hidden = hidden | (values == NOT_PREDICTED) | (values != values)
    if (nodata := layer.nodata[0]) is not None and nodata not in range(classes):
        hidden |= layer.tagged([0], stored)[0]
    is_class = values < classes if values.dtype == np.uint8 else np.isin(values, range(classes))
    if len(strays := values[~(is_class | hidden)]):
        raise DataError(
            f"{layer.path} holds the value {strays[0]:g}, and its classes are 0 to {classes - 1}. "
            f"Set such pixels to a class, or to {NOT_PREDICTED} for no data"
        )
    return np.where(hidden, NOT_PREDICTED, values).astype(np.uint8)


@contextmanager
def open_map(
    path: Path, classes: Sequence[str] = (), metres: float | None = None
) -> Iterator[MapFile]:
    with rasterio.Env(GDAL_CACHEMAX=GDAL_CACHE_BYTES), open_layer(path, None, [1]) as layer:
        yield MapFile(layer, classes, metres)


def by_tile(
    rows: np.ndarray, cols: np.ndarray, side: int = 256
) -> Iterator[tuple[Box, np.ndarray]]:
    """Small boxes that hold all of these pixels, each with the indices of its own."""
    keys = rows // side * 2**32 + cols // side
    order = np.argsort(keys, kind="stable")
    for own in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(order) else ():
        top, left = int(rows[own].min()), int(cols[own].min())
        yield Box(top, left, int(rows[own].max()) + 1 - top, int(cols[own].max()) + 1 - left), own


def values_at(read: Callable[[Box], np.ndarray], rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
    found = np.empty(len(rows), np.uint8)
    for box, own in by_tile(rows, cols):
        found[own] = read(box)[rows[own] - box.row, cols[own] - box.col]
    return found
