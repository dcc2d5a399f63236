"""Maps of products and labelled arrays, by a model that was trained on Landsat 7."""

import csv
import json
import re
import shlex
import shutil
from contextlib import chdir
from dataclasses import replace
from datetime import date
from functools import partial

import numpy as np
import pytest
import rasterio
import rioxarray
import xarray as xr

import cryobench
from cryobench.core.errors import CryobenchError
from cryobench.core.labels import NO_DATA
from cryobench.geo import sensors
from cryobench.geo.sensors.declaration import NamedFiles, Quality, Sensor, by_bit
from tests.fakes import arrays
from tests.fakes.products import (
    COMMON,
    QA,
    archive,
    counts,
    lake_scene,
    landsat_id,
    write_band,
    write_item,
    write_landsat,
    write_safe,
)
from tests.support.folders import UserFolder
from tests.support.servers import serving_ranges
from tests.support.sharing import made_once
from tests.support.studies import rewrite_record, run_cli

REFLECTANCE, LAKE = lake_scene(9)


def train(folder, **declaration):
    for seed in range(5):
        reflectance, lake = lake_scene(seed)
        name = landsat_id("LE07", row=40 + seed)
        write_landsat(folder / "scenes", name, reflectance)
        write_band(folder / f"masks/{name}.tif", lake)
    labels = {"masks": folder / "masks/{stem}.tif", "classes": {"ice": 0, "lake": 1}}
    settings = {
        "device": "cpu",
        "grid": {"datasets": ["own"], "encoders": ["unet"]},
        "train": {"epochs": 40, "batch_size": 3, "lr": 0.03, "eval_interval": 20, "crop": 48},
        "model": {"unet_width": 4},
        "datasets": {"own": labels | declaration},
    }
    with chdir(folder):
        assert cryobench.run(settings).cells[0]["miou"] > 95
        cryobench.export(settings, "own", "model")


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    bands = ["red", "green", "blue", "nir"]
    make = partial(train, images="scenes/*", bands=bands)
    return made_once(tmp_path_factory, "landsat", make) / "model"


@pytest.fixture(scope="module")
def raw_model(tmp_path_factory):
    """Trained on the band files as plain rasters."""
    by_band = {"images": "scenes/*_SR_{band}.TIF", "bands": ["B1", "B2", "B3", "B4"]}
    return made_once(tmp_path_factory, "landsat-raw", partial(train, **by_band)) / "model"


@pytest.fixture
def loaded(model):
    return cryobench.load_model(model)


@pytest.mark.parametrize("fixture", ["model_folder", "raw_model"])
def test_the_cards_command_maps_a_training_scene(fixture, request, tmp_path):
    folder = request.getfixturevalue(fixture)
    lines = (folder / "README.md").read_text().splitlines()
    [words] = (shlex.split(line) for line in lines if line.startswith("cryobench predict"))
    with chdir(folder.parent):
        outcome = run_cli(*words[1:-1], tmp_path)
    assert outcome.status == 0, outcome.err
    [made] = tmp_path.glob("*.tif")
    assert np.mean(mapped(made) == lake_scene(0)[1]) > 0.95


def edit_record(model, change):
    record = json.loads((model / "model.json").read_text())
    change(record)
    rewrite_record(model / "model.json", record)


def mapped(path):
    with rasterio.open(path) as file:
        return file.read(1)


def assert_is_the_lake(classes, least=0.99):
    assert np.mean(np.asarray(classes) == LAKE) > least


def areas(folder):
    with (folder / "maps/areas.csv").open(newline="") as file:
        return {row["scene"]: row for row in csv.DictReader(file)}


