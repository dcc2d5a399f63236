import io
import json
import subprocess
import sys
import zipfile
from functools import partial

import numpy as np
import pytest
import rasterio
from PIL import Image

from cryobench.config import WandbSettings
from cryobench.experiment.study import Study
from cryobench.integrations.tracking.runs import workspace
from cryobench.integrations.tracking.sender import Sender, TrackedRun, environment, sign_in
from tests.support.processes import Running, die_once_tracked
from tests.support.studies import TinyStudy, run_cli
from tests.support.wandb_files import logged, offline_runs, table
from tests.support.wandb_server import wandb_server

ON = ["--set", "wandb.project=ice"]
KEY = "k" * 40


@pytest.fixture(scope="module", autouse=True)
def _private_wandb_folders(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patched:
        for name in ("DATA", "CACHE", "CONFIG"):
            patched.setenv(f"WANDB_{name}_DIR", str(tmp_path_factory.mktemp("wandb")))
        for name in ("WANDB_DIR", "WANDB_API_KEY"):
            patched.delenv(name, raising=False)
        yield


@pytest.fixture(scope="module")
def tracked(tmp_path_factory):
    study = TinyStudy.create(tmp_path_factory.mktemp("tracked"))
    study.add_backbone()
    study.change(
        wandb={"project": "ice", "entity": "lab"},
        grid={"protocols": ["frozen", "lr_search"]},
        lr_search={"rates": [0.01, 1e30]},
    )
    study.run()
    return study


def only(study, job_type, **config):
    runs = [run for run in offline_runs(study.folder) if run.about.job_type == job_type]
    [run] = [run for run in runs if config.items() <= run.config.items()]
    return run


def test_one_run_for_each_training_and_evaluation_and_none_twice(tracked):
    expected = ["aggregate", *["evaluate"] * 3, *["train"] * 5]
    assert sorted(run.about.job_type for run in offline_runs(tracked.folder)) == expected
    tracked.run()
    assert len(offline_runs(tracked.folder)) == len(expected)


def test_a_training_has_its_tags_config_and_curves(tracked):
    run, [result, *_] = only(tracked, "train", encoder="unet", lr=0.01), tracked.results()
    history = result.chosen.record.history
    assert (run.about.project, run.about.run_group) == ("ice", "lakes/unet")
    assert set(run.about.tags) == {
        "dataset:lakes",
        "encoder:unet",
        "seed:0",
        "protocol:frozen",
        "protocol:lr_search",
    }
    assert (run.config["epochs"], run.config["data_version"]) == (
        6,
        tracked.table()[0]["data_version"],
    )
    assert logged(run, "train/loss") == history.losses
    curve = [(row["epoch"], row["val/miou"]) for row in run.history if "val/miou" in row]
    assert curve == [(validation.epoch, validation.miou) for validation in history.validations]

    diverged = only(tracked, "train", encoder="unet", lr=1e30)
    assert (run.exit_code, diverged.exit_code, diverged.summary["status"]) == (0, 1, "diverged")


def test_an_evaluation_has_its_scores_and_true_overlays(tracked):
    run = only(tracked, "evaluate", encoder="unet")
    assert (
        run.summary["test/miou"]
        == run.summary["miou/lakes/frozen"]
        == float(tracked.table()[0]["miou"])
    )
    for ours, theirs in zip(tracked.table("classes.csv")[:2], table(run, "classes"), strict=True):
        assert theirs == {"class": ours["class"]} | {
            k: float(ours[k]) for k in ("iou", "f1", "precision", "recall")
        }

    [overlays] = logged(run, "overlays")
    name, masks = overlays["captions"][0].partition(", ")[0], overlays["all_masks"][0]
    with rasterio.open(tracked.data / f"test/masks/{name}.tif") as file:
        np.testing.assert_array_equal(Image.open(run.files / masks["truth"]["path"]), file.read(1))
    with zipfile.ZipFile(tracked.store / tracked.results()[0].evaluation.masks_file) as archive:
        stored = Image.open(io.BytesIO(archive.read(f"{name}.png")))
    np.testing.assert_array_equal(Image.open(run.files / masks["prediction"]["path"]), stored)


def test_aggregate_logs_the_leaderboard_and_the_comparisons(tracked):
    run = only(tracked, "aggregate")
    scores = {(row["protocol"], row["encoder"]): float(row["miou"]) for row in tracked.table()}
    assert {
        (r["protocol"], r["encoder"]): r["mIoU lakes"] for r in table(run, "leaderboard")
    } == scores
    assert all("lr 1e+30 diverged" in r["warnings"] for r in table(run, "leaderboard")[2:])
    comparisons = table(run, "comparisons")
    assert len(comparisons) == 2 * (2 + 2)
    scores["lr_search", "unet (fixed rate)"] = scores["frozen", "unet"]
    for row in comparisons:
        a, b = (scores[row["protocol"], row[key]] for key in ("encoder_a", "encoder_b"))
        assert row["difference"] == pytest.approx(a - b)
        assert row["low"] is row["high"] is None
        assert "these places only" in row["verdict"]


def test_every_panel_names_a_key_that_is_logged(tracked):
    saved = workspace(Study.from_file(tracked.params))
    keys = {
        key
        for run in offline_runs(tracked.folder)
        for row in (run.summary, *run.history)
        for key in row
    }
    panels = [panel for section in saved.sections for panel in section.panels]
    assert len(panels) == 2 + 2 + 2 + 2
    for panel in panels:
        fields = [
            getattr(panel, name, None) for name in ("x", "y", "metrics", "media_keys", "table_name")
        ]
        named = {
            key
            for found in fields
            if found
            for key in ([found] if isinstance(found, str) else found)
        }
        assert named
        assert named <= keys
    assert "miou/lakes/lr_search" in saved._to_model().model_dump_json()


def test_the_dashboard_is_not_saved_offline(tracked):
    outcome = run_cli("wandb", "dashboard", tracked.params)
    assert outcome.status == 2
    assert "online mode" in outcome.err


def test_replay_sends_a_store_that_was_made_without_wandb(study):
    study.run()
    assert not (study.folder / "wandb").exists()
    assert "Logged 3 runs" in run_cli("wandb", "replay", study.params, *ON).out
    assert only(study, "evaluate").summary["test/miou"] == float(study.table()[0]["miou"])
    assert "Logged 0 runs" in run_cli("wandb", "replay", study.params, *ON).out
    assert "Logged 3 runs" in run_cli("wandb", "replay", study.params, *ON, "--again").out
    study.run(*ON, "--set", "grid.protocols=[frozen, finetune]")
    assert any("miou/lakes/finetune" in run.summary for run in offline_runs(study.folder))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("raise ImportError('absent')", "ImportError: absent"),
        ("input('Paste your API key')", "EOFError"),
        ("import os; os._exit(3)", "its process ended"),
        ("import time; time.sleep(3600)", "did not answer in time"),
    ],
)
def test_a_broken_wandb_never_costs_a_result(study, tmp_path, monkeypatch, source, expected):
    (tmp_path / "wandb.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    timeout = 1 if "sleep" in source else 60
    assert expected in study.run(*ON, "--set", f"wandb.timeout={timeout}").err
    assert study.table()[0]["status"] == "done"
    assert not (study.store / "tracking").exists()


@pytest.fixture
def online(tmp_path, monkeypatch):
    """A user who has never logged in, and a loopback server."""
    for name in ("WANDB_MODE", "NETRC"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path / "config"))
    with wandb_server() as server:
        yield server


