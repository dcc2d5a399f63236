"""Open files of pixels, read a window at a time, on their own grid or on another's."""

import math
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import rasterio
from affine import Affine
from rasterio.crs import CRS
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.session import DummySession
from rasterio.warp import reproject, transform
from rasterio.windows import Window

from cryobench.core.errors import DataError
from cryobench.core.tiling import Box
from cryobench.geo.ground import Footprint

# In pixels: below this, two grids differ only by rounding.
GRID_TOLERANCE = 0.05
MOST_SOURCE_PIXELS = 2**23
# For two files with world files and no CRS, any one projection will do.
ANY_CRS = CRS.from_epsg(3857)
# GDAL would take 5 % of the machine's memory for blocks that are read once.
CACHE_BYTES = 2**29

MOST_PIXELS = 10**10
LONGEST_SIDE = 10**6
MOST_BANDS = 1024
USUAL_FILL_VALUES = (-9999, -99999, -32767, -32768, -(2**31))
LEAST_PIXEL_METRES, MOST_DEGREES = 0.01, 1000
BLACK_AND_WHITE = np.array([[0, 0, 0, 255], [255, 255, 255, 255]], np.uint8)

T = TypeVar("T")
R = TypeVar("R")


class Grid(NamedTuple):
    crs: CRS | None
    transform: Affine


class Layer(ABC):
    """Bands count from 0. `palette` has an RGBA row for each index. `file` is the raster whose
    grid it is on, if there is one, and only a product has a `footprint`."""

    path: Path
    shape: tuple[int, int]
    count: int
    files: Sequence[Path] = ()
    grid: Grid | None = None
    names: Sequence[str | None] = ()
    nodata: Sequence[float | None] = ()
    scales: Sequence[float] = ()
    offsets: Sequence[float] = ()
    alpha: int | None = None
    palette: np.ndarray | None = None
    file: rasterio.DatasetReader = None
    footprint: Footprint | None = None

    @abstractmethod
    def read(self, bands: Sequence[int], box: Box) -> tuple[np.ndarray, np.ndarray]:
        """The values, and the pixels that a mask band hides or that lie outside the file."""

    def tagged(self, bands: Sequence[int], values: np.ndarray) -> np.ndarray:
        """For each band, where it holds the file's nodata value."""
        tags = [self.nodata[band] if self.nodata else None for band in bands]
        return np.stack([equals(plane, tag) for plane, tag in zip(values, tags, strict=True)])

    def _check_limits(self, dtypes: Sequence[str]) -> None:
        height, width = self.shape
        if (
            height * width > MOST_PIXELS
            or max(self.shape) > LONGEST_SIDE
            or self.count > MOST_BANDS
        ):
            raise DataError(
                f"{self.path} is {width:,} x {height:,} px with {self.count} bands. The limits are "
                f"{MOST_PIXELS:,} px, {LONGEST_SIDE:,} a side and {MOST_BANDS} bands: cut it up"
            )
        if not (height and width and self.count):
            raise DataError(f"{self.path} has no pixels of its own. Export its bands as a GeoTIFF")
        if any(not dtype.startswith(("int", "uint", "float", "bool")) for dtype in dtypes):
            raise DataError(f"{self.path} holds {dtypes[0]}, not real numbers. Convert it first")


def equals(values: np.ndarray, number: float | None) -> np.ndarray:
    if number is None:
        return np.zeros(values.shape, bool)
    if values.dtype.kind == "f" and abs(number) > 1e30:
        # Tags often hold float32's limit with too few digits.
        return values * np.sign(number) > 1e30
    return values == number


def refuse_untagged_fill(values: np.ndarray, whose: str, advice: str, also: float = np.nan) -> None:
    """`advice` says how to declare the value in `{}`. `also` is a further one that is suspect."""
    values = values[np.isfinite(values)]
    for extreme in (values.min(), values.max()) if values.size else ():
        if extreme.item() in (*USUAL_FILL_VALUES, also) or abs(extreme.item()) > 1e30:
            raise DataError(
                f"{whose} holds {extreme}, which looks like a fill value but is not tagged as one. "
                + advice.format(extreme)
            )


