"""Layers and derived bands, against surfaces whose values are known exactly."""

from contextlib import contextmanager

import numpy as np
import pytest
import xarray as xr
from pyproj import Proj, Transformer
from rasterio.transform import Affine, from_origin

from cryobench.core.errors import DataError
from cryobench.core.formulas import parse_formula
from cryobench.core.labels import NO_DATA
from cryobench.core.tiling import Box
from cryobench.datasets.synthetic import write_raster
from cryobench.geo.scenes import open_scene
from cryobench.geo.sources import PlainFile, UnopenedScene
from cryobench.geo.values import Derivation, Request, ValueRules
from tests.support.folders import UserFolder

UTM = "EPSG:32645", from_origin(5e5, 31e5, 10, 10)
SIDE = 48


def write(path, values, grid=UTM, **profile):
    values = np.reshape(values, (-1, *np.shape(values)[-2:]))
    write_raster(path, values, crs=grid[0], transform=grid[1], **profile)
    return path


@contextmanager
def opened(image, bands=("x",), derive=(), nodata=None, **layers):
    names = (*bands, *layers)
    formulas = tuple(parse_formula(text).among(names, names) for text in derive)
    derivation = Derivation(read=bands, meanings=bands, layers=tuple(layers), formulas=formulas)
    rules = ValueRules(nodata=nodata)
    request = Request(bands, bands, rules, (), "{}", in_order=True, derivation=derivation)
    with open_scene(UnopenedScene("a", (PlainFile(image),), layers=layers), request) as scene:
        yield scene


def whole(*arguments, **options):
    with opened(*arguments, **options) as scene:
        return scene.values(Box(0, 0, *scene.shape))


def centres(grid, shape):
    rows, cols = np.indices(shape) + 0.5
    return grid[1] @ (cols, rows)


def hillside(scene):
    """Heights on any grid of a plane of 30 degrees, in true metres round the scene's middle."""
    lon, lat = Transformer.from_crs(scene[0], 4326, always_xy=True).transform(
        *scene[1] @ (SIDE / 2, SIDE / 2)
    )
    local = Proj(proj="aeqd", lon_0=lon, lat_0=lat, ellps="WGS84").crs

    def heights(grid, shape):
        x, y = Transformer.from_crs(grid[0], local, always_xy=True).transform(*centres(grid, shape))
        return np.float32(3000 + np.tan(np.radians(30)) * (0.6 * x - 0.8 * y))

    return heights


def round_the(scene, crs, across, down):
    """A grid in `crs` with pixels of that size, which reaches well beyond the scene."""
    around = centres((None, scene[1] @ Affine.translation(-20, -20)), (SIDE + 40, SIDE + 40))
    x, y = Transformer.from_crs(scene[0], crs, always_xy=True).transform(*around)
    grid = crs, from_origin(x.min(), y.max(), across, down)
    return grid, (int(np.ptp(y) / down), int(np.ptp(x) / across))


SCENES = {
    "utm": UTM,
    "degrees near the pole": ("EPSG:4326", from_origin(30, -88, 4e-3, 1e-4)),
    "on the pole": ("EPSG:3031", from_origin(-240, 240, 10, 10)),
    "stereographic far from its true scale": ("EPSG:3413", from_origin(0, -33e5, 10, 10)),
    "mercator": ("EPSG:3857", from_origin(0, 1e7, 25, 25)),
    "feet": ("EPSG:2227", from_origin(6e6, 2e6, 30, 30)),
    "skewed": (UTM[0], UTM[1] @ Affine.rotation(20) @ Affine.shear(25) @ Affine.scale(1, -2)),
}


@pytest.mark.parametrize("place", SCENES)
def test_slope_is_in_degrees_on_any_grid(tmp_path, place):
    grid = SCENES[place]
    image = write(tmp_path / "a.tif", hillside(grid)(grid, (SIDE, SIDE)), grid)
    (_, slope), no_data = whole(image, ("dem",), ["slope"])
    assert not no_data.any()
    np.testing.assert_allclose(slope, 30, atol=0.1)


@pytest.mark.parametrize(
    ("place", "crs", "across", "down"),
    [
        ("utm", "EPSG:4326", 1 / 3600, 1 / 3600),
        ("utm", "EPSG:32644", 30, 30),
        *(("utm", UTM[0], metres, metres) for metres in (2, 4, 7, 8, 10)),
        ("skewed", UTM[0], 8, 8),
        ("degrees near the pole", "EPSG:3031", 8, 8),
        ("stereographic far from its true scale", "EPSG:4326", 1e-4, 2e-4),
    ],
)
def test_a_terrain_model_on_another_grid_keeps_its_heights_and_slope(
    tmp_path, place, crs, across, down
):
    grid = SCENES[place]
    heights, (other, shape) = hillside(grid), round_the(grid, crs, across, down)
    image = write(tmp_path / "a.tif", np.ones((SIDE, SIDE), np.uint8), grid)
    dem = write(tmp_path / "dem.tif", heights(other, shape), other)
    (_, elevation, slope), _ = whole(image, derive=["slope"], elevation=dem)
    np.testing.assert_allclose(elevation, heights(grid, (SIDE, SIDE)), atol=0.05)
    np.testing.assert_allclose(slope, 30, atol=0.1)


