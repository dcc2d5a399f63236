import json

import numpy as np
import pytest
import rasterio
import shapely
from pyogrio import read_info
from pyogrio.raw import read
from pyproj import Transformer
from rasterio.transform import from_origin
from scipy import ndimage

import cryobench
from cryobench.core.tiling import abutting
from cryobench.datasets.synthetic import write_raster
from cryobench.geo.surface import Georeference, Surface
from cryobench.predict import sieve
from cryobench.predict.zonal import Areas, Zoning
from tests.mapping.test_predict import PLACES
from tests.support.maps import CRS, GRID, PLACE, block, on_grid, rows_of
from tests.support.outlines import write_polygons

SURFACE = Surface(Georeference(rasterio.CRS.from_string(CRS), GRID), (40, 50))


def by_zone(path, values=None, surface=SURFACE, field="name", **options):
    values = np.ones(surface.shape, np.uint8) if values is None else values
    zoning = Zoning(cryobench.read_zones(path, field, **options), surface)
    areas = Areas(surface, ("land", "lake"), zoning)
    for box in abutting(*surface.shape, 16):
        areas.add(box, values[box.slices])
    return areas.by_zone


def summary(zones):
    return {name: (zone.pixels["lake"], round(zone.observed, 3)) for name, zone in zones.items()}


def test_areas_and_observed_shares_by_hand(tmp_path):
    values = np.ones((40, 50), np.uint8)
    values[:5], values[30:, :10] = 0, 255
    shapes = {
        "inside": block(0, 10, 10, 20),
        "clouded": block(25, 0, 35, 10),
        "on the edge": block(10, 45, 20, 65),
        "elsewhere": block(500, 500, 510, 510),
        "basin": block(0, 0, 20, 30),
        "far part": shapely.union(block(20, 20, 30, 30), block(900, 0, 910, 30)),
    }
    path = write_polygons(tmp_path / "z.gpkg", list(shapes.values()), CRS, name=list(shapes))
    found = by_zone(path, values)
    assert summary(found) == {
        "inside": (50, 1),
        "clouded": (50, 0.5),
        "on the edge": (50, 0.25),
        "elsewhere": (0, 0),
        "basin": (450, 1),
        "far part": (100, 0.25),
    }
    assert found["basin"].area_km2 == pytest.approx({"land": 1.5, "lake": 4.5})


def test_a_buffer_goes_to_the_nearest_zone_and_never_into_another(tmp_path):
    shapes = [block(-50, 10, 90, 20), block(-50, 20, 90, 25), block(-50, 29, 90, 35)]
    path = write_polygons(tmp_path / "z.gpkg", shapes, CRS, name=["a", "b", "c"])
    found = by_zone(path, buffer=300)
    assert [zone.pixels["lake"] / 40 for zone in found.values()] == [3 + 10, 5 + 2, 2 + 6 + 3]
    assert found["a"].observed == pytest.approx(40 / 146, abs=0.003)
    assert by_zone(path, buffer=300, where="name = 'b'") == {"b": found["b"]}


def test_a_buffer_is_in_metres_where_pixels_are_not_square(tmp_path):
    grid = from_origin(10, 75, 0.002, 0.0002)
    surface = Surface(Georeference(rasterio.CRS.from_epsg(4326), grid), (200, 100))
    dot = on_grid(shapely.Point(50.2, 100.2).buffer(0.01), grid)
    path = write_polygons(tmp_path / "z.geojson", [dot], name=["dot"])
    [found] = by_zone(path, surface=surface, buffer=1500).values()
    assert (found.area_km2["lake"], found.observed) == pytest.approx((np.pi * 1.5**2, 1), rel=0.01)


@pytest.mark.parametrize("place", PLACES)
def test_zones_land_on_their_pixels_however_the_map_is_placed(tmp_path, place):
    write_raster(tmp_path / "a.tif", np.zeros((1, 48, 48), np.uint8), **PLACES[place])
    with rasterio.open(tmp_path / "a.tif") as file:
        surface = Surface(Georeference.of(file), file.shape)
    pixels = shapely.segmentize([shapely.box(4, 6, 44, 16), shapely.box(38, 20, 58, 30)], 1)
    if surface.is_on_earth:
        degrees = shapely.transform(pixels, surface.degrees, interleaved=False)
        path = write_polygons(tmp_path / "z.gpkg", degrees, name=["in", "half"])
    else:
        path = write_polygons(tmp_path / "z.geojson", surface.on_map(pixels), name=["in", "half"])
    values = np.zeros((48, 48), np.uint8)
    values[6:16, 4:44] = values[20:30, 38:] = 1
    assert summary(by_zone(path, values, surface)) == {"in": (400, 1), "half": (100, 0.5)}