def _all_files(file: rasterio.DatasetReader) -> list[Path]:
    """GDAL lists a VRT's sources, but not theirs."""
    files, waiting = [Path(file.name)], list(map(Path, file.files))
    while waiting:
        if (path := Path(os.path.normpath(waiting.pop()))) not in files:
            files.append(path)
            if path.suffix.lower() == ".vrt":
                with explained(path), rasterio.open(path) as inner:
                    waiting += map(Path, inner.files)
    return files


def fits_its_system(grid: Grid, shape: tuple[int, int]) -> bool:
    """False for metres in a system of degrees, and for degrees in one of metres."""
    xs, ys = np.abs(grid.transform @ tuple(corners(shape).T))
    side = abs(grid.transform.determinant) ** 0.5
    may_be_degrees = xs.max() <= 540 + side and ys.max() <= 90 + side
    if grid.crs and grid.crs.is_projected:
        return not (may_be_degrees and side < LEAST_PIXEL_METRES)
    # A grid may run a little past the pole, but not by kilometres.
    return not (grid.crs and grid.crs.is_geographic) or max(xs.max(), ys.max()) < MOST_DEGREES


def refuse_wrong_system(layer: Layer) -> None:
    if (grid := layer.grid) and not fits_its_system(grid, layer.shape):
        assert grid.crs
        units = "metres" if grid.crs.is_geographic else "degrees"
        raise DataError(
            f"{layer.path} is said to be in {grid.crs.to_string()[:40]}, but its corner at "
            f"{grid.transform.c:.7g}, {grid.transform.f:.7g} looks like {units}. Give it its true "
            "coordinate system, as with gdal_edit -a_srs"
        )


class Extent(Layer):
    """A size and a place with no pixels, on whose grid others are read."""

    def __init__(self, path: Path, shape: tuple[int, int], grid: Grid | None) -> None:
        self.path, self.shape, self.grid = path, shape, grid

    def read(self, bands: Sequence[int], box: Box) -> tuple[np.ndarray, np.ndarray]:
        return np.empty((0, box.height, box.width)), np.ones((box.height, box.width), bool)


class RasterLayer(Layer):
    def __init__(self, path: Path, file: rasterio.DatasetReader) -> None:
        self.path, self.file = path, file
        self.shape, self.count = file.shape, file.count
        self._check_limits(file.dtypes)
        self.files = _all_files(file)
        if file.tags().get("EXIF_Orientation", "1") != "1":
            raise DataError(
                f"{path} has an EXIF orientation, so viewers show it turned and its mask may be "
                "too. Save it upright, without the tag"
            )
        self.names, self.nodata = file.descriptions, file.nodatavals
        self.scales, self.offsets = file.scales, file.offsets
        if not file.transform.is_identity:
            self.grid = Grid(file.crs or None, file.transform)
        if self.count > 1 and file.colorinterp[-1] == ColorInterp.alpha:
            self.alpha = self.count - 1
        white_is_zero = file.tags(ns="IMAGE_STRUCTURE").get("MINISWHITE") == "YES"
        if file.colorinterp[0] == ColorInterp.palette or (
            white_is_zero and file.dtypes == ("uint8",)
        ):
            self.palette = np.array(list(file.colormap(1).values()), np.uint8)
        elif self.count == 1 and file.tags(1, "IMAGE_STRUCTURE").get("NBITS") == "1":
            self.palette = BLACK_AND_WHITE
        flags = file.mask_flag_enums[0]
        self._has_mask_band = MaskFlags.per_dataset in flags and MaskFlags.alpha not in flags

    def read(self, bands: Sequence[int], box: Box) -> tuple[np.ndarray, np.ndarray]:
        file, window = self.file, Window(box.col, box.row, box.width, box.height)
        with explained(self.path):
            if len(set(file.dtypes)) == 1:
                values = file.read([band + 1 for band in bands], window=window)
            else:
                values = np.stack([file.read(band + 1, window=window) for band in bands])
            if self._has_mask_band:
                return values, file.read_masks(1, window=window) == 0
        return values, np.zeros(values.shape[1:], bool)


