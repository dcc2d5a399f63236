"""A worker process: it runs the tasks that the train stage sends it, one at a time."""

import logging
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from cryobench.config import Settings
from cryobench.core.errors import SettingsError, reason_for
from cryobench.core.progress import log, relayed
from cryobench.experiment.grid import Training
from cryobench.experiment.jobs import Job, as_stored
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.study import Study
from cryobench.runtime.failures import isolated, strikes_all
from cryobench.training.records import History
from cryobench.training.signals import hold_every_signal

SECONDS_BETWEEN_REPORTS = 0.25


class Brief(NamedTuple):
    """The first message to a worker."""

    settings: Settings
    root: Path
    device: str
    keep_going: bool


class Task(NamedTuple):
    """A job to run, as it is sent to a worker. A failure is recorded only on its last try."""

    training: Training
    key: str
    pause: int | None
    label: str
    is_last_try: bool


class Sharers:
    """How many trainings are on a device with this one. A worker is sent each new count."""

    def __init__(self) -> None:
        self._counts = [(time.monotonic(), 1)]

    def note(self, count: int) -> None:
        self._counts.append((time.monotonic(), count))

    def since(self, start: float) -> int:
        """The harmonic mean over that time, which is by how much they have lengthened it."""
        counts, now = list(self._counts), time.monotonic()
        times = [*(max(moment, start) for moment, _ in counts), now]
        alone = sum(
            (end - at) / n for (at, end), (_, n) in zip(pairwise(times), counts, strict=True)
        )
        return round((now - times[0]) / alone) if alone else counts[-1][1]


class Said(NamedTuple):
    level: int
    text: str


class Stepped(NamedTuple):
    """`gpu` is the bytes that this process has taken of its GPU at most, and those still free."""

    done: int
    total: int
    gpu: tuple[int, int] | None


class Ended(NamedTuple):
    """`trouble` is why it failed. A `fatal` error would strike every other training too."""

    trouble: str = ""
    fatal: Exception | None = None


# What a worker sends. It sends its history as that grows.
News = Said | Stepped | History | Ended


def run_task(
    study: Study,
    job: Job,
    label: str,
    device: str,
    watch: Callable[[History], None],
    sharers: Sharers | None = None,
) -> None:
    """Train a job up to its pause, in a worker or in the stage's own process."""
    from cryobench.experiment.fitting import train_job
    from cryobench.inference.devices import choose_device

    # Another process may have done it in the meantime.
    job = as_stored(study.store, job, with_rungs=job.pause is not None)
    if job.status == "pending":
        chosen = choose_device(job.training.device(device))
        count = partial((sharers or Sharers()).since, time.monotonic())
        train_job(study.store, job, chosen, study.settings.speed, label, watch, count)


class _Worker(logging.Handler):
    def __init__(self, line: Connection) -> None:
        super().__init__()
        self._line, self._brief, self._sending = line, line.recv(), threading.Lock()
        self._ledger: Ledger | None = None
        self._next_report, self._sharers = 0.0, Sharers()

    def emit(self, record: logging.LogRecord) -> None:
        self._send(Said(record.levelno, record.getMessage()))

    def serve(self) -> None:
        tasks: queue.SimpleQueue[Task] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=[tasks], daemon=True).start()
        with relayed(self._report):
            while True:
                self._send(self._carry_out(tasks.get()))

    def _listen(self, tasks: queue.SimpleQueue[Task]) -> None:
        with suppress(EOFError, OSError):
            while True:
                message = self._line.recv()
                (tasks.put if isinstance(message, Task) else self._sharers.note)(message)
        # The stage is gone, perhaps killed. This makes a training save itself and stop.
        os.kill(os.getpid(), signal.SIGTERM)

    def _carry_out(self, task: Task) -> Ended:
        from cryobench.inference.devices import keep_to, release_memory

        settings, root, device, keep_going = self._brief
        try:
            keep_to(device)
            self._ledger = self._ledger or Ledger(Study.from_settings(settings, root))
            study, job = self._ledger.study, self._ledger.stored_job(task.training)
            if job is None or job.key != task.key:
                raise SettingsError(
                    f"the data, weights or code of {task.training} changed while the grid ran. "
                    "Run it again"
                )
            recording = isolated(study.store, "train", job.key, task.label, keep_going)
            with recording if task.is_last_try else nullcontext():
                paused = replace(job, pause=task.pause)
                run_task(study, paused, task.label, device, self._send, self._sharers)
        except Exception as error:
            return (
                Ended(fatal=error) if strikes_all(error, keep_going) else Ended(reason_for(error))
            )
        release_memory(device)
        return Ended()

    def _report(self, done: int, total: int) -> None:
        from cryobench.inference.devices import gpu_memory

        if time.monotonic() >= self._next_report:
            self._next_report = time.monotonic() + SECONDS_BETWEEN_REPORTS
            self._send(Stepped(done, total, gpu_memory(self._brief.device)))

    def _send(self, message: News) -> None:
        # With nobody left to tell, the checkpoint must still be saved.
        with self._sending, suppress(OSError):
            self._line.send(message)


def main() -> None:
    """The one argument is the descriptor of the line to the stage."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    hold_every_signal()
    with suppress(EOFError):
        worker = _Worker(Connection(int(sys.argv[1])))
        log.addHandler(worker)
        log.setLevel(logging.INFO)
        worker.serve()
