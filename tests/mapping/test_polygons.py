import numpy as np
import pytest
import shapely
from pyogrio.raw import read
from rasterio.crs import CRS
from rasterio.transform import from_origin

from cryobench.core.labels import FrontClasses
from cryobench.geo.surface import Georeference, Surface
from cryobench.geo.vectors import writing
from cryobench.predict import vectors


def write(tmp_path, values, where, metres=None):
    front, classes = FrontClasses("ice", "sea"), ["ice", "sea", "rock"]
    surface = Surface(where, values.shape, metres)
    vectors.write_vectors(
        tmp_path / "a.gpkg", lambda box: values[box.slices], surface, classes, front
    )
    return [read(tmp_path / "a.gpkg", layer=name)[2:] for name in ("polygons", "fronts")]


def test_a_slanting_front_by_hand(tmp_path, monkeypatch):
    monkeypatch.setattr(vectors, "ROWS_AT_ONCE", 7)
    monkeypatch.setattr(writing, "PIXELS_AT_ONCE", 200)
    rows, cols = np.mgrid[:40, :60]
    values = (cols > rows + 10).astype(int)
    values[30:] = 2
    values[2:12, 40:50] = 0
    values[:2, 58:] = 0
    (_, (names, _, km2)), ([line], [[length]]) = write(tmp_path, values, Georeference(), 100)
    assert sorted(zip(names, km2.round(6), strict=True)) == [
        *(("ice", 0.04), ("ice", 1), ("ice", 7.65), ("rock", 6), ("sea", 9.31))
    ]
    assert shapely.from_wkb(line).bounds == (11, -30, 40, 0)
    assert length == pytest.approx(np.hypot(2.9, 3))


def test_stray_pixels_and_stripes_do_not_hide_a_front(tmp_path):
    values = np.tile(np.arange(60) >= 30, (60, 1)).astype(int)
    values[20, 30] = values[21, 31] = 0
    values[40] = 255
    _, (_, [lengths]) = write(tmp_path, values, Georeference(), 30)
    assert lengths.sum() == pytest.approx(1.8, abs=0.1)


def test_the_area_of_a_cap_around_the_pole(tmp_path):
    where = Georeference(CRS.from_epsg(4326), from_origin(-180, -80, 0.1, 0.1))
    (_, (_, _, [km2])), _ = write(tmp_path, np.zeros((100, 3600)), where)
    # The closed formula for the zone of WGS 84 beyond 80 degrees.
    e, b = 0.0818191908, 6356.752314

    def zone(sine):
        return np.pi * b**2 * (sine / (1 - (e * sine) ** 2) + np.arctanh(e * sine) / e)

    assert km2 == pytest.approx(zone(1) - zone(np.sin(np.radians(80))), rel=1e-3)
