"""Maps with known classes, as `predict` would have written them."""

import csv

import numpy as np
import rasterio
import shapely
from rasterio.transform import from_origin

from cryobench.datasets.synthetic import write_raster

# An equal-area system at its centre, so that a pixel is 100 m by 100 m and 0.01 km2.
CRS, GRID = "EPSG:6932", from_origin(1000, 9000, 100, 100)
PLACE = {"crs": CRS, "transform": GRID}


def write_classes(path, values, classes=("land", "lake"), place=PLACE, **tags):
    write_raster(path, np.asarray(values, np.uint8)[None], nodata=255, **place)
    with rasterio.open(path, "r+") as file:
        file.update_tags(**{f"CLASS_{n}": name for n, name in enumerate(classes)}, **tags)
    return path


def on_grid(shape, grid=GRID):
    """From columns and rows."""
    return shapely.transform(shape, lambda cols, rows: grid @ (cols, rows), interleaved=False)


def block(top, left, bottom, right, grid=GRID):
    return on_grid(shapely.box(left, top, right, bottom), grid)


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
