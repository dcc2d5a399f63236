import json
import os
import subprocess
from http import HTTPStatus
from types import SimpleNamespace

import pytest
import torch

from cryobench.experiment.selection import best_of_each_fold
from cryobench.training import trainer
from cryobench.training.records import History, Validation
from tests.support.servers import QuietFiles, serving
from tests.support.studies import BACKBONE, COMMAND, edit_raster
from tests.support.trainings import train


def test_a_diverged_rate_is_recorded_never_chosen_and_not_run_again(study):
    study.change(grid={"protocols": ["lr_search"]}, lr_search={"rates": [1e30, 0.01]})
    study.run()
    [row] = study.table()
    assert (row["status"], row["lr"]) == ("done", "0.01")
    assert "lr 1e+30 diverged and was left out: the loss became nan" in row["warnings"]
    assert study.work_done_by() == (0, 0)


def test_a_cell_whose_only_training_diverged_has_no_score(study):
    study.change(grid={"protocols": ["frozen", "lr_search"]}, train={"lr": 1e30})
    study.run(status=1)
    failed, done = study.table()
    assert (failed["status"], failed["miou"], done["status"]) == ("failed", "", "done")
    assert failed["reason"].startswith("diverged: ")
    study.command("train", status=1)
    study.command("train", "--keep-going")


def test_a_crash_stops_one_training_and_the_next_run_retries_it(study, monkeypatch):
    study.change(grid={"seeds": [0, 1]})
    real = trainer.Trainer.step

    def crashing(self, batch):
        if self.spec.optimisation.seed == 0:
            raise torch.OutOfMemoryError
        real(self, batch)

    with monkeypatch.context() as patched:
        patched.setattr(trainer.Trainer, "step", crashing)
        printed = study.run(status=1).out
    assert [row["status"] for row in study.table()] == ["failed", "done"]
    assert "Lower train.batch_size" in printed
    assert study.plan()["cells"] == {"total": 2, "done": 1, "failed": 1, "left": 0}
    assert study.work_done_by() == (1, 1)
    assert not list((study.store / "failures").iterdir())


def test_a_search_with_a_crashed_rate_has_no_score_until_that_rate_has_run(study, monkeypatch):
    train(study)
    study.change(grid={"protocols": ["finetune", "lr_search"]})
    with monkeypatch.context() as patched:
        patched.setattr(trainer.Trainer, "step", lambda *arguments: 1 / 0)
        study.run(status=1)
    assert [row["status"] for row in study.table()] == ["done", "failed"]
    assert train(study) == 1


def candidate(miou, counts):
    history = History(validations=[Validation(epoch=5, miou=miou, counts=counts)])
    return SimpleNamespace(
        record=SimpleNamespace(history=history), training=SimpleNamespace(part=None)
    )


def test_a_one_class_model_is_chosen_only_when_there_is_no_other():
    constant, poor = candidate(45, [[9, 0], [1, 0]]), candidate(30, [[5, 4], [0, 1]])
    assert best_of_each_fold([constant, poor]) == (poor,)
    assert best_of_each_fold([constant]) == (constant,)


def test_a_one_class_model_is_flagged_but_done(study):
    for mask in study.data.glob("*/masks/*.tif"):
        if mask.parts[-3] != "test":
            edit_raster(mask, lambda values: values.fill(0))
    printed = study.run("--set", "train.epochs=20")
    [row] = study.table()
    assert row["status"] == "done"
    assert "predicts one class" in row["warnings"]
    assert "predicts one class" in printed.out
    assert "‡ lakes: class 'lake' is absent from train" in printed.out
    assert "class 'lake' is absent from train" in row["data_warnings"]


def test_weights_that_cannot_be_downloaded_fail_their_cells_and_the_rest_is_reported(study):
    class Refusing(QuietFiles):
        def send_head(self):
            self.send_error(HTTPStatus.FORBIDDEN)

    study.change(grid={"encoders": [BACKBONE, "unet"]})
    with serving(Refusing) as address:
        hub = {"HF_ENDPOINT": address, "HF_HUB_CACHE": str(study.folder / "hub")}
        process = subprocess.run(
            [*COMMAND, "run", study.params], env=os.environ | hub, capture_output=True, text=True
        )
    assert process.returncode == 1
    assert f"the weights of {BACKBONE} could not be downloaded" in process.stdout
    assert "Traceback" not in process.stderr
    assert [(r["status"], bool(r["miou"])) for r in study.table()] == [
        ("failed", False),
        ("done", True),
    ]

    study.add_backbone()
    assert study.plan()["cells"]["failed"] == 0
    assert study.work_done_by() == (1, 1)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_an_absent_device_is_an_error_not_a_fallback(study):
    assert "device is cuda, but" in study.run("--set", "device=cuda", status=2).err
    study.run("--set", "device=cuda", "--keep-going", status=1)
    assert "device is cuda, but" in study.table()[0]["reason"]
    assert not study.stored("training")


def test_data_that_turns_bad_withdraws_its_scores_until_it_is_mended(finished):
    before = finished.table()
    mask = next((finished.data / "test/masks").iterdir())
    content = mask.read_bytes()
    mask.unlink()
    finished.run(status=2)
    finished.command("aggregate", status=1)
    assert {(row["status"], row["miou"]) for row in finished.table()} == {("failed", "")}

    mask.write_bytes(content)
    assert finished.work_done_by() == (0, 0)
    assert finished.table() == before


def test_a_file_edited_between_ingest_and_patch_is_refused(study):
    study.command("ingest")
    edit_raster(study.data / "train/images/basin000.tif", lambda values: values.fill(7))
    assert "basin000 has changed or gone since ingest" in study.command("patch", status=2).err
    assert not list(study.store.rglob("*.partial"))


@pytest.mark.parametrize("pattern", ["patches/*/images.npy", "trainings/*/*.safetensors"])
def test_truncated_files_are_made_again(study, pattern):
    study.run()
    before = study.table()
    sizes = {path: path.stat().st_size for path in study.store.glob(pattern)}
    for path in sizes:
        os.truncate(path, 200)
    study.run()
    assert {path: path.stat().st_size for path in sizes} == sizes
    assert study.table() == before


def test_a_newer_format_is_refused_by_name(finished):
    path = next(finished.store.glob("trainings/*/training.json"))
    path.write_text(json.dumps({"format": 2}))
    message = finished.run(status=2).err
    assert f"{path} has format 2" in message
