"""Progress: bars with an ETA on a terminal, and occasional plain lines in a log."""

import logging
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeRemainingColumn,
)

log = logging.getLogger("cryobench")

SECONDS_BETWEEN_LINES = 30.0

_bars: Progress | None = None
_relay: Callable[[int, int], None] | None = None


class _Handler(logging.Handler):
    def __init__(self, console: Console | None) -> None:
        super().__init__()
        self.console = console

    def emit(self, record: logging.LogRecord) -> None:
        prefix, style = {
            logging.WARNING: ("warning: ", "yellow"),
            logging.ERROR: ("error: ", "red"),
        }.get(record.levelno, ("", None))
        text = prefix + record.getMessage()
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
    try:
        yield
    finally:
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


def few(names: Sequence[str], most: int = 5) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
