"""The forest against scikit-learn's own predictions, and the threshold against a plain search."""

import itertools
import json

import numpy as np
import pytest
import torch
from scipy import ndimage
from sklearn import ensemble
from sklearn.metrics import jaccard_score

import cryobench
from cryobench.core.errors import SettingsError
from cryobench.experiment.study import Study
from cryobench.models.encoders.families.pixels import LocalStatistics
from cryobench.training.baselines import best_cuts
from cryobench.training.records import Cuts
from tests.support import pods
from tests.support.folders import DECLARATION, UserFolder
from tests.support.kfp_executor import Executor
from tests.support.studies import LAKES, TinyStudy


def study_of(root, encoder, bands, scene, classes=("land", "lake")):
    """`scene` makes an image and its mask from a random generator."""
    folder = UserFolder(root)
    for split, scenes in ("train", 3), ("val", 1), ("test", 1):
        for number in range(scenes):
            folder.scenes([f"{split}{number}"], *scene(folder.rng), prefix=f"{split}/")
    own = {key: "{split}/" + DECLARATION[key] for key in ("images", "masks")}
    own |= {"bands": bands, "classes": {name: index for index, name in enumerate(classes)}}
    study = TinyStudy(root)
    grid = {"datasets": ["own"], "encoders": [encoder]}
    study.params.write_text(json.dumps({"device": "cpu", "grid": grid, "datasets": {"own": own}}))
    return study


def exported(study, dataset="own"):
    return cryobench.load_model(cryobench.export(study.params, dataset, study.folder / "model"))


def test_local_statistics_are_those_of_the_pixels_that_are_there():
    image = np.random.default_rng(0).normal(size=(9, 12))
    [found] = LocalStatistics((1, 3))(torch.tensor(image)[None, None])
    expected = [image] + [
        ndimage.generic_filter(image, moment, side, mode="constant", cval=np.nan)
        for side in (3, 7)
        for moment in (np.nanmean, np.nanstd)
    ]
    np.testing.assert_allclose(found[0], expected, atol=1e-9)


def test_the_stored_trees_vote_as_scikit_learns_do(tmp_path, monkeypatch):
    grown = []

    class Watched(ensemble.RandomForestClassifier):
        def fit(self, features, labels):
            grown.append((self, labels))
            return super().fit(features, labels)

    def scene(rng):
        mask = np.zeros((40, 40), np.uint8)
        mask[:10], mask[30:, :20] = 1, 3
        return (rng.normal(mask, 2, (2, 40, 40)) * 10).round().astype(np.float32), mask

    monkeypatch.setattr(ensemble, "RandomForestClassifier", Watched)
    study = study_of(tmp_path, "forest", ["VV", "VH"], scene, ["a", "b", "absent", "d"])
    study.run()
    model, image = exported(study), scene(np.random.default_rng(9))[0]
    [(forest, labels)], moments = grown, model.record.normalisation
    mean, std = (np.float32(own)[:, None, None] for own in (moments.mean, moments.std))
    [features] = LocalStatistics((1, 4, 12))(torch.tensor((image - mean) / std)[None])
    votes = forest.predict_proba(features[0].flatten(1).T.numpy())
    # Every pixel was sampled, so the true shares are in the votes, and half of that is taken out.
    expected = votes / np.sqrt(np.bincount(labels)[[0, 1, 3]])
    raw = cryobench.load_model(tmp_path / "model", calibrated=False)
    found = raw.predict(image, ["VV", "VH"], probabilities=True).reshape(4, -1)
    np.testing.assert_allclose(found[[0, 1, 3]].T, expected / expected.sum(1)[:, None], atol=1e-3)
    assert max(tree.get_depth() for tree in forest.estimators_) == 12
    assert {path.suffix for path in study.store.glob("trainings/*/*")} == {".json", ".safetensors"}


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("sign", [1, -1])
def test_no_cuts_score_higher_than_those_that_are_found(classes, sign):
    rng = np.random.default_rng(classes)
    labels = rng.choice(classes, 150, p=np.arange(1, classes + 1) / sum(range(classes + 1)))
    values, weights = sign * rng.normal(3 * labels, 2).round(), rng.uniform(1, 9, classes)

    def score(cuts, order):
        given = np.take(order, np.searchsorted(cuts, values))
        return jaccard_score(labels, given, average=None, sample_weight=weights[labels]).sum()

    places = itertools.combinations(np.unique(values) + 0.5, classes - 1)
    most = max(score(cuts, range(classes)[::sign]) for cuts in places)
    claimed, cuts, order = best_cuts(values, labels, weights, 1024)
    assert claimed == pytest.approx(most)
    assert score(cuts, order) == pytest.approx(most)