def python(root, source):
    ran = subprocess.run(
        [sys.executable, "-c", source], env=environment(root), capture_output=True, text=True
    )
    return ran.stdout + ran.stderr


def test_online_without_a_key_neither_prompts_nor_connects(study, online, monkeypatch):
    monkeypatch.setenv("WANDB_BASE_URL", online.host)
    assert "there is no API key" in study.run(*ON).err
    assert online.requests == []


def test_the_key_of_a_login_to_the_default_host_is_found(online, tmp_path):
    """wandb's own code stores it, and nothing here connects."""
    ask = "from cryobench.integrations.tracking.sender import *; require_key(); print('found')"
    assert "there is no API key" in python(tmp_path, ask)
    python(tmp_path, f"import wandb; wandb.login(key={KEY!r}, verify=False)")
    assert KEY in (tmp_path / ".netrc").read_text()
    assert python(tmp_path, ask) == "found\n"


def test_after_a_login_to_another_host_the_runs_reach_it(study, online, tmp_path):
    python(tmp_path, f"import wandb; wandb.login(key={KEY!r}, host={online.host!r}, verify=False)")
    assert sign_in(study.folder, 60) == online.host
    study.command("ingest")
    study.command("patch")
    assert "did not reach" not in study.command("train", *ON).err
    last_loss = study.results()[0].chosen.record.history.losses[-1]
    assert any(f'train/loss\\":{last_loss}' in body for _, body in online.requests)
    assert {key for key, _ in online.requests} - {""} == {KEY}


def test_curves_arrive_during_a_training_and_a_resumed_one_keeps_its_run(study):
    study.change(wandb={"project": "ice"}, speed={"checkpoint_minutes": 1e-9})
    # Two steps make an epoch.
    assert Running("run", study.params, prepare=partial(die_once_tracked, 5, study.store)).wait()
    [note] = study.store.glob("tracking/*/train-*.json")
    first_id = json.loads(note.read_text())["id"]
    study.run()
    *before, resumed = (r for r in offline_runs(study.folder) if r.about.job_type == "train")
    assert {run.about.run_id for run in (*before, resumed)} == {first_id}
    losses = study.results()[0].chosen.record.history.losses
    assert logged(resumed, "train/loss") == losses
    assert not note.exists()


def test_an_open_run_gets_each_epoch_once(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    sender = Sender(WandbSettings(project="ice", mode="offline"))
    rows = [{"epoch": epoch, "train/loss": 1 / epoch} for epoch in (1, 2, 4)]
    about = {
        "name": "a",
        "group": "b",
        "job_type": "train",
        "tags": [],
        "config": {},
        "summary": {},
    }
    given = sender.send(TrackedRun(**about, history=rows[:2], stays_open=True))
    assert sender.send(TrackedRun(**about, history=rows, id=given)) == given
    [run] = offline_runs(tmp_path)
    assert logged(run, "train/loss") == [1, 0.5, 0.25]
