import shutil
import subprocess
import sys

import pytest

from cryobench.datasets.synthetic import write_demo_data, write_lakes
from cryobench.integrations.versioning.pins import Pin
from tests.fakes import publishers
from tests.support import pods
from tests.support.buckets import CREDENTIALS
from tests.support.kfp_executor import Executor
from tests.support.processes import dvc
from tests.support.studies import LAKES, REPOSITORY, TinyStudy, flip_one_label
from tests.support.teams import SECRETS, add, table_in, use_remote

GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
TARNS = {key: value.replace("lakes", "tarns") for key, value in LAKES.items() if "/" in value}


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def pinned_folders(study):
    return {path.split("/")[1] for path in Pin.of_project(study.folder).entries()}


@pytest.fixture
def team(study, bucket):
    """A git checkout whose two datasets are pinned, and pushed to the bucket."""
    subprocess.run([*GIT, "init", "-q", study.folder], check=True)
    add(study, "lakes")
    use_remote(study.folder, bucket)
    write_lakes(study.folder / "data/tarns", {"train": 3}, side=32, seed=5)
    study.change(datasets={"tarns": LAKES | TARNS})
    assert f"Pushed to s3://{bucket.name}/dvc" in add(study, "tarns").out
    subprocess.run([*GIT, "add", "."], cwd=study.folder, check=True)
    subprocess.run([*GIT, "commit", "-qm", "Pin"], cwd=study.folder, check=True)
    return study


@pytest.fixture
def colleague(team, tmp_path):
    subprocess.run([*GIT, "clone", "-q", team.folder, tmp_path / "clone"], check=True)
    assert not (tmp_path / "clone/data").exists()
    return TinyStudy(tmp_path / "clone")


def test_a_colleague_pulls_the_same_bytes_and_gets_the_same_numbers_in_a_bucket(
    team, colleague, bucket
):
    dvc(colleague.folder, "pull")
    assert contents(colleague.folder / "data") == contents(team.folder / "data")

    colleague.change(**bucket.store_settings())
    for study in (team, colleague):
        study.use_every_protocol()
        study.change(train={"epochs": 1})
        study.run()
    assert table_in(bucket) == team.table()
    assert all(row["data_pin"] and row["data_version"] for row in team.table())
    assert not colleague.store.exists()
    assert "nothing to train" in colleague.run().err


def test_ingest_pulls_only_its_own_dataset_with_no_checkout(team, colleague):
    shutil.rmtree(colleague.folder / ".git")
    colleague.command("ingest")
    assert contents(colleague.folder / "data") == {
        name: content for name, content in contents(team.folder / "data").items() if "lakes" in name
    }


def test_a_colleague_is_told_when_the_pin_moves_on_and_can_follow(team, colleague):
    for _ in range(2):
        colleague.run()
        assert colleague.table()[0]["data_pin"]
    flip_one_label(team.data / "test/masks/basin010.tif")
    add(team, "lakes")
    shutil.copy(team.folder / "data.dvc", colleague.folder)
    assert "basin010.tif is not as data.dvc pins it" in colleague.command("ingest").err
    dvc(colleague.folder, "pull")
    assert contents(colleague.data) == contents(team.data)


def test_pods_in_empty_folders_share_only_the_bucket(team, bucket, tmp_path):
    team.run()
    team.change(**bucket.store_settings(), cluster={"s3_secret": "bucket-keys"})
    with (team.folder / ".dvc/config").open("a") as config:
        config.write(f"secret_access_key = {CREDENTIALS['AWS_SECRET_ACCESS_KEY']}\n")
    spec, kubernetes = team.compiled()
    assert CREDENTIALS["AWS_SECRET_ACCESS_KEY"] not in (team.folder / "pipeline.yaml").read_text()
    pulled = []

    def launch(pod):
        running = pods.start(pod, tmp_path)
        status = running.wait()
        pulled.append([path.name for path in running.folder.glob("data/*")])
        return status

    assert Executor(spec, launch, tmp_path, kubernetes, SECRETS).run()
    assert pulled == [["lakes"], ["lakes"], [], [], []]
    assert table_in(bucket) == team.table()
    assert Executor(spec, launch, tmp_path, kubernetes, SECRETS).run()
    assert pulled[5:] == [[]] * 5