def test_an_index_that_tells_the_classes_apart_is_found_and_mapped_as_its_formula_says(tmp_path):
    def scene(rng):
        mask = (rng.random((48, 48)) < 0.1).astype(np.uint8)
        index = np.where(
            mask, rng.uniform(0.22, 0.6, mask.shape), rng.uniform(-0.5, 0.18, mask.shape)
        )
        light = rng.uniform(200, 5000, mask.shape)
        bands = [rng.uniform(0, 9000, mask.shape), light * (1 + index), light * (1 - index)]
        return np.array(bands, np.uint16), mask

    study = study_of(tmp_path, "threshold", ["red", "green", "nir"], scene)
    said, formula = study.run().out, "lake where (green - nir) / (green + nir) > 0.2, else land"
    [row] = study.table()
    assert (row["formula"], float(row["miou"]), row["lr"]) == (formula, 100, "")
    model = exported(study)
    assert formula in " ".join(said.split())
    assert "(green + nir)" in (tmp_path / "model/README.md").read_text()
    # With pixels on the cut itself, and some whose bands are both 0.
    image = np.random.default_rng(1).integers(0, 7, (3, 300, 70)) * 500
    _, green, nir = image
    found = model.predict(image.astype(np.uint16), model.bands, force=True)
    np.testing.assert_array_equal(found, 5 * (green - nir) > green + nir)


@pytest.mark.parametrize(
    ("cuts", "classes", "formula"),
    [
        ([-17.5], [1, 0], "lake where VV <= -17.5, else land"),
        ([2, 1200], [2, 1, 0], "ice where VV <= 2, lake where 2 < VV <= 1200, else land"),
        ([], [1], "lake everywhere"),
    ],
)
def test_a_formula_names_each_interval(cuts, classes, formula):
    found = Cuts(bands=[1], cuts=cuts, classes=classes)
    assert found.formula(["VH", "VV"], ["land", "lake", "ice"]) == formula


def test_they_stand_under_every_protocol_and_no_setting_of_a_network_fits_them_again(study):
    protocols = ["frozen", "finetune", "lr_search", "probe", "few_shot"]
    study.change(grid={"encoders": ["forest", "threshold"], "protocols": protocols})
    assert study.work_done_by() == (4, 4)
    rows = study.table()
    assert [row["status"] for row in rows] == ["done"] * 10
    assert all(float(row["miou"]) > float(row["baseline_miou"]) + 20 for row in rows[:4])
    assert {row["encoder"] for row in study.table("measures.csv")} == {"forest", "threshold"}
    others = "train.lr=0.3", "train.crop=40", "model.unet_width=3", "train.augment.flips=true"
    assert study.work_done_by(*(word for own in others for word in ("--set", own))) == (0, 0)
    methods = (study.store / "report/methods.md").read_text()
    assert "For Random Forest (Breiman, 2001), trees were grown" in methods
    assert "AdamW" not in methods


def test_a_forest_of_folds_is_exported_whole(study):
    study.change(grid={"encoders": ["forest"]}, datasets={"lakes": LAKES | {"split": {"folds": 3}}})
    study.run()
    assert len(exported(study, "lakes").record.other_members) == 2


def test_settings_that_only_a_network_has_are_refused(study):
    with pytest.raises(SettingsError, match="forest is no network, and takes no `head`"):
        Study.from_file(study.params, ["encoders.forest.head=unet"])


@pytest.mark.training
def test_on_a_cluster_they_ask_for_no_gpu_and_size_no_network(study, tmp_path):
    study.change(recipe="best", device="cuda", workers=2)
    study.change(grid={"encoders": ["forest", "threshold"], "seeds": [0, 1]})
    spec = study.compiled()[0]
    assert "nvidia.com/gpu" not in json.dumps(spec)
    assert Executor(spec, lambda pod: pods.run(pod, tmp_path), tmp_path).run()
    assert [row["status"] for row in study.table()] == ["done"] * 4
    assert not (study.store / "hardware.json").exists()
    study.change(grid={"encoders": ["unet", "forest"]})
    executors = study.compiled()[0]["deploymentSpec"]["executors"].values()
    assert sum("nvidia.com/gpu" in json.dumps(own) for own in executors) == 2