@pytest.mark.parametrize("west", [-180, 0])
@pytest.mark.parametrize("middle", [(0, -3e4), (0, 3e4), (-3e4, 0), (0, 0)])
def test_a_terrain_model_round_the_pole_has_no_seam(tmp_path, west, middle):
    grid = "EPSG:3031", from_origin(middle[0] - 2400, middle[1] + 2400, 100, 100)
    heights, other = hillside(grid), ("EPSG:4326", from_origin(west, -89.6, 0.25, 0.001))
    image = write(tmp_path / "a.tif", np.ones((SIDE, SIDE), np.uint8), grid)
    dem = write(tmp_path / "dem.tif", heights(other, (400, 1440)), other)
    (*_, slope), no_data = whole(image, derive=["slope"], elevation=dem)
    assert not no_data.any()
    np.testing.assert_allclose(slope, 30, atol=0.3)


def blank(tmp_path, side=SIDE):
    return write(tmp_path / "a.tif", np.ones((side, side), np.uint8))


def scaled(factor):
    return UTM[0], UTM[1] @ Affine.scale(factor)


def test_a_coarse_model_with_the_scenes_own_bounds_has_its_slope_up_to_the_edge(tmp_path):
    dem = write(tmp_path / "dem.tif", hillside(UTM)(scaled(3), (16, 16)), scaled(3))
    (*_, slope), _ = whole(blank(tmp_path), derive=["slope"], elevation=dem)
    np.testing.assert_allclose(slope, 30, atol=0.01)


def test_slope_is_horns(tmp_path):
    z = np.random.default_rng(0).normal(0, 10, (3, 3)).astype(np.float32)
    east, south = (z[:, 2] - z[:, 0]) @ [1, 2, 1] / 80, (z[2] - z[0]) @ [1, 2, 1] / 80
    (_, slope), _ = whole(write(tmp_path / "a.tif", z), ("dem",), ["slope"])
    assert slope[1, 1] == pytest.approx(np.degrees(np.arctan(np.hypot(east, south) * 0.9996)))


@pytest.mark.parametrize("most_read", [2**23, 500])
def test_a_finer_measurement_is_averaged(tmp_path, monkeypatch, most_read):
    monkeypatch.setattr("cryobench.geo.layers.MOST_SOURCE_PIXELS", most_read)
    fine = np.random.default_rng(0).random((4 * SIDE, 4 * SIDE), np.float32)
    (_, found), _ = whole(blank(tmp_path), speed=write(tmp_path / "v.tif", fine, scaled(1 / 4)))
    np.testing.assert_allclose(found, fine.reshape(SIDE, 4, SIDE, 4).mean((1, 3)), rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "values"),
    [("cover", np.uint8([10, 70])), ("cover", np.float32([10, 70])), ("aspect", [0.5, 359.5])],
)
def test_classes_and_angles_are_not_blended(tmp_path, name, values):
    coarse = np.random.default_rng(0).choice(values, (16, 16))
    (_, found), _ = whole(blank(tmp_path), **{name: write(tmp_path / "l.tif", coarse, scaled(3))})
    np.testing.assert_array_equal(found, coarse.repeat(3, 0).repeat(3, 1))


def test_a_void_hides_its_own_ground_and_lowers_none_beside_it(tmp_path):
    heights, image = np.full((16, 16), 255, np.int16), blank(tmp_path)
    heights[5, 7], void = -32768, np.zeros((SIDE, SIDE), bool)
    void[15:18, 21:24] = True
    tagged = write(tmp_path / "tagged.tif", heights, scaled(3), nodata=-32768)
    plain = write(tmp_path / "plain.tif", heights, scaled(3))
    for dem, nodata in ((tagged, (255,)), (plain, (0, -9999, -32768))):
        (_, elevation, slope), no_data = whole(image, derive=["slope"], nodata=nodata, dem=dem)
        np.testing.assert_array_equal(no_data, void)
        assert ({*elevation[~void]}, {*slope[~void]}) == ({255}, {0})
    with pytest.raises(DataError, match=r"plain\.tif holds -32768"):
        whole(image, dem=plain)


def test_a_fill_of_zero_hides_radar_and_not_the_sea(tmp_path):
    image, layer = blank(tmp_path), write(tmp_path / "l.tif", np.eye(SIDE, dtype=np.float32))
    assert not whole(image, nodata=(0,), elevation=layer)[1].any()
    np.testing.assert_array_equal(whole(image, nodata=(0,), VV=layer)[1], 1 - np.eye(SIDE))


