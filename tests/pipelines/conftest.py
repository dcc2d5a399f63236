import shutil

import pytest

from tests.support.sharing import made_once
from tests.support.studies import TinyStudy
from tests.support.teams import add, move_to_cluster


@pytest.fixture(scope="session")
def _pinned(tmp_path_factory):
    def make(folder):
        add(TinyStudy.create(folder), "lakes")

    return made_once(tmp_path_factory, "pinned", make)


@pytest.fixture
def cluster_study(_pinned, bucket, tmp_path):
    """A study that has not run, whose store and pinned data are in the bucket."""
    study = TinyStudy(shutil.copytree(_pinned, tmp_path / "study"))
    move_to_cluster(study, bucket)
    return study
