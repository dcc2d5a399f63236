"""Maps as files: Cloud-Optimized GeoTIFFs with their tags, written as a set and read back."""

import json
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import date
from functools import reduce
from itertools import count, takewhile
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import rasterio
import rasterio.shutil
import shapely
from PIL import ImageColor
from rasterio._err import CPLE_BaseError
from rasterio.errors import RasterioError, RasterioIOError
from rasterio.windows import Window

from cryobench.core import __version__
from cryobench.core.errors import DataError, SettingsError, StoreError
from cryobench.core.labels import NOT_PREDICTED, FrontClasses
from cryobench.core.tiling import Box, abutting
from cryobench.geo.images import CLASS_TAG, open_layer
from cryobench.geo.products.names import date_in
from cryobench.geo.rasters import Layer, corners
from cryobench.geo.surface import Georeference, Surface
from cryobench.inference.exports import AreaBias
from cryobench.storage.guard import Guard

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

SOFTWARE = "cryobench"

FULL_BELOW_BYTES = 10**6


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


@contextmanager
def drafting(
    path: Path, shape: tuple[int, int], bands: Sequence[str], dtype: str
) -> Iterator[Callable[[Box, np.ndarray], None]]:
    """Yields a function of a box and its values. The draft is in pixel coordinates."""
    nodata = NOT_PREDICTED if dtype == "uint8" else np.nan
    layout = {"tiled": True, "compress": "deflate", "zlevel": 1, "bigtiff": "if_safer"}
    with rasterio.open(
        path, "w", "GTiff", *shape[::-1], len(bands), dtype=dtype, nodata=nodata, **layout
    ) as file:
        file.descriptions = tuple(bands)
        file.update_tags(TIFFTAG_SOFTWARE=f"{SOFTWARE} {__version__}")
        yield lambda box, values: file.write(values, window=Window.from_slices(*box.slices))


@contextmanager
def reading_draft(path: Path) -> Iterator[Callable[[Box], np.ndarray]]:
    with rasterio.open(path) as file:
        yield lambda box: file.read(1, window=Window.from_slices(*box.slices))


def have_same_pixels(path: Path, draft: Path) -> bool:
    with suppress(RasterioError), rasterio.open(path) as old, rasterio.open(draft) as new:
        return old.shape == new.shape and all(
            np.array_equal(old.read(window=window), new.read(window=window))
            for _, window in old.block_windows(1)
        )
    return False


def publish(
    draft: Path,
    target: Path,
    georeference: Georeference,
    overviews: str,
    valid_pixels: int,
    **tags: str,
) -> None:
    with rasterio.open(draft, "r+") as file:
        georeference.write_to(file)
        file.update_tags(**tags)
    options = {"compress": "deflate", "bigtiff": "if_safer", "resampling": overviews}
    rasterio.shutil.copy(draft, target, driver="COG", **options)
    # GDAL can close a file on a full disk with no error, and its lost blocks then read as nodata.
    with rasterio.open(target) as file:
        blocks = (file.read(window=window, masked=True) for _, window in file.block_windows(1))
        if sum(block.count() for block in blocks) != valid_pixels * file.count:
            raise OSError("a part of the map was lost. Is the disk full?")


def name_classes(
    draft: Path, classes: Sequence[str], colours: Sequence[str], tags: Mapping[str, str]
) -> None:
    with rasterio.open(draft, "r+") as file:
        file.write_colormap(1, {i: (*ImageColor.getrgb(c), 255) for i, c in enumerate(colours)})
        file.update_tags(**{CLASS_TAG.format(i): name for i, name in enumerate(classes)}, **tags)


def write_legend(target: Path, classes: Sequence[str]) -> None:
    """A GeoTIFF has no place for the names that QGIS shows, so they go in a sidecar."""
    sidecar = target.with_name(f"{target.name}.aux.xml")
    root = (
        ElementTree.parse(sidecar).getroot()
        if sidecar.exists()
        else ElementTree.Element("PAMDataset")
    )
    band = ElementTree.SubElement(root, "PAMRasterBand", band="1")
    names = ElementTree.SubElement(band, "CategoryNames")
    for name in classes:
        ElementTree.SubElement(names, "Category").text = name
    ElementTree.ElementTree(root).write(sidecar, "utf-8")


@contextmanager
def staging(guard: Guard) -> Iterator[tuple[Path, Path]]:
    """`Guard.replacing` for files that GDAL writes, whose failures need explaining."""
    try:
        with guard.replacing() as (scratch, made), rasterio.Env(GDAL_CACHEMAX=GDAL_CACHE_BYTES):
            try:
                yield scratch, made
            except Exception as error:
                _blame_the_disk(error, scratch)
                raise
    except (OSError, RasterioError, CPLE_BaseError) as error:
        cause = getattr(error, "strerror", None) or error.__cause__ or error
        raise StoreError(f"cannot write in {guard.folder}: {cause}") from error


def _blame_the_disk(error: Exception, scratch: Path) -> None:
    """GDAL loses a write without a word, and then fails in some way on reading it back."""
    free = shutil.disk_usage(scratch).free
    if free < FULL_BELOW_BYTES:
        cause = "the disk is full. Free some space, or name a folder on another disk"
    elif isinstance(error, RasterioIOError | CPLE_BaseError):
        cause = (
            "a part of a file was lost. The disk is most likely full, or a quota or a limit on "
            "the size of files is reached"
        )
    else:
        return
    raise StoreError(f"cannot write in {scratch.parent}: {cause}") from error
