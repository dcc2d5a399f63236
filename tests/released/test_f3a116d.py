"""What commit f3a116d stored gives the same keys, scores and maps, and nothing trains again."""

import csv
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import rasterio

import cryobench
from cryobench.experiment.grid import cells, trainings
from cryobench.experiment.jobs import make_job
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.study import Study
from cryobench.storage.migrations import first_profile_file
from tests.released import inputs
from tests.support.studies import TinyStudy, run_cli

FIXTURE = Path(__file__).parent / "f3a116d"
RECORDED = json.loads((FIXTURE / "recorded.json").read_text())


def as_flags(overrides):
    return [word for override in overrides for word in ("--set", override)]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    study = TinyStudy(shutil.copytree(FIXTURE, tmp_path / "study"))
    study.store = study.folder / "store"
    monkeypatch.syspath_prepend(FIXTURE / "plugins")
    return study


@pytest.fixture
def with_data(stored):
    inputs.write_scenes(stored.folder)
    return stored


def assert_has_rows(rows, name):
    for recorded, found in zip(RECORDED[name], rows, strict=True):
        assert recorded == {column: found[column] for column in recorded}


def assert_gives_chances(model, study, encoder, **options):
    scene = min(study.folder.glob("data/test/images/*"))
    found = cryobench.load_model(model, device="cpu", **options).predict(scene, probabilities=True)
    recorded = np.array(RECORDED[f"{encoder} chances"])
    assert np.ptp(recorded) > 0.05
    np.testing.assert_allclose(found[1, ::4, ::4], recorded, atol=1e-3)


def test_the_store_is_reported_without_its_data(stored):
    assert_has_rows(cryobench.read_results(stored.params).cells, "study")
    stored.command("aggregate")
    costs = stored.table("tables/costs.csv")
    assert [row["encoder"] for row in costs if row["latency, ms"]] == ["unet", "patches", "halves"]


def test_a_run_does_nothing_again(with_data):
    assert with_data.work_done_by() == (0, 0)
    assert_has_rows(cryobench.read_results(with_data.params).cells, "study")


def test_the_stored_models_give_the_stored_scores(with_data):
    shutil.rmtree(with_data.store / "evaluations")
    assert with_data.work_done_by()[0] == 0
    # Another processor may round a pixel or two the other way.
    recorded = pytest.approx([row["miou"] for row in RECORDED["study"]], abs=0.5)
    assert [float(row["miou"]) for row in with_data.table()] == recorded


def test_an_unfinished_training_goes_on_from_its_checkpoint(with_data):
    assert "resuming at step 150 of 160" in with_data.run(*as_flags(inputs.UNFINISHED)).err
    [recorded], [found] = RECORDED["unfinished"], with_data.table()
    assert found["training"] == recorded["training"]
    assert float(found["miou"]) == pytest.approx(recorded["miou"], abs=2)


def test_the_example_plug_in_keeps_its_results_and_its_map(with_data):
    assert_has_rows(cryobench.read_results(with_data.params, inputs.EXAMPLE).cells, "example")
    weights = inputs.write_weights("false_colour", with_data.folder)
    run_cli("weights", "fetch", "false_colour", "--from", weights, "--params", with_data.params)
    assert with_data.work_done_by(*as_flags(inputs.EXAMPLE)) == (0, 0)
    model = with_data.folder / "again"
    cryobench.export(with_data.params, "lakes", model, overrides=inputs.EXAMPLE)
    assert_gives_chances(model, with_data, "false_colour", calibrated=False)


def test_a_plug_in_that_declares_the_unet_decoder_keeps_it(with_data):
    model = cryobench.export(with_data.params, "lakes", with_data.folder / "new", encoder="halves")
    assert_gives_chances(model, with_data, "halves", calibrated=False)


def test_the_exported_model_gives_the_same_maps_and_areas(with_data):
    assert_gives_chances(FIXTURE / "model", with_data, "patches")
    scenes, maps = sorted(with_data.folder.glob("data/test/images/*")), with_data.folder / "new"
    assert run_cli("predict", FIXTURE / "model", *scenes, "-o", maps, "--areas").status == 0
    for scene in scenes:
        with (
            rasterio.open(FIXTURE / "maps" / scene.name) as a,
            rasterio.open(maps / scene.name) as b,
        ):
            assert (a.transform, a.crs) == (b.transform, b.crs)
            assert np.count_nonzero(a.read() != b.read()) <= 2
    for old, new in zip(areas_in(FIXTURE / "maps"), areas_in(maps), strict=True):
        assert (old["scene"], old["class"]) == (new["scene"], new["class"])
        assert float(new["area_km2"]) == pytest.approx(float(old["area_km2"]), rel=0.01)


def test_its_areas_file_takes_another_scene_and_keeps_its_rows(with_data):
    scene, maps = min(with_data.folder.glob("data/val/images/*")), with_data.folder / "maps"
    scene = shutil.copy(scene, with_data.folder / "later.tif")
    assert run_cli("predict", FIXTURE / "model", scene, "-o", maps, "--areas").status == 0
    *kept, land, lake = areas_in(maps)
    for old, new in zip(areas_in(FIXTURE / "maps"), kept, strict=True):
        assert old.items() <= new.items()
    assert (land["scene"], int(land["pixels"]) + int(lake["pixels"])) == ("later", 32 * 32)


def areas_in(folder):
    with (folder / "areas.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("number", range(len(inputs.KEYED)))
def test_every_built_in_encoder_keeps_its_keys(stored, number):
    study = Study.from_file(stored.params, inputs.KEYED[number])
    data, weights = (
        Ledger(study).data("lakes"),
        SimpleNamespace(source_sha256="a", file="b", ancestor=None),
    )
    found = []
    for training in trainings(study, cells(study)):
        pretrained = study.setups["lakes", training.encoder].encoder.weights
        job = make_job(study, training, data, pretrained and weights)
        found.append(f"{training}: {job.folder} {first_profile_file(job.spec.model_dump(), 'cpu')}")
    assert found == RECORDED["keys"][number]