def test_names_as_inventories_have_them(tmp_path, caplog):
    shapes = [block(0, 10 * n, 10, 10 * n + 10) for n in range(4)]
    fields = {"name": ["Khumbu", None, " Khumbu", "=Imja"], "rgi_id": [7.0, 8.0, 9.0, 10.0]}
    path = write_polygons(tmp_path / "z.shp", shapes, CRS, **fields)
    assert summary(by_zone(path)) == {"Khumbu": (200, 1), "feature 1": (100, 1), "=Imja": (100, 1)}
    assert "features of one name are one zone: Khumbu" in caplog.text
    assert list(by_zone(path, field=None, where="rgi_id > 7")) == ["8", "9", "10"]
    assert list(by_zone(write_polygons(tmp_path / "box.gpkg", shapes[:1], CRS), field=None)) == [
        "box"
    ]
    with pytest.raises(cryobench.CryobenchError, match="Did you mean 'name'"):
        by_zone(path, field="nmae")


def test_glims_rock_is_cut_out_of_its_glacier(tmp_path):
    shapes = [block(0, 0, 10, 10), block(2, 2, 4, 4), block(20, 20, 25, 25)]
    fields = {"line_type": ["glac_bound", "intrnl_rock", "pro_lake"], "name": ["G1"] * 3}
    assert summary(by_zone(write_polygons(tmp_path / "g.gpkg", shapes, CRS, **fields))) == {
        "G1": (96, 1)
    }


def test_zones_with_no_system_are_refused_on_a_placed_map(tmp_path):
    path = write_polygons(tmp_path / "z.geojson", [block(0, 0, 9, 9)], name=["a"])
    with pytest.raises(cryobench.CryobenchError, match="do not fit the one that it has"):
        by_zone(path)


@pytest.mark.parametrize("tile", [16, 100])
def test_specks_go_and_gaps_stay(tmp_path, monkeypatch, tile):
    monkeypatch.setattr(sieve, "TILE", tile)
    monkeypatch.setattr(sieve, "WIDEST_MARGIN", 6)
    kept = np.zeros((40, 50), np.uint8)
    kept[20:30, 20:30] = kept[2, 5:17] = 1
    kept[35, 35] = kept[30:, :10] = 255
    kept[34, 4] = 1
    speckled = kept.copy()
    speckled[14:17, 14:17] = speckled[32, 10] = 1
    speckled[24, 24] = 0
    write_raster(tmp_path / "a.tif", speckled[None])
    with rasterio.open(tmp_path / "a.tif", "r+") as file:
        assert sieve.sieve(file, 12) == 11
        np.testing.assert_array_equal(file.read(1), kept)


def test_a_scan_gap_does_not_turn_a_lake_into_specks(tmp_path):
    values = np.zeros((40, 50), np.uint8)
    values[10:22, 10:22] = values[14, 40] = 1
    values[15:17] = 255
    write_raster(tmp_path / "a.tif", values[None])
    with rasterio.open(tmp_path / "a.tif", "r+") as file:
        assert sieve.sieve(file, 100) == 1


@pytest.mark.parametrize("given", [0.05, "0.05", " 0.05 km²", "5ha", "50000 m2", "5e4m^2", "5PX"])
def test_the_least_area_in_any_unit(given):
    assert sieve.least_area(given).pixels(SURFACE) == 5


@pytest.mark.parametrize("given", ["0,05", "-1", "nan", "5 acres", "1e999", "5000"])
def test_a_least_area_that_is_not_one(given):
    with pytest.raises(cryobench.CryobenchError, match="--min-area"):
        sieve.least_area(given).pixels(SURFACE)


