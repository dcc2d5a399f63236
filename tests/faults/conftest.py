import shutil
import time
from itertools import pairwise
from types import SimpleNamespace

import pytest

from tests.support.processes import STAGES, Running
from tests.support.studies import TinyStudy


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """A study before its first run, the results of that run, and the seconds of its stages."""
    folder = tmp_path_factory.mktemp("unbroken")
    study = TinyStudy.create(folder / "fresh")
    study.change(grid={"protocols": ["frozen", "few_shot"]}, train={"epochs": 10})
    twin = TinyStudy(shutil.copytree(study.folder, folder / "twin"))
    run = Running("run", twin.params)
    starts = [run.reach(stage) for stage in STAGES]
    run.hear("Report:")
    spans = [end - start for start, end in pairwise([*starts, time.monotonic()])]
    assert run.wait() == 0
    seconds = dict(zip(STAGES, spans, strict=True))
    return SimpleNamespace(folder=study.folder, table=twin.table(), seconds=seconds)


@pytest.fixture
def fresh(unbroken, tmp_path):
    return TinyStudy(shutil.copytree(unbroken.folder, tmp_path / "study"))
