import configparser
import os
import pty
import subprocess
import sys
from contextlib import suppress
from functools import partial

import pytest

from cryobench.core import progress
from cryobench.experiment.study import Study
from tests.support.processes import Running, write_to
from tests.support.studies import REPOSITORY, TinyStudy


def modules_loaded_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "cryobench", *arguments]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    return {line.rsplit("|", 1)[-1].strip() for line in lines}


def test_help_loads_no_heavy_library():
    assert not modules_loaded_by("--help") & {"torch", "numpy", "kfp", "dvc", "rasterio"}


def test_a_run_with_nothing_to_do_loads_no_torch(study):
    study.run()
    assert not modules_loaded_by("run", study.params) & {"torch", "kfp", "dvc"}


@pytest.mark.parametrize("in_checkout", [False, True])
def test_init_makes_a_study_that_plans_and_a_dvc_project(tmp_path, cli, in_checkout):
    if in_checkout:
        subprocess.run(["git", "init", "-q", tmp_path], check=True)
    folder = tmp_path / "new study"
    assert cli("init", folder).status == 0
    assert TinyStudy(folder).plan()["cells"]["left"] == 2
    config = configparser.ConfigParser()
    config.read(folder / ".dvc/config")
    assert config["core"].getboolean("no_scm", False) != in_checkout
    assert not config["core"].getboolean("check_update")


def test_init_leaves_existing_settings_alone(study, cli):
    before = study.params.read_text()
    assert cli("init", study.folder).status == 2
    assert study.params.read_text() == before


def test_absent_settings_point_to_init(tmp_path, cli):
    outcome = cli("run", tmp_path / "params.yaml")
    assert outcome.status == 2
    assert "cryobench init" in outcome.err


def test_lists(study, cli):
    assert {"unet", "vit", "timm:<name>"} <= set(cli("list", "encoders").out.split())
    listed = cli("list", "datasets", "--params", study.params).out.split()
    assert {"melt_ponds", "lakes"} <= set(listed)


def test_a_shortened_demo_runs_both_synthetic_datasets(tmp_path, cli):
    changes = "grid.encoders=unet", "train.epochs=1", "lr_search.rates=[1e-3, 1e-4]"
    outcome = cli("demo", "--out", tmp_path / "runs", *(f"--set={change}" for change in changes))
    assert outcome.status == 0
    assert f"Report: {tmp_path / 'runs/report/index.html'}" in outcome.out
    cells = {(row["dataset"], row["protocol"]) for row in TinyStudy(tmp_path).table()}
    assert len(cells) == 2 * 4


@pytest.mark.parametrize(
    "path", [REPOSITORY / "params.yaml", *REPOSITORY.glob("examples/*/params.yaml")], ids=str
)
def test_committed_settings_are_valid(path):
    assert Study.from_file(path).datasets


def test_a_terminal_gets_bars_with_an_eta(study):
    reader, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    prepare = partial(write_to, os.ttyname(terminal))
    run = Running(
        "run", study.params, "--set", "train.epochs=20", prepare=prepare, environment=environment
    )
    run.reach("ingest")
    os.close(terminal)
    screen = b""
    with suppress(OSError):
        while chunk := os.read(reader, 65536):
            screen += chunk
    os.close(reader)
    assert run.wait() == 0
    assert "━" in screen.decode()
    assert "ETA" in screen.decode()


def test_a_log_gets_plain_lines_with_an_eta(study, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    outcome = study.run()
    assert "lakes/unet, lr 0.01, seed 0: 50%, ETA 0:00:" in outcome.err
    assert not {"\x1b", "\r"} & set(outcome.err + outcome.out)