@pytest.mark.usefixtures("any_pixel_size")
def test_raster_polygons_and_tables_agree(predict, scene, tmp_path):
    values, maps = scene[0].astype(np.float32), tmp_path / "maps"
    values[:, :6] = np.nan
    write_raster(tmp_path / "a_2020-08-01.tif", values, scene[1], **PLACE)
    to_degrees = Transformer.from_crs(CRS, 4326, always_xy=True).transform
    halves = shapely.segmentize([block(0, 0, 48, 20), block(0, 20, 48, 40)], 10)
    halves = shapely.transform(halves, to_degrees, interleaved=False)
    zones = write_polygons(tmp_path / "z.geojson", halves, name=["west", "=east"])
    options = tmp_path / "a_2020-08-01.tif", "--areas", "--polygons"
    predict(*options)
    with rasterio.open(maps / "a_2020-08-01.tif") as file:
        speckled = file.read(1)
    least = np.bincount(ndimage.label(speckled == 1)[0].ravel())[1:].min() + 1
    zoned = "--zones", zones, "--zone-field", "name", "--min-area", least / 100, "--quicklook"
    out = predict(*options, *zoned).out
    assert "87.5 % observed" in out
    assert "Held-out area bias, on 3 scenes: lake" in out

    with rasterio.open(maps / "a_2020-08-01.tif") as file:
        classes, settings = file.read(1), json.loads(file.tags()["SETTINGS"])
    assert (classes == 1).sum() < (speckled == 1).sum()
    assert np.bincount(ndimage.label(classes == 1)[0].ravel())[1:].min() >= least
    assert (settings["min_area"], settings["overlap"]) == (f"{least / 100:g} km2", 0)
    *_, (names, _, km2, named) = read(maps / "a_2020-08-01.gpkg")
    rows = {(row["zone"], row["class"]): row for row in rows_of(maps / "zones.csv")}
    for zone, cell, cols in ("west", "west", np.s_[:20]), ("=east", "'=east", np.s_[20:40]):
        row, area = rows[cell, "lake"], (classes[:, cols] == 1).sum() / 100
        assert list(row)[:6] == ["scene", "date", "zone", "class", "area_km2", "observed"]
        assert (row["date"], float(row["observed"])) == ("2020-08-01", pytest.approx(0.875))
        assert (row["area_km2"], float(row["seen_km2"])) == ("", pytest.approx(area))
        assert km2[(named == zone) & (names == "lake")].sum() == pytest.approx(area)
    _, lake = rows_of(maps / "areas.csv")
    assert float(lake["seen_km2"]) == pytest.approx(km2[names == "lake"].sum())
    assert int(lake["pixels"]) == (classes == 1).sum()
    assert json.loads(lake["settings"]) == settings
    comment = read_info(maps / "a_2020-08-01.gpkg")["layer_metadata"]["DESCRIPTION"]
    assert f"lake {float(lake['bias_percent']):+.1f} %" in comment

    predict(tmp_path / "a_2020-08-01.tif")
    again = {(row["zone"], row["class"]): row for row in rows_of(maps / "zones.csv")}
    assert int(again["west", "lake"]["pixels"]) == (speckled[:, :20] == 1).sum()
    assert "Give --zones FILE too" in predict(*options, "--buffer", 30, status=2).err


def test_areas_are_the_sums_of_each_pixels_own(tmp_path):
    surface = Surface(
        Georeference(rasterio.CRS.from_epsg(4326), from_origin(0, 80, 0.1, 0.1)), (150, 170)
    )
    values = np.random.default_rng(0).choice(np.uint8([0, 1, 255]), surface.shape)
    shapes = [shapely.box(3.3, 70.1, 12.7, 77.9), shapely.Point(9, 70).buffer(4)]
    path = write_polygons(tmp_path / "z.gpkg", shapes, "EPSG:4326", name=["box", "disc"])
    areas = Areas(surface, "ab", Zoning(cryobench.read_zones(path, "name"), surface))
    sizes = np.zeros(surface.shape)
    for box in abutting(*surface.shape, 100):
        areas.add(box, values[box.slices])
        sizes[box.slices] = surface.pixel_areas(box)
    rows, cols = np.indices(surface.shape) + 0.5
    masks = [shapely.contains_xy(own, cols / 10, 80 - rows / 10) for own in shapes]
    for row, mask in enumerate([*masks, True]):
        chosen = [mask & (values == value) for value in (0, 1, 255)]
        assert areas.pixels[row].tolist() == [own.sum() for own in chosen]
        assert areas.sizes[row] == pytest.approx([sizes[own].sum() for own in chosen], rel=1e-12)
