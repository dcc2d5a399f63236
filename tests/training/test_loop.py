import copy
import json
import os
import shutil
import signal
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

from cryobench.config.schema import SpeedSettings
from cryobench.core.errors import SettingsError
from cryobench.experiment.fitting import make_trainer
from cryobench.experiment.study import Study
from cryobench.inference.devices import choose_device
from cryobench.models.segmenter import Segmenter
from cryobench.training import checkpoint
from cryobench.training import trainer as loop
from cryobench.training.records import History, Validation
from cryobench.training.trainer import learning_rate
from tests.support.processes import Running
from tests.support.studies import BACKBONE
from tests.support.trainings import before_and_after, copy_of, interrupt, outcome, train


def trainer_for(study, result):
    store, job = Study.from_file(study.params).store, next(iter(result.candidates.values()))
    trainer = make_trainer(store, job, torch.device("cpu"), SpeedSettings())
    return trainer, checkpoint.Checkpoint(store, "scratch")


@pytest.mark.parametrize("total", [1, 7, 10, 80, 18_800])
def test_the_schedule_equals_torchs(total):
    optimiser = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=1e-4)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimiser, [int(0.6 * total), int(0.9 * total)])
    for step in range(total):
        assert learning_rate(1e-4, step, total) == pytest.approx(schedule.get_last_lr()[0])
        optimiser.step()
        schedule.step()


def test_training_equals_a_plain_loop(finished):
    trainer, scratch = trainer_for(finished, finished.results()[0])
    # In float64, because Adam amplifies the rounding noise in gradients that are truly zero.
    model = trainer.model.double()
    model.encoder.register_forward_pre_hook(lambda _, arguments: arguments[0].double())
    plain = copy.deepcopy(model)
    trainer.fit(scratch, "test")

    optimiser = torch.optim.AdamW(plain.parameters(), 0.01, betas=(0.9, 0.999), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimiser, [7, 10], 0.1)
    losses = []
    for epoch in range(6):
        for images, labels in trainer.batches.epoch(epoch):
            loss = F.cross_entropy(plain(torch.tensor(images)), torch.tensor(labels).long())
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
            losses.append(loss.item())

    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=1e-6, rtol=1e-6)
    assert trainer.history.losses == pytest.approx(np.reshape(losses, (6, 2)).mean(axis=1))


def test_validation_comes_before_every_fifth_epoch_and_after_the_last(study):
    train(study, "--set", "train.epochs=12", "--set", "train.eval_interval=5")
    [record] = study.store.glob("trainings/*/training.json")
    validations = json.loads(record.read_text())["history"]["validations"]
    assert [validation["epoch"] for validation in validations] == [0, 5, 10, 12]


def test_the_earliest_of_equal_scores_is_best():
    scores = [Validation(epoch=e, miou=m, counts=[]) for e, m in enumerate([40, 70, 70, 60])]
    assert History(validations=scores).best.epoch == 1


def test_the_stored_model_is_the_best_not_the_last(study, monkeypatch):
    real = learning_rate
    # Ruin the model in its last epoch.
    monkeypatch.setattr(
        loop, "learning_rate", lambda lr, s, t, *_: 2.0 if s >= 38 else real(lr, s, t)
    )
    shutil.rmtree(study.data / "test")
    shutil.copytree(study.data / "val", study.data / "test")
    study.change(train={"epochs": 20})
    study.run()
    [result] = study.results()
    history = result.chosen.record.history
    assert history.validations[-1].miou < history.best.miou
    assert result.evaluation.counts.tolist() == history.best.counts


def test_a_frozen_encoder_never_changes_and_a_fine_tuned_one_does(finished):
    results = {r.cell.protocol.name: r for r in finished.results() if r.cell.encoder == BACKBONE}
    for protocol, changes in [("frozen", False), ("few_shot", False), ("finetune", True)]:
        trainer, scratch = trainer_for(finished, results[protocol])
        before = copy.deepcopy(trainer.model.encoder.state_dict())
        trainer.fit(scratch, "test")
        scratch.discard()
        after = trainer.model.encoder.state_dict()
        assert {not torch.equal(before[key], after[key]) for key in before} == {changes}
    stored = load_file(finished.store / results["frozen"].chosen.record.model_file)
    assert not any("features" in key for key in stored)


