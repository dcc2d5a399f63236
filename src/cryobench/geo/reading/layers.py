"""One open file of pixels, whatever its format: read a window at a time."""

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import rasterio
from affine import Affine
from rasterio.crs import CRS
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.windows import Window

from cryobench.core.boxes import Box
from cryobench.core.errors import DataError
from cryobench.geo.arrays.cubes import cubes_in, is_cube
from cryobench.geo.footprint import Footprint

# PNGs have no georeferencing, and need none.
warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)
# GDAL would take 5 % of the machine's memory for blocks that are read once.
if "GDAL_CACHEMAX" not in os.environ:
    rasterio.env.set_gdal_config("GDAL_CACHEMAX", 2**29)

MOST_PIXELS = 10**10
LONGEST_SIDE = 10**6
MOST_BANDS = 1024
BLACK_AND_WHITE = np.array([[0, 0, 0, 255], [255, 255, 255, 255]], np.uint8)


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


def _all_files(file: rasterio.DatasetReader) -> list[Path]:
    """GDAL lists a VRT's sources, but not theirs."""
    files, waiting = [Path(file.name)], list(map(Path, file.files))
    while waiting:
        if (path := Path(os.path.normpath(waiting.pop()))) not in files:
            files.append(path)
            if path.suffix.lower() == ".vrt":
                with _explained(path), rasterio.open(path) as inner:
                    waiting += map(Path, inner.files)
    return files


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
        with _explained(self.path):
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


# A file, or for what is more than a file, a function of `open_layer`'s other arguments.
LayerSource = Path | Callable[[int | None, Sequence[int]], AbstractContextManager[Layer]]


@contextmanager
def open_layer(path: LayerSource, frame: int | None, counts: Sequence[int]) -> Iterator[Layer]:
    if not isinstance(path, Path):
        with path(frame, counts) as layer:
            yield layer
        return
    if path.suffix.lower() == ".npy":
        yield ArrayLayer(path, load_array(path)[... if frame is None else frame], counts)
        return
    if is_cube(path) and path.exists():
        from cryobench.geo.arrays.reading import open_cube

        cube, *others = cubes_in(path)
        if others:
            raise DataError(f"{path} has {len(others) + 1} time steps. Save one in each file")
        with open_cube(cube, (), ()) as layer:
            yield layer
        return
    # By default GDAL makes up the missing pixels of a truncated PNG or JPEG, and listing a
    # folder at each open would make ingest quadratic.
    with rasterio.Env(
        GDAL_PNG_WHOLE_IMAGE_OPTIM="NO",
        GDAL_ERROR_ON_LIBJPEG_WARNING="YES",
        GDAL_DISABLE_READDIR_ON_OPEN="TRUE",
    ):
        with _explained(path):
            file = rasterio.open(path)
        with file:
            yield RasterLayer(path, file)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except RasterioError as error:
        raise DataError(
            f"{path} cannot be read as an image ({error.__cause__ or error}). Replace or remove it"
        ) from error
