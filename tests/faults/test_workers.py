"""Several trainings at once, in real processes."""

import json
import shutil
import signal
import time

import psutil
import pytest

from tests.support.processes import Running
from tests.support.studies import TinyStudy

# It notes the process of each training, and then does what the file `fault` says for that seed.
NETWORK = """
import os, signal, time
from pathlib import Path
import torch
from torch import nn

HERE = Path(__file__).parent


class Network(nn.Conv2d):
    steps = 0

    def forward(self, images):
        if self.training and torch.is_grad_enabled() and not images.is_meta:
            self.steps += 1
            if self.steps == 5:
                (HERE / f"pid-{os.getpid()}").touch()
                self.suffer()
            time.sleep(0.3 * (HERE / "slow").exists())
        return [super().forward(images)]

    def suffer(self):
        for fault in sorted(HERE.glob("fault-*")):
            try:
                fault.unlink()
            except FileNotFoundError:
                continue
            if "memory" in fault.name:
                raise torch.OutOfMemoryError("out of memory")
            os.kill(os.getpid(), signal.SIGKILL)


def build(config):
    return Network(len(config.bands), 8, 3, stride=2, padding=1)
"""
TWO = "--set", "workers=2"


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """A study of three trainings, and its results when they run one by one."""
    folder = tmp_path_factory.mktemp("workers")
    study = TinyStudy.create(folder / "fresh")
    (study.folder / "network.py").write_text(NETWORK)
    study.change(
        grid={
            "encoders": ["python:network.py:build"],
            "protocols": ["finetune"],
            "seeds": [0, 1, 2],
        },
        model={"head": "light"},
        train={"epochs": 30, "eval_interval": 10},
    )
    twin = TinyStudy(shutil.copytree(study.folder, folder / "twin"))
    twin.run()
    return study, twin.table()


@pytest.fixture
def study(alone, tmp_path):
    return TinyStudy(shutil.copytree(alone[0].folder, tmp_path / "study"))


def two_at_work(study):
    deadline = time.monotonic() + 300
    while len(pids := [int(path.name[4:]) for path in study.folder.glob("pid-*")]) < 2:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return list(map(psutil.Process, pids))


@pytest.mark.usefixtures("forked_workers")
def test_a_crash_and_a_full_memory_are_retried_alone(study, alone):
    (study.folder / "fault-kill").touch()
    (study.folder / "fault-memory").touch()
    said = study.run(*TWO).err
    assert "its process was killed, most likely for lack of memory. It will be tried again" in said
    assert "cpu ran out of memory" in said
    assert study.table() == alone[1]


@pytest.mark.usefixtures("forked_workers")
def test_a_training_that_dies_alone_too_is_recorded_and_stops_no_other(study, alone):
    study.run("--set", "grid.seeds=[0, 1]")
    study.change(grid={"seeds": [0, 1, 2, 3]})
    for number in range(4):
        (study.folder / f"fault-kill-{number}").touch()
    study.run(*TWO, status=1)
    rows = study.table()
    assert rows[:2] == alone[1][:2]
    assert all("its process was killed" in row["reason"] for row in rows[2:])


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stop_saves_them_all(study, alone, number, status):
    (study.folder / "slow").touch()
    run = Running("run", study.params, *TWO)
    workers = two_at_work(study)
    if number == signal.SIGINT:
        # As a scheduler does, so that each is signalled twice.
        for worker in workers:
            worker.terminate()
    run.signal(number)
    # The workers share its output, so this waits until they too have ended.
    assert run.wait() == status
    assert run.said.count("stopped at step") == (2 if number == signal.SIGINT else 0)
    (study.folder / "slow").unlink()
    assert study.run().err.count("resuming at step") == 2
    assert study.table() == alone[1]


@pytest.mark.usefixtures("forked_workers")
def test_workers_race_as_one_process_does(study, tmp_path):
    study.change(
        grid={"protocols": ["lr_search"], "seeds": [0]},
        lr_search={"rates": [3e-2, 1e-2, 1e-3, 1e-5], "halving": True},
    )
    twin = TinyStudy(shutil.copytree(study.folder, tmp_path / "twin"))
    twin.run()
    study.run(*TWO)
    for name in "results.csv", "candidates.csv":
        assert study.table(name) == twin.table(name)


@pytest.mark.parametrize("typed", [0, -1, 1.5, True, "all", [2], 10**6])
def test_bad_workers_are_refused(study, typed):
    assert (
        "expected auto, or a whole"
        in study.run("--set", f"workers={json.dumps(typed)}", status=2).err
    )
