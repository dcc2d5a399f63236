"""The checkpoints that this process is writing behind its trainings."""

import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

# By the file's address.
_on_their_way: dict[str, Future[None]] = {}
_may_outlast = ContextVar("may_outlast", default=False)


def send(address: str, write: Callable[[], None]) -> None:
    writer = ThreadPoolExecutor(1)
    _on_their_way[address] = writer.submit(write)
    writer.shutdown(wait=False)


def is_busy() -> bool:
    return not all(writing.done() for writing in list(_on_their_way.values()))


def wait(address: str | None = None) -> None:
    """Until that one is in the store, or all are."""
    for own, writing in list(_on_their_way.items()):
        if address in (None, own):
            writing.result()
            _on_their_way.pop(own, None)


def may_outlast_training() -> bool:
    return _may_outlast.get()


@contextmanager
def outlasting_trainings() -> Iterator[None]:
    """Within the block, the next training starts while a paused one's checkpoint is written. The
    block waits for that at its end, and so does SIGTERM."""
    previous = signal.getsignal(signal.SIGTERM)

    def end(number: int, _frame: object) -> None:
        signal.signal(number, previous)
        wait()
        signal.raise_signal(number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread() and previous == signal.SIG_DFL:
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, end))
        stack.callback(_may_outlast.reset, _may_outlast.set(True))
        stack.callback(wait)
        yield