def test_a_netcdf_layer_is_found_by_name_and_unpacked(tmp_path):
    (x, y), heights = centres(scaled(3), (16, 16)), hillside(UTM)
    variables = {n: (("y", "x"), k * heights(scaled(3), (16, 16))) for k, n in enumerate("ab")}
    data = xr.Dataset(variables, {"y": y[:, 0], "x": x[0]}, {"crs": UTM[0]})
    packed = {"dtype": "int32", "scale_factor": 0.01, "add_offset": 100, "_FillValue": -1}
    data.sortby("y").rename(b="dem").to_netcdf(tmp_path / "l.nc", encoding={"dem": packed})
    (_, found), _ = whole(blank(tmp_path), elevation=tmp_path / "l.nc")
    np.testing.assert_allclose(found, heights(UTM, (SIDE, SIDE)), atol=0.02)


def test_a_layer_of_another_place_is_refused(tmp_path):
    dem = write(tmp_path / "dem.tif", np.ones((SIDE, SIDE), np.int16), ("EPSG:32644", UTM[1]))
    with pytest.raises(DataError, match="another place"):
        whole(blank(tmp_path), elevation=dem)


def test_no_value_depends_on_the_window_that_is_read(tmp_path):
    rng, other = np.random.default_rng(0), ("EPSG:4326", from_origin(86.99, 28.03, 3e-4, 3e-4))
    dem = write(tmp_path / "dem.tif", rng.random((200, 200), np.float32) * 50, other)
    image = blank(tmp_path, 300)
    expected, no_data = whole(image, derive=["slope"], elevation=dem)
    assert not no_data.any()
    for box in (Box(0, 0, 1, 1), Box(250, 3, 9, 290), Box(299, 17, 1, 283), Box(16, 255, 16, 1)):
        with opened(image, derive=["slope"], elevation=dem) as scene:
            np.testing.assert_array_equal(scene.values(box)[0], expected[:, *box.slices])


def test_indices_follow_from_common_names_and_stay_bounded(tmp_path):
    folder = UserFolder(tmp_path)
    pixels = np.int16([[300, 200, 100, 900], [-5, 40, 4, 0], [-3, 7, -2, 1]])
    folder.scenes("abc", np.uint16(pixels.T[:, None] + 1000), np.uint8([[0, 1, 0]]))
    derive = ["ndwi", "NDSI", "ndvi", {"ice": "red / swir1"}, "nd(B3", "red)"]
    found = folder.pixels(
        bands=["B3", "B4", "B8A", "B11"], offset=-1000, derive=derive, omit=["B3", "B8A", "swir1"]
    )
    expected = [
        *([200, 40, 7], [200 / 400, -1, 0], [-600 / 1200, 0, -1]),
        *([-100 / 300, -36 / 44, -1], [200 / 900, 100, 7], [100 / 500, -1, -1]),
    ]
    np.testing.assert_allclose(found["a"].image[:, 0], expected, rtol=1e-3)


def test_other_bands_keep_their_sign_in_a_formula(tmp_path):
    image = write(tmp_path / "a.tif", np.float32([[[-600, 1]], [[2, 0]]]))
    (*_, ratio), _ = whole(image, ("dh", "years"), ["dh / years"])
    assert ratio.tolist() == [[-300, 100]]


def test_decibels_take_the_place_of_power(tmp_path):
    image = write(tmp_path / "a.tif", np.float32([[[0.1, 1]], [[0.01, -1e-4]]]))
    found, _ = whole(image, ("VV", "VH"), ["decibels", "VV / VH"])
    np.testing.assert_allclose(found[:, 0], [[-10, 0], [-20, -50], [10, 100]], atol=1e-4)
    with pytest.raises(DataError, match="in decibels already"):
        whole(write(tmp_path / "b.tif", np.float32([[-12, -20]])), ("VV",), ["decibels"])


def test_a_layers_gap_is_reported_and_hides_the_same_labels_when_it_is_omitted(tmp_path):
    folder = UserFolder(tmp_path)
    for n, name in enumerate("abc"):
        place = UTM[0], UTM[1] @ Affine.translation(1000 * n, 0)
        folder.scenes(name, crs=place[0], transform=place[1])
        write(tmp_path / f"dem/{name}.tif", np.full((8, 6), n, np.float32), place)
    layers = {"elevation": "dem/{stem}.tif"}
    for omit in ([], ["dem"]):
        image, labels = folder.pixels(layers=layers, omit=omit)["c"]
        assert (labels == NO_DATA).all(axis=0).tolist() == [False] * 6 + [True] * 2
        assert image[1:, 0, 0].tolist() == ([] if omit else [2])
    [gap] = (own for own in folder.manifest(layers=layers).findings if own.code == "layer")
    assert "elevation lacks 25 %" in str(gap)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"derive": "ndwi"}, "ndwi needs green"),
        ({"derive": "slope"}, "slope needs elevation"),
        ({"derive": "ndiw"}, "ndwi"),
        ({"derive": {"sum": "x + x"}}, "name a ratio"),
        ({"layers": {"X": "x.tif"}}, "twice"),
        ({"omit": "x"}, "no band"),
    ],
)
def test_settings_that_cannot_be_met_are_refused_before_any_file_is_read(tmp_path, keys, message):
    with pytest.raises(ValueError, match=message):
        UserFolder(tmp_path).study(**keys)
