"""`export --ensemble` and `--refit` on one split. tests/stages has them with folds."""

import json

import numpy as np
import pytest
import rasterio
from safetensors.numpy import load_file

import cryobench
from tests.support.studies import BACKBONE, LAKES, TinyStudy, rewrite_record


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    study = TinyStudy.create(tmp_path_factory.mktemp("seeds"))
    study.add_backbone()
    study.change(grid={"seeds": [0, 1]}, train={"epochs": 12})
    study.run()
    return study


@pytest.fixture
def seeded(original, tmp_path):
    return original.copied_to(tmp_path / "study")


def read(path):
    with rasterio.open(path) as file:
        return file.read()


def record_in(folder):
    return json.loads((folder / "model.json").read_text())


def test_an_ensemble_is_the_mean_of_its_members_and_is_tested_as_it_maps(original, tmp_path, cli):
    def exported(name, **options):
        return cryobench.export(
            original.params, "lakes", tmp_path / name, encoder="unet", **options
        )

    folder, images = exported("both", ensemble=True), sorted(original.data.glob("test/images/*"))
    folders = folder, exported("0", seed=0), exported("1", seed=1)
    models = (cryobench.load_model(own, calibrated=False) for own in folders)
    window = read(images[0])[:, :32, :32]
    both, first, second = (
        model.predict(window, LAKES["bands"], probabilities=True) for model in models
    )
    np.testing.assert_allclose(both, (first + second) / 2, atol=1e-5)
    assert not np.allclose(first, second, atol=0.05)

    assert cli("predict", folder, *images, "-o", tmp_path / "maps").status == 0
    found = np.stack([read(tmp_path / "maps" / path.name) for path in images])
    truth = np.stack([read(original.data / "test/masks" / path.name) for path in images])
    ious = [
        ((found == c) & (truth == c)).sum() / ((found == c) | (truth == c)).sum() for c in (0, 1)
    ]
    scores = record_in(folder)["scores"]
    assert scores["test_miou"] == pytest.approx(100 * np.mean(ious))
    singles = [float(row["miou"]) for row in original.table() if row["encoder"] == "unet"]
    assert scores["quoted_miou"] == pytest.approx(np.mean(singles), abs=1e-3)
    card = (folder / "README.md").read_text()
    assert "averages the probabilities of 2 models" in card
    assert "Validation mIoU of its members, by which" in card


def test_the_cell_is_chosen_by_the_validation_of_all_its_seeds(seeded, tmp_path):
    # One seed of U-Net is perfect, but its other is wrong about nearly everything.
    planted = [[[9, 0], [0, 9]], [[1, 8], [8, 1]], [[8, 1], [1, 8]], [[8, 1], [1, 8]]]
    for result, counts in zip(seeded.results(), planted, strict=True):
        path = seeded.store / result.chosen.folder / "training.json"
        record = json.loads(path.read_text())
        record["history"]["validations"] = [{"epoch": 3, "miou": 0, "counts": counts}]
        rewrite_record(path, record)
    for ensemble, encoder in ((False, "unet"), (True, BACKBONE)):
        cryobench.export(seeded.params, "lakes", tmp_path / "model", ensemble=ensemble, force=True)
        assert record_in(tmp_path / "model")["provenance"]["encoder"] == encoder
    others = [n for n in load_file(tmp_path / "model/model.safetensors") if n.startswith("members")]
    assert others
    assert not [name for name in others if name.startswith("members.1.encoder")]


def test_a_refit_trains_once_on_all_labels_and_stops_where_validation_did(seeded, tmp_path):
    [result] = seeded.results("--set", "grid={datasets: lakes, encoders: unet, seeds: 0}")
    path = seeded.store / result.chosen.folder / "training.json"
    record = json.loads(path.read_text())
    record["history"]["validations"][2]["miou"] = 101
    rewrite_record(path, record)
    arguments = "--dataset", "lakes", "--encoder", "unet", "--seed", 0, "-o", tmp_path, "--refit"
    before, table = seeded.stored("training"), seeded.table()
    said = seeded.command("export", *arguments).out

    [(key, _)] = refits = seeded.stored("training") - before
    # Epoch 6 of 12 was best, and 13 tiles give 3 steps an epoch.
    history = json.loads((seeded.store / "trainings" / key / "training.json").read_text())[
        "history"
    ]
    assert (history["steps"], history["validations"]) == (18, [])
    record = record_in(tmp_path)
    values = np.hstack([read(p).reshape(6, -1) for p in seeded.data.glob("*/images/*")])
    assert record["normalisation"]["mean"] == pytest.approx(values.mean(axis=1))
    assert "test_miou" not in record["scores"]
    quote = f"{result.scores.miou:.2f} is the score of the single model (seed 0)"
    assert quote in said
    assert quote in (tmp_path / "README.md").read_text()
    image = next(seeded.data.glob("test/images/*"))
    found = cryobench.load_model(tmp_path).predict(read(image), LAKES["bands"])
    assert (found == read(seeded.data / "test/masks" / image.name)[0]).mean() > 0.9

    seeded.command("clean", "--delete")
    seeded.command("export", *arguments)
    assert seeded.stored("training") - before == refits
    assert seeded.work_done_by() == (0, 0)
    assert [row["miou"] for row in seeded.table()] == [row["miou"] for row in table]


def test_a_refit_may_be_an_ensemble(seeded, tmp_path):
    cryobench.export(seeded.params, "lakes", tmp_path, encoder="unet", ensemble=True, refit=True)
    record = record_in(tmp_path)
    assert (record["provenance"]["seed"], len(record["other_members"])) == ("0, 1", 1)
    assert record["provenance"]["training tiles"] == 13
    assert "test_miou" not in record["scores"]


def test_a_training_that_starts_from_a_refit_is_doubted_and_from_an_ensemble_refused(seeded):
    def start_from(status, **options):
        folder = cryobench.export(
            seeded.params,
            "lakes",
            seeded.folder / "earlier",
            encoder=BACKBONE,
            force=True,
            **options,
        )
        block = json.dumps({"next": {"base": BACKBONE, "weights": str(folder)}})
        grid = "grid={datasets: lakes, encoders: next, seeds: 0}"
        outcome = seeded.run("--set", f"encoders={block}", "--set", grid, status=status)
        return outcome.out + outcome.err

    assert "may have seen these test scenes" in start_from(0, refit=True)
    # The refit has met the test scenes, and so has the model that started from it.
    block = json.dumps({"next": {"base": BACKBONE, "weights": str(seeded.folder / "earlier")}})
    changes = [f"encoders={block}", "grid={datasets: lakes, encoders: next, seeds: 0}"]
    heir = cryobench.export(
        seeded.params, "lakes", seeded.folder / "heir", overrides=changes, force=True
    )
    made = cryobench.load_model(heir).write_map(
        min(seeded.data.glob("test/images/*")), heir / "maps"
    )
    assert cryobench.assess(made.path, made.path).trained_on == 1
    assert "is an ensemble, and a training starts from one model" in start_from(1, ensemble=True)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--ensemble", "--seed", 1], "has one model, and so nothing to average"),
        (["--refit", "--set", "grid.protocols=few_shot"], "these models use only a share"),
    ],
)
def test_what_cannot_be_exported(original, tmp_path, options, said):
    outcome = original.command("export", "--dataset", "lakes", "-o", tmp_path, *options, status=2)
    assert said in outcome.err
    assert not list(tmp_path.iterdir())
