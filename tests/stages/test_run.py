import io
import shutil
import zipfile

import numpy as np
import pytest
import rasterio
from PIL import Image
from sklearn.metrics import confusion_matrix, jaccard_score

from cryobench.datasets.patches import Patches
from cryobench.experiment.grid import cells, trainings
from cryobench.experiment.study import Study
from tests.support.studies import BACKBONE, TinyStudy, flip_one_label
from tests.support.trainings import train

# U-Net: the full set at two rates, and few-shot. The backbone: those, and frozen.
TRAININGS = 3 + 4


def test_the_score_is_that_of_the_stored_masks_against_the_users_files(finished):
    assert len({row["miou"] for row in finished.table()}) >= 4
    paths = sorted((finished.data / "test/masks").iterdir())
    truths = []
    for path in paths:
        with rasterio.open(path) as file:
            truths.append(file.read(1).ravel())
    for result, row in zip(finished.results(), finished.table(), strict=True):
        with zipfile.ZipFile(finished.store / result.evaluation.masks_file) as archive:
            masks = [np.ravel(Image.open(io.BytesIO(archive.read(f"{p.stem}.png")))) for p in paths]
        expected = jaccard_score(np.concatenate(truths), np.concatenate(masks), average="macro")
        assert float(row["miou"]) == pytest.approx(100 * expected)
        scenes = result.evaluation.scenes
        assert dict(zip(scenes.names, scenes.counts.tolist(), strict=True)) == {
            path.stem: confusion_matrix(truth, mask).tolist()
            for path, truth, mask in zip(paths, truths, masks, strict=True)
        }


def test_a_model_learns_the_lakes(study):
    study.run("--set", "train.epochs=60", "--set", "train.eval_interval=20")
    # Calling everything land scores below 50.
    assert float(study.table()[0]["miou"]) > 65


def test_identical_trainings_run_once(finished):
    rows = {(row["encoder"], row["protocol"]): row for row in finished.table()}
    assert len(rows) == 8
    assert len(finished.stored("training")) == TRAININGS
    assert rows["unet", "frozen"]["training"] == rows["unet", "finetune"]["training"]
    assert rows[BACKBONE, "frozen"]["training"] != rows[BACKBONE, "finetune"]["training"]


def test_the_papers_grid_needs_five_trainings_from_scratch_and_six_pretrained(study):
    study.use_every_protocol()
    loaded = Study.from_file(study.params, ["train.lr=1e-4", "lr_search=null"])
    encoders = [training.encoder for training in trainings(loaded, cells(loaded))]
    assert (encoders.count("unet"), encoders.count(BACKBONE)) == (5, 6)


def test_every_encoder_gets_the_same_few_shot_tiles(finished):
    first, second = (r.chosen.record.subset for r in finished.results() if r.cell.fraction < 1)
    assert first == second
    assert 1 <= len(first) < 8


def test_results_say_what_the_encoder_saw(finished):
    seen = {row["encoder"]: row["bands"] for row in finished.table()}
    assert seen == {"unet": "B2, B3, B4, B8, B11, B12", BACKBONE: "B4, B3, B2"}
    assert [c.index for c in finished.results()[-1].chosen.record.spec.model.encoder.channels] == [
        2,
        1,
        0,
    ]


def test_the_rate_is_chosen_on_validation_and_only_that_model_meets_test(study, monkeypatch):
    study.change(grid={"protocols": ["lr_search"]}, lr_search={"rates": [1e-5, 0.02, 1e-4]})
    study.change(train={"epochs": 20})
    reads, real = [], Patches.read
    monkeypatch.setattr(Patches, "read", lambda self, tile: reads.append(tile) or real(self, tile))
    for stage in ("ingest", "patch", "train"):
        study.command(stage)
    assert {tile.split for tile in reads} == {"train", "val"}

    reads.clear()
    study.command("evaluate")
    # Once for the model, and once to measure its masks.
    assert [tile.split for tile in reads] == ["test"] * 3 * 2
    [result] = study.results()
    validation = {t.lr: job.record.history.best.miou for t, job in result.candidates.items()}
    assert result.chosen.spec.optimisation.lr == max(validation, key=validation.get) == 0.02


def test_a_seed_gives_the_same_result_alone_or_among_other_trainings(finished):
    expected = finished.table()[-2]
    for kind in ("trainings", "evaluations"):
        shutil.rmtree(finished.store / kind)
    finished.run("--set", f"grid.encoders=[{BACKBONE}]", "--set", "grid.protocols=[finetune]")
    assert finished.table() == [expected]


def test_a_second_run_does_nothing(finished):
    before = finished.table()
    assert finished.work_done_by() == (0, 0)
    assert finished.table() == before


def test_moving_the_folder_or_renaming_the_dataset_reruns_nothing(finished, tmp_path):
    moved = TinyStudy(finished.folder.rename(tmp_path / "ice [2026] é"))
    assert moved.work_done_by() == (0, 0)
    moved.data.rename(moved.data.with_name("tarns"))
    moved.params.write_text(moved.params.read_text().replace("lakes", "tarns"))
    assert moved.work_done_by() == (0, 0)


