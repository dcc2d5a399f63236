import contextlib
import json
import re
import shutil

import pytest

import cryobench
from cryobench.experiment.grid import cells
from cryobench.experiment.study import Study
from cryobench.runtime.heartbeat import Heartbeat
from tests.support.studies import TinyStudy, flip_one_label
from tests.support.teams import table_in


def files(study):
    found = (path for path in study.store.rglob("*") if path.parent.name != "studies")
    return {path: path.stat().st_size for path in found if path.is_file()}


def narrow(study):
    """Leave one of its trainings in use."""
    study.change(grid={"encoders": ["unet"], "protocols": ["frozen"]})


def trainings(study):
    return len(study.stored("training"))


def test_only_what_the_settings_no_longer_use_is_removed_and_only_when_asked(finished):
    masks = finished.data / "test/masks"
    finished.command("score", "--dataset", "lakes", "--name", "x", "--predictions", masks)
    entered = finished.store / finished.table()[-1]["evaluation"]
    flip_one_label(min(masks.iterdir()))
    finished.change(grid={"encoders": ["unet"], "protocols": ["frozen"]})
    finished.run()
    before, [row] = files(finished), finished.table()

    assert "Nothing was removed" in finished.command("clean").out
    assert files(finished) == before
    shown = finished.command("clean", "--delete").out.splitlines()[-2].split()
    removed = sum(before.values()) - sum(files(finished).values())
    assert (shown[0], shown[4]) == ("all", "MB")
    assert float(shown[3]) == pytest.approx(removed / 1e6, abs=0.05)
    assert set(finished.store.glob("evaluations/*")) == {
        finished.store / row["evaluation"],
        entered,
    }
    assert set(finished.store.glob("trainings/*")) == {finished.store / row["training"]}
    assert list(finished.store.glob("weights/*")) == []
    assert len(list(finished.store.glob("patches/*"))) == 3
    assert finished.work_done_by() == (0, 0)
    assert finished.table() == [row]


def in_another_folder(study, tmp_path):
    other = TinyStudy(tmp_path / "other")
    shutil.copytree(study.data, other.data)
    shutil.copy(study.params, other.params)
    other.change(store=str(study.store))
    return other


def from_another_folder(study, tmp_path):
    in_another_folder(study, tmp_path).run()


def with_overrides(study, tmp_path):
    study.run("--set", "grid.seeds=[0]")


def from_python(study, tmp_path):
    with contextlib.chdir(study.folder):
        cryobench.run(json.loads(study.params.read_text()))


def as_a_copy_that_never_ran(study, tmp_path):
    shutil.copy(study.params, study.folder / "whole.yaml")
    (study.folder / "notes.yaml").write_text("- no study")


@pytest.mark.parametrize(
    "use", [from_another_folder, with_overrides, from_python, as_a_copy_that_never_ran]
)
def test_what_another_study_shares_stays_until_that_is_forgotten(finished, tmp_path, use):
    use(finished, tmp_path)
    narrow(finished)
    before = files(finished)
    said = finished.command("clean", "--delete", "--force").out
    assert files(finished) == before
    [other] = re.findall(r"^  ([0-9a-f]{24}) ", said, re.MULTILINE)
    finished.command("clean", "--delete", "--forget", other)
    assert trainings(finished) == 1


def test_overrides_do_not_free_the_work_of_the_file_itself(finished):
    before = files(finished)
    finished.command("clean", "--set", "grid.encoders=unet", "--delete")
    assert files(finished) == before


def test_a_study_is_the_same_on_another_device(finished):
    finished.command("evaluate", "--set", "device=cpu")
    narrow(finished)
    finished.command("clean", "--delete")
    assert trainings(finished) == 1


def test_work_from_before_studies_were_noted_goes_only_by_force(finished, tmp_path):
    other = in_another_folder(finished, tmp_path)
    other.command("ingest")
    shutil.rmtree(finished.store / "studies")
    # To use such work does not make it this study's alone.
    finished.command("evaluate")
    earlier = finished.stored("training")
    narrow(finished)
    for seed in (1, 0):
        finished.change(grid={"seeds": [seed]})
        finished.run()
    assert trainings(finished) == len(earlier) + 1

    assert "does not say which studies" in finished.command("clean", "--delete").out
    assert finished.stored("training") == earlier
    finished.command("clean", "--delete", "--force", "--keep", other.params)
    assert finished.stored("training") == earlier
    finished.command("clean", "--delete", "--force")
    assert trainings(finished) == 1


def test_the_users_own_files_stay_even_by_force(finished):
    row = finished.table()[-1]
    names = [
        *("weights/mine/best.pth", "weights/mine/weights.json", "trainings/notes.txt"),
        *(f"{row['training']}/{name}" for name in ("notes.txt", "best.safetensors", "my.json")),
        *(f"{row['evaluation']}/{name}" for name in ("masks-fixed.zip", "masks/a.png")),
        *("report/kept/index.html", "report/.cryobench/report.json", "studies/plan.json"),
    ]
    for name in names:
        (finished.store / name).parent.mkdir(exist_ok=True)
        (finished.store / name).write_text("mine")
    narrow(finished)
    finished.command("clean", "--delete", "--force")
    assert trainings(finished) == 1
    assert [(finished.store / name).read_text() for name in names] == ["mine"] * len(names)


def test_nothing_is_removed_while_the_study_runs_with_its_earlier_settings(finished):
    running, before = Study.from_file(finished.params), trainings(finished)
    with Heartbeat(running, "train", cells(running)):
        narrow(finished)
        assert "is at work" in finished.command("clean", "--delete", status=2).err
    assert trainings(finished) == before


@pytest.mark.parametrize("change", ["datasets.lakes.ignore=7", "grid.encoders=dofa"])
def test_nothing_is_removed_while_keys_are_unknown(finished, change):
    before = files(finished)
    assert (
        "nothing is removed" in finished.command("clean", "--set", change, "--delete", status=2).err
    )
    assert files(finished) == before


def test_work_of_a_newer_format_is_not_removed(finished):
    record = finished.store / finished.table()[-1]["training"] / "training.json"
    record.write_text(record.read_text().replace('"format":1', '"format":2'))
    narrow(finished)
    outcome = finished.command("clean", "--delete", status=2)
    assert f"{record} has format 2" in outcome.err
    assert record.exists()


def test_in_a_bucket_that_a_colleague_shares(study, bucket, tmp_path):
    study.change(**bucket.store_settings(), grid={"seeds": [0, 1, 2]})
    study.run()
    kept = {f"runs/{row['training']}" for row in table_in(bucket)[:2]}
    other = in_another_folder(study, tmp_path)
    other.change(**bucket.store_settings(), grid={"seeds": [1]})
    other.run()
    # Neither has a pin, and the colleague's data is the last to be ingested.
    flip_one_label(min((other.data / "train/masks").iterdir()))
    other.command("ingest")
    study.change(grid={"seeds": [0]})
    study.command("clean", "--delete")
    assert {key.rpartition("/")[0] for key in bucket.keys("runs/trainings")} == kept
