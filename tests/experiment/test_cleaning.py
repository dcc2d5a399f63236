import shutil

import pytest

from tests.support.studies import flip_one_label
from tests.support.teams import table_in


def files(study):
    return {path: path.stat().st_size for path in study.store.rglob("*") if path.is_file()}


def test_only_what_the_settings_no_longer_use_is_removed_and_only_when_asked(finished):
    masks = finished.data / "test/masks"
    finished.command("score", "--dataset", "lakes", "--name", "x", "--predictions", masks)
    entered = finished.store / finished.table()[-1]["evaluation"]
    flip_one_label(min(masks.iterdir()))
    finished.change(grid={"encoders": ["unet"], "protocols": ["frozen"]})
    finished.run()
    for name in ("weights/mine/best.pth", "trainings/notes.txt"):
        (finished.store / name).parent.mkdir(exist_ok=True)
        (finished.store / name).write_text("mine")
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
    assert set(finished.store.glob("trainings/*")) == {
        *(finished.store / row["training"], finished.store / "trainings/notes.txt")
    }
    assert [path.name for path in finished.store.glob("weights/*/*")] == ["best.pth"]
    assert len(list(finished.store.glob("patches/*"))) == 3
    assert finished.work_done_by() == (0, 0)
    assert finished.table() == [row]


def test_another_study_of_the_store_can_be_kept(finished):
    whole = shutil.copy(finished.params, finished.folder / "whole.yaml")
    before = files(finished)
    finished.command("clean", "--set", "grid.encoders=unet", "--keep", whole, "--delete")
    assert files(finished) == before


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
    outcome = finished.command("clean", "--set", "grid.encoders=unet", "--delete", status=2)
    assert f"{record} has format 2" in outcome.err
    assert record.exists()


def test_in_a_bucket(study, bucket):
    study.change(**bucket.store_settings())
    study.run("--set", "grid.seeds=[0, 1]")
    kept = table_in(bucket)[0]["training"]
    study.command("clean", "--delete")
    assert {key.rpartition("/")[0] for key in bucket.keys("runs/trainings")} == {f"runs/{kept}"}
