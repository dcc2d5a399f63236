"""Commands in processes of their own, forked from one that has torch loaded so they start fast."""

import ctypes
import itertools
import multiprocessing.forkserver
import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import chdir
from functools import cache
from importlib import import_module
from multiprocessing.reduction import DupFd
from pathlib import Path
from types import SimpleNamespace

STAGES = ("ingest", "patch", "train", "evaluate", "aggregate")


@cache
def _server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.preloaded"])
    # It looks for that module in its working folder.
    with chdir(Path(__file__).parents[2]):
        multiprocessing.forkserver.ensure_running()
    return context


def _fork(environment, function, *arguments):
    process = _server().Process(
        target=_call, args=(dict(environment), function, arguments), daemon=True
    )
    process.start()
    return process


def _call(environment, function, arguments):
    os.environ.clear()
    os.environ.update(environment)
    function(*arguments)


def dvc(folder, *arguments):
    """DVC's own command line, which must succeed."""
    process = _fork(os.environ, _dvc, folder, arguments)
    process.join()
    assert process.exitcode == 0


def _dvc(folder, arguments):
    from dvc.cli import main

    os.chdir(folder)
    sys.exit(main(list(arguments)))


class _Worker:
    """Takes the place of the `Popen` of `python -c PROGRAM DESCRIPTOR`."""

    def __init__(self, command, *, pass_fds, env, **_):
        program = command[command.index("-c") + 1]
        self._process = process = _fork(env, _work, program, DupFd(*pass_fds))
        self.pid, self.kill, self.terminate = process.pid, process.kill, process.terminate

    def wait(self):
        self._process.join()
        return self._process.exitcode


def _work(program, line):
    os.setsid()
    sys.argv = ["-c", str(line.detach())]
    exec(program, {})


# For the pool's module, in place of `subprocess`.
FORKING = SimpleNamespace(**vars(subprocess) | {"Popen": _Worker})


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
        "ingest": ("datasets.manifest", "pixel_hashes"),
        "patch": ("datasets.patches", "pixel_hashes"),
        "train": ("training.trainer", "learning_rate"),
        "evaluate": ("experiment.evaluations", "png"),
        "aggregate": ("report.text.exports", "csv_files"),
    }[stage]
    module = import_module(f"cryobench.{place}")
    real = getattr(module, name)

    def paused(*arguments, **named):
        setattr(module, name, real)
        print("paused", flush=True)
        time.sleep(1)
        return real(*arguments, **named)

    setattr(module, name, paused)


def _command(arguments, folder, output, progress, prepare):
    from cryobench import stages
    from cryobench.cli import main
    from cryobench.training import checkpoint

    os.chdir(folder)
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
    """A command of cryobench, in a working `folder`. `prepare` is called in its process first."""

    def __init__(self, *arguments, prepare=None, environment=None, folder="."):
        self._output, output = multiprocessing.Pipe(duplex=False)
        self._progress, progress = multiprocessing.Pipe(duplex=False)
        self.folder = Path(folder).absolute()
        command = list(map(str, arguments)), self.folder, output, progress, prepare
        self.process = _fork(environment or os.environ, _command, *command)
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
    from cryobench.training.checkpoint import Checkpoint
    from cryobench.training.trainer import Trainer

    real, save = Trainer.step, Checkpoint.save
    # Or how far the last one has come would be a race with these tiny steps.
    Checkpoint.save = lambda self, *given, **how: (save(self, *given, **how), self.wait())

    def fatal(self, batch):
        if (self.history.steps, self.spec.optimisation.seed) == (step, seed):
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
        for _ in range(1200 * (self.history.steps == step)):
            if any(store.glob("tracking/*/train-*.json")):
                break
            time.sleep(0.1)
        fatal(self, batch)

    Trainer.step = patient


def write_to(terminal):
    for descriptor in (1, 2):
        os.dup2(os.open(terminal, os.O_WRONLY), descriptor)


def find_packages_in(folder):
    sys.path.insert(0, str(folder))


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
