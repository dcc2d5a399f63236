"""The lora protocol."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import cryobench
from cryobench.config.schema import SpeedSettings
from cryobench.experiment.fitting import make_trainer
from cryobench.experiment.study import Study
from cryobench.models.adapters import (
    adapter_parameters,
    add_adapters,
    merge_adapters,
)
from cryobench.models.encoders.catalogue import BUILT_IN
from cryobench.models.encoders.registry import find_encoder
from cryobench.models.segmenter import anatomy
from cryobench.models.spec import AdapterSpec
from tests.support.studies import BACKBONE
from tests.support.toys import add_transformer
from tests.support.trainings import copy_of, interrupt

FORMS = [form for encoder in BUILT_IN.values() for form in encoder.forms()]
WITHOUT_ATTENTION = {"unet", "convnext_lite", "logistic", "forest", "threshold"}
# One of each way of computing attention. Swin and BEiT read weights without calling their layers.
QUICK = {"galileo_nano", "s12_data2vec", "satlasnet"}


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.title)
def test_every_built_in_transformer_takes_adapters(form):
    found = anatomy(form)
    assert found.has_attention == (form.name not in WITHOUT_ATTENTION)
    assert form.anatomy in (None, found)


@pytest.mark.parametrize(
    "form",
    [
        pytest.param(form, id=form.title, marks=[] if form.name in QUICK else [pytest.mark.slow])
        for form in (*FORMS, find_encoder("timm:test_vit"))
        if form.name not in WITHOUT_ATTENTION
    ],
)
def test_adapters_start_as_nothing_reach_every_tap_and_merge_exactly(form):
    torch.manual_seed(0)
    model = form.build(form.trial_config()).eval().requires_grad_(False)
    image = torch.randn(1, len(form.trial_config().bands), form.input_size, form.input_size)
    names, before = set(model.state_dict()), model(image)
    add_adapters(model, AdapterSpec(rank=2, alpha=4))
    with torch.no_grad():
        torch.testing.assert_close(model(image), before)
        for name, parameter in adapter_parameters(model).items():
            if name.endswith("up"):
                parameter.normal_(std=0.1)
        adapted = model(image)
        merge_adapters(model)
        torch.testing.assert_close(model(image), adapted, rtol=0, atol=0)
    assert not any(map(torch.allclose, adapted, before))
    assert set(model.state_dict()) == names


@pytest.fixture
def adapted(study):
    study.published = add_transformer(study)
    study.change(
        grid={"protocols": ["lora"]},
        lora={"rank": 2, "alpha": 6},
        train={"epochs": 60, "eval_interval": 30, "lr": 0.03},
    )
    return study


def test_only_adapters_and_head_are_kept_and_an_export_merges_them(adapted):
    adapted.run()
    job = adapted.results()[0].chosen
    assert job.record.history.best.epoch > 0
    stored = load_file(adapted.store / job.record.model_file)
    own = {name: values for name, values in stored.items() if name.startswith("encoder.")}
    # Down and up for the joint projection of q, k and v, and for the one after them.
    assert sorted(tuple(t.shape) for t in own.values()) == [(2, 8), (2, 8), (8, 2), (24, 2)]

    folder = cryobench.export(adapted.params, "lakes", adapted.folder / "model")
    exported, expected = load_file(folder / "model.safetensors"), dict(adapted.published)
    for layer, weight in (
        ("block.self_attn", "in_proj_weight"),
        ("block.self_attn.out_proj", "weight"),
    ):
        up, down = (own[f"encoder.{layer}.parametrizations.{weight}.0.{n}"] for n in ("up", "down"))
        assert up.any()
        expected[f"{layer}.{weight}"] = expected[f"{layer}.{weight}"] + 3 * up @ down
    merged = {
        n.removeprefix("encoder."): t for n, t in exported.items() if n.startswith("encoder.")
    }
    torch.testing.assert_close(merged, expected)

    trainer = make_trainer(
        Study.from_file(adapted.params).store, job, torch.device("cpu"), SpeedSettings()
    )
    trainer.model.load_learned(stored)
    pixels = trainer.validation.read(trainer.validation.tiles[0])
    window = trainer.predictor.inputs.batch([(pixels, (0, 0))]).image
    unmerged = trainer.model.eval()(torch.tensor(window))[0].softmax(dim=0).detach()
    model = cryobench.load_model(folder, trust_code=True, calibrated=False)
    found = model.predict(pixels.image[:, :32, :32], model.bands, probabilities=True)
    np.testing.assert_allclose(found, unmerged, atol=1e-5)


def test_a_resumed_training_equals_an_unbroken_one(adapted, monkeypatch, tmp_path):
    adapted.change(train={"epochs": 12, "eval_interval": 6})
    unbroken = copy_of(adapted, tmp_path)
    unbroken.run()
    interrupt(adapted, monkeypatch, 7)
    [saved] = adapted.store.rglob("checkpoint.safetensors")
    assert not any("patches" in name or "linear1" in name for name in load_file(saved))
    assert "resuming at step 7" in adapted.run().err
    assert adapted.table() == unbroken.table()


def test_its_settings_enter_only_its_own_keys_and_the_plan_foretells_its_size(adapted):
    adapted.change(grid={"protocols": ["frozen", "lora"]}, train={"epochs": 2})
    adapted.run()
    sizes = [r.chosen.record.model_size for r in adapted.results()]
    plans = [adapted.plan("--set", f"lora.rank={rank}") for rank in (1, 3)]
    assert [plan["trainings"]["left"] for plan in plans] == [1, 1]
    assert plans[1]["model_bytes_left"] - plans[0]["model_bytes_left"] == 4 * 2 * (32 + 16)
    assert sizes[0] < sizes[1]
    assert len({row["parameters"] for row in adapted.table()}) == 1


def test_a_convolutional_encoder_is_left_out_with_the_reason(adapted):
    adapted.add_backbone()
    adapted.change(grid={"encoders": ["mine", BACKBONE, "unet"], "protocols": ["frozen", "lora"]})
    reason = f"{BACKBONE} is left out of lora: adapters go on the linear layers"
    assert reason in adapted.command("plan").out
    assert adapted.work_done_by("--set", "train.epochs=2")[0] == 4
    assert [row["encoder"] for row in adapted.table() if row["protocol"] == "lora"] == [
        "mine",
        "unet",
    ]
    assert reason in (adapted.store / "report/index.html").read_text()


@pytest.mark.parametrize("encoder", ["unet", BACKBONE])
def test_a_grid_with_no_transformer_is_refused_before_any_work(study, encoder):
    study.change(grid={"encoders": [encoder], "protocols": ["lora"]})
    assert "lora needs a pretrained transformer" in study.run(status=2).err
    assert not study.store.exists()