def test_many_products_of_many_sensors_at_once(predict, tmp_path):
    scenes, own, other = tmp_path / "scenes", landsat_id("LE07"), landsat_id("LC08")
    for name in (own, other):
        write_landsat(scenes, name, REFLECTANCE)
    write_landsat(scenes, landsat_id("LC09"), REFLECTANCE, bands=["red", "blue"])
    archive(safe := write_safe(tmp_path, REFLECTANCE), scenes / "download.zip")
    write_item(tmp_path, "item", REFLECTANCE)
    with serving_ranges(tmp_path) as host:
        given = *sorted(scenes.iterdir()), f"{host}/item.json", f"{host}/absent.json"
        outcome = predict(*given, "--areas", status=1)
    assert "2 scenes of 6 could not be mapped" in outcome.err
    assert outcome.out.count("; 100 % observed") == 4
    rows = areas(tmp_path)
    assert {name: row["date"] for name, row in rows.items()} == {
        **dict.fromkeys((own, other), "2020-08-15"),
        **dict.fromkeys((safe.stem, "item"), "2022-08-15"),
    }
    for name, row in rows.items():
        # Sentinel-2's is mapped at the model's 30 m, which blunts the shore.
        assert_is_the_lake(mapped(tmp_path / f"maps/{name}.tif"), 0.99 if "L2SP" in name else 0.95)
        assert ("the sensor differs" in row["warnings"]) == (name != own)
    assert rows[own]["warnings"] == ""
    # The same product in another packaging replaces its map.
    predict(safe)


def test_cloud_is_unobserved_and_the_collar_is_not_counted(predict, loaded, tmp_path):
    qa = np.full((48, 48), QA["clear"])
    qa[:8], qa[20], qa[30:34], qa[34] = QA["fill"], QA["fill"], QA["cloud"], QA["shadow"]
    scene = write_landsat(tmp_path / "a", name := landsat_id("LE07"), REFLECTANCE, qa)
    own = write_band(tmp_path / f"{name}_cloud.tif", np.uint8(np.indices((48, 48))[0] == 40))
    for options, hidden in (
        ((), [20, 30, 31, 32, 33, 34]),
        (("--clouds", "shadow"), [20, 34]),
        (("--clouds", "none"), [20]),
        (("--cloud-mask", tmp_path / "{stem}_cloud.tif"), [20, 40]),
    ):
        share = 1 - len(hidden) / 40
        assert f"; {100 * share:.1f} % observed" in predict(scene, "--areas", *options).out
        classes = mapped(tmp_path / f"maps/{name}.tif")
        assert np.flatnonzero((classes == 255).any(axis=1)).tolist() == [*range(8), *hidden]
        assert float(areas(tmp_path)[name]["observed"]) == pytest.approx(share)
    made = loaded.write_map(scene, tmp_path / "maps", clouds=["shadow"], cloud_mask=own)
    assert (made.date, made.observed) == (date(2020, 8, 15), pytest.approx(37 / 40))
    assert "Did you mean 'cloud'" in predict(scene, "--clouds", "clouds", status=2).err


def test_nothing_clear_is_said_and_a_model_remembers_its_flags(predict, model, tmp_path):
    scene = write_landsat(tmp_path / "a", name := landsat_id("LE07"), REFLECTANCE, "cloud")
    assert "no clear pixel" in predict(scene, "--areas", "--quicklook", "--polygons").err
    assert (areas(tmp_path)[name]["observed"], areas(tmp_path)[name]["share"]) == ("0.0", "")
    edit_record(model, lambda record: record["origin"].update(clouds=["shadow"]))
    predict(scene)
    assert_is_the_lake(mapped(tmp_path / f"maps/{name}.tif"))


def test_greenland(model, real_data, tmp_path):
    # Its pixels are over 400 m wide, and at the model's 30 m it would take a minute.
    edit_record(model, lambda record: record.update(pixel_metres=[30, 400]))
    made = cryobench.load_model(model).write_map(
        next(real_data("products").glob("LC08*")), tmp_path
    )
    assert (sum(made.pixels.values()), made.date) == (53_794, date(2015, 7, 10))
    assert made.observed == pytest.approx(53_794 / 137_372, abs=0.003)


def test_a_model_of_reflectance_never_gets_digital_numbers(predict, tmp_path):
    scene = write_landsat(tmp_path / "1", landsat_id("LE07", 1), REFLECTANCE, mtl=None)
    assert "has no MTL file" in predict(scene, status=2).err
    scene = write_landsat(tmp_path / "2", name := landsat_id("LE07"), REFLECTANCE)
    files = [scene / f"{name}_SR_B{n}.TIF" for n in (3, 2, 1, 4)]
    predict(*files, "--stack", "--bands", "red,green,blue,nir")
    assert_is_the_lake(mapped(tmp_path / f"maps/{name}.tif"))


