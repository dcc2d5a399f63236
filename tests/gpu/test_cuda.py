"""`make test-gpu`: what only a GPU can show. With no GPU these fail, and do not skip.

CRYOBENCH_TEST_DEVICE=cpu rehearses them, which tests the tests and nothing of CUDA.
"""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch

from cryobench.config.heads import HEADS
from cryobench.config.protocols import PROTOCOLS
from cryobench.datasets.patches import Patches
from cryobench.evaluation.running import trained_model
from cryobench.experiment.study import Study
from cryobench.inference.devices import Arithmetic, all_devices
from cryobench.inference.windows import Inputs, Predictor
from cryobench.training.trainer import Trainer
from tests.support.studies import REPOSITORY, TinyStudy
from tests.support.toys import add_transformer

pytestmark = pytest.mark.gpu
DEVICE = os.environ.get("CRYOBENCH_TEST_DEVICE", "cuda")
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="it cannot be rehearsed")
# Of the largest logit. Convolutions are rounded to TF32 under fp32 too.
TOLERANCES = {"fp32": 1e-2, "tf32": 2e-2, "bf16": 1e-1}


@pytest.fixture(autouse=True)
def _has_a_gpu():
    if DEVICE == "cuda" and not torch.cuda.is_available():
        pytest.exit(f"torch {torch.__version__} finds no CUDA GPU", returncode=1)


@pytest.fixture
def study(study):
    add_transformer(study)
    study.change(device=DEVICE, workers=1, probe={"steps": 20}, grid={"protocols": ["finetune"]})
    return study


def predictor_and_tiles(study, job, device, precision, batch=4):
    store, spec = Study.from_file(study.params).store, job.spec.model
    inputs = Inputs(spec.encoder.channels, job.record.normalisation, spec.window)
    arithmetic = Arithmetic(torch.device(device), precision)
    patches = Patches(store, job.data.manifest, "test")
    tiles = [(patches.read(tile), [(0, 0), (16, 16)]) for tile in patches.tiles]
    return Predictor(trained_model(store, job).to(device), inputs, batch, arithmetic), tiles


def logits(predictor, tiles):
    with predictor.arithmetic.in_force():
        return torch.stack([found.cpu() for _, found in predictor.logits(tiles)])


def assert_like_the_cpu(study, precision="fp32"):
    for result in study.results():
        job = result.chosen
        assert result.status == "done"
        assert (job.record.machine.device == "cpu") == (DEVICE == "cpu")
        expected = logits(*predictor_and_tiles(study, job, "cpu", "fp32"))
        found = logits(*predictor_and_tiles(study, job, DEVICE, precision))
        assert (found - expected).abs().max() <= TOLERANCES[precision] * expected.abs().max()


def first_losses(study):
    return [result.chosen.record.history.losses[0] for result in study.results()]


def on_the_cpu(study, tmp_path):
    twin = TinyStudy(shutil.copytree(study.folder, tmp_path / "cpu"))
    twin.change(device="cpu")
    twin.run()
    return twin


@pytest.mark.parametrize("head", HEADS)
def test_every_head_under_every_protocol(study, head):
    add_transformer(study, head=head)
    study.change(grid={"protocols": list(PROTOCOLS)}, lr_search={"halving": True})
    study.run()
    assert_like_the_cpu(study)


@pytest.mark.parametrize("precision", TOLERANCES)
def test_each_precision_trains_as_the_cpu_does(study, tmp_path, precision):
    if precision != "fp32" and DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip(f"this GPU has no {precision}")
    study.change(grid={"encoders": ["mine", "unet"]}, train={"lr": 1e-3})
    twin = on_the_cpu(study, tmp_path)
    study.change(train={"precision": precision})
    study.run()
    assert first_losses(study) == pytest.approx(first_losses(twin), rel=0.05)
    assert_like_the_cpu(study, precision)


@needs_cuda
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_notebooks_choice_of_tf32_breaks_nothing(study, monkeypatch, is_compiled):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
    study.change(speed={"compile": is_compiled})
    study.run()
    assert_like_the_cpu(study)


