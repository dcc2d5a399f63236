"""A worker process: it runs the turns that the train stage sends it, one at a time."""

import logging
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from cryobench.config import Settings
from cryobench.core.errors import SettingsError, reason_for
from cryobench.core.progress import log, relayed
from cryobench.experiment.grid import Training
from cryobench.experiment.jobs import as_stored
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.scheduler import Task
from cryobench.experiment.study import Study
from cryobench.runtime.failures import isolated, strikes_all
from cryobench.training.records import History
from cryobench.training.trainer import hold_every_signal

SECONDS_BETWEEN_REPORTS = 0.25


class Brief(NamedTuple):
    """The first message to a worker."""

    settings: Settings
    root: Path
    device: str
    keep_going: bool


class Order(NamedTuple):
    """A turn. A failure is recorded only if this is its last try."""

    training: Training
    key: str
    pause: int | None
    label: str
    is_last_try: bool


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


# What a worker sends. It sends its history after each epoch.
News = Said | Stepped | History | Ended


def run_turn(study: Study, turn: Task, device: str, watch: Callable[[History], None]) -> None:
    from cryobench.experiment.fitting import train_job
    from cryobench.inference.devices import choose_device

    # A rival run may have done it in the meantime.
    job = as_stored(study.store, turn.job, with_rungs=turn.pause is not None)
    if not job.ending and turn.pause not in job.rungs:
        speed = study.settings.speed
        train_job(study.store, job, choose_device(device), speed, turn.label, turn.pause, watch)


class _Worker(logging.Handler):
    def __init__(self, line: Connection) -> None:
        super().__init__()
        self._line, self._brief, self._sending = line, line.recv(), threading.Lock()
        self._ledger: Ledger | None = None
        self._next_report = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        self._send(Said(record.levelno, record.getMessage()))

    def serve(self) -> None:
        orders: queue.SimpleQueue[Order] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=[orders], daemon=True).start()
        with relayed(self._report):
            while True:
                self._send(self._carry_out(orders.get()))

    def _listen(self, orders: queue.SimpleQueue[Order]) -> None:
        with suppress(EOFError, OSError):
            while True:
                orders.put(self._line.recv())
        # The stage is gone, perhaps killed. This makes a training save itself and stop.
        os.kill(os.getpid(), signal.SIGTERM)

    def _carry_out(self, order: Order) -> Ended:
        from cryobench.inference.devices import keep_to, release_memory

        settings, root, device, keep_going = self._brief
        try:
            keep_to(device)
            self._ledger = self._ledger or Ledger(Study.from_settings(settings, root))
            study, job = self._ledger.study, self._ledger.job(order.training)
            if job is None or job.key != order.key:
                raise SettingsError(
                    f"the data, weights or code of {order.training} changed while the grid ran. "
                    "Run it again"
                )
            turn = Task(job, order.pause, order.label)
            if order.is_last_try:
                with isolated(study.store, "train", job.key, order.label, keep_going):
                    run_turn(study, turn, device, self._send)
            else:
                run_turn(study, turn, device, self._send)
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
