"""Work of libraries that the tests would repeat thousands of times, and that none of them is about.

Nothing of cryobench's own is replaced here.
"""

import importlib.metadata
import os
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import botocore.session
import kfp.dsl.pipeline_task
import typer.main


def apply():
    """Before cryobench is imported."""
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


def _state_of_path():
    """Changes when a test installs a package."""
    return tuple((path, path.stat().st_mtime_ns) for path in map(Path, sys.path) if path.exists())
