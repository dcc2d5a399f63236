"""Progress: bars with an ETA on a terminal, and occasional plain lines in a log."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeRemainingColumn,
)

from cryobench.core.errors import bounded

log = logging.getLogger("cryobench")

SECONDS_BETWEEN_LINES = 20.0
# Work that cannot be counted in small units still shows in a log that it is alive.
LONGEST_SILENCE_SECONDS = 25.0


@dataclass(eq=False)
class OpenTask:
    """Work that is under way. `total` is 0 if it is not counted."""

    description: str
    done: int
    total: int

    def __str__(self) -> str:
        share = f": {100 * self.done // self.total}%" if self.total else ""
        return f"{self.description}{share}"


open_tasks: list[OpenTask] = []
_bars: Progress | None = None
_relay: Callable[[int, int], None] | None = None


class _Handler(logging.Handler):
    def __init__(self, console: Console | None) -> None:
        super().__init__()
        self.console, self._last_line = console, time.monotonic()

    def break_silences(self, until: threading.Event) -> None:
        while not until.wait(LONGEST_SILENCE_SECONDS / 25):
            if time.monotonic() - self._last_line >= LONGEST_SILENCE_SECONDS:
                for latest in open_tasks[-1:]:
                    log.info("%s, still at work", latest)

    def emit(self, record: logging.LogRecord) -> None:
        self._last_line = time.monotonic()
        prefix, style = {
            logging.WARNING: ("warning: ", "yellow"),
            logging.ERROR: ("error: ", "red"),
        }.get(record.levelno, ("", None))
        text = prefix + bounded(record.getMessage())
        if self.console:
            self.console.print(text, style=style, markup=False, highlight=False, soft_wrap=True)
        else:
            print(time.strftime("%H:%M:%S"), text, file=sys.stderr, flush=True)


@contextmanager
def display() -> Iterator[None]:
    """Show messages and progress on standard error for as long as the block runs."""
    global _bars
    console = Console(stderr=True, emoji=False) if sys.stderr.isatty() else None
    handler = _Handler(console)
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    if console:
        _bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("ETA"),
            TimeRemainingColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
            speed_estimate_period=3600,
        )
    ended = threading.Event()
    if not console:
        threading.Thread(target=handler.break_silences, args=[ended], daemon=True).start()
    try:
        yield
    finally:
        ended.set()
        _bars = None
        log.removeHandler(handler)


@contextmanager
def relayed(report: Callable[[int, int], None]) -> Iterator[None]:
    """In a worker: within the block, tasks give `report` their units done and their total."""
    global _relay
    _relay = report
    try:
        yield
    finally:
        _relay = None


@contextmanager
def task(description: str, total: int, completed: int = 0) -> Iterator[Callable[[int], None]]:
    """Follow `total` units of work. Call the yielded function with the units just done."""
    with busy(description) as state, _shown(description, total, completed) as show:
        state.done, state.total = completed, total

        def advance(units: int) -> None:
            state.done += units
            show(units)

        yield advance


@contextmanager
def busy(description: str) -> Iterator[OpenTask]:
    """Name what the block does, for a log that would otherwise be silent."""
    open_tasks.append(state := OpenTask(description, 0, 0))
    try:
        yield state
    finally:
        open_tasks.remove(state)


@contextmanager
def _shown(description: str, total: int, completed: int) -> Iterator[Callable[[int], None]]:
    bars = _bars
    if bars is None:
        yield (
            _reporter(_relay, total, completed)
            if _relay
            else _line_writer(description, total, completed)
        )
        return
    bars.start()
    identity = bars.add_task(description, total=total, completed=completed)
    try:
        yield lambda units: bars.advance(identity, units)
    finally:
        bars.remove_task(identity)
        if not bars.tasks:
            bars.stop()


def _reporter(report: Callable[[int, int], None], total: int, done: int) -> Callable[[int], None]:
    def advance(units: int) -> None:
        nonlocal done
        done += units
        report(done, total)

    return advance


def _line_writer(description: str, total: int, completed: int) -> Callable[[int], None]:
    started = last_line = time.monotonic()
    done = completed

    def advance(units: int) -> None:
        nonlocal done, last_line
        done += units
        now = time.monotonic()
        if now - last_line >= SECONDS_BETWEEN_LINES and completed < done < total:
            last_line = now
            left = timedelta(seconds=round((now - started) * (total - done) / (done - completed)))
            log.info("%s: %d%%, ETA %s", description, 100 * done // total, left)

    return advance


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def few(names: Sequence[str], most: int = 5, between: str = ", ") -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return between.join(names[:most]) + more