def test_a_model_of_digital_numbers_gets_them_or_refuses(raw_model, tmp_path):
    model = cryobench.load_model(raw_model)
    scene = write_landsat(tmp_path / "7", name := landsat_id("LE07"), REFLECTANCE)
    files = [scene / f"{name}_SR_B{n}.TIF" for n in (1, 2, 3, 4)]
    expected = model.predict(files, "B1,B2,B3,B4", probabilities=True)
    assert_is_the_lake(expected.argmax(axis=0))
    other = write_landsat(tmp_path / "8", landsat_id("LC08"), REFLECTANCE)
    copy = shutil.copytree(raw_model, tmp_path / "model")
    # So that Sentinel-2's smaller pixels are not resampled.
    edit_record(copy, lambda record: record.update(pixel_metres=[10, 30]))
    for product in (scene, other, write_safe(tmp_path, REFLECTANCE)):
        found = cryobench.load_model(copy).predict(product, probabilities=True)
        np.testing.assert_allclose(found, expected, atol=0.01)

    edit_record(copy, lambda record: record["origin"].update(levels=[1]))
    assert "cannot be put in the units" in run_cli("predict", copy, other, "-o", tmp_path).err
    # As it would be without a record of its origin.
    edit_record(copy, lambda record: record.pop("origin"))
    found = cryobench.load_model(copy).predict(files, "B1,B2,B3,B4", probabilities=True)
    np.testing.assert_array_equal(found, expected)


def test_a_model_whose_units_are_not_known_warns(predict, model, tmp_path):
    edit_record(model, lambda record: record.pop("origin"))
    scene = write_landsat(tmp_path / "a", landsat_id("LE07"), REFLECTANCE)
    assert "units are not known" in predict(scene).err


def test_a_stack_named_after_landsat_has_its_numbers(loaded, tmp_path):
    names = ["B1", "B2", "B3", "B4", "B5", "B7"]
    stack = write_band(
        tmp_path / "LE07_140041_20001030.tif", counts(REFLECTANCE * 1e4), names=names
    )
    expected = loaded.predict(counts(REFLECTANCE * 1e4), COMMON, probabilities=True)
    np.testing.assert_array_equal(loaded.predict(stack, probabilities=True), expected)
    assert loaded.write_map(stack, tmp_path / "maps").date == date(2000, 10, 30)


def test_bands_say_what_a_landsat_files_bare_numbers_are(loaded, tmp_path):
    values = counts(REFLECTANCE[:4] * 1e4)
    stack = write_band(tmp_path / "LC08_export.tif", values, names=["b1", "b2", "b3", "b4"])
    expected = loaded.predict(values, COMMON[:4], probabilities=True)
    for given in (COMMON[:4], ["B2", "B3", "B4", "B5"]):
        np.testing.assert_array_equal(loaded.predict(stack, given, probabilities=True), expected)


def test_an_item_is_sentinel_2s_by_its_platform_or_esas_id_and_not_by_a_word_in_its_name():
    assert sensors.sensor_of_item("sentinel2_median_2020", "").name == ""
    assert sensors.sensor_of_item("median_2020", "sentinel-2b").name == "Sentinel-2"
    assert sensors.sensor_of_item("S2B_45RVL_20201001_0_L2A", "").name == "Sentinel-2"


def toy_reflectance(product, metadata):
    gain = json.loads(metadata.content)["gain"]
    return replace(product.rescaled(gain * 1e4, 0), units="reflectance")


TOY = Sensor(
    name="Toy 1",
    in_names=r"^TOY1_",
    dates_in_names={r"^TOY1_(\d{7})": "%Y%j"},
    bands={"B1": "nir", "B2": "red", "B3": "green", "B4": "blue"},
    layout=NamedFiles(
        re.compile(r"(?P<id>TOY1_\d{7})\.(?P<part>B\d|sky|info)(?P<ending>\.\w+)"),
        toy_reflectance,
        folder=r"TOY1_\d{7}",
        contents="the files of a toy",
        metadata="info",
    ),
    quality=(Quality("sky", by_bit, {"cloud": (6,), "snow": (1,)}),),
    fills=(7,),
)


