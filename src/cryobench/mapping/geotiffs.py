"""Maps as Cloud-Optimized GeoTIFFs. Those can only be made as copies, so each is drafted first."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import rasterio
import rasterio.shutil
from PIL import ImageColor
from rasterio.errors import RasterioError
from rasterio.windows import Window

from cryobench import __version__
from cryobench.core.boxes import Box
from cryobench.core.labels import NOT_PREDICTED
from cryobench.geo.georeference import Georeference
from cryobench.geo.reading.masks import CLASS_TAG

SOFTWARE = "cryobench"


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
