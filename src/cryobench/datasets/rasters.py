"""Read an image and its mask through rasterio, a window at a time."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import rasterio
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.windows import Window

from cryobench.bands import canonical
from cryobench.datasets.declaration import Box, Pixels
from cryobench.datasets.labels import Legend, combine
from cryobench.errors import DataError
from cryobench.progress import count

# PNGs have no georeferencing, and need none.
warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)

# In pixels: below this, two grids differ only by rounding.
GRID_TOLERANCE = 0.05


@contextmanager
def open_pair(
    image: Path, mask: Path, bands: Sequence[str], legend: Legend
) -> Iterator["RasterPair"]:
    # GDAL's fast PNG path returns made-up pixels for a truncated file, without an error.
    with (
        rasterio.Env(GDAL_PNG_WHOLE_IMAGE_OPTIM="NO"),
        _open(image) as image_file,
        _open(mask) as mask_file,
    ):
        yield RasterPair(image_file, mask_file, bands, legend)


class RasterPair:
    def __init__(
        self,
        image: rasterio.DatasetReader,
        mask: rasterio.DatasetReader,
        bands: Sequence[str],
        legend: Legend,
    ) -> None:
        self.image, self.mask, self.legend = image, mask, legend
        self.shape: tuple[int, int] = image.shape
        self.files = [Path(name) for name in (*image.files, *mask.files)]
        self.indexes = _band_indexes(image, bands)
        _check_mask(mask, image)

    def read(self, box: Box) -> Pixels:
        image, no_data = _read(self.image, self.indexes, box)
        mask, unlabelled = _read(self.mask, [1], box)
        labels = self.legend.decode(mask[0], unlabelled | np.isnan(mask[0]), Path(self.mask.name))
        return combine(image, no_data, labels)


@contextmanager
def _explained(path: Path | str) -> Iterator[None]:
    try:
        yield
    except RasterioError as error:
        raise DataError(
            f"{path} cannot be read as an image ({error.__cause__ or error}). Replace or remove it"
        ) from error


def _open(path: Path) -> rasterio.DatasetReader:
    with _explained(path):
        return rasterio.open(path)


def _read(
    file: rasterio.DatasetReader, indexes: list[int], box: Box
) -> tuple[np.ndarray, np.ndarray]:
    """The values, and where the file marks any of these bands as having none."""
    window = Window(box.col, box.row, box.width, box.height)
    with _explained(file.name):
        values = file.read(indexes, window=window)
        if all(MaskFlags.all_valid in file.mask_flag_enums[index - 1] for index in indexes):
            return values, np.zeros(values.shape[1:], bool)
        return values, (file.read_masks(indexes, window=window) == 0).any(axis=0)


def _band_indexes(image: rasterio.DatasetReader, bands: Sequence[str]) -> list[int]:
    """By name where the file names all the declared bands, and otherwise by position."""
    if ColorInterp.palette in image.colorinterp:
        raise DataError(f"{image.name} holds palette indices, not values. Save it as grey or RGB")
    if any(dtype.startswith("complex") for dtype in image.dtypes):
        raise DataError(f"{image.name} holds complex numbers. Convert it to amplitude first")
    named = [canonical(name or "") for name in image.descriptions]
    if all(named.count(canonical(band)) == 1 for band in bands):
        return [named.index(canonical(band)) + 1 for band in bands]
    if image.count != len(bands):
        raise DataError(
            f"{image.name} has {count(image.count, 'band')}, but `bands` lists {len(bands)} "
            f"({', '.join(bands)}). List every band of the file, in its order"
        )
    return list(image.indexes)


def _check_mask(mask: rasterio.DatasetReader, image: rasterio.DatasetReader) -> None:
    if mask.count != 1:
        raise DataError(f"{mask.name} has {mask.count} bands; a mask has one, of class values")
    if mask.shape != image.shape:
        raise DataError(
            f"{mask.name} is {mask.width} x {mask.height} px, but its image {image.name} is "
            f"{image.width} x {image.height}. Put the mask on the image's grid"
        )
    if image.crs and mask.crs and not _same_grid(image, mask):
        raise DataError(
            f"{mask.name} is georeferenced to another place than its image {image.name}. "
            "Put the mask on the image's grid"
        )


def _same_grid(image: rasterio.DatasetReader, mask: rasterio.DatasetReader) -> bool:
    to_image = ~image.transform @ mask.transform
    corners = [(0, 0), (image.width, 0), (0, image.height)]
    aligned = np.allclose([to_image @ c for c in corners], corners, rtol=0, atol=GRID_TOLERANCE)
    return aligned and image.crs == mask.crs
