"""What each test needs, as markers, by which `make test-fast` selects.

A test needs whatever its code, its fixtures' and their helpers' show a sign of. It can also be
marked by hand. One that then has no marker fails if it starts a training, a server or a browser.
"""

import inspect
import socket
import subprocess
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import CodeType

import pytest

# Each sign is the names or strings that one function has, all together.
SIGNS = {
    "training": [{"run"}, {"demo"}, {"work_done_by"}, {"command", "train"}],
    "server": [{"ThreadingHTTPServer"}, {"socket"}],
    "browser": [{"sync_playwright"}],
    "latex": [{"run_tex"}],
    "network": [{"pip"}],
}
MARKERS = {*SIGNS, "large", "slow", "gpu", "image"}
PROGRAMS = {"minio": "server", "weed": "server", "node": "browser", "pdflatex": "latex"}


def mark(item):
    definitions = (own for found in item._fixtureinfo.name2fixturedefs.values() for own in found)
    cases = item.callspec.params.values() if hasattr(item, "callspec") else ()
    functions = [item.function, *(own.func for own in definitions), *cases]
    for need in {need for own in filter(_is_ours, functions) for need in _needs(own)}:
        item.add_marker(need)


def is_fast(item):
    return MARKERS.isdisjoint(marker.name for marker in item.iter_markers())


@cache
def _needs(function):
    found, waiting, seen = set(), [function], set()
    while waiting:
        if (own := inspect.unwrap(waiting.pop())) in seen:
            continue
        seen.add(own)
        words = {word for word in _words(own.__code__) if isinstance(word, str)}
        found |= {need for need, signs in SIGNS.items() if any(sign <= words for sign in signs)}
        named = [own.__globals__.get(word) for word in words]
        members = [getattr(m, word, None) for m in named if _is_our_module(m) for word in words]
        waiting += filter(_is_ours, [*named, *members])
    return found


def _words(code):
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words(constant)
        else:
            yield from constant if isinstance(constant, tuple) else [constant]


def _is_ours(value):
    return inspect.isfunction(value) and value.__module__.startswith("tests.")


def _is_our_module(value):
    return inspect.ismodule(value) and value.__name__.startswith("tests.")


@contextmanager
def nothing_needed():
    """Fail at the first thing that a fast test may not do."""

    def refusing(need):
        def refuse(*_, **__):
            pytest.fail(f"`make test-fast` selects this test: give it `@pytest.mark.{need}`")

        return refuse

    start = subprocess.Popen.__init__

    def start_unless_refused(self, args, *more, **named):
        if need := PROGRAMS.get(Path(args if isinstance(args, str) else args[0]).name):
            refusing(need)()
        start(self, args, *more, **named)

    with pytest.MonkeyPatch.context() as patched:
        patched.setattr("cryobench.experiment.fitting.train_job", refusing("training"))
        patched.setattr(socket.socket, "listen", refusing("server"))
        patched.setattr(socket.socket, "connect", refusing("network"))
        patched.setattr(subprocess.Popen, "__init__", start_unless_refused)
        yield
