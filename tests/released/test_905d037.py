"""What version 0.1.0 stored opens whole: nothing trains again, and none of its files is lost."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio

import cryobench
from tests.released import inputs
from tests.support.maps import rows_of
from tests.support.studies import TinyStudy, run_cli

FIXTURE = Path(__file__).parent / "905d037"
RECORDED = json.loads((FIXTURE / "recorded.json").read_text())
SCORES = "encoder", "protocol", "status", "miou", "f1", "val_miou", "lr", "data_version", "training"
FIRST = "basin_2019-08-15"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    study = TinyStudy(shutil.copytree(FIXTURE, tmp_path / "study"))
    study.store = study.folder / "store"
    monkeypatch.syspath_prepend(FIXTURE.with_name("f3a116d") / "plugins")
    monkeypatch.chdir(study.folder)
    return study


@pytest.fixture
def scenes(stored):
    inputs.write_scenes(stored.folder)
    with inputs.scenes_by_name():
        yield inputs.write_dated_scenes(stored.folder)


def assert_has_the_recorded_scores(study):
    cells = cryobench.read_results(study.params).cells
    for recorded, found in zip(RECORDED["study"], cells, strict=True):
        assert recorded.keys() <= found.keys()
        assert [found[name] for name in SCORES] == [recorded[name] for name in SCORES]


def assert_nothing_is_lost(folder):
    """Each file is where it was, or in kept/."""
    for path in (FIXTURE / folder).rglob("[!.]*.*"):
        name = path.relative_to(FIXTURE / folder)
        places = Path(folder, name), Path(folder, "kept", name)
        assert path.read_bytes() in [own.read_bytes() for own in places if own.exists()], name


def predict(*arguments, status=0):
    outcome = run_cli("predict", "model", *arguments, "-o", "maps")
    assert outcome.status == status, outcome.err
    return outcome


def test_the_store_is_reported_without_its_data_and_its_report_is_kept(stored):
    stored.command("aggregate")
    assert_has_the_recorded_scores(stored)
    assert_nothing_is_lost("store/report")


def test_a_run_does_nothing_again_and_exports_the_same_model(stored, scenes):
    assert stored.work_done_by() == (0, 0)
    assert_has_the_recorded_scores(stored)
    cryobench.export(stored.params, "lakes", "model", encoder="unet", ensemble=True)
    tensors = "model/model.safetensors"
    assert Path(tensors).read_bytes() == (FIXTURE / tensors).read_bytes()
    assert Path("model/kept/README.md").read_bytes() == (FIXTURE / "model/README.md").read_bytes()


def test_the_model_gives_the_recorded_probabilities(scenes):
    found = cryobench.load_model("model", device="cpu").predict(scenes[0], probabilities=True)
    assert np.ptp(RECORDED["chances"]) > 0.5
    np.testing.assert_allclose(found[1, ::4, ::4], RECORDED["chances"], atol=1e-3)


def test_the_tables_take_another_scene_and_keep_every_figure(scenes):
    predict(shutil.copy(scenes[0], "later.tif"), "--zones", "zones.geojson")
    assert_nothing_is_lost("maps")
    for table in ("areas.csv", "zones.csv"):
        rows = {(r["scene"], r.get("zone"), r["class"]): r for r in rows_of(Path("maps", table))}
        for old in rows_of(FIXTURE / "maps" / table):
            new = rows.pop((old["scene"], old.get("zone"), old["class"]))
            observed = float(old["observed"])
            assert (new["date"], new["pixels"]) == (old["date"], old["pixels"])
            assert float(new["observed"]) == pytest.approx(observed, abs=1e-6)
            assert new["seen_km2"] == (old["area_km2"] if observed else "")
            assert new["area_km2"] == (old["area_km2"] if observed == 1 else "")
            assert old["class"] == "land" or new["bias_percent"] == old["bias_percent"]
        assert {scene for scene, *_ in rows} == {"later"}


def test_a_map_that_changes_is_kept_for_its_points_and_keeps_its_zones(scenes):
    predict(scenes[0], "--min-area", "400px")
    name = f"{FIRST}.tif"
    assert Path("maps/kept", name).read_bytes() == (FIXTURE / "maps" / name).read_bytes()
    assert len(rows_of(Path("maps/zones.csv"))) == len(rows_of(FIXTURE / "maps/zones.csv"))
    assert cryobench.assess(Path("maps/kept", name), "points.gpkg").classes


def test_edited_maps_and_polygons_are_not_replaced(scenes):
    with rasterio.open(f"maps/{scenes[1].name}", "r+", IGNORE_COG_LAYOUT_BREAK="YES") as file:
        values = file.read(1)
        values[0, 0] ^= 1
        file.write(values, 1)
    with Path(f"maps/{FIRST}.gpkg").open("ab") as file:
        file.write(b"edited")
    assert predict(*scenes[:2], "--polygons", status=2).err.count("was edited") == 2


def test_the_points_give_the_same_areas(stored):
    found = cryobench.assess(f"maps/{FIRST}.tif", "points.gpkg", "assessment").classes
    for old, new in zip(rows_of(FIXTURE / "assessment/assessment.csv"), found, strict=True):
        for column in ("area_km2", "low_km2", "high_km2", "users_accuracy"):
            assert new[column] == pytest.approx(float(old[column]))
    assert_nothing_is_lost("assessment")


def test_the_maps_give_the_same_series(stored):
    found = {(str(r["date"]), r["zone"], r["class"]): r for r in cryobench.series("maps").areas}
    for old in rows_of(FIXTURE / "maps/series.csv"):
        if float(old["observed"]) == 1 and old["date"] < "2021":
            new = found[old["date"], old["zone"], old["class"]]
            assert new["area_km2"] == pytest.approx(float(old["area_km2"]))
    assert_nothing_is_lost("maps")