def write_toy(folder, name):
    """Its row 3 is cloud, its row 4 snow, and its row 5 fill in one band."""
    stored, sky = counts(REFLECTANCE[[3, 2, 1, 0]] / 5e-5), np.zeros((48, 48), np.uint8)
    sky[3], sky[4], stored[0, 5] = 64, 2, 7
    for part, values in zip(("B1", "B2", "B3", "B4", "sky"), (*stored, sky), strict=True):
        write_band(folder / f"scenes/{name}.{part}.tif", values)
    (folder / f"scenes/{name}.info.json").write_text('{"gain": 5e-5}')
    write_band(folder / f"masks/{name}.tif", LAKE)


def test_a_declaration_that_would_leave_cloud_unmasked_is_refused(monkeypatch):
    with pytest.raises(ValueError, match=r"sky: unknown flag 'clouds'.*cloud"):
        Quality("sky", by_bit, {"clouds": (6,)})
    monkeypatch.setattr(sensors, "SENSORS", [replace(TOY, name="Stub", quality=()), TOY])
    with pytest.raises(ValueError, match="Stub and Toy 1 in SENSORS both claim"):
        sensors.sensor_of("TOY1_2021200.B1.tif")


def test_a_declared_sensor_is_trained_on_and_mapped(predict, tmp_path, monkeypatch):
    monkeypatch.setattr(sensors, "SENSORS", [*sensors.SENSORS, TOY])
    for day in (200, 201, 202):
        write_toy(tmp_path, name := f"TOY1_2021{day}")
    clear = [row for row in range(48) if row not in (3, 5)]

    folder, declared = UserFolder(tmp_path), {"images": "scenes/*", "bands": ["B2", "B3", "B4"]}
    image, labels = folder.pixels(**declared)[name]
    np.testing.assert_allclose(image[:, 6:], REFLECTANCE[[2, 1, 0], 6:] * 1e4, atol=0.26)
    assert np.flatnonzero((labels == NO_DATA).any(axis=1)).tolist() == [3]
    assert folder.manifest(**declared).band_labels == ["red (B2)", "green (B3)", "blue (B4)"]

    said = predict(*sorted(tmp_path.glob(f"scenes/{name}*")), "--areas").err
    assert "it is from Toy 1, and the model was trained on Landsat 7" in said
    classes = mapped(tmp_path / f"maps/{name}.tif")
    assert np.flatnonzero((classes != 255).all(axis=1)).tolist() == clear
    assert np.mean(classes[clear] == LAKE[clear]) > 0.99
    assert areas(tmp_path)[name]["date"] == "2021-07-21"


@pytest.mark.parametrize(
    ("stem", "own", "stated", "message"),
    [
        ("a", "red green blue other", "blue,green,red,nir", "band 1 'red', where .* has blue"),
        ("LE07_a", "B2 B3 B4 B5", "blue,green,red,nir", "'B2', which is green, where .* blue"),
        ("LE07_a", "blue green red nir", "B2,B3,B4,B5", r"band 1 'blue', where .* green \(B2\)"),
    ],
)
def test_contradictory_names_are_refused_in_training_and_in_maps(
    loaded, tmp_path, stem, own, stated, message
):
    values = counts(REFLECTANCE[:4] * 1e4)
    path = write_band(tmp_path / f"images/{stem}.tif", values, names=own.split())
    write_band(tmp_path / f"masks/{stem}.tif", LAKE)
    with pytest.raises(CryobenchError, match=message):
        UserFolder(tmp_path).manifest(bands=stated.split(","))
    with pytest.raises(CryobenchError, match=message):
        loaded.predict(path, stated)


def test_bands_says_what_bare_numbers_are_unless_the_sensor_does(loaded, tmp_path):
    values, numbers = counts(REFLECTANCE[:4] * 1e4), ["B1", "B2", "B3", "B4"]
    expected = loaded.predict(values, COMMON[:4], probabilities=True)
    unknown = write_band(tmp_path / "a.tif", values, names=numbers)
    np.testing.assert_array_equal(loaded.predict(unknown, COMMON[:4], probabilities=True), expected)
    # As in training, B2 is green on Landsat 7.
    with pytest.raises(CryobenchError, match=r"must name blue once.* B2 is green"):
        loaded.predict(write_band(tmp_path / "LE07_a.tif", values), "B2,B3,B4,B5")


