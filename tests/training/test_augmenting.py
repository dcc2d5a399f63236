from collections import Counter
from types import SimpleNamespace
from typing import Annotated

import numpy as np
import pytest
import torch
from scipy import ndimage

from cryobench.config.training import Augmentation, AugmentSettings, AugmentSpec
from cryobench.core.bands import band_kind
from cryobench.core.labels import IGNORED, NO_DATA, Pixels
from cryobench.core.tiling import Box
from cryobench.inference.records import Normalisation
from cryobench.models.spec import DataSpec
from cryobench.training import transforms
from cryobench.training.sampler import Cropper
from tests.support.toys import unchanged

EVERYTHING = AugmentSettings(flips=True, scale=0.3, gain=0.2, offset=0.5, speckle=0.25)


class Held:
    """Both a tile and, as `Patches`, its reader."""

    corrections = ()

    def __init__(self, image, labels):
        self.pixels = Pixels(image.astype(np.float32), labels.astype(np.uint8))
        self.class_pixels = [int((labels == index).sum()) for index in range(2)]

    @staticmethod
    def read(tile):
        return tile.pixels


def crops_of(tiles, window, number, **spec):
    data = DataSpec(train="", val="", statistics="", **spec)
    cropper = Cropper(Held, tiles, unchanged(len(tiles[0].pixels.image), window), data)
    rng = np.random.default_rng(0)
    return [cropper.crop(tiles[0], rng) for _ in range(number)]


def augmented(crop, spec, usual, seed=0):
    inputs = SimpleNamespace(normalisation=usual)
    crop = transforms.resized(crop, crop.labels.shape)
    return transforms.augmented(crop, spec, inputs, np.random.default_rng(seed)).image


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("optical", ["red", "B02", "b8a", "NIR", "swir16", "pan", "Gray"]),
        ("thermal", ["TIR", "lwir11", "thermal"]),
        ("radar", ["VV", "hh", "sigma0_VH", "SAR", "VV_dB"]),
        ("terrain", ["DEM", "elevation", "Slope"]),
        ("direction", ["aspect", "cos aspect", "hillshade", "vx", "velocity_y"]),
        ("other", ["NDWI", "coherence", "velocity", "band_1"]),
    ],
)
def test_a_bands_name_says_what_it_measures(kind, names):
    assert {band_kind(name) for name in names} == {kind}


def test_each_change_goes_only_to_the_bands_that_it_suits():
    spec = AugmentSpec.of(EVERYTHING, ["red", "VV", "DEM", "nir", "ndwi"])
    assert (spec.sensors, spec.radar, spec.flips, spec.scale) == (((0, 3), (1,)), (1,), True, 0)
    assert AugmentSpec.of(EVERYTHING, ["aspect", "DEM"]) == AugmentSpec()


def test_gain_and_offset_are_shared_by_a_sensors_bands_and_leave_terrain_alone():
    spec = AugmentSpec.of(EVERYTHING.model_copy(update={"flips": False}), ["red", "nir", "DEM"])
    usual = Normalisation(mean=[100, 3000, 5000], std=[10, 500, 800])
    deviations = np.random.default_rng(0).normal(size=(1, 8, 8))
    mean, std = (np.reshape(values, (3, 1, 1)) for values in (usual.mean, usual.std))
    crop = Pixels((mean + std * deviations).astype(np.float32), np.zeros((8, 8), np.uint8))
    fits = []
    for seed in range(200):
        image = augmented(crop, spec, usual, seed)
        red, nir, _ = (image - mean) / std
        np.testing.assert_allclose(red, nir, atol=1e-5)
        np.testing.assert_array_equal(image[2], crop.image[2])
        fits.append(np.polyfit(deviations.ravel(), red.ravel(), 1))
    np.testing.assert_allclose(np.min(fits, axis=0), [1 / 1.2, -0.5], atol=0.02)
    np.testing.assert_allclose(np.max(fits, axis=0), [1.2, 0.5], atol=0.02)


@pytest.mark.parametrize("value", [0.05, -13.0])
def test_speckle_has_the_same_power_statistics_in_decibels(value):
    crop = Pixels(np.full((1, 300, 300), value, np.float32), np.zeros((300, 300), np.uint8))
    spec, usual = AugmentSpec(speckle=0.25, radar=(0,)), Normalisation(mean=[value], std=[1])
    image = augmented(crop, spec, usual)
    ratio = image / value if value > 0 else 10 ** ((image - value) / 10)
    assert (ratio.mean(), ratio.std()) == pytest.approx((1, 0.25), abs=0.005)


@pytest.mark.parametrize(("window", "views"), [((6, 6), 8), ((4, 6), 4)])
def test_flips_give_every_view_with_the_labels_in_place(window, views):
    image = np.arange(np.prod(window)).reshape(1, *window)
    crops = crops_of([Held(image, image[0] % 5 == 0)], window, 100, augment=AugmentSpec(flips=True))
    turns = [np.rot90(side, k) for side in (image[0], image[0].T) for k in range(4)]
    expected = {turn.astype(np.float32).tobytes() for turn in turns if turn.shape == window}
    assert {crop.image.tobytes() for crop in crops} == expected
    assert len(expected) == views
    assert all((crop.labels == (crop.image[0] % 5 == 0)).all() for crop in crops)


