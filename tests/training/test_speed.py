"""The fast paths give what the plain ones do. How fast they are is for benchmarks/."""

import multiprocessing
import os
import resource
import shutil
from functools import partial
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from cryobench.config.schema import SpeedSettings
from cryobench.core.errors import CryobenchError
from cryobench.core.labels import Pixels
from cryobench.experiment.fitting import make_trainer
from cryobench.experiment.study import Study
from cryobench.inference import features
from cryobench.inference.devices import Arithmetic
from cryobench.inference.features import FeatureCache
from cryobench.inference.windows import Predictor
from cryobench.models.encoders.families.timm_backbone import TimmBackbone
from cryobench.models.segmenter import Segmenter
from cryobench.training import trainer as loop
from tests.support.studies import BACKBONE, TinyStudy, edit_raster
from tests.support.toys import CPU, FirstMap, OneMap, unchanged
from tests.support.trainings import train

TILES = [
    Pixels(np.random.default_rng(n).random((2, 9, 13), np.float32), np.zeros((9, 13), np.uint8))
    for n in range(3)
]


@pytest.fixture(autouse=True)
def _any_disk_will_do(monkeypatch):
    monkeypatch.setattr(features, "SPARE_BYTES", 0)


@pytest.fixture
def toy():
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Conv2d(2, 3, 3, 2), nn.BatchNorm2d(3), nn.Dropout(), OneMap())
    model = Segmenter(encoder, nn.Sequential(FirstMap(), nn.Conv2d(3, 2, 1)), trained="head")
    return Predictor(model, unchanged(2, (8, 8)), 4, CPU)


def logits(predictor, cache=None):
    tiles = ((tile, [(0, 0), (0, 5), (1, 0), (1, 5)]) for tile in TILES)
    return torch.stack([found for _, found in predictor.logits(tiles, cache)])


def kept():
    return sorted(Path(os.environ["CRYOBENCH_CACHE"]).glob("features/*/*"))


def test_kept_features_give_the_same_logits_and_spare_the_encoder(toy):
    expected, calls = logits(toy), []
    before = {name: value.clone() for name, value in toy.model.encoder.state_dict().items()}
    toy.model.encoder.register_forward_hook(lambda *_: calls.append(1))
    for passes in (3, 3):
        toy.model.train()
        assert torch.equal(logits(toy, FeatureCache("key", 1e6)), expected)
        assert len(calls) == passes
    kept()[0].write_bytes(kept()[0].read_bytes()[:-4])
    assert torch.equal(logits(toy, FeatureCache("key", 1e6)), expected)
    assert len(calls) == 4
    kept()[0].write_bytes(kept()[0].read_bytes()[:-4] + bytes(4))
    assert torch.equal(logits(toy, FeatureCache("key", 1e6)), expected)
    assert len(calls) == 5
    torch.testing.assert_close(toy.model.encoder.state_dict(), before, atol=0, rtol=0)


def test_the_budget_holds_and_the_least_recently_used_key_goes_first(toy):
    expected = logits(toy, FeatureCache("a", 1e6))
    size = kept()[0].stat().st_size
    for age, key in enumerate("bac"):
        assert torch.equal(logits(toy, FeatureCache(key, 6 * size)), expected)
        os.utime(next(p.parent for p in kept() if p.parent.name == key), (age, age))
    assert [path.parent.name for path in kept()] == [*"aaaccc"]
    assert torch.equal(logits(toy, FeatureCache("d", 2 * size)), expected)
    assert torch.equal(logits(toy, FeatureCache("too large", size / 2)), expected)
    assert [path.parent.name for path in kept()] == [*"dd"]


def test_features_are_shared_by_seeds_and_protocols_but_never_stale(study, monkeypatch):
    study.add_backbone()
    study.change(
        grid={"encoders": [BACKBONE], "protocols": ["frozen", "few_shot"], "seeds": [0, 1]},
        train={"epochs": 2, "eval_interval": 1},
    )
    twin = TinyStudy(shutil.copytree(study.folder, study.folder.with_name("twin")))
    twin.run("--set", "speed.feature_cache_gb=0")
    assert not kept()
    study.run()
    assert len({path.parent for path in kept()}) == 1
    for ours, theirs in zip(study.results(), twin.results(), strict=True):
        assert ours.chosen.record.history.validations == theirs.chosen.record.history.validations
    assert study.table() == twin.table()

    study.change(grid={"protocols": ["frozen"], "seeds": [0]}, train={"epochs": 1})
    for keys, split in enumerate(("val", "train"), 2):
        edit_raster(next(study.data.glob(f"{split}/images/*")), lambda image: np.put(image, 0, 7))
        train(study)
        assert len({path.parent for path in kept()}) == keys
    study.add_backbone(seed=1)
    train(study)
    assert len({path.parent for path in kept()}) == 4
    real = TimmBackbone.forward
    monkeypatch.setattr(TimmBackbone, "forward", lambda self, images: real(self, -images))
    shutil.rmtree(study.store / "trainings")
    train(study)
    assert len({path.parent for path in kept()}) == 5


