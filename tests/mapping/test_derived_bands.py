"""An exported model that needs a layer, and derives bands from it and from the scene."""

import re
import shlex

import numpy as np
import pytest
import rasterio
import shapely
import xarray as xr
from rasterio.transform import Affine, from_origin
from scipy import ndimage

import cryobench
from cryobench.core.errors import CryobenchError
from cryobench.datasets.synthetic import write_raster
from cryobench.inference.exports import open_export
from cryobench.predict.checks import wrong_units
from tests.support.outlines import write_polygons
from tests.support.studies import TinyStudy, run_cli

CRS, GRID, BANDS = "EPSG:32645", from_origin(5e5, 31e5, 10, 10), ["green", "junk", "nir"]
NEW = 5


def write(path, values, transform, names=()):
    write_raster(path, values, names, crs=CRS, transform=transform)
    return path


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Six scenes over one terrain model. A lake is wet and flat, so neither tells it alone."""
    study, rng = TinyStudy.create(tmp_path_factory.mktemp("layers")), np.random.default_rng(0)
    heights = np.float32(4000 + 500 * ndimage.gaussian_filter(rng.normal(size=(1400, 60)), 3))
    write(
        study.folder / "dem.tif",
        heights[None],
        GRID @ Affine.translation(-30, -30) @ Affine.scale(3),
    )
    rows, cols = (np.indices((4000, 98)) - 1 + 30.5) / 3 - 0.5
    fine = ndimage.map_coordinates(heights, [rows, cols], order=1)
    rise = np.hypot(ndimage.sobel(fine, 0), ndimage.sobel(fine, 1))[1:-1, 1:-1] / 80 * 0.9996
    for n in range(NEW + 1):
        image = np.uint16(
            2000 + 4000 * ndimage.gaussian_filter(rng.normal(size=(3, 96, 96)), (0, 4, 4))
        )
        is_lake = (image[0] > image[2]) & (np.degrees(np.arctan(rise[700 * n :][:96])) < 22)
        place = GRID @ Affine.translation(0, 700 * n)
        write(study.folder / (f"images/{n}.tif" if n < NEW else "new.tif"), image, place)
        write(study.folder / f"masks/{n}.tif", np.uint8(is_lake[None]), place)
    declared = {
        **{"images": "images/*.tif", "masks": "masks/{stem}.tif", "bands": BANDS},
        **{"classes": {"land": 0, "lake": 1}, "scale": [1, 7, 1], "omit": ["junk", "elevation"]},
        **{"layers": {"elevation": "dem.tif"}, "derive": ["ndwi", "slope"]},
    }
    study.change(datasets={"lakes": declared}, grid={"encoders": ["forest"]})
    study.run()
    study.command("export", "--dataset", "lakes", "-o", study.folder / "model")
    return study.folder, cryobench.load_model(study.folder / "model"), image, is_lake, place


@pytest.fixture
def mapped(made, monkeypatch):
    """The new scene's probabilities."""
    monkeypatch.chdir(made[0])
    return made[1].predict("new.tif", bands=BANDS, layers={"dem": "dem.tif"}, probabilities=True)


def read(path):
    with rasterio.open(path) as file:
        return file.read()


def test_it_knows_what_it_needs_and_its_card_has_a_command_that_works(made, mapped, tmp_path):
    folder, model, _, is_lake, _ = made
    assert (model.bands, model.layers) == (("green", "nir"), ("elevation",))
    assert np.mean(mapped.argmax(axis=0) == is_lake) > 0.97 > max(is_lake.mean(), 0.9)
    card = (folder / "model/README.md").read_text()
    assert "It derives ndwi = (green - nir) / (green + nir)." in card
    words = shlex.split(re.search("cryobench (predict .*--layer elevation=.*) -o", card)[1])
    assert run_cli(*words, "-o", tmp_path).status == 0
    refusal = run_cli("predict", "model", "new.tif", "-o", tmp_path)
    assert (refusal.status, "--layer elevation=FILE" in refusal.err) == (2, True)
    with pytest.raises(CryobenchError, match="no layer called speed"):
        model.predict("new.tif", layers={"elevation": "dem.tif", "speed": "dem.tif"})


def test_tiles_with_only_the_bands_that_it_uses_join_with_no_seam(made, mapped, tmp_path):
    _, model, image, _, place = made
    tiles = [
        write(
            tmp_path / f"{a}.tif", image[::2, :, a:b], place @ Affine.translation(a, 0), model.bands
        )
        for a, b in ((0, 41), (41, 96))
    ]
    model.write_map(
        tiles, tmp_path / "maps", mosaic=True, probabilities=True, layers={"dem": "dem.tif"}
    )
    np.testing.assert_allclose(read(tmp_path / "maps/mosaic.probabilities.tif"), mapped, atol=1e-3)


def test_an_area_is_mapped_as_that_part_of_the_scene(made, mapped, tmp_path):
    _, model, _, _, place = made
    write_polygons(tmp_path / "area.gpkg", [shapely.box(*place @ (21, 85), *place @ (90, 33))], CRS)
    options = {"bands": BANDS, "layers": {"dem": "dem.tif"}, "area": tmp_path / "area.gpkg"}
    with rasterio.open(model.write_map("new.tif", tmp_path, **options).path) as file:
        found, (col, row) = file.read(1), map(round, ~place @ (file.transform @ (0, 0)))
    part = mapped.argmax(axis=0)[row:, col:][: found.shape[0], : found.shape[1]]
    assert min(row, col) > 0
    assert np.mean(found == part) > 0.99


def test_arrays_and_finer_scenes_get_the_same_slope(made, mapped, tmp_path):
    _, model, image, _, place = made
    dem, expected = {"elevation": "dem.tif"}, mapped.argmax(axis=0)
    x, y = place @ (np.arange(96) + 0.5, np.arange(96) + 0.5)
    cube = xr.Dataset(
        {"green": (("y", "x"), image[0]), "nir": (("y", "x"), image[2])},
        {"y": y, "x": x},
        {"crs": CRS},
    )
    np.testing.assert_array_equal(model.predict(cube, layers=dem), expected)
    finer = write(tmp_path / "a.tif", image.repeat(2, 1).repeat(2, 2), place @ Affine.scale(0.5))
    assert np.mean(model.predict(finer, bands=BANDS, layers=dem)[::2, ::2] == expected) > 0.95
    for rise, wet in ((0.1, True), (0.9, False)):
        ramp = {"elevation": np.indices((96, 96))[0] * 10 * rise}
        found = model.predict(image, bands=BANDS, layers=ramp, pixel_size=10)
        assert np.mean(found == wet * (image[0] > image[2])) > 0.95
    with pytest.raises(CryobenchError, match="--pixel-size"):
        model.predict(image, bands=BANDS, layers=ramp)


def test_an_index_unlike_that_of_training_is_not_taken_for_other_units(made):
    _, record = open_export(made[0] / "model")
    values = np.random.default_rng(0).normal([2000, 2000, 9, 20], [300, 300, 1, 5], (500, 4)).T
    assert wrong_units(record, values) is None
