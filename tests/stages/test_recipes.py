import json

import numpy as np
import pytest

from cryobench import stages
from cryobench.core.bands import describe
from cryobench.core.labels import IGNORED
from cryobench.datasets.patches import Patches, training_normalisation
from cryobench.datasets.synthetic import write_lakes
from cryobench.experiment.study import Study
from cryobench.inference.windows import Inputs
from cryobench.training.sampler import Batches
from tests.fakes import publishers
from tests.support.folders import jobs_of, patched
from tests.support.studies import LAKES, REPOSITORY, TinyStudy

FAIR = "recipe=fair"


def labelled_pixels(study, job):
    manifest, spec = job.data.manifest, job.spec
    inputs = Inputs(
        spec.model.encoder.channels,
        training_normalisation(study.store, manifest),
        spec.model.window,
    )
    batches = Batches(Patches(study.store, manifest, "train"), job.tiles, inputs, spec)
    return sum(np.count_nonzero(batch.labels != IGNORED) for batch in batches.epoch(0))


@pytest.mark.parametrize(("crop", "side"), [("null", 224), (150, 150)])
def test_every_model_gets_the_same_labelled_pixels(study, crop, side):
    write_lakes(study.data, {"train": 8, "val": 2, "test": 3}, side=256)
    study.change(grid={"encoders": ["unet", "vit", "croma", "gfm_swin", "satlasnet"]})
    fair, jobs = jobs_of(study, FAIR, f"train.crop={crop}")
    for job in jobs.values():
        assert labelled_pixels(fair, job) == pytest.approx(8 * side**2, rel=1e-4)
    paper, jobs = jobs_of(study, "train.crop=null")
    assert [labelled_pixels(paper, job) for job in jobs.values()] == [
        8 * window**2 for window in (256, 224, 120, 192, 128)
    ]


def test_scale_mae_is_told_the_true_resolution_unless_the_user_says_otherwise(study):
    study.change(grid={"encoders": ["scale_mae"]})

    def resolution(*overrides):
        return jobs_of(study, *overrides)[1]["scale_mae"].spec.model.encoder.options["resolution"]

    assert [resolution(), resolution(FAIR), resolution("rules.true_resolution=true")] == [1, 10, 10]
    assert resolution(FAIR, "datasets.lakes.pixel_size=3") == 3
    assert resolution(FAIR, "encoders.scale_mae.options.resolution=2") == 2


def test_bands_keep_their_names_and_encoders_their_depth():
    setups = Study.from_file(REPOSITORY / "params.yaml", [FAIR]).setups
    for (dataset, _), setup in setups.items():
        assert setup.normalisation == "dataset"
        if setup.encoder.depth:
            assert (len(setup.encoder.taps), setup.encoder.taps[-1] + 1) == (4, setup.encoder.depth)
        if dataset in ("gsdd", "glid", "glb"):
            assert "substituted" not in {channel.how for channel in setup.channels}
    assert describe(setups["glb", "satlasnet"].channels).startswith("B4, B3, B2, B5 (zeros)")
    assert describe(setups["shelf_bench", "unet"].channels) == "SAR"


def builtin(tmp_path, name, write):
    write(tmp_path / "data" / name)
    study = TinyStudy(tmp_path)
    grid, train = {"datasets": [name], "encoders": ["unet"]}, {"epochs": 1, "batch_size": 2}
    study.params.write_text(json.dumps({"grid": grid, "train": train, "model": {"unet_width": 2}}))
    return study


def test_each_pixel_of_a_scene_counts_once(tmp_path):
    study = builtin(tmp_path, "caffe", publishers.caffe_publisher)
    pixels = {}
    for recipe in ("paper", "fair"):
        study.run("--set", f"recipe={recipe}")
        pixels[recipe] = sum(int(row["pixels"]) for row in study.table("classes.csv"))
        assert {row["recipe"] for row in study.table()} == {recipe}
    [result] = study.results("--set", FAIR)
    scenes = result.data.manifest.sources_of("test").values()
    assert pixels["fair"] == sum(np.prod(scene.shape) for scene in scenes) < pixels["paper"]


def test_splits_share_no_scene(tmp_path):
    params = builtin(tmp_path, "glb", publishers.glb_authors).params
    for overrides, shared in (([], 1), ([FAIR], 0)):
        manifest = patched(Study.from_file(params, overrides))
        train, test = ({t.group for t in manifest.split(split)} for split in ("train", "test"))
        assert (len(train & test), len(manifest.tiles)) == (shared, 7)


def test_an_absent_class_leaves_the_mean_and_no_training_is_repeated(study):
    study.change(datasets={"lakes": LAKES | {"classes": LAKES["classes"] | {"snow": 2}}})
    study.run()
    [paper] = study.table()
    assert study.work_done_by("--set", FAIR) == (0, 0)
    [fair] = study.table()
    for score in ("miou", "val_miou", "f1", "baseline_miou"):
        assert float(fair[score]) == pytest.approx(1.5 * float(paper[score]))
    assert study.table("classes.csv")[2]["iou"] == ""
    assert "keep the dataset's normalisation" in (study.store / "report/index.html").read_text()


def test_nested_fractions_draw_a_curve_that_goes_with_them(study):
    few = {"grid": {"protocols": ["frozen", "few_shot"]}, "few_shot": {"fractions": [0.25, 0.5]}}
    study.change(**few)
    study.run()
    quarter, half = (set(result.chosen.record.subset) for result in study.results()[1:])
    assert quarter < half
    assert (study.store / "report/figures/labels.svg").exists()
    stages.aggregate(Study.from_file(study.params, ["grid.protocols=frozen"]))
    assert not list((study.store / "report").glob("*/*few_shot*"))
    assert not (study.store / "report/figures/labels.svg").exists()
