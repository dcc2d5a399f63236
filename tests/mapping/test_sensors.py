"""A model is given each sensor's values in the units of its training."""

from contextlib import chdir

import numpy as np
import pytest
import rasterio

import cryobench
from cryobench.core.errors import CryobenchError
from cryobench.core.tiling import Box
from cryobench.experiment import fitting
from cryobench.inference.exports import open_export
from cryobench.predict.scenes import ReadOptions, find_scenes, open_for_model
from tests.fakes.products import (
    backscatter,
    counts,
    hyp3_id,
    lake_scene,
    write_band,
    write_hls,
    write_hyp3,
    write_planet,
)
from tests.support.folders import UserFolder

(POWER, LAKE), REFLECTANCE = backscatter(9), lake_scene(9)[0]
TOP = np.indices((48, 48))[0] < 6


def settings_of(folder, write, encoder="threshold", metres=30, **declaration):
    """`write` makes a scene from a seed, and gives the name of its mask."""
    for seed in range(3):
        write_band(folder / f"masks/{write(seed)}.tif", lake_scene(seed)[1], metres)
    labels = {"masks": "masks/{stem}.tif", "classes": {"ice": 0, "lake": 1}}
    grid = {"datasets": ["own"], "encoders": [encoder]}
    return {"device": "cpu", "grid": grid, "datasets": {"own": labels | declaration}}


def trained(folder, write, **declaration):
    settings = settings_of(folder, write, **declaration)
    with chdir(folder):
        cryobench.run(settings)
        cryobench.export(settings, "own", "model")
    return folder / "model"


def seen(model, *files, **reading):
    """The values that it is given, and where they are hidden."""
    record = open_export(model)[1]
    [listed] = find_scenes(files, record, stack=len(files) > 1)
    with open_for_model(listed, record, ReadOptions(**reading)) as scene:
        return scene.values(Box(0, 0, *scene.shape))


def radar(folder, scales):
    def write(seed):
        name = hyp3_id(scales[seed], 10 + seed)
        write_hyp3(folder / "scenes", name, backscatter(seed)[0])
        return name

    return write


@pytest.mark.parametrize(
    ("scales", "declaration", "expected"),
    [
        ("pad", {"images": "scenes/*"}, POWER),
        ("pad", {"images": "scenes/*", "derive": ["decibels"]}, 10 * np.log10(POWER)),
        ("aaa", {"images": "scenes/{stem}_{band}.tif", "scale": 100}, 100 * np.sqrt(POWER)),
    ],
)
def test_radar_products_are_put_in_the_units_of_training(tmp_path, scales, declaration, expected):
    model = trained(tmp_path, radar(tmp_path, scales), bands=["VV", "VH"], **declaration)
    for scale in "pad":
        folder = write_hyp3(tmp_path / scale, hyp3_id(scale), POWER, 1 + 4 * TOP.astype("u1"))
        values, hidden = seen(model, folder)
        np.testing.assert_allclose(values[:, ~TOP], expected[:, ~TOP], rtol=1e-4)
        assert (hidden == TOP).all()
    with rasterio.open(cryobench.load_model(model).write_map(folder, tmp_path / "m").path) as file:
        assert (file.read(1) == np.where(TOP, 255, LAKE)).all()


def test_a_plain_radar_file_is_refused_in_other_units(tmp_path):
    model = trained(tmp_path, radar(tmp_path, "ppp"), images="scenes/*_VV.tif", bands=["sar"])
    own, other = (write_band(tmp_path / f"{hyp3_id(s)}_VV.tif", POWER[0]) for s in "pa")
    assert (seen(model, own)[0] == POWER[:1]).all()
    with pytest.raises(CryobenchError, match="is in amplitude"):
        seen(model, other.rename(f"{other}_clipped_to_imja.tif"))


