"""A store that fails gives a clear message, and loses nothing that was finished."""

import shutil
import subprocess
from contextlib import closing
from functools import partial

import numpy as np
import pytest

from cryobench.datasets.synthetic import write_raster
from cryobench.experiment import fitting
from tests.support.outage import Relay
from tests.support.processes import Running, limit_file_size, obey_permissions
from tests.support.studies import LAKES, TinyStudy
from tests.support.teams import table_in


@pytest.mark.parametrize(
    ("size", "file"), [(2_000, "ingest-"), (210_000, "patches/"), (500_000, ".safetensors")]
)
def test_a_full_disk(fresh, unbroken, size, file):
    run = Running("run", fresh.params, prepare=partial(limit_file_size, size))
    assert run.wait() == 2
    last = run.said.splitlines()[-1]
    assert last.startswith(f"error: cannot write {fresh.store}")
    assert file in last
    assert "File too large" in last
    assert not list(fresh.store.rglob("*.partial"))
    fresh.run()
    assert fresh.table() == unbroken.table


@pytest.fixture(scope="module")
def model(_finished, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    study = TinyStudy(shutil.copytree(_finished.folder, folder / "study"))
    study.command("export", "--dataset", "lakes", "-o", folder / "model")
    return folder / "model"


@pytest.mark.parametrize("size", [3_000, 60_000, 400_000])
def test_a_full_disk_leaves_no_part_of_a_map(model, tmp_path, size):
    image = np.random.default_rng(0).integers(1, 5000, (6, 300, 300), np.uint16)
    write_raster(tmp_path / "a.tif", image, tuple(LAKES["bands"]))
    arguments = model, tmp_path / "a.tif", "-o", tmp_path / "maps"
    run = Running(
        "predict",
        *arguments,
        "--polygons",
        "--probabilities",
        prepare=partial(limit_file_size, size),
    )
    assert run.wait() == 2
    assert f"error: cannot write in {tmp_path / 'maps'}" in run.said
    assert "IReadBlock" not in run.said.splitlines()[-1]
    assert not list((tmp_path / "maps").iterdir())


def test_a_read_only_store_is_named_and_can_still_be_exported_from(finished, tmp_path):
    before = finished.table()
    subprocess.run(["chmod", "-R", "a-w", finished.store], check=True)
    run = Running("run", finished.params, "--set", "grid.seeds=1", prepare=obey_permissions)
    assert run.wait() == 2
    assert f"error: cannot write {finished.store}" in run.said
    assert "Permission denied" in run.said
    for arguments in (["plan"], ["export", "--dataset", "lakes", "-o", tmp_path / "model"]):
        assert Running(*arguments, finished.params, prepare=obey_permissions).wait() == 0
    subprocess.run(["chmod", "-R", "u+w", finished.store], check=True)
    assert finished.work_done_by() == (0, 0)
    assert finished.table() == before


@pytest.fixture
def relay(fresh, bucket, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with closing(Relay(bucket.endpoint)) as relay:
        fresh.change(**bucket.store_settings() | {"s3": {"endpoint": relay.endpoint}})
        yield relay


def test_a_bucket_that_goes_away_stops_the_run_and_the_next_goes_on(fresh, unbroken, bucket, relay):
    run = Running("run", fresh.params)
    run.hear("val mIoU")
    relay.cut()
    assert run.wait() == 2
    assert f"s3://{bucket.name}/runs/" in run.said.splitlines()[-1]
    relay.mend()
    assert "2 trainings to run" not in fresh.run().err
    assert table_in(bucket) == unbroken.table


def test_a_finished_training_waits_for_the_bucket_to_come_back(
    fresh, unbroken, bucket, relay, monkeypatch
):
    real_fit, real_sleep = fitting.Trainer.fit, fitting.time.sleep

    def fit_then_cut(self, *arguments):
        real_fit(self, *arguments)
        self.history.seconds = 3600
        relay.cut()

    monkeypatch.setattr(fitting.Trainer, "fit", fit_then_cut)
    waits = fitting.SECONDS_BETWEEN_TRIES
    monkeypatch.setattr("time.sleep", lambda s: relay.mend() if s == waits else real_sleep(s))
    assert fresh.run().err.count("waits to be stored") == 2
    assert table_in(bucket) == unbroken.table


def test_wrong_credentials(fresh, unbroken, bucket, monkeypatch):
    if not bucket.checks_secrets:
        pytest.skip("moto takes any credentials")
    fresh.change(**bucket.store_settings())
    fresh.run()
    with monkeypatch.context() as patched:
        patched.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
        run = Running("run", fresh.params)
    assert run.wait() == 2
    assert "access is denied" in run.said
    assert "not-the-secret" not in run.said
    assert "nothing to train" in fresh.run().err
    assert table_in(bucket) == unbroken.table


def test_truncated_masks_are_named_and_made_again(finished):
    before = finished.table()
    masks = finished.store / finished.results()[0].evaluation.masks_file
    masks.write_bytes(masks.read_bytes()[:-30])
    assert f"{masks} is damaged. Delete it" in finished.run(status=2).err
    masks.unlink()
    assert finished.work_done_by() == (0, 1)
    assert finished.table() == before
