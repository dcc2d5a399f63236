"""Maps as files: Cloud-Optimized GeoTIFFs with their tags, written and read back."""

import json
import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import date, time
from functools import cached_property
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import rasterio
import rasterio.shutil
import shapely
from PIL import ImageColor
from rasterio._err import CPLE_BaseError
from rasterio.errors import RasterioError
from rasterio.windows import Window

from cryobench.core import __version__
from cryobench.core.bands import band_kind
from cryobench.core.diagnostics import Diagnostic
from cryobench.core.errors import DataError, SettingsError, StoreError
from cryobench.core.labels import NO_DATA, NOT_PREDICTED, FrontClasses, Pixels
from cryobench.core.tiling import Box, abutting
from cryobench.geo.dates import Acquisition, Moment
from cryobench.geo.images import CLASS_TAG, open_layer, tagged_classes
from cryobench.geo.rasters import Layer, corners, gdal_settings
from cryobench.geo.sensors import acquisition_in
from cryobench.geo.surface import Georeference, Surface
from cryobench.inference.exports import AreaBias
from cryobench.storage.guard import OverwriteGuard
from cryobench.storage.migrations import bias_without_background

# A map's tags.
MODEL, SETTINGS, BIAS, FRONT = "MODEL_SHA256", "SETTINGS", "AREA_BIAS", "FRONT"
DATE, OBSERVED, UNFAMILIAR, WARNINGS = "DATE", "OBSERVED", "UNFAMILIAR", "WARNINGS"
FOOTPRINT, TRAINED_ON, ZONES = "FOOTPRINT_PIXELS", "TRAINED_ON", "ZONES_KEY"
MODEL_NAME = "MODEL_NAME"
# The time of day, the sensor and the orbit, as far as they are known.
PASS = "PASS"
# A key of the scene, because maps are shared and a path may say more than its owner would.
SCENE = "SCENE_KEY"
# Of its tiles in turn. It tells a map that was edited from one that was only saved again.
PIXELS = "PIXELS_CRC"
# Marks a map of gain and loss, which is of no one date.
CHANGE = "CHANGE"

EDITED = "the map was edited since it was made, and is counted as it is now"
TILE = 1024
# Enough for a strip of a wide scene. GDAL would otherwise keep all that it reads and writes.
GDAL_CACHE_BYTES = 2**28


@contextmanager
def staging(guard: OverwriteGuard) -> Iterator[tuple[Path, Path]]:
    """`guard.replacing` for files that GDAL writes. It loses a write without the system's reason,
    and fails only on reading it back."""
    with guard.replacing() as folders, gdal_settings(GDAL_CACHEMAX=GDAL_CACHE_BYTES):
        try:
            yield folders
        except (RasterioError, CPLE_BaseError) as error:
            raise StoreError(
                f"cannot write in {guard.folder}: a part of a file was lost. The disk is most "
                "likely full, or a quota or a limit on the size of files is reached. Free some "
                "space, or name a folder on another disk"
            ) from error