class ArrayLayer(Layer):
    """`counts` are the numbers of bands that it may have. If `first_wins`, the first axis is taken
    for the bands when the last would fit as well."""

    def __init__(
        self, path: Path, array: np.ndarray, counts: Sequence[int], first_wins: bool = False
    ) -> None:
        first, last = (
            array.shape[axis] in counts if array.ndim == 3 else False for axis in (0, -1)
        )
        last = last and not (first and first_wins)
        if array.ndim != 2 and first == last:
            raise DataError(
                f"{path} has shape {array.shape}, so "
                f"{'its band axis is not clear' if first else 'its bands do not fit'}. Save it as "
                f"(height, width), or with {counts[0]} bands on the first or last axis only"
            )
        self._array = (
            array[None] if array.ndim == 2 else array if first else array.transpose(2, 0, 1)
        )
        self.path, self.files = path, [path]
        self.count, self.shape = len(self._array), self._array.shape[1:]
        self._check_limits([array.dtype.name])

    def read(self, bands: Sequence[int], box: Box) -> tuple[np.ndarray, np.ndarray]:
        planes = [self._array[band][box.slices] for band in bands]
        values = np.stack([np.ma.getdata(plane) for plane in planes])
        native = np.uint8 if values.dtype == bool else values.dtype.newbyteorder("=")
        hidden = np.any([np.ma.getmaskarray(plane) for plane in planes], axis=0)
        return values.astype(native, copy=False), hidden


