"""A scene in other units is refused, and one of another pixel size is resampled."""

from types import SimpleNamespace

import numpy as np
import pytest
import rasterio
import torch
from rasterio.transform import from_origin
from scipy import ndimage

import cryobench
from cryobench.core.labels import NO_DATA, Pixels
from cryobench.core.tiling import Box
from cryobench.datasets.synthetic import write_raster
from cryobench.inference import streaming
from cryobench.inference.records import Normalisation
from cryobench.inference.streaming import Rescaled, Strip
from cryobench.predict.checks import wrong_units

RNG = np.random.default_rng(0)
REFLECTANCE = RNG.gamma(3, 900, (3, 4000)).clip(1, 11_000).round()
POWER = RNG.gamma(1.5, 0.06, (1, 4000))
POWER[0, 0] = 20
UNITS = {
    "reflectance x 10,000": REFLECTANCE,
    "fractions": REFLECTANCE / 1e4,
    "8 bits": (REFLECTANCE / 44).round(),
    "16 bits": REFLECTANCE * 5.9,
}
RADAR = {
    "power": POWER,
    "decibels": 10 * np.log10(POWER),
    "8 bits": (POWER**0.5 * 300).round().clip(0, 255),
}


def trained_on(values, names):
    channels = [SimpleNamespace(index=index) for index in range(len(names))]
    return SimpleNamespace(
        bands=names,
        band_ranges=list(zip(values.min(axis=1), values.max(axis=1), strict=True)),
        normalisation=Normalisation(mean=values.mean(axis=1), std=values.std(axis=1)),
        spec=SimpleNamespace(model=SimpleNamespace(encoder=SimpleNamespace(channels=channels))),
        familiar=None,
        origin=None,
    )


@pytest.mark.parametrize(("units", "names"), [(UNITS, ["red", "green", "nir"]), (RADAR, ["VV"])])
def test_any_two_units_are_told_apart(units, names):
    missed = {
        (trained, given)
        for trained in units
        for given in units
        if bool(wrong_units(trained_on(units[trained], names), units[given])) == (trained == given)
    }
    # A dark scene of 16 bits could hold these very values.
    assert missed <= {("16 bits", "reflectance x 10,000")}


@pytest.mark.parametrize(
    "values",
    [
        RNG.normal(9000, 300, (3, 500)),
        RNG.normal([[300], [450], [20]], 8, (3, 500)).round(),
        REFLECTANCE + 1000,
        REFLECTANCE * 0,
    ],
    ids=["cloud", "open water", "haze", "black"],
)
def test_strange_ground_is_not_taken_for_other_units(values):
    assert wrong_units(trained_on(REFLECTANCE, ["red", "green", "nir"]), values) is None


def test_a_valley_of_another_height_is_not_in_other_units():
    model = trained_on(np.vstack([REFLECTANCE[0], REFLECTANCE[1] / 50]), ["red", "elevation"])
    assert wrong_units(model, REFLECTANCE[:2]) is None
    assert "red is from" in wrong_units(model, REFLECTANCE[:2] / 1e4)


@pytest.mark.parametrize(
    ("convert", "sign"),
    [
        (lambda values: values / 1e4, "a scale of 0 to 1"),
        (lambda values: (values / 40).round(), "a smaller scale"),
        (lambda values: (values / 1e4 + 0.2) / 2.75e-5, "Landsat's stored numbers"),
    ],
)
def test_a_scene_in_other_units_is_mapped_only_by_force(
    predict, model, scene, tmp_path, convert, sign
):
    write_raster(tmp_path / "a.tif", values := convert(scene[0]).astype("float32"), scene[1])
    assert sign in predict(tmp_path / "a.tif", "--areas", status=2).err
    assert not list(tmp_path.glob("maps/*"))
    with pytest.raises(cryobench.CryobenchError, match="not in the model's units"):
        cryobench.load_model(model).predict(values, scene[1])
    predict(tmp_path / "a.tif", "--areas", "--force")
    assert "mapped by force" in (tmp_path / "maps/areas.csv").read_text()