class Draft:
    """A raster that is filled a box at a time, and then published as a Cloud-Optimized GeoTIFF.

    With a `legend`, which has each class's colour by its name, it is a map. Else it holds floats.
    """

    def __init__(
        self, path: Path, surface: Surface, bands: Sequence[str], legend: Mapping[str, str] = {}
    ) -> None:
        self._legend, self._valid = legend, 0
        dtype, nodata = ("uint8", NOT_PREDICTED) if legend else ("float32", np.nan)
        # No `num_threads`: a process that is forked afterwards would wait for GDAL's for ever.
        self._options = {"compress": "deflate", "bigtiff": "if_safer"}
        layout = {"tiled": True, "zlevel": 1, **self._options}
        size = *surface.shape[::-1], len(bands)
        self.file = rasterio.open(path, "w+", "GTiff", *size, dtype=dtype, nodata=nodata, **layout)
        self.file.descriptions = tuple(bands)
        self.file.update_tags(TIFFTAG_SOFTWARE=f"cryobench {__version__}")
        surface.where.write_to(self.file)
        if legend:
            colours = ((*ImageColor.getrgb(colour), 255) for colour in legend.values())
            self.file.write_colormap(1, dict(enumerate(colours)))
            self.file.update_tags(**{CLASS_TAG.format(n): name for n, name in enumerate(legend)})

    def close(self) -> None:
        self.file.close()

    def write(self, box: Box, values: np.ndarray) -> None:
        """`values` are (bands, height, width). Each pixel is written once."""
        self._valid += self._count_valid(values)
        self.file.write(values, window=Window.from_slices(*box.slices))

    def read(self, box: Box) -> np.ndarray:
        return self.file.read(1, window=Window.from_slices(*box.slices))

    def has_pixels_of(self, path: Path) -> bool:
        with suppress(RasterioError), rasterio.open(path) as other:
            return other.shape == self.file.shape and all(
                np.array_equal(other.read(window=window), self.file.read(window=window))
                for _, window in other.block_windows(1)
            )
        return False

    def publish(self, target: Path, tags: Mapping[str, str]) -> None:
        self.file.update_tags(**tags)
        self.close()
        overviews = "mode" if self._legend else "average"
        rasterio.shutil.copy(self.file.name, target, "COG", resampling=overviews, **self._options)
        # GDAL can close a file on a full disk with no error. Its lost blocks then read as nodata.
        with rasterio.open(target) as file:
            blocks = (file.read(window=window) for _, window in file.block_windows(1))
            if sum(map(self._count_valid, blocks)) != self._valid:
                raise RasterioError(f"{target.name} lacks some of its pixels")
        if self._legend:
            _write_class_names(target.with_name(f"{target.name}.aux.xml"), self._legend)

    def _count_valid(self, values: np.ndarray) -> int:
        return int(np.count_nonzero(values != NOT_PREDICTED if self._legend else ~np.isnan(values)))


def _write_class_names(sidecar: Path, classes: Iterable[str]) -> None:
    """A GeoTIFF has no place for the names that QGIS shows. GDAL may have begun the sidecar."""
    root = ElementTree.fromstring(sidecar.read_bytes() if sidecar.exists() else "<PAMDataset/>")
    band = ElementTree.SubElement(root, "PAMRasterBand", band="1")
    names = ElementTree.SubElement(band, "CategoryNames")
    for name in classes:
        ElementTree.SubElement(names, "Category").text = name
    ElementTree.ElementTree(root).write(sidecar, "utf-8")


def pass_tag(taken: Acquisition, bands: Sequence[str]) -> str:
    kinds, clock = {*map(band_kind, bands)}, taken.moment and taken.moment.time
    is_radar = "radar" in kinds if kinds & {"radar", "optical", "thermal"} else taken.is_radar
    known = {"sensor": taken.sensor, "orbit": taken.orbit, "is_radar": is_radar}
    return json.dumps(known | {"time": clock and clock.isoformat()})


def in_one_line(diagnostics: Iterable[Diagnostic]) -> str:
    """As a map's tag and the tables' column `warnings` have them."""
    return "; ".join(found.message for found in diagnostics)


