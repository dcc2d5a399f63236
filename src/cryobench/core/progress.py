"""Progress: bars with an ETA on a terminal, and occasional plain lines in a log."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

from cryobench.core.diagnostics import Diagnostic, shared
from cryobench.core.text import bounded

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress

log = logging.getLogger("cryobench")

SECONDS_BETWEEN_LINES = 20.0
# Work that cannot be counted in small units still shows in a log that it is alive.
LONGEST_SILENCE_SECONDS = 25.0


@dataclass(eq=False)
class OpenBar:
    """Work that is under way. `total` is 0 if it is not counted."""

    description: str
    done: int
    total: int

    def __str__(self) -> str:
        share = f": {100 * self.done // self.total}%" if self.total else ""
        return f"{self.description}{share}"


open_tasks: list[OpenBar] = []
_bars: "Progress | None" = None
_held: list[Diagnostic] | None = None
_relay: Callable[[int, int], None] | None = None


class _Handler(logging.Handler):
    def __init__(self, console: "Console | None") -> None:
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


def _terminal_bars() -> "Progress":
    from rich import console, progress

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("ETA"),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True, emoji=False),
        transient=True,
        redirect_stdout=False,
        speed_estimate_period=3600,
    )


@contextmanager
def display() -> Iterator[None]:
    """Show messages and progress on standard error for as long as the block runs."""
    global _bars
    _bars = _terminal_bars() if sys.stderr.isatty() else None
    handler = _Handler(_bars.console if _bars else None)
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    ended = threading.Event()
    if not _bars:
        threading.Thread(target=handler.break_silences, args=[ended], daemon=True).start()
    try:
        yield
    finally:
        ended.set()
        _bars = None
        log.removeHandler(handler)


def warn(found: Diagnostic) -> None:
    """Say it now, or at the end of `said_once`."""
    if _held is None:
        log.warning("%s: %s", found.subject, found.message)
    else:
        _held.append(found)


@contextmanager
def said_once() -> Iterator[None]:
    """Hold back what `warn` is given, to say each message once for all the scenes that have it."""
    global _held
    _held = held = list[Diagnostic]()
    try:
        yield
    finally:
        _held = None
        for line in shared((found.subject, found.message) for found in held):
            log.warning("%s", line)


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
def busy(description: str, done: int = 0, total: int = 0) -> Iterator[OpenBar]:
    """Name what the block does, for a log that would otherwise be silent."""
    open_tasks.append(state := OpenBar(description, done, total))
    try:
        yield state
    finally:
        open_tasks.remove(state)


@contextmanager
def progress_bar(
    description: str, total: int, completed: int = 0
) -> Iterator[Callable[[int], None]]:
    """Follow `total` units of work. Call the yielded function with the units just done."""
    bars, relay = _bars, _relay
    started = last_line = time.monotonic()

    def advance(units: int) -> None:
        nonlocal last_line
        state.done += units
        done, now = state.done, time.monotonic()
        if bars:
            bars.advance(bar, units)
        elif relay:
            relay(done, total)
        elif now - last_line >= SECONDS_BETWEEN_LINES and completed < done < total:
            last_line, left = now, (now - started) * (total - done) / (done - completed)
            log.info("%s, ETA %s", str(state), timedelta(seconds=round(left)))

    with busy(description, completed, total) as state:
        if bars:
            bars.start()
            bar = bars.add_task(description, total=total, completed=completed)
        try:
            yield advance
        finally:
            if bars:
                bars.remove_task(bar)
                if not bars.tasks:
                    bars.stop()
