"""Halving against the full search. A model's file is named by its hash."""

import shutil
import signal
from functools import partial

import pytest

from cryobench.config.schema import SpeedSettings
from cryobench.core.errors import DivergedError
from cryobench.experiment import fitting
from cryobench.experiment.grid import candidates, cells
from cryobench.experiment.selection import Races
from cryobench.experiment.study import Study
from cryobench.training.trainer import Trainer
from tests.support.processes import Running
from tests.support.studies import TinyStudy
from tests.support.toys import CPU

RATES = [3e-2, 1e-2, 1e-3, 1e-5]
FULL = "--set", "lr_search.halving=false"


def models(study):
    return {
        t.lr: job.record.model_file
        for t, job in study.results()[0].candidates.items()
        if job.stored_record
    }


def fates(study):
    return {float(r["lr"]): (r["status"], int(r["steps"])) for r in study.table("candidates.csv")}


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    """A study before any run, and after a full search. Its first rung is within an epoch."""
    folder = tmp_path_factory.mktemp("halving")
    study = TinyStudy.create(folder / "fresh")
    study.change(
        grid={"protocols": ["lr_search"]},
        lr_search={"rates": RATES, "halving": True},
        train={"epochs": 26, "eval_interval": 13, "average": 0.1},
    )
    full = TinyStudy(shutil.copytree(study.folder, folder / "full"))
    full.run(*FULL)
    return study, full


@pytest.fixture
def racing(searched, tmp_path):
    return TinyStudy(shutil.copytree(searched[0].folder, tmp_path / "racing"))


@pytest.fixture
def steps_taken(monkeypatch):
    taken, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *given: (taken.append(1), step(*given)))
    return taken


def test_the_winner_is_the_full_searchs_and_the_pruned_resume(racing, searched, steps_taken):
    racing.command("ingest")
    assert racing.plan()["steps_left"] == 13 + 13 + 26 + 52
    racing.run()
    assert "Halving pruned 3 trainings" in (racing.store / "report/index.html").read_text()
    assert sorted(fates(racing).values()) == [
        ("done", 52),
        ("pruned", 13),
        ("pruned", 13),
        ("pruned", 26),
    ]
    assert len(steps_taken) == 104
    assert models(racing).items() < models(searched[1]).items()
    assert "pruned at step 26" in (racing.store / "report" / "index.html").read_text()
    assert racing.table()[0]["warnings"] == ""
    plan = racing.plan()
    assert plan["trainings"] == {"total": 4, "done": 1, "failed": 0, "left": 0, "pruned": 3}
    assert (plan["steps_left"], racing.results()[0].settled) == (0, True)

    racing.command("clean", "--delete")
    assert racing.work_done_by() == (0, 0)
    racing.run(*FULL)
    assert len(steps_taken) == 4 * 52
    assert models(racing) == models(searched[1])
    assert racing.table() == searched[1].table()


def test_the_untrained_model_is_validated_once_for_all_rates(racing, monkeypatch):
    scored, epochs = Trainer._scored, []
    monkeypatch.setattr(Trainer, "_scored", lambda t, *x: epochs.append(x[0]) or scored(t, *x))
    racing.run(*FULL, "--set", "train.epochs=1", "--set", "grid.seeds=[0, 1]")
    assert (epochs.count(0), epochs.count(1)) == (2, 8)
    results = racing.results(*FULL, "--set", "train.epochs=1", "--set", "grid.seeds=[0, 1]")
    for job in (job for result in results for job in result.candidates.values()):
        alone = fitting.make_trainer(
            Study.from_file(racing.params).store, job, CPU.device, SpeedSettings()
        )
        assert job.record.history.validations[0] == alone._scored(0)


def test_a_finished_search_is_not_pruned_afterwards(searched, tmp_path):
    study = searched[1].copied_to(tmp_path / "copy")
    assert study.work_done_by() == (0, 0)
    assert study.table() == searched[1].table()


def test_a_rate_that_finetune_needs_is_never_pruned(racing):
    racing.change(grid={"protocols": ["lr_search", "finetune"]}, train={"lr": 1e-5})
    racing.run()
    assert fates(racing)[1e-5] == ("done", 52)
    assert [row["status"] for row in racing.table()] == ["done", "done"]


def test_the_next_best_resumes_if_the_leader_diverges(racing, searched, monkeypatch):
    step, doomed = Trainer.step, []

    def diverging(trainer, batch):
        if trainer.history.steps == 40 and not doomed:
            doomed.append(trainer.spec.optimisation.lr)
            raise DivergedError("the loss became nan")
        step(trainer, batch)

    monkeypatch.setattr(Trainer, "step", diverging)
    racing.run()
    [row] = racing.table()
    assert fates(racing)[doomed[0]][0] == "diverged"
    assert models(racing)[float(row["lr"])] == models(searched[1])[float(row["lr"])]


def test_a_rate_that_fails_fails_the_cell_until_it_is_mended(racing, monkeypatch):
    step = Trainer.step
    monkeypatch.setattr(
        Trainer, "step", lambda t, batch: 1 / (t.spec.optimisation.lr - 1e-3) and step(t, batch)
    )
    racing.run(status=1)
    assert "ZeroDivisionError" in racing.table()[0]["reason"]
    assert sorted(status for status, _ in fates(racing).values()) == ["failed", *["paused"] * 3]
    monkeypatch.setattr(Trainer, "step", step)
    racing.run()


def die_before_rung(number):
    """When the checkpoint is saved, and the score is not."""
    keep, calls = fitting._keep_rung, iter(range(1, 99))
    fitting._keep_rung = lambda *given: (
        signal.raise_signal(signal.SIGKILL) if next(calls) == number else keep(*given)
    )


def test_a_race_in_a_bucket_survives_a_kill(racing, bucket, tmp_path):
    unbroken = TinyStudy(shutil.copytree(racing.folder, tmp_path / "unbroken"))
    unbroken.run()
    racing.change(**bucket.store_settings())
    run = Running("run", racing.params, prepare=partial(die_before_rung, 5))
    assert run.wait() == -signal.SIGKILL
    racing.run()
    assert models(racing) == models(unbroken)
    assert racing.results()[0].pruned == unbroken.results()[0].pruned


def test_each_fold_has_a_race_of_its_own(racing):
    lakes = {
        "images": "data/lakes/train/images/*.tif",
        "masks": "data/lakes/train/masks/{stem}.tif",
    }
    overrides = [f"datasets.lakes.{k}={v}" for k, v in (lakes | {"split.folds": 3}).items()]
    study = Study.from_file(racing.params, overrides)
    for training in candidates(study, cells(study)[0]):
        rivals = Races(study).rivals(training)
        assert [(rival.part, rival.lr) for rival in rivals] == [(training.part, lr) for lr in RATES]
