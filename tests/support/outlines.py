"""Label files made in a test, and the labels that they give on a grid."""

import json
from types import SimpleNamespace

import numpy as np
import pyogrio
import shapely
from rasterio.crs import CRS
from rasterio.transform import from_origin

from cryobench.core.labels import Legend
from cryobench.core.tiling import Box
from cryobench.geo.images import LabelRules
from cryobench.geo.labels.opening import shape_mask
from cryobench.geo.rasters import Grid

SHAPE = (24, 32)
# A pixel is a thousandth of a degree, so that a box's pixels can be counted by hand.
DEGREES = from_origin(86, 28, 0.001, 0.001)


def cells(top, left, bottom, right):
    return shapely.box(*DEGREES @ (left, bottom), *DEGREES @ (right, top))


def painted(*boxes):
    """Each is top, left, bottom, right and a label."""
    labels = np.zeros(SHAPE, np.uint8)
    for top, left, bottom, right, label in boxes:
        labels[top:bottom, left:right] = label
    return labels


def write_polygons(path, shapes, crs="EPSG:4326", **fields):
    path.parent.mkdir(parents=True, exist_ok=True)
    columns = [np.array(values) for values in fields.values()]
    kind = "Point" if shapes[0].geom_type == "Point" else "Unknown"
    wkb = shapely.to_wkb(shapes)
    driver = "GeoJSON" if path.suffix == ".json" else None
    pyogrio.raw.write(path, wkb, columns, list(fields), geometry_type=kind, crs=crs, driver=driver)
    return path


def write_json(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))
    return path


def labelled(
    path, classes=("land", "lake"), grid=("EPSG:4326", DEGREES), shape=SHAPE, image="a.tif", **rules
):
    """The labels, and the reader's diagnostics by code."""
    grid = grid and Grid(CRS.from_user_input(grid[0]), grid[1])
    layer = SimpleNamespace(path=path.parent / image, shape=shape, grid=grid)
    legend = Legend({name: [index] for index, name in enumerate(classes)})
    mask = shape_mask(path, layer, LabelRules(legend, **rules))
    return mask.read(Box(0, 0, *shape)), {found.code: found for found in mask.diagnostics}
