"""The trainings of version 0.1.0's `best` stay a study's results until it asks for newer rules."""

import json
import shutil
from pathlib import Path

import pytest

import cryobench
from cryobench.models.spec import TrainingSpec
from tests.released import inputs
from tests.support.studies import TinyStudy, rewrite_record

FIXTURE = Path(__file__).parent / "905d037-defaults"
RECORDED = json.loads((FIXTURE / "recorded.json").read_text())
SCORES = "encoder", "protocol", "miou", "val_miou", "lr", "head", "arithmetic", "training"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    study = TinyStudy(shutil.copytree(FIXTURE, tmp_path / "study"))
    study.store = study.folder / "store"
    monkeypatch.syspath_prepend(FIXTURE.with_name("f3a116d") / "plugins")
    monkeypatch.chdir(study.folder)
    inputs.write_scenes(study.folder)
    return study


def choices(plan):
    return {choice["setting"]: choice["value"] for choice in plan["choices"]}


def test_they_are_reported_and_exported_without_training(stored):
    assert stored.work_done_by() == (0, 0)
    for recorded, found in zip(RECORDED, cryobench.read_results(stored.params).cells, strict=True):
        assert [found[name] for name in SCORES] == [recorded[name] for name in SCORES]
    before = stored.stored("training")
    record = cryobench.load_model(cryobench.export(stored.params, "lakes", "model")).record
    assert (record.inference.flips, record.inference.overlap) == (True, 0.25)
    assert record.provenance["training"] in [cell["training"] for cell in RECORDED]
    assert stored.stored("training") == before
    assert "upgrade: true" in (stored.store / "report/index.html").read_text()


def test_plan_shows_their_choices_and_how_to_take_the_newer_ones(stored):
    kept, newer = stored.plan(), stored.plan("--set", "upgrade=true")
    assert (kept["trainings"]["left"], newer["trainings"]["left"]) == (0, 2)
    assert (choices(kept)["model.head"], choices(newer)["model.head"]) == ("unet", "lean")
    # Not those of the trials that are in the store too, with 20 and 500 steps.
    assert choices(kept)["train.steps"] == 400
    assert choices(newer)["grid.protocols"] == "finetune"
    assert ["upgrade: true" in " ".join(own["notes"]) for own in (kept, newer)] == [True, False]


@pytest.mark.parametrize("steps", [20, 500])
def test_a_trial_is_found_by_the_setting_that_made_it(stored, steps):
    trial = "--set", f"train.steps={steps}", "--set", "grid.encoders=patches"
    assert stored.plan(*trial)["trainings"]["left"] == 0


def test_a_short_trial_does_not_pass_for_the_recipes_choice(stored):
    for file in stored.store.glob("trainings/*/training.json"):
        if json.loads(file.read_text())["history"]["steps"] > 20:
            shutil.rmtree(file.parent)
    assert stored.plan()["trainings"]["left"] == 2


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("window", [32, 16]),
        ("data.rare_crops", 0.5),
        ("eval_interval", 5),
        ("data.augment", {"flips": False}),
        ("data.augment", {"gain": 0.4}),
        ("data.augment", {"scale": 0}),
    ],
)
def test_nor_does_one_with_any_other_setting_of_her_own(stored, field, value):
    for file in list(stored.store.glob("trainings/*/training.json")):
        record = json.loads(file.read_text())
        own = record["spec"][field]
        record["spec"][field] = own | value if isinstance(value, dict) else value
        moved = file.parent.with_name(TrainingSpec.model_validate(record["spec"]).key) / file.name
        moved.parent.mkdir()
        rewrite_record(file.rename(moved), record)
    assert stored.plan()["trainings"]["left"] == 2


def test_the_same_ones_are_kept_after_the_report_has_been_replaced(stored):
    stored.run("--set", "grid.encoders=patches", "--set", "train.steps=500")
    assert choices(stored.plan("--set", "grid.encoders=patches"))["train.steps"] == 400


@pytest.mark.parametrize("change", ["model.head=lean", "train.lr=0.002", "hardware=gpu"])
def test_a_changed_setting_is_not_answered_with_them(stored, change):
    plan = stored.plan("--set", change, "--set", "grid.encoders=patches")
    assert plan["trainings"]["left"] == 1
    assert "upgrade" not in " ".join(plan["notes"])


def test_another_seed_gets_their_choices_so_that_the_seeds_can_be_pooled(stored):
    stored.command("ingest")
    first, second = stored.results("--set", "grid.seeds=[0, 1]")[:2]
    [old], [new] = first.candidates.values(), second.candidates.values()
    assert (old.status, new.status) == ("done", "pending")
    assert new.spec.changed(optimisation={"seed": 0}) == old.spec


def test_clean_spares_them(stored):
    stored.run()
    stored.command("clean", "--delete", "--force")
    assert stored.work_done_by() == (0, 0)
