"""A store and a model of format 1 must open, whole, in every later version."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest

import cryobench
from cryobench.datasets.synthetic import write_lakes
from tests.support.studies import TinyStudy

FIXTURE = Path(__file__).parent / "format-1"


@pytest.fixture
def stored(tmp_path):
    study = TinyStudy(shutil.copytree(FIXTURE, tmp_path / "study"))
    study.store = study.folder / "store"
    return study


def assert_has_the_recorded_results(study):
    with (FIXTURE / "results.csv").open(newline="") as file:
        for recorded, found in zip(csv.DictReader(file), study.table(), strict=True):
            assert recorded.items() <= found.items()


def test_it_is_reported_without_its_data(stored):
    stored.command("aggregate")
    assert_has_the_recorded_results(stored)


def test_its_keys_still_hold_and_its_models_still_load(stored):
    write_lakes(stored.folder / "data", {"train": 4, "val": 1, "test": 2}, side=32)
    assert stored.work_done_by() == (0, 0)
    assert_has_the_recorded_results(stored)

    recorded = [float(row["miou"]) for row in stored.table()[:2]]
    shutil.rmtree(stored.store / "evaluations")
    assert stored.work_done_by() == (0, 2)
    # Another processor may round a pixel or two the other way.
    assert [float(row["miou"]) for row in stored.table()] == pytest.approx(recorded, abs=0.5)


def test_its_model_still_gives_the_recorded_probabilities(tmp_path):
    write_lakes(tmp_path, {"train": 4, "val": 1, "test": 2}, side=32)
    model = cryobench.load_model(FIXTURE / "model", device="cpu")
    assert (model.bands[0], model.classes) == ("B2", ("land", "lake"))
    found = model.predict(min(tmp_path.glob("test/images/*")), probabilities=True)
    recorded = np.loadtxt(FIXTURE / "lake-probabilities.txt")
    assert recorded.min() < 0.4 < 0.6 < recorded.max()
    np.testing.assert_allclose(found[1, ::4, ::4], recorded, atol=1e-3)
