"""Under `best`, a thin validation does not overrule the default model by a little."""

import json

import numpy as np
import pytest

import cryobench
from tests.support.sharing import made_once
from tests.support.studies import BACKBONE, LAKES, TinyStudy, rewrite_record

PIXELS = 48 * 48


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    def make(folder):
        study = TinyStudy.create(folder / "study")
        study.add_backbone()
        grid = {"encoders": ["forest", BACKBONE], "protocols": ["finetune"]}
        study.change(recipe="best", grid=grid, train={"epochs": 20})
        study.run()

    return TinyStudy(made_once(tmp_path_factory, "choosing", make) / "study")


def with_validation(study, **scores):
    """As if the forest and the network had these mIoU there."""
    for result, miou in zip(study.results(), scores.values(), strict=True):
        wrong = round(PIXELS * (100 - miou) / (100 + miou))
        counts = np.array([[PIXELS - wrong, wrong], [wrong, PIXELS - wrong]]).tolist()
        for job in result.jobs:
            record = json.loads((path := study.store / job.record_file).read_text())
            record["history"]["validations"] = [{"epoch": 1, "miou": miou, "counts": counts}]
            rewrite_record(path, record)


def chosen(study):
    """By `export` and by the report, which must agree."""
    said = " ".join(study.command("aggregate").out.split())
    folder = cryobench.export(study.params, "lakes", study.folder / "model", force=True)
    provenance = cryobench.load_model(folder).record.provenance
    assert f"--encoder {provenance['encoder']} -o" in said
    assert ("It is the default" in said) == ("default" in str(provenance["chosen by"]))
    return provenance["encoder"], "It is the default" in said


@pytest.mark.parametrize(
    ("forest", "expected"),
    [(69, (BACKBONE, False)), (79, (BACKBONE, True)), (81, ("forest", False))],
)
def test_two_places_overrule_it_only_by_ten_points(original, tmp_path, forest, expected):
    study = original.copied_to(tmp_path / "study")
    with_validation(study, forest=forest, network=70)
    assert chosen(study) == expected
    named = "--encoder", expected[0], "--protocol", "finetune", "-o", tmp_path / "named"
    said = study.command("export", "--dataset", "lakes", "--force", *named).out
    assert ("chosen by default" in said) == expected[1]


def test_five_places_choose_freely(original, tmp_path):
    study = original.copied_to(tmp_path / "study")
    study.change(datasets={"lakes": LAKES | {"split": {"folds": 5}}}, train={"epochs": 1})
    study.run()
    with_validation(study, forest=71, network=70)
    assert chosen(study) == ("forest", False)


def test_the_papers_recipes_go_by_validation_alone(study):
    study.add_backbone()
    study.change(grid={"encoders": ["forest", BACKBONE], "protocols": ["finetune"]})
    study.run()
    with_validation(study, forest=71, network=70)
    assert chosen(study) == ("forest", False)