@contextmanager
def open_map(
    path: Path, classes: Sequence[str] = (), metres: float | None = None
) -> Iterator["MapFile"]:
    with gdal_settings(GDAL_CACHEMAX=GDAL_CACHE_BYTES), open_layer(path, None, [1]) as layer:
        yield MapFile(layer, classes, metres)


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
        check_pixel_size(metres)
        metres = metres or self.settings.get("pixel_size")
        self.surface = Surface(Georeference.of(layer.file), self.shape, metres)
        if self._is_edited():
            # These describe the model's own pixels.
            self.tags = {key: own for key, own in self.tags.items() if key not in (BIAS, OBSERVED)}
            self.tags[WARNINGS] = "; ".join(filter(None, (self.tags.get(WARNINGS), EDITED)))
        # Its tag whole, since one warning may itself hold a semicolon.
        told = self.tags.get(WARNINGS)
        self.diagnostics = [Diagnostic("of a map", told, self.path.name)] if told else []

    def _is_edited(self) -> bool:
        if SCENE not in self.tags or is_as_published(self.layer.file):
            return False
        crc = 0
        for box in tiles(self.shape):
            crc = zlib.crc32(self.read(box).tobytes(), crc)
        return self.tags.get(PIXELS) != str(crc)

    @cached_property
    def taken(self) -> Acquisition:
        """From its tags, or else from its name. A date with no `PASS` beside it may merely be the
        first in its scene's name, so a name that holds it is read again."""
        named = acquisition_in(self.path.name)
        noted = json.loads(self.tags.get(PASS, "{}"))
        found = replace(named, **{key: own for key, own in noted.items() if key != "time"})
        with suppress(KeyError, ValueError):
            day = date.fromisoformat(self.tags[DATE])
            if noted:
                clock = noted["time"] and time.fromisoformat(noted["time"])
                order = "".join(own.order for own in named.moments if own.date == day)
                return found.at(Moment(day, clock, order))
            digits = re.sub(r"\D", "", self.path.name)
            return found if f"{day:%Y%m%d}" in digits and found.moments else found.at(Moment(day))
        return found

    @property
    def date(self) -> date | None:
        return self.taken.date

    @property
    def bias(self) -> AreaBias | None:
        if BIAS not in self.tags:
            return None
        fields = bias_without_background(json.loads(self.tags[BIAS]), self.classes, self.front)
        return AreaBias.model_validate(fields)

    @property
    def front(self) -> FrontClasses | None:
        return FrontClasses(*json.loads(self.tags[FRONT])) if FRONT in self.tags else None

    @property
    def footprint(self) -> np.ndarray:
        """Its corners as (column, row). A product's leaves out its collar."""
        tag = self.tags.get(FOOTPRINT)
        return np.array(json.loads(tag)) if tag else corners(self.shape)

    def observed(self, pixels: int) -> float:
        """The share of its footprint, given how many pixels have a class."""
        whole = max(shapely.Polygon(self.footprint).area, pixels, 1)
        return float(self.tags.get(OBSERVED, pixels / whole))

    def read(self, box: Box) -> np.ndarray:
        return class_values(self.layer, box, len(self.classes))


def tiles(shape: tuple[int, int]) -> list[Box]:
    """The boxes in which a map is read. Its checksum and its key go by their order."""
    return abutting(*shape, TILE)


def check_pixel_size(metres: float | None) -> None:
    if metres is not None and not 0 < metres < np.inf:
        raise SettingsError(f"--pixel-size is a length in metres, not {metres:g}")


def is_as_published(file: rasterio.DatasetReader) -> bool:
    """Any edit by GDAL breaks the layout of a Cloud-Optimized GeoTIFF, and flags it so."""
    return file.tags(ns="IMAGE_STRUCTURE").get("LAYOUT") == "COG"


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


class Thumbnail:
    """Every nth pixel of a map, and of some bands of its scene."""

    def __init__(self, shape: tuple[int, int], bands: int, side: int) -> None:
        self.step = math.ceil(max(shape) / side)
        small = tuple(math.ceil(length / self.step) for length in shape)
        self.image = np.zeros((bands, *small), np.float32)
        self.classes = np.full(small, NOT_PREDICTED, np.uint8)

    def add(self, box: Box, image: np.ndarray, classes: np.ndarray) -> None:
        self._put(self.image, box, image)
        self.add_classes(box, classes)

    def add_classes(self, box: Box, classes: np.ndarray) -> None:
        self._put(self.classes, box, classes)

    def _put(self, small: np.ndarray, box: Box, values: np.ndarray) -> None:
        step = self.step
        taken = values[..., -box.row % step :: step, -box.col % step :: step]
        small[..., *Box(-(-box.row // step), -(-box.col // step), *taken.shape[-2:]).slices] = taken

    @property
    def values(self) -> np.ndarray:
        """Of the pixels that were mapped, as (bands, pixels)."""
        return self.image[:, self.classes != NOT_PREDICTED].astype(np.float64)

    @property
    def pixels(self) -> Pixels:
        return Pixels(self.image, np.where(self.classes == NOT_PREDICTED, NO_DATA, 0))
