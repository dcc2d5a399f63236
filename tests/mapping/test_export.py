import json
import re
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import rasterio
from PIL import Image
from safetensors.numpy import load_file

import cryobench
from cryobench.experiment.evaluations import SceneCounts, reading_masks
from cryobench.exporting import choosing
from cryobench.exporting.held_out import HeldOut
from cryobench.inference.exports import AreaBias, open_export
from cryobench.render.words import bias_columns, bias_in_words
from cryobench.storage.folder import FolderStore
from tests.support.scoring import evaluate
from tests.support.studies import BACKBONE, LAKES, edit_raster, rewrite_record


@pytest.mark.parametrize(
    "choice", [(BACKBONE, "frozen"), (BACKBONE, "finetune"), ("unet", "frozen")]
)
def test_a_map_is_the_mask_that_was_scored_with_the_study_gone(learned, tmp_path, cli, choice):
    result = next(r for r in learned.results() if (r.cell.encoder, r.cell.protocol.name) == choice)
    named = "--encoder", choice[0], "--protocol", choice[1], "--force"
    learned.command("export", "--dataset", "lakes", *named, "-o", tmp_path / "model")
    store = FolderStore(shutil.move(learned.store, tmp_path / "elsewhere"))
    images = sorted(learned.data.glob("test/images/*"))
    outcome = cli("predict", tmp_path / "model", *images, "-o", tmp_path / "maps")
    assert outcome.status == 0
    assert ("not fit for use" in outcome.err) if result.unfit else outcome.err == ""
    with reading_masks(store, result.evaluation.masks_file) as scored:
        for image in images:
            found = np.asarray(Image.open(tmp_path / "maps" / image.name))
            np.testing.assert_array_equal(found, scored(image.stem))
    assert f"Test mIoU: {result.scores.miou:.2f}" in (tmp_path / "model/README.md").read_text()

    shutil.move(store.folder, learned.store)
    learned.change(grid={"encoders": ["unet"], "protocols": ["frozen"]})
    learned.command(
        "score", "--dataset", "lakes", "--name", "x", "--predictions", tmp_path / "maps"
    )
    assert float(learned.table()[-1]["miou"]) == result.scores.miou


def test_a_frozen_encoders_weights_are_in_the_folder(learned, tmp_path):
    cryobench.export(
        learned.params, "lakes", tmp_path / "model", encoder=BACKBONE, protocol="frozen", force=True
    )
    exported = load_file(tmp_path / "model/model.safetensors")
    [stored] = learned.store.glob("weights/*/*.safetensors")
    for name, tensor in load_file(stored).items():
        np.testing.assert_array_equal(exported[f"encoder.{name}"], tensor)


def test_the_best_on_validation_is_taken(learned, tmp_path):
    learned.command("export", "--dataset", "lakes", "-o", tmp_path / "model")
    record = json.loads((tmp_path / "model/model.json").read_text())
    best = max(learned.table(), key=lambda row: float(row["val_miou"]))
    assert record["provenance"]["training"] == best["training"]
    assert record["provenance"]["data version"] == best["data_version"]
    assert (record["bands"], record["classes"]) == (LAKES["bands"], ["land", "lake"])


def test_the_datasets_scale_and_nodata_go_with_the_model(study, tmp_path):
    scale = {"scale": [1e-4, 2e-4, 1e-3, 1e-4, 1e-2, 1.0], "offset": -0.1, "nodata": 12345}
    study.change(datasets={"lakes": LAKES | scale}, train={"epochs": 25})
    evaluate(study)
    model = cryobench.load_model(cryobench.export(study.params, "lakes", tmp_path / "model"))
    path, [result] = min(study.data.glob("test/images/*")), study.results()
    with rasterio.open(path) as file:
        image = file.read()
    with reading_masks(FolderStore(study.store), result.evaluation.masks_file) as scored:
        found = model.predict(image[::-1], LAKES["bands"][::-1])
        np.testing.assert_array_equal(found, scored(path.stem))
    assert set(found.flat) == {0, 1}
    image[2, 3, 4] = 12345
    assert np.argwhere(model.predict(image, LAKES["bands"]) == 255).tolist() == [[3, 4]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--dataset", "lake"], "Did you mean 'lakes'"),
        (["--dataset", "lakes", "--encoder", "dofa"], "Valid encoders: unet"),
        (["--dataset", "lakes", "--seed", "7"], "Valid seeds: 0"),
        (["--dataset", "lakes"], "Run `cryobench run` first"),
    ],
)
def test_what_cannot_be_exported(study, tmp_path, arguments, message):
    assert message in study.command("export", *arguments, "-o", tmp_path / "m", status=2).err
    assert not (tmp_path / "m").exists()


@pytest.mark.parametrize("name", ["README.md", "model.safetensors", "model.json"])
def test_another_tools_file_is_not_replaced(learned, name):
    (learned.folder / name).write_text("mine")
    learned.command("export", "--dataset", "lakes", "-o", learned.folder, status=2)
    assert (learned.folder / name).read_text() == "mine"


def test_her_card_stops_an_export_before_any_work_and_is_kept_by_force(learned, model, monkeypatch):
    (model / "README.md").write_text("mine")
    export = "export", "--dataset", "lakes", "-o", model
    with monkeypatch.context() as patch:
        patch.delattr(choosing, "_matching")
        assert "README.md was edited" in learned.command(*export, "--refit", status=2).err
    learned.command(*export, "--force")
    assert [path.read_text() for path in (model / "kept").iterdir()] == ["mine"]


