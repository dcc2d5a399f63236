"""The settings that go beyond the paper's protocol, through whole studies."""

import re

import pytest
import torch

from cryobench.training.trainer import learning_rate
from tests.support.studies import BACKBONE, LAKES, write_timm_checkpoint
from tests.support.trainings import before_and_after, copy_of, interrupt, outcome, train
from tests.training.test_loop import trainer_for

EVERY_PART = {
    "steps": 11,
    "augment": {"flips": True, "scale": 0.3, "gain": 0.2, "offset": 0.2},
    "rare_crops": 0.3,
    "dice": 1,
    "class_weights": "sqrt",
    "warmup": 0.2,
    "decay": "cosine",
    "encoder_lr_factor": 0.3,
    "frozen_layers": ["batch_norm"],
    "average": 0.3,
    "patience": 5,
}


@pytest.fixture(scope="module")
def with_every_part(tmp_path_factory):
    return before_and_after(tmp_path_factory.mktemp("parts"), **EVERY_PART)


@pytest.fixture
def plain(finished):
    """The U-Net of the finished study, alone."""
    finished.change(grid={"encoders": ["unet"], "protocols": ["frozen"]})
    return finished


def prepared(study, **settings):
    study.change(train=settings)
    study.command("ingest")
    study.command("patch")
    return trainer_for(study, study.results()[0])


def test_warm_up_and_cosine_equal_torchs():
    optimiser = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=1e-3)
    schedules = torch.optim.lr_scheduler
    parts = [
        schedules.LinearLR(optimiser, 1 / 11, total_iters=10),
        schedules.CosineAnnealingLR(optimiser, 90),
    ]
    schedule = schedules.SequentialLR(optimiser, parts, [10])
    for step in range(100):
        expected = schedule.get_last_lr()[0]
        assert learning_rate(1e-3, step, 100, 0.1, "cosine") == pytest.approx(expected)
        optimiser.step()
        schedule.step()


@pytest.mark.parametrize("step", [3, 6, 11])
def test_with_every_part_a_resumed_training_equals_an_unbroken_one(
    with_every_part, tmp_path, monkeypatch, step
):
    study, unbroken = copy_of(with_every_part[0], tmp_path), with_every_part[1]
    interrupt(study, monkeypatch, step)
    assert f"resuming at step {step} of 11" in study.run().err
    assert outcome(study) == outcome(unbroken)


@pytest.mark.parametrize(
    ("encoder", "kind", "names"),
    [
        (BACKBONE, "batch_norm", r"bn\d|downsample\.2|conv1\.[14]\."),
        ("timm:test_convnext.r160_in1k", "depthwise", "conv_dw"),
    ],
)
def test_frozen_layers_keep_their_weights_and_statistics(study, cli, encoder, kind, names):
    checkpoint = write_timm_checkpoint(study.folder / "weights.safetensors", encoder)
    cli("weights", "fetch", encoder, "--from", checkpoint, "--params", study.params)
    study.change(grid={"encoders": [encoder], "protocols": ["finetune"]})
    trainer, scratch = prepared(study, steps=3, crop=48, frozen_layers=kind)
    before = {name: t.clone() for name, t in trainer.model.encoder.state_dict().items()}
    trainer.fit(scratch, "test")
    kept = {name for name, t in trainer.model.encoder.state_dict().items() if t.equal(before[name])}
    assert kept == {name for name in before if re.search(names, name)} != set()


def test_with_no_interval_only_the_last_weights_are_validated_also_in_a_race(study):
    search = {"rates": [0.01, 0.003, 0.001], "halving": True}
    study.change(train={"eval_interval": 0}, grid={"protocols": ["lr_search"]}, lr_search=search)
    train(study)
    [result] = study.results()
    assert [own.epoch for own in result.chosen.record.history.validations] == [6]
    assert all(min(job.rungs) == 3 for job in result.candidates.values())


def test_steps_may_end_within_an_epoch_which_is_then_validated(study):
    told = study.run("--set", "train.steps=9").err
    history = study.results("--set", "train.steps=9")[0].chosen.record.history
    assert (history.steps, len(history.losses)) == (9, 5)
    assert [validation.epoch for validation in history.validations] == [0, 3, 5]
    assert "train.epochs is not used" in told


def test_steps_that_make_whole_epochs_are_the_same_training(plain):
    assert plain.work_done_by("--set", "train.steps=12") == (0, 0)


def test_patience_stops_a_training_that_does_not_improve(study):
    # At this rate only batch norm's statistics move, and they soon settle.
    study.change(train={"epochs": 200, "eval_interval": 2, "patience": 3, "lr": 1e-12})
    train(study)
    history = study.results()[0].chosen.record.history
    assert history.validations[-1].epoch == history.best.epoch + 6 < 200
    assert history.steps == 2 * history.validations[-1].epoch


def test_the_kept_weights_are_the_running_mean(study):
    trainer, _ = prepared(study, epochs=3, average=0.5)
    mean = 0
    name = next(key for key in trainer.model.learned() if key.startswith("decoder"))
    batches = [batch for epoch in range(3) for batch in trainer.batches.epoch(epoch)]
    for batch, memory in zip(batches, [1, 2, 3, 3, 3, 3], strict=True):
        trainer.step(batch)
        mean += (trainer.model.learned()[name] - mean) / memory
    last = trainer.model.learned()[name].clone()
    trainer.validate(3)
    torch.testing.assert_close(trainer.best_weights[name], mean)
    assert not torch.allclose(last, mean)
    assert torch.equal(trainer.model.learned()[name], last)


def test_the_encoder_moves_by_its_share_of_the_rate(finished):
    finished.change(grid={"encoders": [BACKBONE], "protocols": ["finetune"]})
    trainer, _ = prepared(finished, encoder_lr_factor=0.1, weight_decay=0)
    model = trainer.model
    before = {name: values.clone() for name, values in model.named_parameters()}
    trainer.step(next(trainer.batches.epoch(0)))
    # Adam's first step moves a weight by the rate itself.
    for part, rate in [("encoder", 0.001), ("decoder", 0.01)]:
        moves = [(p - before[n]).abs().max() for n, p in model.named_parameters() if part in n]
        assert max(moves).item() == pytest.approx(rate, rel=0.01)


def test_a_part_that_cannot_apply_trains_nothing_again(plain):
    idle = "--set", "train.encoder_lr_factor=0.1", "--set", "train.augment.speckle=0.2"
    assert plain.work_done_by(*idle) == (0, 0)


def test_inference_settings_test_again_and_train_nothing(plain):
    assert plain.work_done_by("--set", "inference.flips=true") == (0, 1)
    assert plain.work_done_by("--set", "inference.overlap=0.5") == (0, 1)
    assert plain.work_done_by() == (0, 0)


def test_the_plan_says_what_a_band_rules_out(study):
    bands = ["B2", "B3", "B4", "ndwi", "dem", "aspect"]
    study.change(datasets={"lakes": LAKES | {"bands": bands}}, train=EVERY_PART)
    told = "".join(study.command("plan")[1:])
    for note in ("lakes is never flipped", "lakes is never scaled", "is given to ndwi, since"):
        assert note in " ".join(told.split())


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.class_weights={lakes: 3}", "Did you mean 'lake'"),
        ("train.class_weights={lake: 0}", "a number above 0"),
        ("train.class_weights=inverse", "balanced"),
        ("train.warmup=1", "train.warmup"),
        ("inference.overlap=0.9", "inference.overlap"),
    ],
)
def test_a_bad_setting_is_named(study, setting, message):
    assert message in study.command("plan", "--set", setting, status=2).err
