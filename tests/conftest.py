import os
import shutil
from pathlib import Path

import pytest

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    DVC_NO_ANALYTICS="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    # Test workers share the cores, and a CPU result is repeatable only for one thread count.
    OMP_NUM_THREADS="1",
)

from tests.support.studies import REPOSITORY, TinyStudy, run_cli


@pytest.fixture(autouse=True)
def _private_download_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("CRYOBENCH_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def cli():
    return run_cli


@pytest.fixture
def study(tmp_path):
    """Synthetic lakes and a narrow U-Net; nothing has run yet."""
    return TinyStudy.create(tmp_path / "study")


@pytest.fixture(scope="session")
def _finished(tmp_path_factory):
    study = TinyStudy.create(tmp_path_factory.mktemp("finished") / "study")
    study.use_every_protocol()
    study.run()
    return study


@pytest.fixture
def finished(_finished, tmp_path):
    """A private copy of a study whose two encoders have been through all four protocols."""
    return TinyStudy(Path(shutil.copytree(_finished.folder, tmp_path / "finished")))


@pytest.fixture(scope="session")
def real_data():
    def find(name):
        root = Path(os.environ.get("CRYOBENCH_TEST_DATA", REPOSITORY.parent / "shared" / "data"))
        if not (root / name).is_dir():
            pytest.skip(f"{name} is absent: set CRYOBENCH_TEST_DATA to the folder that holds it")
        return root / name

    return find