def test_scaling_blends_no_label_and_no_fill_value():
    labels = np.zeros((96, 96), np.uint8)
    labels[30:60], labels[:, 40:50], labels[:, 60:64] = 1, NO_DATA, IGNORED
    image = np.where(labels == NO_DATA, -9999, 7)[None]
    crops = crops_of([Held(image, labels)], (48, 48), 200, augment=AugmentSpec(scale=0.5))
    for crop in crops:
        assert set(np.unique(crop.labels)) <= {0, 1, NO_DATA, IGNORED}
        np.testing.assert_allclose(crop.image[0, crop.labels != NO_DATA], 7, rtol=1e-5)
    is_whole = [crop for crop in crops if NO_DATA not in crop.labels[0, [0, -1]]]
    widths = {int((crop.labels[0] == NO_DATA).sum()) for crop in is_whole} - {0}
    assert min(widths) in (6, 7)
    assert max(widths) in (14, 15)


def test_a_scaled_image_stays_under_its_labels():
    labels = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(96, 96)), 6) > 0
    spec = AugmentSpec(scale=0.5, flips=True)
    for crop in crops_of([Held(labels[None], labels)], (48, 48), 30, augment=spec):
        assert ((crop.image[0] > 0.5) == crop.labels).mean() > 0.985


@pytest.mark.parametrize("share", [0.3, 1])
def test_the_asked_share_of_crops_finds_a_pond_in_another_tile(share):
    empty, pond = np.zeros((2, 100, 100))
    pond[97:, :2] = 1
    tiles = [Held(empty[None], empty), Held(pond[None], pond)]
    crops = crops_of(tiles, (16, 16), 1000, rare_crops=share)
    assert np.mean([crop.labels.any() for crop in crops]) == pytest.approx(share, abs=0.04)
    assert {crop.labels.shape for crop in crops} == {(16, 16)}


def test_crops_can_be_kept_off_ground_without_labels():
    labels = np.full((100, 100), NO_DATA)
    labels[90:, 40:50] = 0
    tile = Held(np.ones((1, 100, 100)), labels)
    tile.box = Box(0, 0, 100, 100)
    aimed, plain = (crops_of([tile], (16, 16), 2000, labelled_crops=on) for on in (True, False))
    assert all((crop.labels == 0).any() for crop in aimed)
    # Corners in 10 of 85 rows and 25 of 85 columns reach the labels.
    assert np.mean([(crop.labels == 0).any() for crop in plain]) == pytest.approx(0.035, abs=0.012)


def test_dropout_gives_a_whole_kind_of_band_its_mean():
    spec = AugmentSpec.of(AugmentSettings(dropout=0.25), ["VV", "red", "tir", "VH"])
    usual = Normalisation(mean=[1, 2, 3, 4], std=[1] * 4)
    crop = Pixels(np.full((4, 2, 2), 9), np.zeros((2, 2), np.uint8))
    found = Counter(tuple(augmented(crop, spec, usual, seed)[:, 0, 0]) for seed in range(1600))
    expected = {(9, 9, 9, 9): 900, (1, 9, 9, 4): 300, (9, 9, 3, 9): 300, (1, 9, 3, 4): 100}
    assert found == pytest.approx(expected, abs=50)


def test_a_new_augmentation_moves_no_key_and_no_random_stream_until_it_is_used(monkeypatch):
    class Extended(AugmentSpec):
        noise: Annotated[float, Augmentation("noise of {} %", changes="radar")] = 0

    def noise(crop, spec, inputs, rng):
        crop.image[list(spec.radar)] += rng.normal(0, spec.noise, crop.labels.shape)
        return crop

    def outcome(spec):
        tile = Held(np.random.default_rng(0).random((2, 40, 40)), np.zeros((40, 40)))
        images = [crop.image for crop in crops_of([tile], (32, 32), 3, augment=spec)]
        return spec.model_dump(mode="json", exclude_defaults=True), np.stack(images)

    bands = ["red", "VV"]
    keyed, images = outcome(AugmentSpec.of(EVERYTHING, bands))
    monkeypatch.setitem(transforms.TRANSFORMS, noise, ("noise",))
    for amount, own_bands in (0, bands), (0.1, ["red", "nir"]):
        wanted = Extended(**dict(EVERYTHING), noise=amount)
        assert "noise" not in outcome(Extended.of(wanted, own_bands))[0]
    idle = outcome(Extended.of(Extended(**dict(EVERYTHING)), bands))
    assert idle[0] == keyed
    np.testing.assert_array_equal(idle[1], images)

    used = outcome(Extended.of(Extended(**dict(EVERYTHING), noise=0.1), bands))
    assert used[0] == keyed | {"noise": 0.1}
    assert (used[1] - images)[0].std(axis=(1, 2)) == pytest.approx([0, 0.1], abs=0.01)


def test_every_declared_augmentation_is_carried_out():
    done = {name for settings in transforms.TRANSFORMS.values() for name in settings}
    # The sampler zooms as it cuts.
    amounts = AugmentSettings.model_fields.keys() - {"scale_terrain"}
    assert done | {"scale"} == amounts == set(AugmentSpec.declared())


@pytest.mark.parametrize("shape", [(32, 32), (7, 90), (21, 20), (43, 64), (1, 61), (86, 13)])
def test_a_zoom_is_torchs_antialiased_interpolation(shape):
    image = np.random.default_rng(0).integers(1, 9999, (3, 43, 61), np.uint16)
    found = transforms.resized(Pixels(image, np.zeros((43, 61), np.uint8)), shape).image
    exact = torch.tensor(image[None], dtype=torch.float64)
    expected = torch.nn.functional.interpolate(exact, shape, mode="bilinear", antialias=True)
    np.testing.assert_allclose(found, expected[0], rtol=1e-6)
