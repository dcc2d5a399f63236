"""Polygons across 180 degrees and round a pole, against each pixel's own longitude and latitude."""

from functools import cache

import numpy as np
import pytest
import shapely
from pyproj import Transformer
from rasterio.transform import from_origin
from shapely import MultiPolygon, Polygon, box

from tests.support.outlines import labelled, write_polygons

SIDE = 61
# The first has pixel centres on the meridians 0 and 180.
GRIDS = {
    "polar": ("EPSG:3031", from_origin(-1525e3, 1525e3, 5e4, 5e4)),
    "Ross Sea": ("EPSG:3031", from_origin(-305e3, -1000e3, 1e4, 1e4)),
    "UTM": ("EPSG:32760", from_origin(35e4, 155e4, 7e3, 7e3)),
    "past 180": ("EPSG:4326", from_origin(170.03, -75.03, 0.33, 0.11)),
    "global": ("EPSG:4326", from_origin(-180, -60.02, 360 / SIDE, 0.49)),
    "Mercator": ("EPSG:3857", from_origin(1.92e7, -1.35e7, 3e4, 3e4)),
}
EAST, WEST = box(176, -79, 180, -77), box(-180, -79, -175, -77)
ACROSS = Polygon([(176, -79), (-175, -79), (-175, -77), (176, -77)])
HOLE = Polygon([(-178, -78.5), (179, -78.5), (179, -77.5), (-178, -77.5)])
COAST = [(lon, -78) for lon in range(-180, 181, 10)]


def lake(lon, lat):
    return (lon % 360 > 176) & (lon % 360 < 185) & (lat > -79) & (lat < -77)


def holed(lon, lat):
    return lake(lon, lat) & ~((abs(lon % 360 - 180.5) < 1.5) & (abs(lat + 78) < 0.5))


def cap(lon, lat):
    return lat < -78


@cache
def centres(crs, to_map):
    rows, cols = np.mgrid[:SIDE, :SIDE] + 0.5
    return Transformer.from_crs(crs, "EPSG:4326", always_xy=True).transform(*to_map @ (cols, rows))


def projected(shape, crs):
    project = Transformer.from_crs("EPSG:4326", crs, always_xy=True).transform
    return shapely.transform(shapely.segmentize(shape, 0.02), project, interleaved=False), crs


CASES = {
    "across": ((ACROSS, "EPSG:4326"), lake),
    "split": ((MultiPolygon([EAST, WEST]), "EPSG:4326"), lake),
    "0 to 360": ((box(176, -79, 185, -77), "EPSG:4326"), lake),
    "with a hole": ((Polygon(ACROSS.exterior, [HOLE.exterior]), "EPSG:4326"), holed),
    "stereographic": (projected(box(176, -79, 185, -77), "EPSG:3031"), lake),
    "Mercator": (projected(box(176, -79, 185, -77), "EPSG:3857"), lake),
    "round the pole": ((Polygon(COAST[:-1]), "EPSG:4326"), cap),
    "round, to 180": ((Polygon(COAST[::-1]), "EPSG:4326"), cap),
    "round, 0 to 360": ((Polygon([(x + 183, y) for x, y in COAST[:-1]]), "EPSG:4326"), cap),
    "round, projected": (projected(shapely.LineString(COAST), "EPSG:3031"), cap),
    "down to -90": ((Polygon([*COAST, (180, -90), (-180, -90)]), "EPSG:4326"), cap),
    "a box to -90": ((box(-180, -90, 180, -78), "EPSG:4326"), cap),
    "a band": ((box(-180, -79, 180, -77), "EPSG:4326"), lambda _, lat: abs(lat + 78) < 1),
    "over Greenwich": (
        (Polygon([(340, -79), (20, -79), (20, -77), (340, -77)]), "EPSG:4326"),
        lambda lon, lat: (abs((lon + 180) % 360 - 180) < 20) & (abs(lat + 78) < 1),
    ),
    "a wide box": (
        (box(-100, -79, 100, -77), "EPSG:4326"),
        lambda lon, lat: (abs((lon + 180) % 360 - 180) < 100) & (abs(lat + 78) < 1),
    ),
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("north", [False, True])
def test_polygons_land_where_they_belong(tmp_path, case, north):
    (shape, crs), is_inside = CASES[case]
    shape = Polygon(shape) if shape.geom_type == "LineString" else shape
    grids = GRIDS
    if north:
        if crs != "EPSG:4326":
            return
        shape = shapely.transform(shape, lambda points: points * [1, -1])
        grids = {"Arctic": ("EPSG:3413", GRIDS["polar"][1])}
    path = write_polygons(tmp_path / "a.gpkg", [shape], crs)
    for name, grid in grids.items():
        lon, lat = centres(*grid)
        labels, _ = labelled(path, grid=grid, shape=(SIDE, SIDE))
        np.testing.assert_array_equal(labels, is_inside(lon, -lat if north else lat), name)
