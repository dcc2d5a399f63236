"""What keeps a GPU busy, as far as a CPU can show it: the loop runs here as it would there."""

import math
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cryobench.config import Settings
from cryobench.config.cluster import NEEDS_GPU
from cryobench.core.errors import DivergedError
from cryobench.core.parallel import ahead
from cryobench.datasets import patches
from cryobench.inference import devices, features
from cryobench.inference.devices import Arithmetic, prefetched
from cryobench.runtime import worker
from cryobench.runtime.admission import Layout
from cryobench.runtime.pool import Pool
from cryobench.stages.train import _layout
from cryobench.storage.folder import FolderStore
from cryobench.training import checkpoint, sending
from cryobench.training import trainer as loop
from cryobench.training.checkpoint import Checkpoint
from cryobench.training.records import History
from tests.support.studies import BACKBONE
from tests.support.toys import CPU
from tests.support.trainings import before_and_after, interrupt, outcome, trainer_of


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(Arithmetic, "leaves_cores_free", True)
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_READS", math.inf)


class Reads(TorchDispatchMode):
    """Counts the operations whose result the host must wait for."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        self.count += bool(waits & set(function.tags))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("recipe", ["paper", "best"])
@pytest.mark.parametrize("protocol", ["frozen", "finetune", "probe"])
def test_no_step_reads_back_even_if_each_ends_an_epoch(study, as_on_a_gpu, recipe, protocol):
    study.add_backbone()
    grid = {"encoders": [BACKBONE], "protocols": [protocol]}
    study.change(recipe=recipe, grid=grid, train={"batch_size": 64, "epochs": 9})
    trainer = trainer_of(study)
    assert trainer.batches.steps_per_epoch == 1
    with Reads() as reads:
        for step in range(4):
            trainer.step(trainer.batches.batch(step))
        assert reads.count == 0
        trainer.validate(4)
    # Four losses, and whether the logits were finite.
    assert (reads.count, len(trainer.history.losses)) == (5, 4)


def test_a_loss_that_is_read_late_still_names_its_epoch(study, as_on_a_gpu):
    study.change(train={"batch_size": 64, "epochs": 9})
    trainer = trainer_of(study)
    for step in range(4):
        batch = trainer.batches.batch(step)
        batch.image[0, 0, 0, 0] = math.nan if step == 2 else 0
        trainer.step(batch)
    with pytest.raises(DivergedError, match="became nan in epoch 3"):
        trainer.validate(4)


def test_threads_that_augment_and_a_stop_change_no_weight(tmp_path, monkeypatch, request):
    augment = {"flips": True, "scale": 0.4, "gain": 0.2, "offset": 0.2}
    study, unbroken = before_and_after(tmp_path, augment=augment, rare_crops=0.3)
    request.getfixturevalue("as_on_a_gpu")
    interrupt(study, monkeypatch, 5)
    assert "resuming at step 5" in study.run().err
    assert outcome(study) == outcome(unbroken)


def test_items_come_in_order_and_only_a_few_ahead(as_on_a_gpu):
    begun, threads = [], torch.get_num_threads()

    def make(number):
        begun.append(number)
        time.sleep(0.01 * (number % 3))
        return 10 // (9 - number)

    made = prefetched(make, range(100), CPU, at_once=3)
    assert [next(made) for _ in range(9)] == [1, 1, 1, 1, 2, 2, 3, 5, 10]
    with pytest.raises(ZeroDivisionError):
        next(made)
    assert max(begun) < 15
    assert torch.get_num_threads() == threads


def test_a_probe_encodes_and_reads_each_window_only_once(study, as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(features, "SPARE_BYTES", 0)
    study.add_backbone()
    study.change(grid={"encoders": [BACKBONE], "protocols": ["probe"]})
    read, reads, losses = features.FeatureCache.read, [], []
    monkeypatch.setattr(features.FeatureCache, "read", lambda *a: reads.append(a) or read(*a))
    # First from the encoder, then from the disk, and then with no room to keep them.
    for share, encodings in (0.2, [4]), (0.2, []), (0, []):
        monkeypatch.setattr(features, "SHARE_RESIDENT", share)
        trainer, encoded = trainer_of(study), []
        trainer.model.encoder.register_forward_pre_hook(lambda _, x, e=encoded: e.append(len(*x)))
        reads.clear()
        for _ in range(3):
            trainer.step(trainer.batches.batch(0))
        assert (encoded, len(reads)) == (encodings, 4 if share else 12)
        losses.append(trainer.model.head.state_dict())
    torch.testing.assert_close(losses[1:], losses[:1] * 2, rtol=0, atol=0)


class HeldStore(FolderStore):
    """Writes nothing until it is let go."""

    def __init__(self, folder):
        super().__init__(folder)
        self.may_write = threading.Event()

    @contextmanager
    def writing(self, name):
        assert self.may_write.wait(60)
        with super().writing(name) as scratch:
            yield scratch


def test_a_checkpoint_holds_the_moment_of_saving_while_training_goes_on(tmp_path):
    store, weights, history = HeldStore(tmp_path), torch.ones(3), History(steps=7)
    saver = Checkpoint(store, "job", longest_seconds=0)
    saver.save(history, {"model": {"weights": weights}}, behind=True)
    weights += 1
    history.steps += 1
    assert not saver.due
    store.may_write.set()
    saver.wait()
    assert saver.due
    found, parts = saver.load({"weights": weights})
    assert (found.steps, parts["model"]["weights"].tolist()) == (7, [1, 1, 1])


def test_a_checkpoint_that_is_on_its_way_does_not_outlive_its_training(tmp_path):
    saver = Checkpoint(store := HeldStore(tmp_path), "job")
    saver.save(History(), {"model": {"weights": torch.ones(3)}}, behind=True)
    threading.Timer(0.1, store.may_write.set).start()
    saver.discard()
    assert store.may_write.is_set()
    assert not store.sizes("")


def test_a_training_that_fails_first_lets_its_checkpoint_arrive(study, tmp_path, monkeypatch):
    """A worker is killed as soon as it has reported the failure."""
    trainer, store = trainer_of(study), HeldStore(tmp_path / "held")
    saver, step = Checkpoint(store, "job", longest_seconds=0), trainer.step

    def failing(batch):
        if trainer.history.steps:
            threading.Timer(0.2, store.may_write.set).start()
            raise torch.OutOfMemoryError
        step(batch)

    monkeypatch.setattr(trainer, "step", failing)
    with pytest.raises(torch.OutOfMemoryError):
        trainer.fit(saver, "job")
    assert list(store.sizes("")) == ["job/checkpoint.safetensors"]
    assert saver.load(trainer.model.learned())[0].steps == 1


def test_a_second_ctrl_c_ends_the_writing_that_a_stop_waits_for(tmp_path):
    saver = Checkpoint(store := HeldStore(tmp_path), "job")
    threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        saver.save(History(), {"model": {"weights": torch.ones(3)}})
    store.may_write.set()
    sending.wait()
    assert not store.sizes("")


def test_workers_get_the_gpu_memory_that_their_parent_has_cached(monkeypatch):
    emptied, nothing_to_do = [], SimpleNamespace(ready=list)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    assert not list(Pool(None, nothing_to_do, Layout(4, ("cuda:0",), 1), None, False).run())
    assert emptied


def test_with_no_memory_for_a_copy_the_training_waits(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "free_host_bytes", lambda: 20)
    saver = Checkpoint(store := HeldStore(tmp_path), "job")
    threading.Timer(0.1, store.may_write.set).start()
    saver.save(History(), {"model": {"weights": torch.ones(3)}}, behind=True)
    assert list(store.sizes("")) == ["job/checkpoint.safetensors"]


@pytest.mark.parametrize(
    ("workers", "in_a_pod", "found", "expected"),
    [
        (None, False, ["cuda:0", "cuda:1"], (4, ("cuda:0",), 16)),
        (None, True, ["cuda:0", "cuda:1"], (8, ("cuda:0", "cuda:1"), 8)),
        (2, False, ["cuda:0", "cuda:1"], (2, ("cuda:0", "cuda:1"), 8)),
        (1, True, ["cuda:0"], None),
        (None, False, ["mps"], None),
        (None, False, ["cpu"], None),
    ],
)
def test_trainings_share_a_gpu_by_default(monkeypatch, workers, in_a_pod, found, expected):
    monkeypatch.setattr(devices, "all_devices", lambda _: found)
    monkeypatch.setitem(_layout.__globals__, "cores", lambda: 16)
    monkeypatch.setenv(NEEDS_GPU, "1" * in_a_pod)
    settings = Settings.model_construct(workers=workers, device="auto")
    assert _layout(settings, keep_going=False) == expected


def test_threads_that_load_together_fetch_a_pack_once(study, monkeypatch):
    manifest, real, opened = trainer_of(study).batches.patches.manifest, patches.open_pack, []

    def slowly(*arguments):
        opened.append(arguments)
        time.sleep(0.05)
        return real(*arguments)

    monkeypatch.setattr(patches, "open_pack", slowly)
    train = patches.Patches(FolderStore(study.store), manifest, "train")
    assert len(list(ahead(train.read, train.tiles[:1] * 8, threads=8))) == 8
    assert len(opened) == 1


def test_the_next_training_starts_while_a_paused_ones_checkpoint_is_sent(study, tmp_path):
    store, first, second = HeldStore(tmp_path / "held"), trainer_of(study), trainer_of(study)
    with sending.outlasting_trainings():
        first.fit(Checkpoint(store, "job"), "job", pause=2)
        assert not store.sizes("")
        # It goes on from there, though that has not arrived when it asks.
        threading.Timer(0.2, store.may_write.set).start()
        taken, step = [], second.step
        second.step = lambda batch: (taken.append(step(batch)), store.may_write.clear())
        second.fit(Checkpoint(store, "job"), "job", pause=3)
        threading.Timer(0.2, store.may_write.set).start()
    assert (len(taken), sending.is_busy()) == (1, False)
    assert Checkpoint(store, "job").load(first.model.learned())[0].steps == 3


def test_sigterm_between_trainings_lets_a_checkpoint_arrive(tmp_path):
    program = """if True:
        import pathlib, signal, sys, time
        from cryobench.training import sending
        with sending.outlasting_trainings():
            sending.send("a", lambda: (time.sleep(0.3), pathlib.Path(sys.argv[1]).touch()))
            signal.raise_signal(signal.SIGTERM)
    """
    ended = subprocess.run([sys.executable, "-c", program, tmp_path / "sent"])
    assert (ended.returncode, (tmp_path / "sent").exists()) == (-signal.SIGTERM, True)


def test_a_probes_step_hashes_no_pixel(study, as_on_a_gpu, monkeypatch):
    study.add_backbone()
    study.change(grid={"encoders": [BACKBONE], "protocols": ["probe"]})
    trainer = trainer_of(study)
    trainer.step(trainer.batches.batch(0))
    batch = trainer._pinned_batch(0)
    monkeypatch.setattr(features, "_checksum", None)
    trainer.step(batch)
    assert trainer.history.steps == 2


def test_sharers_are_counted_over_a_trainings_whole_time(monkeypatch):
    moments = iter([0, 1, 12, 42, 48, 48])
    monkeypatch.setattr(worker, "time", SimpleNamespace(monotonic=lambda: next(moments)))
    sharers = worker.Sharers()
    for count in 1, 4, 2:
        sharers.note(count)
    # From 10: 2 s alone, 30 s as one of four and 6 s as one of two are 12.5 s alone, of 38 s.
    assert (sharers.since(10), sharers.since(45)) == (3, 2)


def test_a_write_that_fails_behind_fails_no_other_training(tmp_path, monkeypatch, caplog):
    store, state = FolderStore(tmp_path), {"model": {"weights": torch.ones(3)}}
    save, faults = checkpoint.save_tensors, [MemoryError("no room")]

    def saving(*given):
        if faults:
            raise faults.pop()
        save(*given)

    monkeypatch.setattr(checkpoint, "save_tensors", saving)
    Checkpoint(store, "first").save(History(), state, behind=True)
    Checkpoint(store, "second").save(History(), state)
    assert list(store.sizes("")) == ["second/checkpoint.safetensors"]
    assert "no checkpoint was saved: MemoryError: no room" in caplog.text
