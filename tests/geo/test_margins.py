"""Black margins, saturation, and coordinate systems that contradict each other."""

import numpy as np
import pytest
import xarray as xr
from pyproj import CRS, Transformer
from rasterio.transform import from_origin
from scipy import ndimage

from cryobench.core.errors import DataError
from cryobench.core.labels import NO_DATA
from cryobench.core.tiling import Box
from cryobench.datasets.synthetic import write_raster
from cryobench.geo import margins
from cryobench.geo.scenes import open_scene
from cryobench.geo.sources import PlainFile, UnopenedScene
from cryobench.geo.values import Request, ValueRules
from tests.support.folders import UserFolder


@pytest.mark.parametrize("seed", range(5))
def test_the_flood_from_tile_to_tile_finds_what_one_labelling_does(monkeypatch, seed):
    monkeypatch.setattr(margins, "SIDE", 8)
    monkeypatch.setattr(margins, "FEWEST_PIXELS", 1)
    black = np.random.default_rng(seed).random((40 + seed, 49 - seed)) < 0.58
    pieces, _ = ndimage.label(np.pad(black, 1, constant_values=True))
    expected = (pieces == pieces[0, 0])[1:-1, 1:-1]
    found = margins.Margins(lambda box: black[box.slices], black.shape)
    for box in (Box(0, 0, *black.shape), Box(8, 15, 17, 2)):
        np.testing.assert_array_equal(found.within(box), expected[box.slices])


def hidden(tmp_path, image, tag=None, **keys):
    folder = UserFolder(tmp_path)
    for name in "abc":
        folder.write(f"images/{name}.tif", image, nodata=tag)
        folder.write(f"masks/{name}.tif", np.eye(16, dtype=np.uint8))
    return folder.pixels(**keys)["a"].labels == NO_DATA


def test_a_black_margin_is_no_data_and_shadow_is_not(tmp_path):
    image, margin = np.full((3, 16, 16), 900, np.uint16), np.zeros((16, 16), bool)
    margin[:, :3] = True
    # Terrain goes on under the margin. Then a shadow, and dark water in one band on the edge.
    image[:2, margin] = image[:, 6:10, 6:10] = image[0, :, 13:] = 0
    bands = ["red", "nir", "elevation"]
    np.testing.assert_array_equal(hidden(tmp_path, image, bands=bands, offset=-1000), margin)
    assert not hidden(tmp_path, image, bands=bands, nodata=[]).any()


def test_a_black_fringe_inside_a_tagged_collar_is_no_data(tmp_path):
    image = np.pad(np.pad(np.ones((10, 10), np.float32), 1), 2, constant_values=-9999)
    np.testing.assert_array_equal(hidden(tmp_path, image, -9999, bands=["VV"]), image != 1)


def test_saturation_is_data_where_fill_is_something_else(tmp_path):
    image = np.full((16, 16), 65535, np.uint16)
    image[5, 5], image[9] = 0, 300
    np.testing.assert_array_equal(hidden(tmp_path, image, nodata=0), image == 0)
    np.testing.assert_array_equal(hidden(tmp_path / "tagged", image, 0), image == 0)
    with pytest.raises(DataError, match="65535"):
        hidden(tmp_path, image)


def system_of(path):
    request = Request(["red"], ["red"], ValueRules(), (), "", in_order=True)
    with open_scene(UnopenedScene("a", (PlainFile(path),)), request) as scene:
        return scene.georeference.crs.to_epsg()


def cube(path, of_file, of_band, mapping=None, degrees_of=None):
    y, x = 31e5 - 30 * np.arange(4), 48e4 + 30 * np.arange(4)
    attributes = {"crs": f"EPSG:{of_band}"} | ({"grid_mapping": "proj"} if mapping else {})
    data = xr.Dataset({"red": (("y", "x"), np.ones((4, 4)), attributes)}, {"y": y, "x": x})
    if mapping:
        data["proj"] = (), 0, CRS(mapping).to_cf()
    if degrees_of:
        lon, lat = Transformer.from_crs(degrees_of, 4326, True).transform(*np.meshgrid(x, y))
        data = data.assign_coords(lon=(("y", "x"), lon), lat=(("y", "x"), lat))
    data.assign_attrs(crs=CRS(of_file).to_wkt()).to_netcdf(path)
    return path


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ((32645, 32645), 32645),
        ((32645, 4326), 32645),
        ((4326, 32645), 32645),
        ((32645, 32645, 4326), 32645),
        ((32645, 32644, None, 32645), 32645),
        ((32645, 32645, 32645, 32644), None),
        ((32645, 32644), None),
        ((32644, 32644, 32645), None),
        ((4326, 4326), None),
    ],
)
def test_the_coordinates_settle_an_arrays_system_or_it_is_refused(tmp_path, stated, expected):
    path = cube(tmp_path / "a.nc", *stated)
    if expected:
        assert system_of(path) == expected
    else:
        with pytest.raises(DataError, match=r"a\.nc.*EPSG"):
            system_of(path)


@pytest.mark.parametrize(
    ("crs", "corner"), [(4326, (5e5, 31e5, 10, 10)), (32645, (87, 28, 1e-4, 1e-4))]
)
def test_a_raster_whose_coordinates_cannot_be_its_systems_is_refused(tmp_path, crs, corner):
    write_raster(tmp_path / "a.tif", np.ones((1, 4, 4)), crs=crs, transform=from_origin(*corner))
    with pytest.raises(DataError, match="looks like"):
        system_of(tmp_path / "a.tif")