def test_a_frozen_encoders_dropout_is_off_while_training():
    model = Segmenter(nn.Dropout(0.9), nn.Identity(), trained="head").train()
    assert model(torch.ones(1, 1, 8, 8)).eq(1).all()
    assert model.head.training


def test_a_batch_without_a_label_is_no_divergence(finished):
    trainer, _ = trainer_for(finished, finished.results()[0])
    batch = next(trainer.batches.epoch(0))
    batch.labels[:] = 255
    trainer.step(batch)
    trainer.step(batch)
    assert trainer.history.losses == [0]


@pytest.fixture(scope="module")
def _twins(tmp_path_factory):
    return before_and_after(tmp_path_factory.mktemp("twins"))


@pytest.fixture
def twins(_twins, tmp_path):
    return copy_of(_twins[0], tmp_path), _twins[1]


@pytest.mark.parametrize("step", [1, 6, 9, 12])
def test_ctrl_c_saves_and_the_next_run_equals_an_unbroken_one(twins, monkeypatch, step):
    study, unbroken = twins
    interrupt(study, monkeypatch, step)
    assert f"resuming at step {step} of 12" in study.run().err
    assert outcome(study) == outcome(unbroken)
    assert not list(study.store.rglob("checkpoint*"))


def test_resuming_remembers_a_best_model_from_before(twins, monkeypatch, tmp_path):
    study, unbroken = twins[0], copy_of(twins[0], tmp_path / "unbroken")
    real = learning_rate
    monkeypatch.setattr(
        loop, "learning_rate", lambda lr, s, t, *_: 3.0 if s >= 10 else real(lr, s, t)
    )
    unbroken.run()
    interrupt(study, monkeypatch, 9)
    study.run()
    assert study.results()[0].chosen.record.history.best.epoch < 6
    assert outcome(study) == outcome(unbroken)


def test_a_truncated_checkpoint_restarts_the_training(twins, monkeypatch):
    study, unbroken = twins
    interrupt(study, monkeypatch, 5)
    [saved] = study.store.rglob("checkpoint.safetensors")
    saved.write_bytes(saved.read_bytes()[:-100])
    assert "is damaged; training starts again" in study.run().err
    assert outcome(study) == outcome(unbroken)


def signal_after_a_checkpoint(stop):
    save = checkpoint.Checkpoint.save

    def saving(self, *given, **named):
        save(self, *given, **named)
        self.wait()
        checkpoint.Checkpoint.save = save
        os.kill(os.getpid(), stop)

    checkpoint.Checkpoint.save = saving


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_process_resumes(twins, stop):
    study, unbroken = twins
    process = Running("run", study.params, prepare=partial(signal_after_a_checkpoint, stop))
    assert process.wait() == -stop
    assert "resuming at step" in study.run().err
    assert outcome(study) == outcome(unbroken)


@pytest.mark.parametrize(
    ("gpus", "mps", "setting", "expected"),
    [
        (2, False, "auto", "cuda:0"),
        (2, False, "cuda:1", "cuda:1"),
        (2, False, "cpu", "cpu"),
        (0, True, "auto", "mps"),
        (0, False, "auto", "cpu"),
        (0, False, "cuda", None),
        (1, False, "cuda:1", None),
        (0, False, "mps", None),
    ],
)
def test_device_choice(monkeypatch, gpus, mps, setting, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    if expected:
        assert choose_device(setting) == torch.device(expected)
    else:
        with pytest.raises(SettingsError, match="torch finds only"):
            choose_device(setting)


@pytest.mark.skipif(
    not (torch.cuda.is_available() or torch.backends.mps.is_available()), reason="needs a GPU"
)
def test_a_gpu_trains_stops_and_resumes(twins, monkeypatch):
    study, _ = twins
    study.change(device="auto")
    interrupt(study, monkeypatch, 5)
    assert "resuming at step 5" in study.run().err
    assert study.results()[0].chosen.record.machine.device != "cpu"
