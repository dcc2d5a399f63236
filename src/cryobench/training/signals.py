"""Hold Ctrl-C and SIGTERM back until a training has saved its checkpoint.

The pool of workers needs this too, and must load no torch.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_holds_every_signal = False


def hold_every_signal() -> None:
    """For a worker, which both a scheduler and the train stage may signal. The stage ends it if
    the user will not wait."""
    global _holds_every_signal
    _holds_every_signal = True


@contextmanager
def deferred_stop() -> Iterator[list[int]]:
    """Yields a list that gains the signal. It is raised again when the block ends, and a second
    signal is not held back."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return
    previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def note(number: int, _frame: FrameType | None) -> None:
        received.append(number)
        if not _holds_every_signal:
            restore()

    for number, handler in previous.items():
        if handler != signal.SIG_IGN:
            signal.signal(number, note)
    try:
        yield received
    finally:
        restore()
        if received:
            signal.raise_signal(received[0])
            # Reached when the signal has no effect, as for process 1 in a container.
            raise SystemExit(128 + received[0])
