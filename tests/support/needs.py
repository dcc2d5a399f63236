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
# What gives a new process away. Playwright's is a "run-driver".
COMMAND_WORDS = {
    **dict.fromkeys(("run", "train", "demo"), "training"),
    **dict.fromkeys(("minio", "weed", "moto.server"), "server"),
    **{"run-driver": "browser", "pdflatex": "latex", "pip": "network"},
}


def mark(item):
    cases = item.callspec.params.values() if hasattr(item, "callspec") else ()
    # A case may name a fixture, for `getfixturevalue`.
    names = [*item.fixturenames, *(case for case in cases if isinstance(case, str))]
    functions = [item.function, *cases, *_fixtures(item, names)]
    for need in {need for own in filter(_is_ours, functions) for need in _needs(own)}:
        item.add_marker(need)


def is_fast(item):
    return MARKERS.isdisjoint(marker.name for marker in item.iter_markers())


def _fixtures(item, names):
    for name in names:
        for own in item.session._fixturemanager.getfixturedefs(name, item) or ():
            yield own.func
            yield from _fixtures(item, set(own.argnames) - {name})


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
    is_function = inspect.isfunction(value) or hasattr(type(value), "cache_info")
    return is_function and value.__module__.startswith("tests.")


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
        for word in [args] if isinstance(args, str) else args:
            if need := COMMAND_WORDS.get(Path(word).name):
                refusing(need)()
        start(self, args, *more, **named)

    with pytest.MonkeyPatch.context() as patched:
        patched.setattr("cryobench.experiment.fitting.train_job", refusing("training"))
        patched.setattr(socket.socket, "listen", refusing("server"))
        patched.setattr(socket.socket, "connect", refusing("network"))
        patched.setattr(subprocess.Popen, "__init__", start_unless_refused)
        yield