def load_array(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise DataError(
            f"{path} cannot be read as an array ({error}). Replace or remove it"
        ) from error


def gdal_settings(**options: object) -> rasterio.Env:
    """The environment in which a raster is opened and read."""
    # PNGs have no georeferencing, and need none. `catch_warnings` is not safe among threads.
    warnings.filterwarnings("ignore", category=NotGeoreferencedWarning, append=True)
    outer = rasterio.env.getenv() if rasterio.env.hasenv() else {}
    if "GDAL_CACHEMAX" not in os.environ and "GDAL_CACHEMAX" not in outer:
        options.setdefault("GDAL_CACHEMAX", CACHE_BYTES)
    # With AWS keys in the environment, rasterio would start a boto3 session for each file.
    return rasterio.Env(session=DummySession(), **options)


def for_any_thread(read: Callable[[T], R]) -> Callable[[T], R]:
    """The function with this thread's settings of GDAL, which another would not have."""
    settings = dict(rasterio.env.getenv() if rasterio.env.hasenv() else {})
    # That one is the whole process's.
    settings.pop("GDAL_CACHEMAX", None)

    def with_settings(given: T) -> R:
        with rasterio.Env(session=DummySession()):
            rasterio.env.setenv(**settings)
            return read(given)

    return with_settings


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except RasterioError as error:
        raise DataError(
            f"{path} cannot be read as an image ({error.__cause__ or error}). Replace or remove it"
        ) from error


def on_grid_of(target: Layer, layer: Layer) -> Layer:
    here, there = target.grid, layer.grid
    same_shape = layer.shape == target.shape
    if here is None or there is None:
        if same_shape:
            return layer
        raise DataError(
            f"{layer.path} is {layer.shape[1]} x {layer.shape[0]} px, but {target.path} is "
            f"{target.shape[1]} x {target.shape[0]}. Give both one size, or georeference both"
        )
    one_crs = here.crs is None or there.crs is None or here.crs == there.crs
    if same_shape and one_crs and _aligned(here.transform, there.transform, target.shape):
        return layer
    if (here.crs is None) != (there.crs is None):
        raise DataError(
            f"{layer.path} is on another grid than {target.path}, and only one of them has a "
            "coordinate system. Give both one"
        )
    regridded = Regridded(layer, there, here, target.shape)
    if regridded.source_box(Box(0, 0, *target.shape)) is None:
        raise DataError(
            f"{layer.path} is georeferenced to another place than {target.path}. "
            "Check their names and coordinate systems"
        )
    return regridded


def _aligned(first: Affine, second: Affine, shape: tuple[int, int]) -> bool:
    if first == second:
        return True
    corners = [(0, 0), (shape[1], 0), (0, shape[0])]
    moved = [~first @ second @ corner for corner in corners]
    return np.allclose(moved, corners, rtol=0, atol=GRID_TOLERANCE)


class Regridded(Layer):
    """A layer on the `target` grid. What lies outside it is hidden."""

    def __init__(self, layer: Layer, source: Grid, target: Grid, shape: tuple[int, int]) -> None:
        vars(self).update(vars(layer))
        self._layer, self.shape, self.grid = layer, shape, target
        self._from, self._to = (Grid(g.crs or ANY_CRS, g.transform) for g in (source, target))

    def source_box(self, box: Box) -> Box | None:
        """The part of the file that covers `box`."""
        steps = np.linspace(0, 1, 9)
        points = product(box.col + steps * box.width, box.row + steps * box.height)
        xs, ys = zip(*(self._to.transform @ point for point in points), strict=True)
        world = zip(*transform(self._to.crs, self._from.crs, xs, ys), strict=True)
        to_source = ~self._from.transform
        found = np.array([to_source @ point for point in world]).T
        found = found[:, np.isfinite(found).all(axis=0)]
        if not found.size:
            return None
        margin = 2 + 0.02 * np.ptp(found, axis=1)
        left, top = np.maximum(found.min(axis=1) - margin, 0)
        right, bottom = np.minimum(found.max(axis=1) + margin, self._layer.shape[::-1])
        if left >= right or top >= bottom:
            return None
        top, left = math.floor(top), math.floor(left)
        return Box(top, left, math.ceil(bottom) - top, math.ceil(right) - left)

    def read(self, bands: Sequence[int], box: Box) -> tuple[np.ndarray, np.ndarray]:
        source = self.source_box(box) or Box(0, 0, 1, 1)
        if source.height * source.width > MOST_SOURCE_PIXELS and box.height * box.width > 1:
            return self._in_halves(bands, box)
        values, hidden = self._layer.read(bands, source)
        # Warping the pixels' positions, not their values, keeps GDAL's nodata rules out of it.
        position = np.full((box.height, box.width), -1, np.int32)
        reproject(
            np.arange(hidden.size, dtype=np.int32).reshape(hidden.shape),
            position,
            src_crs=self._from.crs,
            src_transform=self._from.transform @ Affine.translation(source.col, source.row),
            dst_crs=self._to.crs,
            dst_transform=self._to.transform @ Affine.translation(box.col, box.row),
            dst_nodata=-1,
        )
        return values.reshape(len(bands), -1)[:, position], hidden.ravel()[position] | (
            position < 0
        )

    def _in_halves(self, bands: Sequence[int], box: Box) -> tuple[np.ndarray, np.ndarray]:
        row, col, height, width = box
        if height >= width:
            half, axis = height // 2, -2
            boxes = Box(row, col, half, width), Box(row + half, col, height - half, width)
        else:
            half, axis = width // 2, -1
            boxes = Box(row, col, height, half), Box(row, col + half, height, width - half)
        values, hidden = zip(*(self.read(bands, part) for part in boxes), strict=True)
        return np.concatenate(values, axis), np.concatenate(hidden, axis)


def corners(shape: tuple[int, int]) -> np.ndarray:
    height, width = shape
    return np.array([(0, 0), (width, 0), (width, height), (0, height)])
