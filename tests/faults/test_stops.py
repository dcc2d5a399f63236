"""Real processes, stopped at any moment or run side by side. An evaluation's folder is named by
its model's hash, so equal tables mean equal weights."""

import random
import shutil
import signal
import subprocess
import time
from dataclasses import replace
from functools import partial

import pytest
import torch

from cryobench.config.schema import SpeedSettings
from cryobench.experiment.fitting import train_job
from cryobench.experiment.study import Study
from cryobench.training.records import TrainingRecord
from tests.support.processes import STAGES, Running, obey_permissions, pause_in
from tests.support.teams import table_in


@pytest.mark.parametrize("seed", range(20))
def test_after_sigkill_the_next_run_equals_an_unbroken_one(fresh, unbroken, request, seed):
    stage, in_bucket = (*STAGES, "train", "train")[seed % 7], seed % 3 == 2
    if in_bucket:
        bucket = request.getfixturevalue("bucket")
        fresh.change(**bucket.store_settings())
    delay = random.Random(seed).random() * unbroken.seconds[stage]
    # Until the signal lands, since this run may be quicker than the one that was timed.
    while True:
        run = Running("run", fresh.params)
        run.reach(stage)
        time.sleep(delay)
        run.signal(signal.SIGKILL)
        if run.wait() == -signal.SIGKILL:
            break
        shutil.rmtree(fresh.store, ignore_errors=True)
        delay /= 2
    finished = fresh.stored("training") | fresh.stored("evaluation")
    fresh.run()
    assert (table_in(bucket) if in_bucket else fresh.table()) == unbroken.table
    assert finished <= fresh.stored("training") | fresh.stored("evaluation")


@pytest.mark.parametrize("stage", STAGES)
def test_ctrl_c(fresh, unbroken, stage):
    run = Running("run", fresh.params, prepare=partial(pause_in, stage))
    run.hear("paused")
    run.signal(signal.SIGINT)
    assert run.wait() == 130
    assert not list(fresh.store.rglob("*.partial"))
    assert ("resuming at step" in fresh.run().err) == (stage == "train")
    assert fresh.table() == unbroken.table


def test_two_runs_on_one_store_at_once(fresh, unbroken):
    runs = [Running("run", fresh.params) for _ in range(2)]
    assert [run.wait() for run in runs] == [0, 0]
    assert fresh.table() == unbroken.table
    assert fresh.work_done_by() == (0, 0)


def test_two_runs_on_one_bucket_at_once(fresh, unbroken, bucket):
    fresh.change(**bucket.store_settings())
    runs = [Running("run", fresh.params) for _ in range(2)]
    assert [run.wait() for run in runs] == [0, 0]
    assert table_in(bucket) == unbroken.table


def test_eight_cells_at_once_on_read_only_data(fresh, unbroken):
    fresh.change(grid={"protocols": ["frozen"]})
    subprocess.run(["chmod", "-R", "a-w", fresh.data], check=True)
    runs = [
        Running("run", fresh.params, "--set", f"grid.seeds={seed}", prepare=obey_permissions)
        for seed in range(8)
    ]
    assert [run.wait() for run in runs] == [0] * 8
    subprocess.run(["chmod", "-R", "u+w", fresh.data], check=True)
    assert fresh.work_done_by("--set", f"grid.seeds={list(range(8))}") == (0, 0)
    assert fresh.table()[0] == unbroken.table[0]


def test_a_training_can_be_repeated_from_its_own_record(finished):
    chosen, store = finished.results()[-1].chosen, Study.from_file(finished.params).store
    record = store.read(f"{chosen.folder}/training.json", TrainingRecord)
    shutil.rmtree(finished.store / "trainings")
    job = replace(chosen, spec=record.spec)
    train_job(store, job, torch.device(record.machine.device), SpeedSettings(), "again")
    assert (finished.store / record.model_file).exists()
