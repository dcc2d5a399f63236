"""`export --by`, against measures worked out here from each model's maps of validation."""

import json
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import rasterio

import cryobench
from cryobench.evaluation import measuring, running
from cryobench.evaluation.metrics import FRONT_ERROR, LAKES_FOUND
from cryobench.metrics.shapes import size_classes
from tests.support.scoring import evaluate


def exported(study, *options):
    study.command("export", "--dataset", "lakes", "-o", study.folder / "model", "--force", *options)
    return json.loads((study.folder / "model/model.json").read_text())["provenance"]


def test_validation_chooses_by_the_measure(study, monkeypatch):
    study.change(grid={"seeds": [0, 1, 2, 3]})
    evaluate(study)
    biases = []
    for seed in range(4):
        exported(study, "--seed", seed)
        model, labelled, mapped = cryobench.load_model(study.folder / "model", "cpu"), 0, 0
        for path in study.data.glob("val/images/*"):
            with rasterio.open(path.parent.with_name("masks") / path.name) as file:
                labelled += np.count_nonzero(file.read(1))
            mapped += np.count_nonzero(model.predict(path))
        biases.append(abs(mapped / labelled - 1))
    by_miou = exported(study)["seed"]
    # No test scene is left to have a say.
    shutil.rmtree(study.store / "evaluations")
    found = exported(study, "--by", "area_bias")
    assert (found["seed"], found["chosen by"]) == (np.argmin(biases), "area bias on validation")
    assert found["seed"] != by_miou
    assert "chosen by area bias on validation" in (study.folder / "model/README.md").read_text()

    monkeypatch.delattr(running, "write_masks")
    for path in study.store.glob("trainings/*/validation-*.json"):
        assert sum(size[0] for size in json.loads(path.read_text())["lakes"]) > 0
    assert exported(study, "--by", "Area bias")["seed"] == found["seed"]


@pytest.mark.parametrize(
    ("by", "message"),
    [("front_error_m", "it has no calving front"), ("lake_found", "lakes_found")],
)
def test_a_measure_that_does_not_apply_is_refused(finished, by, message):
    options = "--dataset", "lakes", "-o", finished.folder / "model", "--by", by
    assert message in finished.command("export", *options, status=2).err
    assert not (finished.folder / "model").exists()


@pytest.fixture
def ranked(monkeypatch):
    """Where a metric puts a model, from the rows of each seed's validation."""

    def rank(metric, *seeds, parts=()):
        monkeypatch.setattr(
            measuring, "_validated", lambda _, __, rows: measuring.Sums(rows, (), parts)
        )
        found = measuring.on_validation(Mock(), metric, [[np.array(rows)] for rows in seeds])
        return metric.rank(found, Mock())

    return rank


def test_missing_the_hard_fronts_does_not_win(ranked):
    easy, hard, missed = (1000, 10, 1, 0), (9000, 10, 1, 0), (0, 0, 1, 1)
    assert ranked(FRONT_ERROR, [easy, hard]) == (0, 500)
    assert ranked(FRONT_ERROR, [easy, missed]) == (1, 100)
    assert ranked(FRONT_ERROR, [(0, 0, 0, 0)]) is None
    # As in the report, the mean of the seeds' errors, and not the error of all their distances.
    assert ranked(FRONT_ERROR, [easy, hard], [easy, missed]) == (0.5, 300)


def test_the_smallest_lakes_have_no_say_and_false_ones_settle_a_tie(ranked):
    lakes = [[900, 0, 80], [3, 1, 5], [1, 1, 2], [0, 0, 0]]
    assert ranked(LAKES_FOUND, [lakes], parts=size_classes("px")) == (-50, 7)
