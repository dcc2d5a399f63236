"""Commands in processes of their own, forked from one that has torch loaded so they start fast."""

import ctypes
import itertools
import multiprocessing
import os
import resource
import signal
import time
from importlib import import_module

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "torch._dynamo",
        "timm",
        "boto3",
        "cryobench.experiment.fitting",
        "cryobench.evaluation.testing",
    ]
    + [f"cryobench.{name}" for name in ("api", "report.drawing", "report.page", "datasets.audit")]
)
STAGES = ("ingest", "patch", "train", "evaluate", "aggregate")


def limit_file_size(size):
    """Writes then fail part of the way through, as they do on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def obey_permissions():
    """Root must give up its capabilities before a read-only folder stops it."""
    if os.geteuid() == 0:
        version_3, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(version_3, none) == 0


def pause_in(stage):
    """Wait for a second in the midst of a stage's work, so that a signal arrives there."""
    place, name = {
        "ingest": ("datasets.inspection", "pixel_hashes"),
        "patch": ("datasets.packs", "pixel_hashes"),
        "train": ("training.loop", "learning_rate"),
        "evaluate": ("storage.masks", "png"),
        "aggregate": ("report.page", "findings"),
    }[stage]
    module = import_module(f"cryobench.{place}")
    real = getattr(module, name)

    def paused(*arguments):
        setattr(module, name, real)
        print("paused", flush=True)
        time.sleep(1)
        return real(*arguments)

    setattr(module, name, paused)


def _child(arguments, environment, output, progress, prepare):
    from cryobench import stages
    from cryobench.cli import main
    from cryobench.training import checkpoint

    os.environ.clear()
    os.environ.update(environment)
    # A pipe, since a limit on file sizes would also cut a log.
    os.dup2(output.fileno(), 1)
    os.dup2(output.fileno(), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # A tiny training is over before the first checkpoint would be due.
    checkpoint.SHORTEST_SECONDS_UNSAVED, checkpoint.WORK_PER_SAVE = 0, 2

    def announcing(name, stage):
        return lambda *given, **named: (progress.send(name), stage(*given, **named))[1]

    for name in STAGES:
        setattr(stages, name, announcing(name, getattr(stages, name)))
    if prepare:
        prepare()
    main(arguments)


class Running:
    """`prepare` is called in the process before the command."""

    def __init__(self, *arguments, prepare=None, environment=None):
        (self._output, output), (self._progress, progress) = (_context.Pipe(False) for _ in "ab")
        words = list(map(str, arguments))
        self.process = _context.Process(
            target=_child,
            args=(words, environment or dict(os.environ), output, progress, prepare),
            daemon=True,
        )
        self.process.start()
        output.close()
        progress.close()
        self.said = ""

    def reach(self, stage):
        """Wait until it starts this stage, and return the time."""
        while self._progress.recv() != stage:
            pass
        return time.monotonic()

    def hear(self, text=None):
        """Wait until it has printed this, or has ended."""
        while not (text and text in self.said) and (more := os.read(self._output.fileno(), 2**16)):
            self.said += more.decode(errors="replace")
        assert not text or text in self.said, self.said

    def signal(self, number):
        if self.process.is_alive():
            os.kill(self.process.pid, number)

    def wait(self):
        self.hear()
        self.process.join()
        assert "Traceback" not in self.said, self.said
        return self.process.exitcode


def die_at_step(step, seed=0, memory_limit=None):
    """Be killed without a word at a step of the training with this seed. With a `memory_limit`,
    the stage believes that to be all that it may use."""
    from cryobench.runtime import heartbeat
    from cryobench.training.trainer import Trainer

    real = Trainer.step

    def fatal(self, batch):
        if (self.state.history.steps, self.spec.optimisation.seed) == (step, seed):
            os.kill(os.getpid(), signal.SIGKILL)
        real(self, batch)

    Trainer.step = fatal
    if memory_limit:
        heartbeat.memory_limit = lambda: memory_limit


def die_once_tracked(step, store):
    """Wait at a step until W&B has the training's run, and then be killed."""
    from cryobench.training.trainer import Trainer

    die_at_step(step)
    fatal = Trainer.step

    def patient(self, batch):
        for _ in range(1200 * (self.state.history.steps == step)):
            if any(store.glob("tracking/*/train-*.json")):
                break
            time.sleep(0.1)
        fatal(self, batch)

    Trainer.step = patient


def hide_gpus():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def die_at_move(number):
    """Be killed while finished files take the place of old ones, after this many have moved."""
    from cryobench.storage import guard

    real, moves = guard._move, itertools.count()

    def fatal(source, target):
        if next(moves) == number:
            os.kill(os.getpid(), signal.SIGKILL)
        real(source, target)

    guard._move = fatal
