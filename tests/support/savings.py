"""Work that the tests would repeat hundreds of times, and that none of them is about."""

import copy
import hashlib
import importlib.metadata
import os
import pickle
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import botocore.session
import kfp.dsl.pipeline_task
import typer.main


def apply():
    """Before cryobench is imported."""
    _in_libraries()
    _in_cryobench()


def _in_libraries():
    # Only a power cut could tell the difference.
    os.fsync = lambda descriptor: None
    # Each session would parse S3's description again.
    botocore.session.create_loader = cache(botocore.session.create_loader)

    # Each call would read the signatures of all commands again.
    typer.main.get_command = cache(typer.main.get_command)

    # Each of a task's setters would look up the source of pytest's whole stack, for one name.
    kfp.dsl.pipeline_task.inspect = SimpleNamespace(
        stack=lambda: [None, (None, None, None, sys._getframe(2).f_code.co_name)]
    )

    # Each search would open a file of every installed package.
    search = importlib.metadata.entry_points
    installed = cache(lambda state, **wanted: search(**wanted))
    importlib.metadata.entry_points = lambda **wanted: installed(_state_of_path(), **wanted)


def _in_cryobench():
    """Pure functions, which every run of the tiny study gives the same arguments."""
    from cryobench.datasets import shifts
    from cryobench.inference import profile

    shifts._edge_fit = _remembered(shifts._edge_fit)

    size, sizes = profile.model_size, {}

    def model_size(encoder, spec):
        # Another name may stand for a test's own code.
        if encoder.name != "unet" and not encoder.name.startswith("timm:"):
            return size(encoder, spec)
        if (key := (encoder.name, spec.model_dump_json())) not in sizes:
            sizes[key] = size(encoder, spec)
        return sizes[key]

    profile.model_size = model_size


def _remembered(function):
    answers = {}

    def remembering(*arguments, **named):
        key = hashlib.sha256(pickle.dumps((arguments, named))).digest()
        if key not in answers:
            answers[key] = function(*arguments, **named)
        return copy.copy(answers[key])

    return remembering


def _state_of_path():
    """Changes when a test installs a package."""
    return tuple((path, path.stat().st_mtime_ns) for path in map(Path, sys.path) if path.exists())