def test_a_pull_that_would_get_nothing_is_an_error(team, colleague):
    pin = Pin.of_project(team.folder).as_settings().model_dump()
    unpinned = LAKES | {key: value.replace("tarns", "nope") for key, value in TARNS.items()}
    colleague.change(pin=pin, datasets={"lakes": unpinned})
    assert "the pin has no file in data/nope" in colleague.command("ingest", status=2).err


@pytest.mark.parametrize("damage", ["delete", "alter"])
def test_a_remote_that_lacks_or_alters_a_file_gives_no_data(team, colleague, bucket, damage):
    md5 = Pin.of_project(team.folder).entries()["data/lakes/test/masks/basin010.tif"]
    place = {"Bucket": bucket.name, "Key": f"dvc/files/md5/{md5[:2]}/{md5[2:]}"}
    if damage == "delete":
        bucket.client.delete_object(**place)
    else:
        bucket.client.put_object(**place, Body=b"other")
    assert "push" in colleague.command("ingest", status=2).err.lower()
    assert not colleague.data.exists()


def test_adding_after_a_partial_pull_keeps_the_other_datasets(team, colleague, tmp_path):
    colleague.command("ingest")
    publishers.gsdd(tmp_path / "gsdd")
    add(colleague, "gsdd", "--from", tmp_path / "gsdd")
    assert pinned_folders(colleague) == {"lakes", "tarns", "gsdd"}

    shutil.copy(colleague.folder / "data.dvc", team.folder)
    dvc(team.folder, "pull")
    assert contents(team.folder / "data/gsdd") == contents(tmp_path / "gsdd")
    assert (team.folder / "data/tarns").is_dir()


def test_an_edit_is_never_recorded_under_the_pin_that_it_differs_from(study):
    add(study, "lakes")
    study.run()
    [before] = study.table()
    flip_one_label(study.data / "test/masks/basin010.tif")
    assert "basin010.tif is not as data.dvc pins it" in study.run().err
    assert study.table()[0]["data_pin"] == ""

    (study.data / "test/masks/basin011.tif").unlink()
    (study.data / "test/images/basin011.tif").unlink()
    add(study, "lakes")
    study.run()
    assert study.table()[0]["data_pin"] not in ("", before["data_pin"])


def test_data_outside_the_data_folder_cannot_be_pinned(study, cli):
    study.change(datasets={"lakes": LAKES | {"images": "../elsewhere/{split}/*.tif"}})
    assert "put its files under" in cli("data", "add", "lakes", "--params", study.params).err


@pytest.fixture
def fresh_clone(tmp_path):
    """What git gives of this repository's DVC project."""
    folder = tmp_path / "fresh"
    (folder / ".dvc").mkdir(parents=True)
    for name in ("data.dvc", ".dvc/config", "params.yaml"):
        shutil.copy(REPOSITORY / name, folder / name)
    subprocess.run([*GIT, "init", "-q", folder], check=True)
    return TinyStudy(folder)


def test_the_repositorys_pin_is_the_demos_data(fresh_clone, tmp_path):
    regenerate = [sys.executable, REPOSITORY / "scripts/demo_remote.py", ".dvc/demo-remote"]
    subprocess.run(regenerate, cwd=fresh_clone.folder, check=True)
    dvc(fresh_clone.folder, "pull")
    write_demo_data(tmp_path / "generated")
    assert contents(fresh_clone.folder / "data") == contents(tmp_path / "generated")


def test_a_team_can_add_to_a_fresh_clone(fresh_clone, bucket, tmp_path):
    use_remote(fresh_clone.folder, bucket)
    publishers.gsdd(tmp_path / "gsdd")
    add(fresh_clone, "gsdd", "--from", tmp_path / "gsdd")
    assert pinned_folders(fresh_clone) == {"synthetic_lakes", "synthetic_fronts", "gsdd"}
    pin = Pin.of_project(fresh_clone.folder)
    assert pin.absent_from_remote(pin.entries()) == []