def test_a_model_of_landsats_numbers_does_not_take_red_for_its_b4(raw_model):
    model, values = cryobench.load_model(raw_model), counts((REFLECTANCE[:4] + 0.2) / 2.75e-5)
    assert_is_the_lake(model.predict(values, "B1,B2,B3,B4"))
    with pytest.raises(CryobenchError, match="must name nir once"):
        model.predict(values, "B1,blue,green,red")


def test_the_card_and_the_report_name_the_bands(model_folder, raw_model):
    card = (model_folder / "README.md").read_text()
    assert "sees red (SR_B3), green (SR_B2), blue (SR_B1), nir (SR_B4)," in card
    assert "Landsat 7, Level 2, in reflectance x 10,000" in card
    table = (raw_model.parent / "runs/report/tables/own-inputs.csv").read_text()
    assert "blue (SR_B1), green (SR_B2), red (SR_B3), nir (SR_B4)" in table


DATA = arrays.dataset(REFLECTANCE * 1e4)
UPSIDE_DOWN = {"y": slice(None, None, -1)}


@pytest.mark.parametrize(
    "given",
    [
        DATA,
        DATA.isel(UPSIDE_DOWN).rename(swir1="swir16"),
        arrays.with_band_dimension(DATA).transpose("x", "band", "y") * 1,
    ],
)
def test_xarray_keeps_its_coordinates(loaded, tmp_path, given):
    found = loaded.predict(given)
    assert (found.dims, found.rio.crs.to_epsg()) == (("y", "x"), 32645)
    np.testing.assert_array_equal(found.y, given.y)
    assert_is_the_lake(found.sortby("y", ascending=False))
    chances = loaded.predict(given, probabilities=True)
    np.testing.assert_array_equal(chances.sel({"class": "lake"}) > 0.5, found)

    made = loaded.write_map(given, tmp_path, name="lake")
    assert made.area_km2["lake"] == pytest.approx(LAKE.sum() * 900e-6, rel=0.05)
    with rioxarray.open_rasterio(tmp_path / "lake.tif") as written:
        np.testing.assert_array_equal(written[0].sel(x=found.x, y=found.y), found)


def test_a_sliced_and_reordered_raster_from_rioxarray(loaded, tmp_path):
    path = write_band(tmp_path / "a.tif", counts(REFLECTANCE * 1e4), names=COMMON)
    with rioxarray.open_rasterio(path) as whole:
        part = whole.isel(band=[3, 2, 1, 0], x=slice(6, None), y=slice(4, None))
        expected = loaded.predict(whole.values[:, 4:, 6:], COMMON, probabilities=True)
        np.testing.assert_array_equal(loaded.predict(part, probabilities=True), expected)
        with rasterio.open(loaded.write_map(part, tmp_path / "maps").path) as file:
            assert (file.transform.c, file.transform.f) == (5e5 + 180, 31e5 - 120)


def test_time_steps_are_scenes(predict, loaded, tmp_path):
    days, hidden = ["2020-07-01", "2020-08-01"], REFLECTANCE * 1e4
    hidden[:, :12] = np.nan
    cube = arrays.through_time([DATA, arrays.dataset(hidden)], days)
    found = loaded.predict(cube)
    xr.testing.assert_equal(found.time.reset_coords(drop=True), cube.time.reset_coords(drop=True))
    assert (found == 255).sum(["x", "y"]).values.tolist() == [0, 12 * 48]
    assert [made.observed for made in loaded.write_map(cube, tmp_path / "python")] == [1, 0.75]

    predict(arrays.save(cube, tmp_path / "lake.zarr"), "--areas")
    rows = areas(tmp_path)
    assert {name: row["date"] for name, row in rows.items()} == {f"lake_{d}": d for d in days}
    np.testing.assert_array_equal(mapped(tmp_path / "maps/lake_2020-08-01.tif"), found[1])


def test_variables_are_named_by_their_order_only_where_they_have_one(predict, tmp_path):
    data, named = arrays.dataset(REFLECTANCE * 1e4, "dcba"), ("--bands", "blue,green,red,nir")
    predict(arrays.save(data, tmp_path / "a.nc"), *named)
    assert_is_the_lake(mapped(tmp_path / "maps/a.tif"))
    assert "no order" in predict(arrays.save(data, tmp_path / "b.zarr"), *named, status=2).err