def test_out_of_memory_in_inference_lowers_the_batch(toy):
    expected, sizes, most = logits(toy), [], 1

    def limited(_, arguments):
        sizes.append(len(arguments[0]))
        if sizes[-1] > most:
            raise torch.OutOfMemoryError

    toy.model.encoder.register_forward_pre_hook(limited)
    torch.testing.assert_close(logits(toy, FeatureCache("key", 1e6)), expected)
    assert sizes == [4, 2] + [1] * 12
    torch.testing.assert_close(logits(toy, FeatureCache("key", 1e6)), expected)
    most = 0
    with pytest.raises(CryobenchError, match="too little memory for one window"):
        logits(toy)


def test_out_of_memory_in_training_names_the_setting(study, monkeypatch):
    monkeypatch.setattr(loop.Trainer, "step", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert "Lower train.batch_size (4) or train.crop (32)" in study.run(status=1).out


def frozen_trainer(study, **speed):
    job = next(r.chosen for r in study.results() if r.cell.encoder == BACKBONE)
    store = Study.from_file(study.params).store
    return make_trainer(store, job, torch.device("cpu"), SpeedSettings(**speed))


def test_prefetching_changes_no_result(finished, monkeypatch):
    expected = finished.table()
    for kind in ("trainings", "evaluations"):
        shutil.rmtree(finished.store / kind)
    monkeypatch.setattr(Arithmetic, "leaves_cores_free", True)
    finished.run("--set", "grid.protocols=frozen")
    assert finished.table() == [row for row in expected if row["protocol"] == "frozen"]


def test_a_large_batch_needs_no_more_open_files_than_it_may_ask_for(study):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    try:
        study.run("--set", "train.batch_size=128", "--set", "train.epochs=1")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert study.table()[0]["status"] == "done"


SWITCHES = "cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv"
SETTINGS_OF_A_NOTEBOOK = [
    "pass",
    "torch.backends.fp32_precision = 'tf32'",
    "torch.backends.fp32_precision = 'ieee'",
    "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
    "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
    "torch.backends.cudnn.allow_tf32 = False",
    "torch.set_float32_matmul_precision('medium')",
]


def check_switches_after(setting):
    """In a fork, since torch cannot forget that a switch was set."""

    def newer():
        return [attrgetter(name)(torch.backends).fp32_precision for name in SWITCHES]

    def older():
        return torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32

    torch.cuda.get_device_capability = lambda _: (8, 0)
    exec(setting)
    before = newer()
    for precision, switch in ("fp32", "ieee"), ("tf32", "tf32"):
        with Arithmetic(torch.device("cuda"), precision).in_force():
            assert newer() == [switch, "tf32", "tf32", "ieee", "ieee"]
            assert older() == (True, switch == "tf32")
        assert newer() == before
    assert setting != "pass" or older() == (True, False)


@pytest.mark.parametrize("setting", SETTINGS_OF_A_NOTEBOOK)
def test_rounding_follows_the_precision_whatever_was_set_and_is_put_back(setting):
    process = multiprocessing.get_context("fork").Process(
        target=check_switches_after, args=[setting]
    )
    process.start()
    process.join()
    assert process.exitcode == 0


def test_on_mps_every_batch_norm_gets_its_input_contiguous():
    seen, norm = [], nn.BatchNorm2d(3)
    norm.register_forward_hook(lambda _, given, __: seen.append(given[0].is_contiguous()))
    images = torch.rand(2, 4, 4, 3).permute(0, 3, 1, 2)
    with Arithmetic(torch.device("mps")).in_force():
        found = norm(images)
    torch.testing.assert_close(found, norm(images))
    assert seen == [True, False]


def test_bf16_is_recorded_keyed_and_close_to_fp32(finished, monkeypatch):
    finished.change(grid={"protocols": ["frozen"]})
    expected, kinds, real = finished.results(), set(), TimmBackbone.forward

    def watched(self, images):
        maps = real(self, images)
        kinds.add(maps[0].dtype)
        return maps

    monkeypatch.setattr(TimmBackbone, "forward", watched)
    finished.change(train={"precision": "bf16"})
    assert finished.work_done_by() == (2, 2)
    assert torch.bfloat16 in kinds
    assert {row["arithmetic"] for row in finished.table()} == {"bf16"}
    for half, full in zip(finished.results(), expected, strict=True):
        first, wanted = (result.chosen.record.history.losses[0] for result in (half, full))
        assert first != wanted
        assert first == pytest.approx(wanted, rel=0.1)


def test_a_compiled_step_is_one_graph_with_the_same_loss(finished, monkeypatch):
    # Tracing is what our code can break. Inductor would add a minute and need a C++ compiler.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager", fullgraph=True))
    losses = []
    for compiled in (False, True):
        trainer = frozen_trainer(finished, compile=compiled)
        for batch in trainer.batches.epoch(0):
            trainer.step(batch)
        losses.append(trainer.history.losses)
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)