@pytest.mark.parametrize("damaged", [None, "model.json", "model.safetensors"])
@pytest.mark.parametrize("is_of_release", [False, True])
def test_an_earlier_export_is_replaced_even_if_damaged(learned, model, is_of_release, damaged):
    if is_of_release:
        shutil.rmtree(model / ".cryobench")
        (model / "README.md").write_text("perhaps mine")
    if damaged:
        (model / damaged).write_bytes((model / damaged).read_bytes()[:-9])
    cryobench.export(learned.params, "lakes", model, encoder="unet")
    assert cryobench.load_model(model).classes == ("land", "lake")
    kept = {path.name for path in model.glob("kept/*")}
    assert kept == {damaged, "README.md" if is_of_release else None} - {None}


def test_an_unfit_model_needs_force_and_then_says_so(learned, tmp_path, monkeypatch):
    model = tmp_path / "model"
    export = "export", "--dataset", "lakes", "--encoder", "unet", "-o", model
    for path in learned.data.glob("test/masks/*"):
        edit_raster(path, lambda values: np.subtract(1, values, out=values))
    evaluate(learned)
    monkeypatch.delattr(choosing, "_refitted")
    for options in [], ["--refit"]:
        assert "not fit for use" in learned.command(*export, *options, status=2).err
    assert not model.exists()
    assert "not fit for use: it scores no better" in learned.command(*export, "--force").err
    card = (model / "README.md").read_text()
    assert card.split("\n\n")[2].startswith("**This model is not fit for use: it scores no better")
    [reason] = open_export(model)[1].unfit
    assert card.count(reason[3:20]) == 1
    made = cryobench.load_model(model).write_map(min(learned.data.glob("test/images/*")), tmp_path)
    assert reason in cryobench.assess(made.path, made.path).classes[0]["warnings"]


def test_a_record_of_the_release_is_brought_up_to_date(model):
    record = json.loads((model / "model.json").read_text())
    del record["unfit"], record["trained_on"]
    record["warnings"] = ["with seed 1, predicts one class for every test pixel", "a leak"]
    biases = {"land": [-1, -2, 0], "lake": [9, None, None]}
    record["area_bias"] = {"classes": biases, "measured_on": "9 scenes"}
    rewrite_record(model / "model.json", record)
    _, found = open_export(model)
    assert found.unfit == ("with seed 1, it predicts one class for every test pixel",)
    assert (found.warnings, found.trained_on) == (["a leak"], None)
    bias = AreaBias.model_validate_json(found.area_bias.model_dump_json())
    assert ": lake +9.0 %. That holds for these places only" in bias_in_words(bias, found.classes)
    assert (bias_columns(bias, "land"), bias_columns(bias, "lake")["bias_percent"]) == ({}, 9)


def test_changed_data_stops_an_export_or_takes_its_scores(learned, tmp_path):
    export = "export", "--dataset", "lakes", "-o", (model := tmp_path / "model")
    edit_raster(min(learned.data.glob("val/masks/*")), lambda values: values.fill(0))
    assert "Run `cryobench run` again" in learned.command(*export, status=2).err
    assert not model.exists()
    said = learned.command(*export, "--force")
    record, card = open_export(model)[1], (model / "README.md").read_text()
    assert (record.scores, record.area_bias, record.calibration.error_after) == ({}, None, None)
    assert "its data has changed" in said.err
    assert "its data has changed" in card
    assert not re.search(r"mIoU( is|:) \d", said.out + card)


@pytest.mark.parametrize(
    ("groups", "has_interval"), [(range(6), True), ([0, 0, 0, 1, 1, 1], False)]
)
def test_the_interval_of_area_bias_is_over_independent_groups(groups, has_interval):
    counts = np.array([[[90, n], [0, 10]] for n in (0, 1, 2, 3, 4, 2)])
    manifest = Mock(
        classes=("land", "lake"), folds=0, sources="abcdef", in_words="{} scenes".format
    )
    data = Mock(manifest=manifest, classes_of_interest=["lake"], has_leak=False, test_subsets={})
    data.pixel_areas.return_value, data.groups_of.return_value = np.ones(6), np.array(groups)
    result = Mock(evaluation=Mock(scenes=SceneCounts(tuple("abcdef"), counts)))
    pick = Mock(jobs=[Mock(data=Mock(whole=data))], results=[result], is_refit=True)
    bias = HeldOut(Mock(), pick).area_bias
    value, low, _ = bias.classes["lake"]
    assert (value, low is not None) == (pytest.approx(20), has_interval)
    assert ("6 scenes of 2 places" in bias.measured_on) != has_interval
    data.has_leak = True
    assert HeldOut(Mock(), pick).area_bias.classes["lake"] == (value, None, None)


def test_a_map_knows_the_ground_of_training_and_validation(learned, model, predict, tmp_path):
    for split, share in ("train", 1), ("val", 1), ("test", 0):
        predict(scene := min(learned.data.glob(f"{split}/images/*")))
        made = tmp_path / "maps" / scene.name
        assert cryobench.assess(made, made).trained_on == share
    assert scene.stem not in (model / "model.json").read_text()


def test_replacing_an_export_is_said(learned, model):
    other = "--encoder", BACKBONE, "--force"
    outcome = learned.command("export", "--dataset", "lakes", *other, "-o", model)
    assert "replaces the model U-Net for lakes" in outcome.err


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model.safetensors", lambda data: data[:-9], "absent or damaged"),
        ("model.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "absent or damaged"),
        ("model.json", lambda data: data[:-9], "is damaged. Export the model again"),
        ("model.json", lambda data: data.replace(b'"format": 1', b'"format": 2'), "has format 2"),
    ],
)
def test_a_damaged_or_newer_model_is_refused(model, file, change, message):
    (model / file).write_bytes(change((model / file).read_bytes()))
    with pytest.raises(cryobench.CryobenchError, match=message):
        cryobench.load_model(model)
