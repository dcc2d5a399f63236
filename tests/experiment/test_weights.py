"""`encoders.<name>.weights`: start from a model that was exported earlier."""

import pytest
import torch
from safetensors.torch import load_file

import cryobench
from cryobench.config.schema import SpeedSettings
from cryobench.experiment.fitting import make_trainer
from cryobench.experiment.study import Study
from tests.support.studies import BACKBONE, LAKES
from tests.support.trainings import train


def start_from(study, base, protocol="finetune", **block):
    cryobench.export(
        study.params, "lakes", study.folder / "model", encoder=base, protocol=protocol, force=True
    )
    study.change(
        grid={"encoders": ["warm"], "protocols": ["finetune"]},
        encoders={"warm": {"base": base, "weights": "model"} | block},
        train={"epochs": 1},
    )


def first_tensors(study):
    job, store = study.results()[0].chosen, Study.from_file(study.params).store
    return make_trainer(store, job, torch.device("cpu"), SpeedSettings()).model.state_dict()


@pytest.mark.parametrize(("base", "protocol"), [("unet", "finetune"), (BACKBONE, "frozen")])
def test_the_same_head_starts_where_the_export_ended(finished, base, protocol):
    [before] = (
        r.chosen.record.history.best
        for r in finished.results()
        if (r.cell.encoder, r.cell.protocol.name) == (base, protocol)
    )
    start_from(finished, base, protocol)
    train(finished)
    assert finished.results()[0].chosen.record.history.validations[0].counts == before.counts
    torch.testing.assert_close(
        first_tensors(finished), load_file(finished.folder / "model/model.safetensors")
    )


@pytest.mark.parametrize(
    ("block", "dataset"),
    [
        ({"head": "light"}, {}),
        ({"band_map": {"B4": "B8"}}, {}),
        ({}, {"classes": {"lake": 1, "land": 0}}),
    ],
)
def test_another_head_other_bands_or_other_classes_take_only_the_encoder(finished, block, dataset):
    start_from(finished, BACKBONE, **block)
    finished.change(grid={"protocols": ["frozen"]}, datasets={"lakes": LAKES | dataset})
    train(finished)
    exported = load_file(finished.folder / "model/model.safetensors")
    same = {n for n, t in first_tensors(finished).items() if n in exported and t.equal(exported[n])}
    assert {name for name in exported if name.startswith("encoder.")} <= same
    assert "decoder.classifier.weight" not in same


def test_a_new_export_in_the_folder_is_new_work(finished):
    original = finished.params.read_text()
    start_from(finished, BACKBONE)
    assert [finished.work_done_by(), finished.work_done_by()] == [(1, 1), (0, 0)]
    finished.params.write_text(original)
    start_from(finished, BACKBONE, "frozen")
    assert finished.work_done_by() == (1, 1)


@pytest.mark.parametrize(
    ("change", "status", "expected"),
    [
        (f"encoders.warm.base={BACKBONE}", 1, "is a model of unet, not of timm"),
        ("encoders.warm.weights=absent", 2, "no checkpoint or exported model at"),
        ("encoders.warm.weights=data", 2, "weights is pretrained, random or a path"),
        ("model.unet_width=4", 1, "model does not fit unet"),
        ("datasets.lakes.bands=[B4, B3, B2, B8, B11, B12]", 1, "takes the bands B2, B3, B4"),
    ],
)
def test_what_does_not_fit_is_refused(finished, change, status, expected):
    start_from(finished, "unet")
    assert expected in finished.run("--set", change, status=status).err


def test_labels_that_the_export_has_seen_are_warned_of(finished):
    start_from(finished, "unet")
    finished.run("--set", "grid.protocols=[frozen, few_shot]")
    assert ["has seen more" in row["warnings"] for row in finished.table()] == [False, True]
    (finished.data / "test").rename(finished.data / "testing")
    next(finished.data.glob("train/images/*")).unlink()
    finished.run()
    assert "may have seen these test scenes" in finished.table()[0]["warnings"]