def test_best_with_flips_and_overlap(study):
    study.change(recipe="best", inference={"flips": True})
    study.run()
    assert_like_the_cpu(study, study.results()[0].chosen.record.precision)


def test_a_forest_is_fitted_on_the_cpu_and_maps_alike_on_the_device(study):
    study.change(grid={"encoders": ["forest", "threshold"]})
    study.run()
    for result in study.results():
        assert result.chosen.record.machine.device == "cpu"
        here, there = (
            logits(*predictor_and_tiles(study, result.chosen, device, "fp32")).argmax(-3)
            for device in ("cpu", DEVICE)
        )
        assert (here == there).float().mean() > 0.999


@needs_cuda
def test_a_compiled_step_has_the_same_loss(study, tmp_path):
    study.change(train={"lr": 1e-3})
    twin = on_the_cpu(study, tmp_path)
    study.run("--set", "speed.compile=true")
    assert study.results()[0].chosen.record.compiled
    assert first_losses(study) == pytest.approx(first_losses(twin), rel=0.05)


def test_a_training_stops_and_resumes(study, monkeypatch):
    step = Trainer.step

    def interrupted(trainer, batch):
        step(trainer, batch)
        if trainer.history.steps == 5:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Trainer, "step", interrupted)
    study.run(status=130)
    assert "resuming at step 5" in study.run().err


@needs_cuda
def test_out_of_memory_halves_inference_and_fails_only_one_training(study, monkeypatch):
    def exhaust():
        torch.empty(2 * torch.cuda.mem_get_info()[1], dtype=torch.uint8, device="cuda")

    step = Trainer.step
    monkeypatch.setattr(
        Trainer, "step", lambda t, batch: step(t, batch) if t.spec.optimisation.seed else exhaust()
    )
    study.change(grid={"seeds": [0, 1]})
    assert "ran out of memory. Lower train.batch_size" in study.run(status=1).out
    assert [row["status"] for row in study.table()] == ["failed", "done"]

    predictor, tiles = predictor_and_tiles(study, study.results()[1].chosen, "cuda", "fp32")
    expected = logits(predictor, tiles)
    predictor.model.encoder.register_forward_pre_hook(
        lambda _, given: exhaust() if len(given[0]) > 1 else None
    )
    torch.testing.assert_close(logits(predictor, tiles), expected, rtol=1e-2, atol=1e-2)


def test_workers_share_the_gpus(study):
    devices = all_devices(DEVICE)
    study.change(workers=2 * len(devices), grid={"seeds": list(range(3 * len(devices)))})
    said = study.run().err
    assert f"at once on {', '.join(devices)}" in said
    assert "tried again" not in said
    assert_like_the_cpu(study)


@needs_cuda
def test_trainings_share_a_gpu_unless_told_otherwise(study):
    study.change(workers=None, grid={"seeds": [0, 1, 2]})
    assert "at once on cuda:0," in study.run().err
    assert_like_the_cpu(study)


@needs_cuda
@pytest.mark.parametrize("protocol", ["finetune", "frozen", "probe"])
def test_a_step_never_waits_for_the_gpu(study, monkeypatch, protocol):
    study.change(recipe="best", grid={"encoders": ["mine"], "protocols": [protocol]})
    step, seen = Trainer.step, []

    def strict(trainer, batch):
        # The first steps choose kernels, and the last reads the losses.
        seen.append(10 < trainer.history.steps < trainer.total_steps - 1)
        torch.cuda.set_sync_debug_mode("error" if seen[-1] else "default")
        try:
            step(trainer, batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Trainer, "step", strict)
    monkeypatch.setattr("cryobench.training.trainer.SECONDS_BETWEEN_READS", 1e6)
    study.run("--set", "train.steps=20", "--set", "speed.feature_cache_gb=0")
    assert any(seen)


@needs_cuda
def test_the_benchmark_runs():
    command = [sys.executable, "benchmarks/run.py", "--json", "--device", "cuda"]
    printed = subprocess.check_output(command, cwd=REPOSITORY, text=True)
    print(printed)
    found = json.loads(printed)
    assert found["machine"]["device"] == torch.cuda.get_device_name()
    assert len(found["seconds"]) == 8