def test_settings_that_cannot_change_a_result_rerun_nothing(finished, monkeypatch):
    monkeypatch.setattr("cryobench.core.parallel.MOST_THREADS", 1)
    assert finished.work_done_by("--set", "speed={compile: true, feature_cache_gb: 0}") == (0, 0)
    assert finished.work_done_by("--set", "device=auto", "--set", "cluster.image=other") == (0, 0)


def test_a_new_seed_runs_only_its_own_cells(finished):
    assert finished.work_done_by("--set", "grid.seeds=[0, 1]")[0] == TRAININGS
    scores = {(row["encoder"], row["protocol"], row["seed"]): row for row in finished.table()}
    assert scores["unet", "frozen", "0"]["miou"] != scores["unet", "frozen", "1"]["miou"]


def test_a_new_rate_runs_one_training_for_each_encoder(finished):
    assert train(finished, "--set", "lr_search.rates=[0.01, 0.001, 0.003]") == 2


def test_a_width_touches_only_the_models_that_have_it(finished):
    assert train(finished, "--set", "model.unet_width=5") == 3


def test_other_weights_rerun_only_that_encoder(finished):
    finished.add_backbone(seed=1)
    assert train(finished) == 4


def test_a_test_label_reruns_evaluation_but_no_training(finished):
    evaluations, version = len(finished.stored("evaluation")), finished.table()[0]["data_version"]
    flip_one_label(next((finished.data / "test/masks").iterdir()))
    assert finished.work_done_by() == (0, evaluations)
    assert finished.table()[0]["data_version"] != version


def test_a_training_label_outside_the_few_shot_subset_leaves_few_shot_alone(finished):
    subset = finished.results()[1].chosen.record.subset
    masks = sorted((finished.data / "train/masks").iterdir())
    flip_one_label(next(path for path in masks if path.stem not in subset))
    assert train(finished) == TRAININGS - 2


def test_a_validation_label_reruns_every_training(finished):
    flip_one_label(next((finished.data / "val/masks").iterdir()))
    assert train(finished) == TRAININGS


def test_the_report_is_rebuilt_from_records_alone(finished):
    before = finished.table()
    for folder in (finished.data, finished.store / "patches", finished.store / "report"):
        shutil.rmtree(folder)
    finished.command("aggregate")
    assert finished.table() == before


def test_two_studies_that_share_a_store_keep_their_own_results(study):
    study.change(store="../runs")
    other = TinyStudy(shutil.copytree(study.folder, study.folder.with_name("other")))
    flip_one_label(next((other.data / "test/masks").iterdir()))
    study.store = study.folder.parent / "runs"
    study.run()
    expected = study.table()
    other.run()
    assert study.table() != expected
    study.command("aggregate")
    assert study.table() == expected


def test_plan_names_a_pattern_that_matches_nothing(study):
    [note] = study.plan("--set", "datasets.lakes.images=nope/{split}/*.tif")["notes"]
    assert "no file matches images" in note


def test_one_shard_at_a_time(study):
    study.add_backbone()
    study.command("ingest", "--dataset", "lakes")
    study.command("patch")
    study.command("train", "--shard", "lakes/unet")
    study.command("evaluate", "--shard", "lakes/unet")
    study.command("aggregate", status=1)
    assert [(row["status"], bool(row["miou"])) for row in study.table()] == [
        ("done", True),
        ("pending", False),
    ]
    assert "Valid shards: lakes/unet" in study.command("train", "--shard", "x", status=2).err


@pytest.mark.parametrize("stage", ["patch", "train", "evaluate"])
def test_a_stage_out_of_order_names_what_comes_first(study, stage):
    assert "not ingested yet" in study.command(stage, status=2).err


def test_plan_counts_without_data_and_writes_nothing(study):
    shutil.rmtree(study.data)
    study.change(grid={"seeds": [0, 1], "protocols": ["frozen", "finetune", "lr_search"]})
    plan = study.plan()
    assert plan["cells"] == {"total": 6, "done": 0, "failed": 0, "left": 6}
    assert plan["trainings"]["total"] == 4
    assert plan["steps_left"] is None
    assert not study.store.exists()


def test_plan_sees_an_edit_before_it_is_ingested(finished):
    assert finished.plan()["trainings"] == {"total": 7, "done": 7, "failed": 0, "left": 0}
    flip_one_label(next((finished.data / "val/masks").iterdir()))
    plan = finished.plan()
    assert plan["trainings"]["left"] == 7
    # Six epochs: of two steps for five trainings, and of one for the two few-shot ones.
    assert plan["steps_left"] == 6 * (5 * 2 + 2)
    assert "8 models (0 done, 0 failed, 8 left)" in finished.command("plan").out
