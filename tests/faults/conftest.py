import json
import shutil
import time
from itertools import pairwise
from types import SimpleNamespace

import pytest

from tests.support.processes import STAGES, Running
from tests.support.sharing import made_once
from tests.support.studies import TinyStudy


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """A study before its first run, the results of that run, and the seconds of its stages."""

    def make(folder):
        study = TinyStudy.create(folder / "fresh")
        study.change(grid={"protocols": ["frozen", "few_shot"]}, train={"epochs": 7})
        run = Running("run", shutil.copytree(study.folder, folder / "twin") / "params.yaml")
        starts = [run.reach(stage) for stage in STAGES]
        run.hear("Report:")
        spans = [end - start for start, end in pairwise([*starts, time.monotonic()])]
        assert run.wait() == 0
        (folder / "seconds.json").write_text(json.dumps(dict(zip(STAGES, spans, strict=True))))

    folder = made_once(tmp_path_factory, "unbroken", make)
    return SimpleNamespace(
        folder=folder / "fresh",
        table=TinyStudy(folder / "twin").table(),
        seconds=json.loads((folder / "seconds.json").read_text()),
    )


@pytest.fixture
def fresh(unbroken, tmp_path):
    return TinyStudy(shutil.copytree(unbroken.folder, tmp_path / "study"))
