import json

import numpy as np
import pytest
import rasterio
from safetensors.numpy import load_file

import cryobench
from cryobench import load_model
from cryobench.core.labels import Pixels
from cryobench.evaluation.running import trained_model
from cryobench.experiment.study import Study
from tests.support import pods
from tests.support.kfp_executor import Executor
from tests.support.studies import LAKES, TinyStudy, edit_raster, rewrite_record
from tests.support.trainings import train

FOLDED = {"lakes": LAKES | {"split": {"folds": 3}}}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    study = TinyStudy.create(tmp_path_factory.mktemp("folded"))
    study.change(datasets=FOLDED, train={"epochs": 12})
    study.said = study.run()
    return study


@pytest.fixture
def folded(original, tmp_path):
    return original.copied_to(tmp_path / "study")


def files_of(study, job, split):
    sources = job.data.manifest.sources_of(split).values()
    return sorted(study.folder / source.file for source in sources)


def read(path):
    with rasterio.open(path) as file:
        return file.read()


def mask_of(image):
    return image.parents[1] / "masks" / image.name


def export(study, folder, *options):
    said = study.command("export", "--dataset", "lakes", "-o", folder, *options)
    return json.loads((folder / "model.json").read_text()), (folder / "README.md").read_text(), said


def test_the_export_of_folds_has_met_every_label(original, tmp_path):
    [result] = original.results()
    images = {path.stem: path for path in original.data.rglob("images/*")}
    record, _, said = export(original, tmp_path)
    assert (record["provenance"]["fold"], "ensemble of 3" in said.out) == ("1, 2, 3", True)
    model, view = cryobench.load_model(tmp_path), result.data.manifest.seen_as(0)
    for split in "train", "val", "test":
        made = model.write_map(images[view.split(split)[0].sample], tmp_path / "maps")
        assert cryobench.assess(made.path, made.path).trained_on == 1


def test_every_scene_is_scored_once_by_the_model_that_never_met_it(original, tmp_path):
    [result], [row] = original.results(), original.table()
    export(original, tmp_path, "--ensemble")
    members = load_model(tmp_path)._predictor.members
    store, expected = Study.from_file(original.params).store, {}
    for job, member in zip(result.jobs, members, strict=True):
        own = trained_model(store, job).state_dict()
        assert all(own[name].equal(t) for name, t in member.model.state_dict().items())
        learnt, val, test = (files_of(original, job, split) for split in ("train", "val", "test"))
        assert sorted([*learnt, *val, *test]) == sorted(original.data.glob("*/images/*"))
        values = np.hstack([read(path).reshape(6, -1) for path in learnt])
        assert job.record.normalisation.mean == pytest.approx(values.mean(axis=1))
        for path in test:
            truth = read(mask_of(path))[0]
            [(_, mask)] = member.masks([Pixels(read(path), truth)])
            expected[path.stem] = np.bincount((2 * truth + mask).ravel(), minlength=4).tolist()
    scenes = result.evaluation.scenes
    assert dict(zip(scenes.names, scenes.counts.reshape(-1, 4).tolist(), strict=True)) == expected
    land, false, missed, lake = np.sum(list(expected.values()), axis=0)
    miou = 50 * (land / (land + false + missed) + lake / (lake + false + missed))
    assert float(row["miou"]) == pytest.approx(miou, abs=1e-3)
    assert miou > 60
    assert row["test_scenes"] == "13"
    assert len(row["training"].split()) == 3
    assert "in a fold, validation rests on 1 scene" in original.said.err
    assert "fold 3: test" in (original.store / "report/index.html").read_text()


def test_the_labels_that_a_fold_tests_do_not_reach_its_model(folded):
    before = folded.results()[0].jobs
    for path in files_of(folded, before[0], "test"):
        edit_raster(mask_of(path), lambda mask: np.put(mask, range(99), 1 - mask.flat[:99]))
    assert folded.work_done_by() == (2, 1)
    assert folded.results()[0].jobs[0].record.model_file == before[0].record.model_file


def test_each_fold_searches_for_its_own_rate(folded):
    search = "--set", "grid.protocols=[lr_search]"
    assert train(folded, *search) == 3
    [result] = folded.results(*search)
    for fold, chosen in enumerate(result.jobs):
        rivals = [job for job in result.candidates.values() if job.training.part == fold]
        assert len(rivals) == 2
        assert chosen.record.history.best.miou == max(j.record.history.best.miou for j in rivals)


def test_a_fold_without_a_model_leaves_the_cell_without_a_score(folded):
    job = folded.results()[0].jobs[1]
    path = folded.store / job.folder / "training.json"
    rewrite_record(path, json.loads(path.read_text()) | {"status": "diverged", "reason": "nan"})
    folded.run(status=1)
    [row] = folded.table()
    assert (row["status"], row["miou"], row["reason"]) == ("failed", "", "diverged: nan")


def test_the_pipeline_runs_the_folds_in_no_more_pods(original, study, tmp_path):
    study.change(datasets=FOLDED, train={"epochs": 12})
    spec, stages = study.compiled()[0], []

    def launch(pod):
        stages.append(pod.stage)
        return pods.run(pod, tmp_path)

    assert Executor(spec, launch, tmp_path).run()
    assert stages == ["ingest", "patch", "train", "evaluate", "aggregate"]
    assert study.table() == original.table()


def test_an_ensemble_of_folds_claims_no_score_of_its_own(original, tmp_path):
    record, card, said = export(original, tmp_path, "--ensemble")
    assert not [key for key in record["scores"] if key.startswith("test")]
    assert record["scores"]["quoted_miou"] == pytest.approx(original.results()[0].scores.miou)
    assert "Test mIoU" not in card
    assert "no test score of its own" in card
    assert "the models of the 3 folds (seed 0)" in said.out


def test_best_exports_one_model_that_was_trained_on_all_folds(study, tmp_path):
    study.change(recipe="best", datasets=FOLDED, train={"epochs": 12})
    assert "--ensemble" not in study.run().out
    record, _, said = export(study, tmp_path)
    assert (record["provenance"]["training tiles"], record["other_members"]) == (13, [])
    assert "refitted on all labels" in said.out


def test_a_refit_of_folds_takes_every_scene(folded, tmp_path):
    record, card, _ = export(folded, tmp_path / "model", "--refit")
    assert record["provenance"]["training tiles"] == 13
    assert "test_miou" not in record["scores"]
    assert "is the score of the models of the 3 folds" in card
    assert not any(
        name.startswith("members") for name in load_file(tmp_path / "model/model.safetensors")
    )
