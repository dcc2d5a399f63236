"""The share of a scene that is unlike any pixel in training."""

import json
import shutil

import numpy as np
import pytest
import rasterio

import cryobench
from cryobench.inference.distribution import WARN_SHARE, TrainingDistribution, judged_bands
from tests.fakes.products import write_band
from tests.support.studies import rewrite_record

WARNING = "unlike any in training"


def test_a_pixel_within_each_bands_range_can_still_be_unfamiliar():
    rng = np.random.default_rng(0)
    snow, rock = rng.normal((9000, 500), 200, (5000, 2)), rng.normal((2000, 4000), 200, (5000, 2))
    sample = np.concatenate([snow, rock])
    familiar = TrainingDistribution.of(sample, [0, 1], sample.std(axis=0))
    cloud = np.tile((9000, 4000), (100, 1))
    assert familiar.share_outside(np.concatenate([snow[:150], rock[:150], cloud]).T) == 0.25


def test_terrain_and_unused_bands_are_not_judged():
    assert judged_bands(["red", "DEM", "nir", "slope", "B1"], [3, 2, 1, 0, 2]) == [0, 2]


@pytest.fixture
def mapped(model, scene, tmp_path):
    def mapped(name, values):
        image = write_band(tmp_path / f"{name}.tif", values, 10, names=scene[1])
        return cryobench.load_model(model).write_map(image, tmp_path / "maps")

    return mapped


def test_a_cloud_and_an_offset_are_reported_and_a_clear_scene_is_not(scene, mapped):
    clear, cloudy = scene[0], scene[0].copy()
    cloudy[:, :12] = 6000
    assert mapped("clear", clear).warnings == []
    found = mapped("cloudy", cloudy)
    assert found.unfamiliar == pytest.approx(0.25, abs=0.01)
    assert any(f"25 % of its pixels are {WARNING}" in warning for warning in found.warnings)
    assert "out of distribution" in [one.code for one in found.diagnostics]
    with rasterio.open(found.path) as file:
        assert float(file.tags()["UNFAMILIAR"]) == pytest.approx(0.25, abs=0.01)
    assert WARNING in " ".join(mapped("offset", clear + 1000).warnings)


def test_a_model_without_the_record_keeps_its_other_checks(model, scene, mapped):
    record = json.loads((model / "model.json").read_text())
    del record["familiar"]
    rewrite_record(model / "model.json", record)
    found = mapped("scaled", scene[0] * 4.0)
    assert found.unfamiliar is None
    assert ["Check their units" in warning for warning in found.warnings] == [True]


def test_an_export_without_patches_says_what_it_lacks(learned):
    shutil.rmtree(learned.store / "patches")
    said = learned.command("export", "--dataset", "lakes", "-o", learned.folder / "model").err
    assert "run `cryobench patch` and export again" in said


def test_real_cloud_over_greenland_is_unlike_its_clear_snow(real_data):
    [folder] = real_data("products").glob("LC08*")
    *bands, quality = (
        rasterio.open(next(folder.glob(f"*_{name}.TIF"))).read(1)
        for name in (*(f"B{number}" for number in range(2, 8)), "QA_PIXEL")
    )
    values, is_clear = np.array(bands, float), quality & 0b11111 == 0
    is_learned = np.indices(quality.shape)[0] // 32 % 2 == 0
    sample = values[:, is_clear & is_learned].T
    familiar = TrainingDistribution.of(sample, range(6), sample.std(axis=0))
    assert familiar.share_outside(values[:, is_clear & ~is_learned]) < WARN_SHARE
    assert familiar.share_outside(values[:, quality & 0b1000 > 0]) > 0.5
    assert familiar.share_outside(values[:, is_clear & ~is_learned] + 1000 / 0.275) > WARN_SHARE
