"""`--mosaic`: one map of several scenes, with each piece of ground in it once."""

import csv

import numpy as np
import pytest
import rasterio
import rioxarray
from affine import Affine
from pyproj import Transformer
from rasterio.transform import from_origin

import cryobench
from tests.fakes.products import CORNER, QA, lake_scene, landsat_id, write_band, write_landsat

PIXEL_KM2 = 30**2 / 0.9996**2 / 1e6


@pytest.fixture
def whole(scene):
    """96 x 96 px, which is nine windows."""
    return np.tile(scene[0], (1, 2, 2))


@pytest.fixture
def cut(whole, scene, tmp_path):
    def cut(name, rows=(0, 96), cols=(0, 96), values=whole, **profile):
        corner = CORNER[0] + 30 * cols[0], CORNER[1] - 30 * rows[0]
        part = values[:, slice(*rows), slice(*cols)]
        return write_band(tmp_path / name, part, corner=corner, names=scene[1], **profile)

    return cut


def made(tmp_path, name="mosaic"):
    with rasterio.open(tmp_path / f"maps/{name}.tif") as file:
        classes, transform = file.read(1), file.transform
    with (tmp_path / "maps/areas.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["scene"] == name]
    return classes, transform, rows


def test_overlapping_tiles_give_the_map_of_the_uncut_scene(cut, predict, tmp_path):
    # The first is not the top left, and no seam is at a window's edge.
    tiles = [
        cut("c.tif", (41, 96), (37, 96)),
        cut("a.tif", (0, 50)),
        cut("b.tif", (50, 96), (0, 45)),
    ]
    predict(cut("uncut.tif"), "--areas", "--probabilities")
    predict(*tiles, "--mosaic", "--areas", "--probabilities", "--polygons", "--quicklook")
    (classes, transform, rows), expected = made(tmp_path), made(tmp_path, "uncut")
    np.testing.assert_array_equal(classes, expected[0])
    assert 0 < classes.sum() < classes.size
    assert transform == expected[1]
    assert sum(float(row["area_km2"]) for row in rows) == pytest.approx(96**2 * PIXEL_KM2, rel=1e-4)
    assert [row | {"scene": "uncut"} for row in rows] == expected[2]
    chances = [rasterio.open(p).read() for p in sorted(tmp_path.glob("maps/*.probabilities.tif"))]
    np.testing.assert_array_equal(*chances)


@pytest.mark.usefixtures("any_pixel_size")
def test_the_first_scene_wins_and_later_ones_fill_its_gaps(whole, cut, model, tmp_path):
    gapped, other = whole.astype(np.float32), whole[:, ::-1].astype(np.float32)
    gapped[:, 20:30] = other[:, 25:40] = np.nan
    files = [cut("a_20200801.tif", values=gapped), cut("b_20200817.tif", values=other)]
    loaded = cryobench.load_model(model)
    found = loaded.write_map(files, tmp_path / "maps", mosaic=True, areas=True)
    expected = loaded.predict(cut("joined.tif", values=np.where(np.isnan(gapped), other, gapped)))
    np.testing.assert_array_equal(made(tmp_path)[0], expected)
    assert (found.observed, found.date) == (pytest.approx(91 / 96), None)
    assert "from 2020-08-01 to 2020-08-17" in found.warnings[-1]


@pytest.mark.usefixtures("any_pixel_size")
def test_ground_in_no_scene_is_neither_mapped_nor_unobserved(cut, model, tmp_path):
    files = cut("a.tif", (0, 40), (0, 40)), cut("b.tif", (56, 96), (56, 96))
    arrays = [rioxarray.open_rasterio(file) for file in files]
    loaded = cryobench.load_model(model)
    found = loaded.write_map(arrays, tmp_path / "maps", loaded.bands, mosaic=True, areas=True)
    assert (sum(found.pixels.values()), found.observed) == (2 * 40**2, 1)
    assert (made(tmp_path)[0][40:56] == 255).all()


@pytest.mark.usefixtures("any_pixel_size")
def test_a_products_collar_and_cloud_are_filled_by_its_neighbour(predict, tmp_path):
    reflectance, _ = lake_scene()
    for row, cloudy in ((40, slice(10, 20)), (41, slice(16, 30))):
        quality, values = np.full((48, 48), QA["clear"], np.uint16), reflectance.copy()
        quality[cloudy] = QA["cloud"]
        quality[:, :6], values[:, :, :6] = QA["fill"], np.nan
        write_landsat(tmp_path / "scenes", landsat_id(row=row), values, quality)
    predict(*sorted(tmp_path.glob("scenes/*")), "--mosaic", "--areas")
    classes, _, [row, _] = made(tmp_path)
    assert np.flatnonzero((classes == 255).all(axis=1)).tolist() == [16, 17, 18, 19]
    assert (row["date"], float(row["observed"])) == ("2020-08-15", pytest.approx(44 / 48))


@pytest.mark.usefixtures("any_pixel_size")
def test_a_scene_in_the_next_zone_is_counted_once(whole, scene, cut, predict, tmp_path):
    first = cut("a.tif")
    # The same corner in zone 46, with 60 m pixels: twice the side, and turned by 2.8 degrees.
    x, y = Transformer.from_crs(32645, 32646, always_xy=True).transform(
        CORNER[0] - 900, CORNER[1] + 900
    )
    place = {"crs": "EPSG:32646", "transform": from_origin(x, y, 60, 60)}
    second = write_band(tmp_path / "b.tif", whole, names=scene[1], **place)
    assert "pixels of 30 to 59.8 m" in predict(first, second, "--mosaic", "--areas").err
    predict(second, "--areas")
    joined, alone = (
        sum(float(r["area_km2"]) for r in made(tmp_path, n)[2]) for n in ("mosaic", "b")
    )
    assert joined == pytest.approx(alone, rel=2e-3)
    assert float(made(tmp_path)[2][0]["observed"]) == pytest.approx(1, abs=2e-3)


@pytest.mark.usefixtures("any_pixel_size")
def test_tiles_either_side_of_180_degrees_are_neighbours(whole, scene, predict, tmp_path):
    for name, west in (("a", 180 - 48e-3), ("b", -180)):
        place = {"crs": "EPSG:4326", "transform": Affine(1e-3, 0, west, 0, -3e-4, -78)}
        write_band(tmp_path / f"{name}.tif", whole[:, :48, :48], names=scene[1], **place)
    predict(tmp_path / "a.tif", tmp_path / "b.tif", "--mosaic", "--areas")
    classes = made(tmp_path)[0]
    assert (classes.shape, (classes == 255).any()) == ((48, 96), False)


@pytest.mark.parametrize(
    ("profile", "expected"),
    [
        ({"crs": None}, "b.tif has no coordinate system"),
        ({"transform": from_origin(1e5, 4e6, 30, 30)}, "too far apart"),
        (None, "b.tif is absent"),
    ],
)
def test_one_bad_scene_makes_no_mosaic(cut, predict, tmp_path, profile, expected):
    second = cut("b.tif", **profile) if profile else tmp_path / "b.tif"
    assert expected in predict(cut("a.tif"), second, "--mosaic", status=2).err
    assert not list(tmp_path.glob("maps/*"))


@pytest.mark.usefixtures("any_pixel_size")
def test_it_replaces_only_the_mosaic_of_the_same_scenes(cut, predict):
    first, second = cut("a.tif", (0, 50)), cut("b.tif", (50, 96))
    predict(first, second, "--mosaic")
    predict(second, first, "--mosaic")
    assert "Name another folder" in predict(first, "--mosaic", status=2).err


@pytest.mark.usefixtures("any_pixel_size")
def test_an_overpass_across_midnight_has_its_first_date(cut, model, tmp_path):
    files = [cut("a_20200802T000004.tif", (0, 48)), cut("b_20200801T235951.tif", (48, 96))]
    found = cryobench.load_model(model).write_map(files, tmp_path / "maps", mosaic=True)
    assert str(found.date) == "2020-08-01"
    assert not any("no one date" in warning for warning in found.warnings)