def test_one_scene_in_other_units_refuses_a_mosaic(predict, scene, tmp_path):
    for name, west, values in ("a", 0, scene[0]), ("b", 480, scene[0] / 1e4):
        place = {"crs": "EPSG:32645", "transform": from_origin(5e5 + west, 31e5, 10, 10)}
        write_raster(tmp_path / f"{name}.tif", values, scene[1], **place)
    said = predict(tmp_path / "a.tif", tmp_path / "b.tif", "--mosaic", status=2).err
    assert "b.tif is not in the model's units" in said


def rescaled(image, factor):
    labels = np.where(np.isnan(image[0]), NO_DATA, 0).astype(np.uint8)

    def read(box):
        return Pixels(image[:, *box.slices], labels[box.slices])

    return Rescaled(read, image.shape[1:], len(image), factor)


def test_smaller_pixels_are_averaged_over_what_has_data(monkeypatch):
    monkeypatch.setattr(streaming, "SIDE", 12)
    image = RNG.random((2, 30, 42), np.float32)
    image[:, :3, :4] = np.nan
    found = rescaled(image, 1 / 3).read(Box(0, 0, 10, 14))
    blocks = np.ma.masked_invalid(image).reshape(2, 10, 3, 14, 3).mean(axis=(2, 4))
    np.testing.assert_allclose(found.image, blocks.filled(0), rtol=1e-5)
    assert np.argwhere(found.labels == NO_DATA).tolist() == [[0, 0]]


def test_larger_pixels_are_interpolated(monkeypatch):
    monkeypatch.setattr(streaming, "SIDE", 16)
    image, box = RNG.random((1, 12, 20), np.float32), Box(3, 0, 27, 45)
    expected = ndimage.zoom(image[0], 2.5, order=1, mode="nearest", grid_mode=True)
    found = rescaled(image, 2.5).read(box).image[0]
    np.testing.assert_allclose(found, expected[box.slices], rtol=1e-5)


@pytest.mark.parametrize("factor", [0.01, 0.37, 2.6])
def test_every_pixel_gets_the_logits_of_its_own_place_once(factor):
    scene, found = rescaled(np.zeros((1, 50, 71), np.float32), factor), np.zeros((2, 50, 71))
    places = (np.indices(scene.shape) + 0.5) / np.reshape(scene.shape, (2, 1, 1))
    height, width = scene.shape
    boxes = [Box(top, 0, min(7, height - top), width) for top in range(0, height, 7)]
    strips = (Strip(box, None, torch.as_tensor(places[:, *box.slices])) for box in boxes)
    for strip in scene.on_own_grid(strips):
        found[:, *strip.box.slices] += strip.logits.numpy()
    expected = (np.indices((50, 71)) + 0.5) / np.reshape((50, 71), (2, 1, 1))
    np.testing.assert_allclose(found, expected, atol=0.501 / height)
    np.testing.assert_allclose(
        found[1, :, 2:-2], expected[1, :, 2:-2], atol=0.5 * (factor < 0.1) + 1e-9
    )


def test_a_finer_copy_of_a_scene_gives_its_map_on_the_finer_grid(predict, scene, tmp_path):
    for name, times in ("own", 1), ("fine", 3):
        place = {"crs": "EPSG:32645", "transform": from_origin(5e5, 31e5, 10 / times, 10 / times)}
        values = scene[0].repeat(times, 1).repeat(times, 2)
        write_raster(tmp_path / f"{name}.tif", values, scene[1], **place)
    said = predict(tmp_path / "own.tif", tmp_path / "fine.tif", "--probabilities").err
    assert said.count("resampled") == 1
    with (
        rasterio.open(tmp_path / "maps/own.probabilities.tif") as own,
        rasterio.open(tmp_path / "maps/fine.probabilities.tif") as fine,
    ):
        assert fine.transform == place["transform"]
        np.testing.assert_allclose(fine.read()[:, 1::3, 1::3], own.read(), atol=1e-3)


def test_pixels_that_are_far_too_large_are_refused(predict, scene, tmp_path):
    write_raster(tmp_path / "a.tif", *scene)
    assert "limit is 20 times" in predict(tmp_path / "a.tif", "--pixel-size", 500, status=2).err
