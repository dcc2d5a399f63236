import json
import shutil

import numpy as np
import pytest
import rasterio
from PIL import Image
from safetensors.numpy import load_file

import cryobench
from cryobench.storage.folder import FolderStore
from cryobench.storage.masks import reading_masks
from tests.support.studies import BACKBONE, LAKES


@pytest.mark.parametrize(
    "choice", [(BACKBONE, "frozen"), (BACKBONE, "finetune"), ("unet", "frozen")]
)
def test_a_map_is_the_mask_that_was_scored_with_the_study_gone(learned, tmp_path, cli, choice):
    result = next(r for r in learned.results() if (r.cell.encoder, r.cell.protocol.name) == choice)
    named = "--encoder", choice[0], "--protocol", choice[1]
    learned.command("export", "--dataset", "lakes", *named, "-o", tmp_path / "model")
    store = FolderStore(shutil.move(learned.store, tmp_path / "elsewhere"))
    images = sorted(learned.data.glob("test/images/*"))
    outcome = cli("predict", tmp_path / "model", *images, "-o", tmp_path / "maps")
    assert (outcome.status, outcome.err) == (0, "")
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
        learned.params, "lakes", tmp_path / "model", encoder=BACKBONE, protocol="frozen"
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
    study.run()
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


def test_replacing_an_export_is_said(learned, model):
    outcome = learned.command("export", "--dataset", "lakes", "--encoder", BACKBONE, "-o", model)
    assert "replaces the model of unet for lakes" in outcome.err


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