def test_a_model_of_unknown_linear_units_is_not_given_a_guess_at_amplitude(tmp_path):
    def write(seed):
        write_band(tmp_path / f"scenes/{seed}.tif", backscatter(seed)[0])
        return seed

    model = trained(tmp_path, write, images="scenes/*", bands=["VV", "VH"])
    decibels, amplitude = (write_hyp3(tmp_path / s, hyp3_id(s), POWER) for s in "da")
    np.testing.assert_allclose(seen(model, decibels)[0], POWER, rtol=1e-4)
    with pytest.raises(CryobenchError, match="may have been in power"):
        seen(model, amplitude)
    files = sorted(amplitude.glob("*_V?.tif"))
    assert (seen(model, *files, bands=["VH", "VV"])[0] == np.sqrt(POWER)).all()


def test_plain_radar_files_in_two_units_are_no_dataset(tmp_path):
    settings_of(tmp_path, radar(tmp_path, "ppa"))
    with pytest.raises(CryobenchError, match="in amplitude"):
        UserFolder(tmp_path).manifest(images="scenes/{stem}_VV.tif", bands=["VV"])


def test_a_model_of_hls_band_files_maps_both_kinds_of_granule(tmp_path):
    def write(seed):
        name = f"HLS.L30.T45RVL.202022{seed}T044701.v2.0"
        write_hls(tmp_path / "scenes", name, lake_scene(seed)[0])
        return name

    model = trained(tmp_path, write, images="scenes/{stem}.{band}.tif", bands=["B03", "B05"])
    for kind in ("S30", "L30"):
        name = f"HLS.{kind}.T45RVL.2020228T044701.v2.0"
        values, hidden = seen(model, write_hls(tmp_path / kind, name, REFLECTANCE, 2 * TOP))
        np.testing.assert_allclose(values, REFLECTANCE[[1, 3]], atol=1e-4)
        assert (hidden == TOP).all()
    files = [tmp_path / kind / f"{name}.{band}.tif" for band in ("B03", "B05")]
    assert (seen(model, *files, bands=["B03", "B05"])[1] == TOP).all()


def test_a_model_of_plain_rasters_reads_planets_file_as_one(tmp_path):
    def write(seed):
        write_band(tmp_path / f"scenes/{seed}.tif", counts(lake_scene(seed)[0][:4] * 1e4))
        return seed

    bands = ["red", "green", "blue", "nir"]
    model = trained(tmp_path, write, images="scenes/*", bands=bands, scale=1e-4)
    file = write_planet(tmp_path, "20200815_041500_0f4e", REFLECTANCE[:4] * 1e4, cloud=TOP)
    for reading, order in (({}, [2, 1, 0, 3]), ({"bands": bands}, [0, 1, 2, 3])):
        values, hidden = seen(model, file, **reading)
        np.testing.assert_allclose(values, REFLECTANCE[order], atol=1e-4)
        assert (hidden == TOP).all()


@pytest.mark.parametrize("start", ["tile", "20200815_041500_0f4e_3B_AnalyticMS_SR"])
def test_numbers_of_an_unknown_numbering_are_not_read_in_silence(tmp_path, start):
    folder = UserFolder(tmp_path)
    folder.scenes([f"{start}{n}" for n in range(3)], np.ones((4, 8, 8), np.uint16))
    found = folder.manifest(bands=["B1", "B2", "B3", "B4"]).diagnostics
    assert any("B4 as red" in own.message for own in found)


def test_linear_backscatter_does_not_pass_for_decibels(tmp_path, monkeypatch):
    own = {"images": "scenes/*", "bands": ["VV", "VH"]}
    settings = settings_of(tmp_path, radar(tmp_path, "ppp"), "galileo_nano", **own)
    settings["encoders"] = {"galileo_nano": {"weights": "random", "normalisation": "pretraining"}}
    settings |= {"train": {"epochs": 1, "crop": 32}, "model": {"decoder_channels": 8}}
    with chdir(tmp_path):
        [refused] = cryobench.run(settings).cells
        assert refused["status"] == "failed"
        assert "derive: [decibels]" in str(refused)
        with monkeypatch.context() as earlier_version:
            earlier_version.setattr(fitting, "check_units", lambda *_: None)
            cryobench.run(settings)
        assert "not in decibels" in str(cryobench.run(settings).cells[0]["warnings"])
        settings["datasets"]["own"]["derive"] = ["decibels"]
        assert "decibels" not in str(cryobench.run(settings).cells[0]["warnings"])
