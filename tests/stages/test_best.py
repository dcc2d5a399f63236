"""`recipe: best`: its rules against hand calculations, and a study that uses it."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import rasterio
import torch

from cryobench import load_model
from cryobench.config.cluster import NEEDS_GPU
from cryobench.config.loading import settings_from_dict, settings_from_json, settings_to_json
from cryobench.config.schema import changed_settings
from cryobench.core.errors import SettingsError
from cryobench.core.labels import IGNORED, NO_DATA, class_edges
from cryobench.experiment.grid import cells, trainings
from cryobench.experiment.jobs import make_job
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.study import Study
from tests.support import pods
from tests.support.folders import DECLARATION, UserFolder, patched
from tests.support.kfp_executor import Executor
from tests.support.studies import BACKBONE, LAKES, TinyStudy

GRID = {"datasets": ["own"], "encoders": ["unet"], "protocols": ["finetune"]}


def stripe(width, shape=(160, 160)):
    mask = np.zeros(shape, np.uint8)
    mask[:, 8 : 8 + width] = 1
    return mask


def write(root, mask, bands=1, **counts):
    folder = UserFolder(root)
    for split, scenes in ({"train": 4, "val": 1, "test": 1} | counts).items():
        for number in range(scenes):
            image = folder.rng.integers(0, 255, (bands, *mask.shape), np.uint8)
            folder.scenes([f"{split}{number}"], image, mask, prefix=f"{split}/")


def study_at(root, *overrides, bands=("red",)):
    paths = {key: "{split}/" + DECLARATION[key] for key in ("images", "masks")}
    own = DECLARATION | paths | {"bands": list(bands)}
    typed = {"recipe": "best", "device": "cpu", "grid": GRID, "datasets": {"own": own}}
    return Study.from_settings(settings_from_dict(typed, overrides), root)


def job_at(root, *overrides, **declared):
    study = study_at(root, *overrides, **declared)
    patched(study)
    [training] = trainings(study, cells(study))
    return make_job(study, training, Ledger(study).data("own"), None)


def decided(job):
    return {decision.setting: decision.value for decision in job.decisions}


def test_an_outline_counts_only_borders_between_classes():
    labels = np.array([[0, 0, 1, IGNORED], [0, 2, 1, NO_DATA]], np.uint8)
    assert class_edges(labels, 4) == (3, 2, 3, 0)
    assert class_edges(np.zeros((1, 1), np.uint8), 2) == (0, 0)


@pytest.mark.parametrize(
    ("hardware", "shape", "window", "batch", "width"),
    [
        ("cpu", (160, 160), 128, 4, 8),
        ("small_gpu", (300, 400), 256, 4, 16),
        ("gpu", (300, 400), 256, 8, 32),
        ("gpu", (72, 400), 72, 8, 32),
        ("cpu", (20, 24), 32, 4, 8),
    ],
)
def test_crops_are_square_and_fit_the_tiles_and_the_hardware(
    tmp_path, hardware, shape, window, batch, width
):
    write(tmp_path, stripe(6, shape))
    spec = job_at(tmp_path, f"hardware={hardware}").spec
    assert spec.model.window == (window, window)
    assert spec.optimisation.batch_size == batch
    assert spec.model.head.width == spec.model.encoder.width == width


@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        # Forty passes over 4 x 160 x 160 px are 62.5 steps of 4 x 128 x 128.
        ([], 400),
        (["train.crop=32"], 1000),
        (["train.crop=32", "train.batch_size=1"], 2000),
        (["train.steps=7"], 7),
        (["train.epochs=80"], 80),
        (["train.steps=null"], 80),
    ],
)
def test_the_length_follows_the_labelled_pixels_unless_it_is_given(tmp_path, overrides, steps):
    write(tmp_path, stripe(40))
    assert job_at(tmp_path, *overrides).steps == steps


def test_the_last_weights_are_kept_unless_patience_needs_validations(tmp_path):
    write(tmp_path, stripe(40), val=5)
    assert job_at(tmp_path).spec.optimisation.eval_interval == 0
    assert job_at(tmp_path, "train.patience=2").spec.optimisation.eval_interval == 5


@pytest.mark.parametrize(("width", "scale"), [(2, 0.2), (40, 0.5)])
def test_thin_objects_are_zoomed_less(tmp_path, width, scale):
    write(tmp_path, stripe(width))
    job = job_at(tmp_path)
    assert job.spec.data.augment.scale == scale
    reasons = " ".join(decision.reason for decision in job.decisions)
    assert f"lake, is about {width} px wide" in reasons
    assert f"lake, has {100 * width / 160:.2g} % of the pixels" in reasons


@pytest.mark.parametrize(
    ("shape", "change", "window", "overlap"),
    [
        ((200, 900), "model.head=lean", (224, 512), 0.125),
        ((100, 100), "model.head=lean", (100, 100), 0.125),
        ((200, 900), "grid.encoders=vit", (224, 224), 0.25),
        ((200, 900), "encoders.unet.head=upernet", (128, 128), 0.25),
    ],
)
def test_only_convolutions_map_in_larger_windows(tmp_path, shape, change, window, overlap):
    write(tmp_path, stripe(40, shape))
    job = job_at(tmp_path, change)
    assert (job.spec.model.as_mapped.window, job.inference.overlap) == (window, overlap)


@pytest.mark.parametrize(
    ("bands", "extras"),
    [
        (["dem", "red", "VV", "nir", "slope"], ((2,),)),
        (["VV", "VH", "tir", "x", "red"], ((2,), (0, 1))),
        (["red", "green", "blue", "nir", "swir1"], ()),
        (["dem", "slope", "x", "y", "z"], ()),
    ],
)
def test_only_a_further_sensor_is_hidden(tmp_path, bands, extras):
    write(tmp_path, stripe(40), bands=5)
    assert job_at(tmp_path, bands=bands).spec.data.augment.extras == extras


@pytest.mark.parametrize(("classes", "last"), [(2, ["threshold"]), (3, [])])
def test_she_names_only_her_data_and_plan_says_why(study, classes, last):
    own = LAKES | {"classes": dict(zip("abc", range(classes), strict=False))}
    typed = {"recipe": "best", "device": "cpu", "grid": {"datasets": ["lakes"]}}
    study.params.write_text(json.dumps(typed | {"datasets": {"lakes": own}}))
    plan, expected = study.plan(), ["convnext_lite", "forest", *last]
    assert [shard["shard"] for shard in plan["shards"]] == [f"lakes/{name}" for name in expected]
    of_grid = [own["value"] for own in plan["choices"] if own["setting"].startswith("grid.")]
    assert of_grid == [*expected, "finetune"]
    assert "grid.encoders is missing" in study.command("plan", "--set", "recipe=fair", status=2).err


def test_held_out_labels_decide_nothing(tmp_path):
    write(tmp_path, stripe(40))
    before = job_at(tmp_path)
    write(tmp_path, stripe(1, (700, 90)), train=0, val=0, test=9)
    after = job_at(tmp_path)
    assert after.data.test_key != before.data.test_key
    assert (after.decisions, after.key) == (before.decisions, before.key)


@pytest.mark.parametrize(
    ("bands", "flips", "scale", "gain"),
    [
        (["red", "nir"], True, True, True),
        (["VV", "dem"], True, True, True),
        (["red", "aspect"], False, True, True),
        (["ndwi", "x"], True, True, False),
    ],
)
def test_augmentation_follows_what_the_bands_measure(tmp_path, bands, flips, scale, gain):
    write(tmp_path, stripe(40), bands=2)
    job = job_at(tmp_path, bands=bands)
    augment = job.spec.data.augment
    found = augment.flips, augment.scale, augment.gain
    assert tuple(map(bool, found)) == (flips, scale, gain)
    assert not job.inference.flips
    assert study_at(tmp_path, bands=bands).diagnostics == []


def test_what_the_user_sets_stands_even_if_it_is_the_papers_default(tmp_path):
    write(tmp_path, stripe(4))
    given = ["train.batch_size=8", "train.lr=1e-4", "train.dice=0", "train.rare_crops=0"]
    given += ["train.augment.flips=false", "inference.flips=false", "model.unet_width=64"]
    job = job_at(tmp_path, *given)
    optimisation, data = job.spec.optimisation, job.spec.data
    assert (optimisation.batch_size, optimisation.lr, optimisation.dice) == (8, 1e-4, 0)
    assert (data.rare_crops, data.augment.flips, job.inference.flips) == (0, False, False)
    assert job.spec.model.head.width == 64
    assert data.augment.gain > 0

    settings = study_at(tmp_path, *given).settings
    assert len(changed_settings(settings)) == len(given)
    assert changed_settings(study_at(tmp_path).settings) == {}
    in_a_pod = Study.from_settings(settings_from_json(settings_to_json(settings)), tmp_path)
    assert make_job(in_a_pod, job.training, job.data, None).key == job.key


def test_a_block_that_is_no_block_is_still_explained():
    with pytest.raises(SettingsError, match="train: expected a block"):
        settings_from_dict({"recipe": "best", "grid": GRID, "train": 5})


@pytest.mark.parametrize(
    ("bands", "block", "is_widened"),
    [
        (["red", "green", "blue", "nir"], "{}", True),
        (["red", "green", "blue"], "{}", False),
        (["VV"], "{}", False),
        (["red", "green", "blue", "nir"], "{bands: own}", False),
        (["red", "green", "blue", "nir"], "{band_map: {B4: B8}}", False),
    ],
)
def test_an_rgb_encoder_is_shown_every_band_unless_told_otherwise(
    tmp_path, bands, block, is_widened
):
    encoder = [f'grid.encoders="{BACKBONE}"', f'encoders."{BACKBONE}"={block}']
    [setup] = study_at(tmp_path, *encoder, bands=bands).setups.values()
    assert setup.is_widened == is_widened


@pytest.mark.parametrize(
    ("encoder", "factor", "frozen"),
    [
        (BACKBONE, 0.05, ("batch_norm",)),
        ("timm:test_vit.r160_in1k", 0.01, None),
        ("timm:test_convnext.r160_in1k", 0.025, ("depthwise",)),
    ],
)
def test_an_encoders_layers_decide_how_it_is_tuned(tmp_path, encoder, factor, frozen):
    write(tmp_path, stripe(40))
    job = job_at(tmp_path, f'grid.encoders="{encoder}"')
    assert decided(job)["train.encoder_lr_factor"] == factor
    assert decided(job).get("train.frozen_layers") == frozen


def pretend_gpu(monkeypatch, gigabytes):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    properties = SimpleNamespace(total_memory=gigabytes * 1e9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)


@pytest.mark.parametrize(
    ("device", "gigabytes", "in_a_pod", "expected"),
    [
        ("auto", 8, False, "small_gpu"),
        ("cuda:0", 16, False, "gpu"),
        ("auto", 8, True, "gpu"),
        ("cpu", 16, False, "cpu"),
    ],
)
def test_the_hardware_is_found(tmp_path, monkeypatch, device, gigabytes, in_a_pod, expected):
    pretend_gpu(monkeypatch, gigabytes)
    monkeypatch.setenv(NEEDS_GPU, "1" * in_a_pod)
    assert study_at(tmp_path, f"device={device}").hardware.name == expected


def under_best(study):
    typed = json.loads(study.params.read_text())
    del typed["model"]
    typed["grid"]["protocols"] = ["finetune"]
    study.params.write_text(json.dumps(typed | {"recipe": "best", "train": {"steps": 60}}))
    return study


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    study = under_best(TinyStudy.create(tmp_path_factory.mktemp("best")))
    study.run()
    return study


@pytest.fixture
def finished(original, tmp_path):
    return original.copied_to(tmp_path / "study")


def test_a_study_learns_and_its_export_maps_as_it_was_tested(finished, tmp_path):
    [row] = finished.table()
    assert (row["recipe"], row["head"]) == ("best", "unet")
    assert float(row["miou"]) > 70
    finished.command("export", "--dataset", "lakes", "-o", tmp_path / "model", "--refit")
    record = json.loads((tmp_path / "model/model.json").read_text())
    assert record["inference"] == {"flips": False, "overlap": 0.125}
    assert load_model(tmp_path / "model").classes == ("land", "lake")
    # A later study can start from it.
    finished.change(encoders={"unet": {"weights": str(tmp_path / "model")}})
    assert finished.work_done_by("--set", "train.steps=2") == (1, 1)


@pytest.mark.parametrize(("is_fast", "precision"), [(True, "bf16"), (False, "fp32")])
def test_a_model_maps_in_bf16_only_where_that_is_fast(finished, monkeypatch, is_fast, precision):
    monkeypatch.setattr("cryobench.inference.devices.has_fast_bf16", lambda _: is_fast)
    assert finished.plan()["trainings"]["left"] == 0
    finished.command("export", "--dataset", "lakes", "-o", finished.folder / "model")
    scene = next(finished.data.glob("test/images/*"))
    made = load_model(finished.folder / "model", "cpu").write_map(scene, finished.folder / "maps")
    assert made.settings["precision"] == precision


def test_a_map_in_larger_windows_has_the_counts_of_the_test(study):
    under_best(study).change(train={"crop": 32}, model={"window": 64})
    study.run()
    study.command("export", "--dataset", "lakes", "-o", study.folder / "model")
    model, [result] = load_model(study.folder / "model"), study.results()
    assert model.record.spec.model.larger_window == (64, 64)
    counts = np.zeros(4, int)
    for scene in study.data.glob("test/images/*"):
        with rasterio.open(scene.parents[1] / "masks" / scene.name) as file:
            counts += np.bincount((2 * file.read(1) + model.predict(scene)).ravel(), minlength=4)
    np.testing.assert_array_equal(counts.reshape(2, 2), result.evaluation.counts)


def test_a_store_keeps_its_hardware_so_that_another_machine_finds_the_work(finished, monkeypatch):
    pretend_gpu(monkeypatch, 80)
    assert finished.plan("--set", "device=auto")["trainings"]["left"] == 0
    assert finished.plan("--set", "hardware=gpu")["trainings"]["left"] == 1


def test_plan_gives_each_choice_before_any_ingest_and_writes_nothing(study):
    under_best(study).add_backbone()
    study.change(datasets={"lakes": LAKES | {"split": {"folds": 3}}})
    before = set(study.store.rglob("*"))
    choices = {choice["setting"]: choice for choice in study.plan()["choices"]}
    said = study.command("plan").out
    assert set(study.store.rglob("*")) == before
    assert all(setting in said and c["reason"] in said for setting, c in choices.items())
    assert (choices["train.steps"]["value"], choices["train.steps"]["reason"]) == (60, "you set it")
    assert choices["train.crop"]["reason"] == "a typical tile is only 48 x 48 px"
    assert (choices["bands"]["only_for"], choices["train.crop"]["only_for"]) == (BACKBONE, "")


def test_the_pipeline_makes_the_same_choices(original, study, tmp_path):
    spec = under_best(study).compiled()[0]
    assert Executor(spec, lambda pod: pods.run(pod, tmp_path), tmp_path).run()
    assert study.table() == original.table()
